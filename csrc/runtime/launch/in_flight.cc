#include "runtime/launch/in_flight.h"

#include <algorithm>

#include "runtime/waiting.h"

namespace torch_pjrt::runtime {
namespace {

// Marks the outputs that depend on a failed input or check.
void propagate_failures(const InFlight::Running& running, const Dataflow::CheckResult& check = {}) {
  const auto has_failed = [](const OutcomePtr& input) { return input->failure() != nullptr; };
  if (!check && std::ranges::none_of(running.inputs, has_failed)) return;
  std::vector<FailurePtr> inputs;
  inputs.reserve(running.inputs.size());
  for (const OutcomePtr& input : running.inputs) inputs.push_back(input->failure());
  const std::vector<FailurePtr> outputs = running.dataflow->propagate(inputs, check);
  for (size_t i = 0; i < outputs.size(); ++i) running.outputs[i]->fail(outputs[i]);
}

bool is_checked(const std::shared_ptr<const InFlight::Running>& running) {
  return !running->checks.empty();
}

}  // namespace

void InFlight::add(Running running) {
  auto added = std::make_shared<const Running>(std::move(running));
  const std::scoped_lock lock(mutex_);
  propagate_failures(*added);  // Another thread may have found one since the launch began.
  running_.push_back(std::move(added));
}

void InFlight::retire(size_t keep) {
  std::unique_lock lock(mutex_);
  retire_until(retired_ + running_.size() - std::min(keep, running_.size()), lock);
}

void InFlight::retire_through(uint64_t number) {
  std::unique_lock lock(mutex_);
  const auto is_awaited = [&](const auto& each) { return each->number <= number; };
  retire_until(retired_ + std::ranges::count_if(running_, is_awaited), lock);
}

void InFlight::retire_until(uint64_t goal, std::unique_lock<std::mutex>& lock) {
  while (retired_ < goal && !stuck_) {
    std::shared_ptr<const Running> awaited = running_.front();
    if (awaited->done.is_ready()) {
      running_.pop_front();
      ++retired_;
      if (collect_errors(*awaited)) {
        for (const auto& later : running_) propagate_failures(*later);
      }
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
  if (stuck_) unraised_.add(stuck_);
}

void InFlight::await_checks() {
  std::unique_lock lock(mutex_);
  const auto newest = std::find_if(running_.rbegin(), running_.rend(), is_checked);
  if (newest == running_.rend()) return;
  retire_until(retired_ + (running_.rend() - newest), lock);
}

bool InFlight::has_checks() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(running_, is_checked);
}

bool InFlight::collect_errors(const Running& finished) {
  std::vector<int64_t> flags(2 * finished.checks.size());
  try {
    finished.done.wait();
    finished.flags.download(flags.data(), flags.size() * sizeof(int64_t));
  } catch (const Error& error) {
    const FailurePtr failure = unraised_.add(std::make_exception_ptr(finished.explain(error)));
    for (const OutcomePtr& output : finished.outputs) output->fail(failure);
    return true;
  }
  bool has_failed = false;
  for (size_t i = 0; i < flags.size(); i += 2) has_failed = has_failed || flags[i] != 0;
  if (!has_failed) return false;
  propagate_failures(finished, [&](size_t i) -> FailurePtr {
    if (flags[2 * i] == 0) return nullptr;
    const PendingCheck& check = finished.checks[i];
    return unraised_.add(std::make_exception_ptr(check.error(flags[(2 * i) + 1])), check.thread);
  });
  return true;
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
