// Finds loops that are not the same each time: those whose number of iterations changes, and those
// whose iterations each have sizes of their own, such as experts or the tokens of an unread loop.
// Cut at each iteration, they need a few programs. Uncut, they need one for each combination.
#pragma once

#include <span>

#include "base/lru_cache.h"
#include "graph/cutting/repeats.h"
#include "graph/nodes/fragment.h"

namespace torch_pjrt::graph {

// One call of an op, with the reads and writes of its views.
struct OpSummary {
  uint64_t id = 0;
  uint64_t skeleton = 0;
  uint64_t name = 0;                   // Unlike the skeleton, it stays the same at a size of 1.
  const Fragment* fragment = nullptr;  // The op's own, or for a copy the last.
};

class VaryingRepeats {
 public:
  // In order, and apart from one another. It learns from each call.
  std::vector<Repeats> find(std::span<const OpSummary> ops);

 private:
  struct SizesSeen {
    hlo::Dims sizes;  // In the last run; sorted.
    bool varies = false;
  };
  struct CountsSeen {
    std::vector<int> counts;
    uint64_t last_call = 0;
  };

  bool sizes_vary(std::span<const OpSummary> ops, const Key& ids, const Repeats& run);
  bool count_varies(std::span<const OpSummary> ops, const Repeats& run);

  uint64_t calls_ = 0;
  LruCacheByHash<SizesSeen> sizes_;
  LruCacheByHash<CountsSeen> counts_;
};

}  // namespace torch_pjrt::graph
