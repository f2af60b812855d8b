// Nodes without their values, which can be recorded again on other inputs.
#pragma once

#include "graph/recorder.h"

namespace torch_pjrt::graph {

class Replay {
 public:
  // Any other value that the nodes read is kept as a constant. Inputs and results may be null.
  Replay(std::span<const Node> nodes, std::span<const Value* const> inputs,
         std::span<const ValuePtr> results);

  // Returns the results. Each op that draws gets the key that `rekey` makes of its recorded one.
  std::vector<ValuePtr> append_to(Recorder& recorder, std::vector<ValuePtr> inputs,
                                  const Rekey& rekey) const;

  Fragments fragments() const;
  bool has_collectives() const { return has_collectives_; }

 private:
  // Values are numbered: the inputs, and then the others as they were met.
  struct Step {
    FragmentPtr fragment;
    std::vector<int32_t> inputs;
    int32_t first_result;
    std::vector<uint64_t> operands;
    CallSite site;
    bool starts_op;
    runtime::GroupCallPtr collective;
  };

  int32_t value_count_ = 0;
  bool has_collectives_ = false;
  std::vector<std::pair<int32_t, ValuePtr>> constants_;
  std::vector<Step> steps_;
  // Values that one storage held, each with the first that it did.
  std::vector<std::pair<int32_t, int32_t>> overwrites_;
  std::vector<int32_t> results_;  // -1 for a null one.
};

}  // namespace torch_pjrt::graph
