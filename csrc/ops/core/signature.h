// Runs a lowering once for each signature, and makes a repeat a lookup.
#pragma once

#include <mutex>
#include <unordered_map>

#include "base/key.h"
#include "base/lru_cache.h"
#include "graph/nodes/fragment.h"
#include "ops/core/registry.h"

namespace torch_pjrt::ops {

// A tensor's dtype, sizes and strides.
struct Layout {
  Type type;
  Dims strides;
};
using LayoutPtr = std::shared_ptr<const Layout>;

// A call's first two numbers are for its generator.
constexpr int kSeedNumber = 0;
constexpr int kOffsetNumber = 1;

// What to record for a call.
struct Lowered {
  struct Output {
    LayoutPtr layout;  // Null for an undefined tensor or a number.
    int result = -1;   // Among the fragment's; -1 for an empty tensor.
    int tensor = -1;   // For a write, among the call's tensors.
    std::optional<int64_t> integer = {};
  };

  std::vector<uint64_t> operand_bits(Numbers numbers) const;

  graph::FragmentPtr fragment;  // Null if there is nothing to compute.
  std::vector<int> inputs;      // Among the call's tensors.
  int transposed_input = -1;    // One of those, a matrix, that the fragment takes transposed.
  std::vector<Formula> operands;
  std::vector<Output> results;
  std::vector<Output> writes;
  // The one result is a count to read back, after which the call is looked up again.
  bool is_probe = false;
  std::optional<std::string> unsupported;
};
using LoweredPtr = std::shared_ptr<const Lowered>;

// What lowerings may ask about the process.
struct Environment {
  runtime::PlatformKind platform = runtime::PlatformKind::kOther;
  std::vector<runtime::PlatformKind> targets;  // Each op is lowered for these too.
  DType (*default_dtype)() = nullptr;
  Precision (*float32_precision)() = nullptr;
};

// A key covers an op and its arguments, but not the values of its numbers. Each key has a decision
// tree, made of the tests that the lowering applied to those values.
class Signatures {
 public:
  using Question = std::function<uint64_t(Numbers)>;
  struct Step {
    Question question;
    LoweredPtr probe;
    uint64_t answer = 0;
  };

  explicit Signatures(Environment environment) : environment_(std::move(environment)) {}

  // `reads` are the counts read back so far for this call. Null on a miss.
  LoweredPtr find(const Key& key, Numbers numbers, std::span<const int64_t> reads = {});
  LoweredPtr lower(const Key& key, const Lowering& lowering, const Call& call, Numbers numbers,
                   std::span<const int64_t> reads = {});
  const Environment& environment() const { return environment_; }

  // A hash of the settings of the process that lowerings may ask about.
  uint64_t global_state() const {
    return hash_combine(static_cast<uint64_t>(environment_.default_dtype()) << 8,
                        static_cast<uint64_t>(environment_.float32_precision()));
  }

 private:
  struct Branch {
    Question question;
    LoweredPtr lowered;
    std::unordered_map<uint64_t, std::unique_ptr<Branch>> next;
  };

  const Environment environment_;
  std::mutex mutex_;
  LruCache<Branch> trees_;
};

}  // namespace torch_pjrt::ops
