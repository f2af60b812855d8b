// A run of fragments, rewritten for padded sizes.
#pragma once

#include "graph/value.h"
#include "graph/variation.h"

namespace torch_pjrt::graph {

struct PaddedRun {
  // Null if an op cannot take padding, or if padding would waste too much.
  static std::shared_ptr<const PaddedRun> make(const Run& run, const Variation& variation,
                                               const hlo::Dims& numbers);

  Run fragments;
  // Operands that the fragments share: the true sizes, and whatever else varies with them.
  std::vector<hlo::DType> dtypes;
  std::vector<uint64_t> bits;
  std::vector<int32_t> uses;        // Which of them each fragment takes, for each fragment in turn.
  std::vector<PaddingPtr> results;  // Of each fragment in turn; null for one with no padding.
};

using PaddedRunPtr = std::shared_ptr<const PaddedRun>;

}  // namespace torch_pjrt::graph
