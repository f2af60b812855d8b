// Running totals for the process, as torch.tpu.counters() reports them.
#pragma once

#include <atomic>
#include <cstdint>

namespace torch_pjrt::runtime {

struct Counters {
  std::atomic<int64_t> compiles;
  std::atomic<int64_t> compiled_ops;
  std::atomic<int64_t> cache_loads;
  std::atomic<int64_t> launches;
  std::atomic<int64_t> host_reads;
  std::atomic<int64_t> fallbacks;
  std::atomic<int64_t> forced_copies;
  std::atomic<int64_t> collectives;
  std::atomic<int64_t> fused_collectives;
  std::atomic<int64_t> agreements;
  std::atomic<int64_t> target_compiles;
  std::atomic<int64_t> target_cache_loads;
};

inline Counters counters;

}  // namespace torch_pjrt::runtime
