#include "runtime/in_flight.h"

#include <algorithm>

#include "runtime/waiting.h"

namespace torch_pjrt::runtime {

void InFlight::add(Running running) {
  auto added = std::make_shared<const Running>(std::move(running));
  const std::scoped_lock lock(mutex_);
  running_.push_back(std::move(added));
}

void InFlight::retire(size_t keep) {
  std::unique_lock lock(mutex_);
  const uint64_t goal = retired_ + running_.size() - std::min(keep, running_.size());
  while (retired_ < goal && !stuck_) {
    std::shared_ptr<const Running> awaited = running_.front();
    if (awaited->done.is_ready()) {
      settle(*awaited);
      running_.pop_front();
      ++retired_;
      continue;
    }
    // Launches mostly finish in order, so waiting for the newest saves waking for each.
    const auto end = running_.begin() + static_cast<ptrdiff_t>(goal - retired_);
    if (std::none_of(running_.begin(), end, [](auto& each) { return each->first_collective; }) &&
        !end[-1]->done.is_ready()) {
      awaited = end[-1];
    }
    const std::future<void> ready = awaited->done.readiness();
    lock.unlock();
    // A rank that dies after agreeing leaves the others' chips waiting for ever.
    const GroupCallPtr& call = awaited->first_collective;
    std::exception_ptr late;
    if (!wait_for(ready, call ? std::optional(call->timeout) : std::nullopt)) {
      late = std::make_exception_ptr(
          call->group->explain(*call, "its program did not finish in time"));
    }
    lock.lock();
    if (!stuck_) stuck_ = late;
  }
  if (stuck_) report_(stuck_);
}

void InFlight::settle(const Running& finished) const {
  std::vector<int64_t> flags(2 * finished.checks.size());
  try {
    finished.done.wait();
    finished.flags.download(flags.data(), flags.size() * sizeof(int64_t));
  } catch (const Error& error) {
    return report_(std::make_exception_ptr(finished.explain(error)));
  }
  for (size_t i = 0; i < finished.checks.size(); ++i) {
    if (flags[2 * i] != 0)
      return report_(std::make_exception_ptr(finished.checks[i](flags[(2 * i) + 1])));
  }
}

bool InFlight::is_idle() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(running_, [](auto& each) { return each->done.is_ready(); });
}

void InFlight::check_usable() {
  const std::scoped_lock lock(mutex_);
  if (stuck_) std::rethrow_exception(stuck_);
}

}  // namespace torch_pjrt::runtime
