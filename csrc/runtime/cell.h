// A cell is a future device buffer: a launch fills it. It also holds the old values that the result
// replaces.
#pragma once

#include "pjrt/handles.h"
#include "runtime/failures.h"

namespace torch_pjrt::runtime {

struct Cell;
using CellPtr = std::shared_ptr<Cell>;

// Holds a storage's old buffer until the program that overwrites it is known to have good inputs.
class Backup {
 public:
  explicit Backup(CellPtr cell) : cell_(std::move(cell)) {}

  // Null once it has been released.
  CellPtr cell() const {
    const std::scoped_lock lock(mutex_);
    return cell_;
  }
  // A backup ends with its storage, so others hold it weakly.
  static void release(const std::weak_ptr<Backup>& weak) {
    const std::shared_ptr<Backup> backup = weak.lock();
    if (!backup) return;
    const std::scoped_lock lock(backup->mutex_);
    backup->cell_ = nullptr;
  }

 private:
  mutable std::mutex mutex_;
  CellPtr cell_;
};

// The buffer is filled when its launch is handed to the plugin. The outcome may fail later, when
// the flags of a run-time check arrive.
struct Cell {
  static CellPtr failed(std::exception_ptr cause) {
    auto cell = std::make_shared<Cell>();
    cell->outcome->fail(std::make_shared<Failure>(std::move(cause)));
    return cell;
  }

  void release_backups() const {
    for (const std::weak_ptr<Backup>& backup : backups) Backup::release(backup);
  }

  pjrt::Buffer buffer;
  // Apart from the cell, so that a launch in flight keeps no buffer alive.
  OutcomePtr outcome = std::make_shared<Outcome>();
  // These two are set before the launch, if the result overwrites a storage.
  std::vector<std::weak_ptr<Backup>> backups = {};
  Thread writer = nullptr;
  uint64_t launch_number = 0;  // In its device's queue; 0 for an upload.
};

}  // namespace torch_pjrt::runtime
