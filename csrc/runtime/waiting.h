// Waits that the user can interrupt.
#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <optional>

namespace torch_pjrt::runtime {

// Throws if this thread was interrupted. It may take Python's lock, so no other may be held.
inline std::atomic<void (*)()> check_interrupt{[] {}};

constexpr std::chrono::milliseconds kInterruptPeriod{100};

// False if it was not ready in time.
template <class Future>
bool wait_for(const Future& future, std::optional<std::chrono::milliseconds> timeout = {}) {
  const auto start = std::chrono::steady_clock::now();
  while (future.wait_for(kInterruptPeriod) != std::future_status::ready) {
    if (timeout && std::chrono::steady_clock::now() - start > *timeout) return false;
    check_interrupt.load()();
  }
  return true;
}

}  // namespace torch_pjrt::runtime
