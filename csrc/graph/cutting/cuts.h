// Where to cut pending ops into programs. Cutting at repeats lets every layer of a model share
// one program, so compile time does not grow with depth. The cuts depend only on the ops' hashes.
#pragma once

#include "graph/cutting/repeats.h"

namespace torch_pjrt::graph {

// Work is started at this many pending ops even if nothing waits for it.
constexpr int kMaxPendingOps = 2048;

// Whether the cut between repeats should come just before or just after an op. The strongest
// preference in a repeat wins.
struct CutPreference {
  int strength = 0;
  bool is_after = false;
};

// The end of each program. If more ops will follow, the last end is short of the whole, and what
// remains is fewer than three of the longest repeats. The `varying` repeats are cut as they are
// given, and equal ones are looked for between them.
std::vector<int> find_cuts(const Key& hashes, const std::vector<CutPreference>& preferences,
                           const std::vector<Repeats>& varying, bool more_follow);

}  // namespace torch_pjrt::graph
