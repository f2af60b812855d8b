// A copy to the host that runs beside the programs.
#pragma once

#include <future>

#include "runtime/cell.h"

namespace torch_pjrt::runtime {

struct Download {
  Download(void* destination, int64_t bytes, std::shared_ptr<void> owner)
      : destination(destination), bytes(bytes), owner(std::move(owner)) {}

  bool is_done() const {
    return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void finish() {
    then = nullptr;
    owner = nullptr;
    finished.set_value();
  }

  void* destination;
  int64_t bytes;
  std::shared_ptr<void> owner;  // Keeps the destination's memory until the copy is done.
  std::function<void()> then;   // If it is set, it runs once the bytes have arrived.
  OutcomePtr outcome;           // These two are the source's, once it has been launched.
  uint64_t launch_number = 0;
  std::promise<void> finished;
  const std::shared_future<void> done = finished.get_future();  // Even if the source has failed.
};

using DownloadPtr = std::shared_ptr<Download>;

}  // namespace torch_pjrt::runtime
