// A sequence of fragments, rewritten for padded sizes.
#pragma once

#include "base/lru_cache.h"
#include "graph/nodes/value.h"
#include "graph/padding/variation.h"

namespace torch_pjrt::graph {

// By the hash of their text. All the sizes of a bucket then share one copy.
using PaddedCodes = LruCacheByHash<CodePtr>;

struct PaddedFragments {
  // `variation` is of the sequence's leaves, and `sizes` has one for each of its symbols. Null if
  // an op cannot take padding.
  static std::shared_ptr<const PaddedFragments> make(const Fragments& sequence,
                                                     const Variation& variation,
                                                     const hlo::Dims& numbers,
                                                     const hlo::Dims& sizes, PaddedCodes& known);

  Fragments fragments;
  // Operands that the fragments share: the true sizes, and whatever else varies with them.
  std::vector<hlo::DType> dtypes;
  std::vector<uint64_t> bits;
  std::vector<int32_t> uses;        // Which of them each fragment takes, for each fragment in turn.
  std::vector<PaddingPtr> results;  // Of each fragment in turn; null for one with no padding.
};

using PaddedFragmentsPtr = std::shared_ptr<const PaddedFragments>;

// Whether padding to these sizes wastes no more than such buckets may.
bool is_affordable(const Fragments& leaves, const Variation& variation, const hlo::Dims& sizes,
                   Buckets buckets = Buckets::kTight);

// A size for each symbol, in the widest buckets that waste little. Null if all waste too much.
std::optional<hlo::Dims> affordable_sizes(const Fragments& leaves, const Variation& variation,
                                          const hlo::Dims& numbers);

}  // namespace torch_pjrt::graph
