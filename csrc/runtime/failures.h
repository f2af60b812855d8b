// Errors that arrive after their op has returned, and the threads that must be told of them.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

namespace torch_pjrt::runtime {

// Names a thread, and becomes true when that thread ends. Null stands for any thread.
using Thread = std::shared_ptr<const std::atomic<bool>>;
const Thread& this_thread();

struct Failure {
  // What reading a tensor that it left without values raises.
  std::exception_ptr on_read() const;

  std::exception_ptr cause;
  Thread thread = nullptr;
  bool is_inherited = false;  // The work did not fail itself, but read a tensor that had.
  std::atomic<bool> is_raised = false;
};
using FailurePtr = std::shared_ptr<Failure>;

// Whether a result has failed. One thread at a time sets it, and any may ask.
class Outcome {
 public:
  FailurePtr failure() const { return has_failed_ ? failure_ : nullptr; }
  // The first failure stands, and null changes nothing.
  void fail(FailurePtr failure) {
    if (has_failed_ || !failure) return;
    failure_ = std::move(failure);
    has_failed_ = true;
  }

 private:
  FailurePtr failure_;
  std::atomic<bool> has_failed_ = false;
};
using OutcomePtr = std::shared_ptr<Outcome>;

// Whose failures a wait raises, besides those of its own thread and those that are any thread's.
enum class OtherThreads : uint8_t { kNone, kEnded, kAll };

// A device's failures that have not been raised yet. Threads may share it.
class UnraisedErrors {
 public:
  // Returns the failure that is already waiting, if one has this cause and this thread.
  FailurePtr add(const std::exception_ptr& cause, const Thread& thread = nullptr,
                 bool is_inherited = false);
  // Marks as raised all that this thread may raise, and gives the first. Null if there is none.
  std::exception_ptr take(OtherThreads others);
  bool has_any() {
    const std::scoped_lock lock(mutex_);
    return !waiting_.empty();
  }

 private:
  std::mutex mutex_;
  std::vector<FailurePtr> waiting_;
};

}  // namespace torch_pjrt::runtime
