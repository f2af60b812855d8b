// Turns the nodes of a graph that will be replayed into one sealed node for each of its programs.
#pragma once

#include "graph/nodes/node.h"
#include "runtime/phase.h"

namespace torch_pjrt::graph {

struct Sealing {
  enum Mode : uint8_t {
    // Cut as eager ops are. Short programs stay unsealed, to fuse with the ops around them.
    kLongPrograms,
    kAllPrograms,
    // One program, but for the cuts that are forced.
    kOneProgram,
  };

  Mode mode;
  runtime::Phase::Kind phase = runtime::Phase::kForward;
  // If an op up to this one has run-time checks, a program ends after it. A failed check then
  // leaves what the later ops overwrite, such as the weights, as it was.
  uint64_t last_backward_op = 0;
};

// Results that nothing else refers to are left inside.
void seal(std::vector<Node>& nodes, const Sealing& sealing);

// Whether the graph's matrix products are so small that its launches would take longer than they.
bool is_bound_by_launches(std::span<const Node> nodes);

}  // namespace torch_pjrt::graph
