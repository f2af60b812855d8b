#include "graph/subgraphs/sealing.h"

#include <algorithm>

#include "graph/cutting/cutter.h"
#include "graph/cutting/forced_cuts.h"
#include "graph/cutting/unused_work.h"
#include "graph/nodes/wiring.h"

namespace torch_pjrt::graph {
namespace {

// Below these, appending the nodes again costs less than the launches that sealing would add.
constexpr size_t kShortestGraph = 128;
constexpr size_t kShortestProgram = 32;

Node sealed_node(std::span<Node> nodes) {
  const Wiring wiring(nodes);
  CallSite last = kUnknownSite;
  Subgraph subgraph{{}, wiring.inputs, {}, sites_of(nodes, last)};
  // Its results are always kept, so that its program does not depend on which of them are used.
  Node sealed{.op_number = nodes.back().op_number, .is_discarded = true};
  for (const Node& node : nodes) {
    subgraph.fragments.push_back(node.fragment);
    std::ranges::copy(node.operands, std::back_inserter(sealed.operands));
    if (!node.fragment->checks.empty()) sealed.thread = node.thread;
    sealed.profiled_op = node.profiled_op;
  }
  for (const ValuePtr* value : wiring.parameters) sealed.values.push_back(*value);
  for (const ValuePtr* value : wiring.kept) {
    sealed.values.push_back(*value);
    subgraph.outputs.push_back((*value)->index);
  }
  sealed.fragment = sealed_fragment(std::move(subgraph));
  std::ranges::fill(nodes, Node());
  return sealed;
}

std::vector<size_t> program_ends(std::span<const Node> nodes, const Sealing& sealing) {
  if (sealing.mode != Sealing::kOneProgram) return Cutter().cut(nodes, sealing.phase, false);
  const auto rest = std::ranges::find_if(
      nodes, [&](const Node& node) { return node.op_number > sealing.last_backward_op; });
  const auto is_checked = [](const Node& node) { return !node.fragment->checks.empty(); };
  if (rest == nodes.end() || std::none_of(nodes.begin(), rest, is_checked)) return {nodes.size()};
  return {static_cast<size_t>(rest - nodes.begin()), nodes.size()};
}

}  // namespace

void seal(std::vector<Node>& nodes, const Sealing& sealing) {
  const bool leaves_short = sealing.mode == Sealing::kLongPrograms;
  if (leaves_short && nodes.size() < kShortestGraph) return;
  drop_or_mark_unused(nodes);
  if (nodes.empty()) return;
  if (sealing.phase == runtime::Phase::kOptimizer) group_by_parameter(nodes);

  std::vector<Node> sealed;
  for_each_program(nodes, program_ends(nodes, sealing), [&](std::span<Node> program) {
    // A collective needs a node of its own, to hold its number in the group.
    const bool has_collective =
        std::ranges::any_of(program, [](const Node& node) { return node.collective != nullptr; });
    if (has_collective || (leaves_short && program.size() < kShortestProgram)) {
      std::ranges::move(program, std::back_inserter(sealed));
    } else {
      sealed.push_back(sealed_node(program));
    }
  });
  nodes = std::move(sealed);
}

bool is_bound_by_launches(std::span<const Node> nodes) {
  int64_t products = 0, bytes = 0;
  for (const Node& node : nodes) {
    if (!node.fragment->is_costly || !node.fragment->updates.empty()) continue;
    ++products;
    for (const ValuePtr& output : node.outputs()) bytes += output->bytes;
  }
  return nodes.size() >= kShortestGraph && bytes < products * kLaunchBytes;
}

}  // namespace torch_pjrt::graph
