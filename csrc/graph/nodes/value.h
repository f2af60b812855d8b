// An immutable array. Its count of references is what tells, at a cut, whether it must be kept and
// whether its buffer may be reused.
#pragma once

#include <memory>

#include "runtime/launch/launcher.h"
#include "stablehlo/ir/type.h"

namespace torch_pjrt::graph {

struct Overwrite;
struct ValueBackup;
struct Padding;
using PaddingPtr = std::shared_ptr<const Padding>;

// A buffer that is larger than the array in it. What lies past the logical sizes is undefined.
struct Padding {
  // Null if they are the same.
  static PaddingPtr between(const hlo::Type& logical, const hlo::Type& padded);

  // These two copy between row-major arrays on the host.
  void add(const std::byte* from, std::byte* to) const;
  void remove(const std::byte* from, std::byte* to) const;
  // Visits each contiguous block with its two offsets and its size, all in bytes.
  void for_each_row(const std::function<void(int64_t, int64_t, int64_t)>& visit) const;

  hlo::Type logical;
  hlo::Type padded;
  uint64_t hash;
};

// Pending until it has a cell. Apart from its destruction, it is used under its recorder's lock.
struct Value {
  Value(int64_t bytes, uint64_t type_hash) : bytes(bytes), type_hash(type_hash) {}
  explicit Value(const hlo::Type& type) : Value(type.bytes(), type.hash()) {}
  ~Value() { uncount(); }
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;

  void make_real(runtime::CellPtr contents, runtime::MemoryMeter& memory) {
    cell = std::move(contents);
    meter = &memory;
    meter->add(bytes);
  }

  void uncount() {
    if (meter != nullptr) meter->add(-bytes);
    meter = nullptr;
  }

  const int64_t bytes;
  const uint64_t type_hash;
  runtime::CellPtr cell;
  PaddingPtr padding;
  bool is_upload = false;
  bool is_initial = false;  // It was the first value of a storage that has been written since.
  int64_t small_value_index = -1;  // Only in a dry run.
  runtime::MemoryMeter* meter = nullptr;
  // The values that one storage has held share this; 0 means none. A value is donated only to one
  // that overwrites it, because any other pairing can cost a copy.
  uint64_t storage_id = 0;
  std::shared_ptr<Overwrite> overwrite;  // Only while it is pending.
  std::weak_ptr<ValueBackup> backup;
  uint64_t serial = 0;  // Names it to the history of sizes; 0 until that has met it.

  // Scratch for a pass over pending work, valid while `pass` is that pass's number.
  uint64_t pass = 0;
  int32_t index = 0;
  int32_t uses = 0;
  uint64_t hash = 0;
};

using ValuePtr = std::shared_ptr<Value>;

// Notes that a storage which held `old` now holds `next`.
void note_overwrite(Value& old, Value& next);

}  // namespace torch_pjrt::graph
