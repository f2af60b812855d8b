// Where a program must end, whatever repeats.
#pragma once

#include "graph/nodes/node.h"

namespace torch_pjrt::graph {

// Visits the nodes of each program: those up to each of `ends`, with the forced cuts added. The
// visitor may empty them.
void for_each_program(std::span<Node> nodes, const std::vector<size_t>& ends,
                      const std::function<void(std::span<Node>)>& visit);

}  // namespace torch_pjrt::graph
