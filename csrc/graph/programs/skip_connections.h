// XLA:CPU fuses a cheap op into each kernel that reads it, however long the chain behind it. Along
// a model's skip connections, every layer's kernels would then add up all the layers before it, so
// the times to compile and to run would grow with the square of the depth.
#pragma once

#include "graph/nodes/subgraph.h"

namespace torch_pjrt::graph {

// For each result of each fragment of a flat subgraph, whether a barrier should end a chain there.
std::vector<bool> ends_of_skip_chains(const Subgraph& program);

}  // namespace torch_pjrt::graph
