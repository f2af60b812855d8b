// Lets a dry run read values. It remembers how each small value is made, and computes only what a
// read needs. A small value that comes from a large one is a placeholder: 1 for floats, else 0.
#pragma once

#include <deque>

#include "graph/nodes/reader.h"
#include "graph/recorder.h"
#include "runtime/launch/device.h"

namespace torch_pjrt::graph {

// It is used under the lock of the recorder that it serves.
class SmallValues final : public ValueListener, public Reader {
 public:
  SmallValues(const runtime::Platform& platform, runtime::Compiler& compiler, int index,
              int64_t max_bytes)
      : max_bytes_(max_bytes), device_(platform, compiler, index), recorder_(device_, true) {}

  void uploaded(Value& value, const hlo::Type& type) override;
  void launching(std::span<const Node> nodes, std::span<const ValuePtr* const> kept) override;
  bool is_placeholder(const Value& value) const override {
    return value.small_value_index < 0 || results_[value.small_value_index].is_placeholder;
  }
  // A large value reads as zeros.
  void download(const Value& value, void* destination,
                const std::function<void()>& unlock) override;

 private:
  using Indices = std::vector<int64_t>;  // Among `results_`; -1 for a large value.

  struct Step {
    FragmentPtr fragment;
    Indices inputs;
    std::vector<uint64_t> operands;
    size_t first_result;
  };
  struct Result {
    size_t step;
    bool is_placeholder;
    bool is_kept = false;
    ValuePtr real = nullptr;
  };

  bool is_small(int64_t bytes) const { return bytes <= max_bytes_; }
  // The same value on `device_`.
  ValuePtr compute(const Value& value);
  Indices add_subgraph(const Subgraph& subgraph, const Indices& parameters,
                       std::span<const uint64_t> operands);
  Indices add_op(const FragmentPtr& fragment, const Indices& inputs,
                 std::span<const uint64_t> operands, const runtime::GroupCall* collective);
  Indices add(Step step, bool is_placeholder);

  const int64_t max_bytes_;
  runtime::Device device_;
  Recorder recorder_;
  std::deque<Step> steps_;
  std::deque<Result> results_;
  std::unordered_map<uint64_t, FragmentPtr> fragments_;
};

}  // namespace torch_pjrt::graph
