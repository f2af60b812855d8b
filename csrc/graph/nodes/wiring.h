// Which values consecutive nodes take from outside, which they give, and whose buffers those reuse.
#pragma once

#include "graph/nodes/node.h"
#include "graph/nodes/subgraph.h"

namespace torch_pjrt::graph {

// It numbers values as a Subgraph does, with parameters in the order of first use, and leaves each
// one's number in its `index`. It points into the nodes.
struct Wiring {
  explicit Wiring(std::span<const Node> nodes);

  std::vector<const ValuePtr*> parameters;
  std::vector<int32_t> inputs;
  std::vector<const ValuePtr*> kept;
  std::vector<Value*> donors;  // For each of `kept`; may be null.
};

// Views and plain copies have no line of their own, and take their op's or else `last`, which
// follows the lines that are met.
std::vector<CallSite> sites_of(std::span<const Node> nodes, CallSite& last);

}  // namespace torch_pjrt::graph
