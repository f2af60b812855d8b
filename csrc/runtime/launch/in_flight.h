// The launches that the plugin has taken and may not have finished. Threads may share it.
#pragma once

#include "runtime/launch/launcher.h"

namespace torch_pjrt::runtime {

class InFlight {
 public:
  struct Running {
    uint64_t number;  // In its device's queue.
    pjrt::Event done;
    pjrt::Buffer flags;
    std::vector<PendingCheck> checks;
    std::vector<OutcomePtr> inputs;
    std::vector<OutcomePtr> outputs;
    std::shared_ptr<const Dataflow> dataflow;
    Program program;  // Kept loaded until it has run.
    GroupCallPtr first_collective;
    std::function<Error(const Error&)>
        explain;  // Adds the program's name and sizes to the plugin's error.
  };

  explicit InFlight(UnraisedErrors& unraised) : unraised_(unraised) {}

  void add(Running running);
  // Waits for all but the newest `keep`, and reports their errors in order.
  void retire(size_t keep);
  // The same, for those up to this number.
  void retire_through(uint64_t number);
  // Waits for the newest launch that has checks. Every result that a failed check reaches is then
  // marked as failed, whether or not its own launch has finished.
  void await_checks();
  bool has_checks();
  bool is_idle();
  // Always raises once a collective has hung on the chip.
  void check_usable();

 private:
  void retire_until(uint64_t goal, std::unique_lock<std::mutex>& lock);
  // Whether anything failed in it.
  bool collect_errors(const Running& finished);

  UnraisedErrors& unraised_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<const Running>> running_;
  uint64_t retired_ = 0;
  std::exception_ptr stuck_;
};

}  // namespace torch_pjrt::runtime
