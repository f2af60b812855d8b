// The launches that the plugin has taken and may not have finished. Threads may share it.
#pragma once

#include "runtime/launcher.h"

namespace torch_pjrt::runtime {

class InFlight {
 public:
  struct Running {
    pjrt::Event done;
    pjrt::Buffer flags;
    std::vector<CheckFailure> checks;
    Program program;  // Kept loaded until it has run.
    GroupCallPtr first_collective;
    std::function<Error(const Error&)> explain;  // What the plugin says of it.
  };

  explicit InFlight(std::function<void(std::exception_ptr)> report) : report_(std::move(report)) {}

  void add(Running running);
  // Waits for all but the newest `keep`, and reports their errors in order.
  void retire(size_t keep);
  bool is_idle();
  // Raises for good once a collective has hung on the chip.
  void check_usable();

 private:
  void settle(const Running& finished) const;

  const std::function<void(std::exception_ptr)> report_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<const Running>> running_;
  uint64_t retired_ = 0;
  std::exception_ptr stuck_;
};

}  // namespace torch_pjrt::runtime
