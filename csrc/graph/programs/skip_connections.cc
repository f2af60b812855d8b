#include "graph/programs/skip_connections.h"

#include <algorithm>

namespace torch_pjrt::graph {
namespace {

// A layer has two skip connections, so all layers get the same kernels, and one alone no barrier.
constexpr int kPeriod = 2;
constexpr int kShortestChain = 4;

bool ends_kernel(const Fragment& op) {
  const auto size = [](const std::vector<hlo::Type>& types) {
    return types.empty() ? 0 : types[0].numel();
  };
  return op.is_costly || (!op.is_view() && size(op.results) < size(op.inputs));
}

// A value skips if a kernel ends between its op and its last reader.
struct Reading {
  int kernels_after_last = -1;
  int readers = 0;
  int skips_ahead = 0;  // Along the longest chain of cheap ops that starts with a reader.
};

}  // namespace

std::vector<bool> ends_of_skip_chains(const Subgraph& program) {
  size_t result = 0, input = program.inputs.size();
  for (const FragmentPtr& op : program.fragments) result += op->results.size();
  std::vector<Reading> values(result);
  std::vector<bool> ends(result);
  int kernels_after = 0;
  for (size_t n = program.fragments.size(); n-- > 0;) {
    const Fragment& op = *program.fragments[n];
    int skips = 0;
    for (size_t i = 0; i < op.results.size() && !op.is_costly; ++i) {
      const Reading& value = values[result - 1 - i];
      const bool is_skip = value.readers > 1 && value.kernels_after_last < kernels_after;
      const int own = value.skips_ahead + (is_skip ? 1 : 0);
      ends[result - 1 - i] = is_skip && own >= kShortestChain && own % kPeriod == 0;
      skips = std::max(skips, own);
    }
    result -= op.results.size();
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const int32_t source = program.inputs[--input];
      if (source < 0) continue;
      Reading& value = values[source];
      if (value.readers++ == 0) value.kernels_after_last = kernels_after;
      if (!ends_kernel(op)) value.skips_ahead = std::max(value.skips_ahead, skips);
    }
    if (ends_kernel(op)) ++kernels_after;
  }
  return ends;
}

}  // namespace torch_pjrt::graph
