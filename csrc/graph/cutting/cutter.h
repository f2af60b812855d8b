// Divides pending nodes into programs, and remembers its answer for each sequence of ops.
#pragma once

#include "graph/cutting/varying_repeats.h"
#include "graph/nodes/node.h"
#include "runtime/phase.h"

namespace torch_pjrt::graph {

class Cutter {
 public:
  // The end of each program, before any forced cuts. A sealed node shares its program only with
  // collectives that it can overlap. If more nodes will follow, the last end may be short of the
  // whole.
  std::vector<size_t> cut(std::span<const Node> nodes, runtime::Phase::Kind phase,
                          bool more_follow);

 private:
  // The same for nodes of which none is sealed.
  const std::vector<size_t>& cut_unsealed(std::span<const Node> nodes, runtime::Phase::Kind phase,
                                          bool more_follow);

  LruCache<std::vector<size_t>> known_;
  VaryingRepeats varying_;
};

// Brings together the nodes that pending values connect. Each parameter's update then fuses into
// one pass over it, and the updates repeat from layer to layer.
void group_by_parameter(std::vector<Node>& nodes);

}  // namespace torch_pjrt::graph
