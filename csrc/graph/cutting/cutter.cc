#include "graph/cutting/cutter.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/cutting/cuts.h"

namespace torch_pjrt::graph {
namespace {

constexpr size_t kMaxKnownCuts = 1024;

// A collective should share a program with work that it can overlap: a gather with what comes
// before it, and a reduction with what comes after. One of several operands is for a layer's
// weights, on which the layer's other collectives do not depend.
CutPreference cut_preference_of(const Node& node) {
  if (!node.collective) return {};
  const hlo::Collective::Kind kind = node.collective->collective.kind;
  const int of_weights = node.inputs().size() > 1 ? 3 : 0;
  if (kind == hlo::Collective::kAllGather) return {of_weights + 2, true};
  return {of_weights + (kind == hlo::Collective::kReduceScatter ? 3 : 1), false};
}

// For nodes that only prepare and run collectives, as between two compiled layers.
CutPreference cut_preference_of(std::span<const Node> nodes) {
  CutPreference strongest;
  for (const Node& node : nodes) {
    if (node.fragment->is_costly && !node.collective) return {};
    strongest = std::ranges::max(strongest, cut_preference_of(node), {}, &CutPreference::strength);
  }
  return strongest;
}

bool starts_op(std::span<const Node> nodes, size_t i) {
  return i == 0 || nodes[i].op_number != nodes[i - 1].op_number;
}

void add_to_summary(OpSummary& op, const Fragment& fragment) {
  op.id = hash_combine(op.id, fragment.id);
  op.skeleton = hash_combine(op.skeleton, fragment.codes[0]->skeleton.hash);
  if (op.fragment != nullptr && !op.fragment->is_view()) return;
  op.fragment = &fragment;
  op.name = fragment.is_view() ? 1 : hash_bytes(fragment.op);
}

// For each op, how many values made before it are read by it or by a later one.
std::vector<int> count_crossings(std::span<const Node> nodes) {
  const uint64_t pass = new_pass();
  std::vector<int> changes{0};
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (starts_op(nodes, i)) changes.push_back(0);
    const auto next = static_cast<int32_t>(changes.size() - 1);
    // `index` is the first op that a value is not yet known to reach.
    for (const ValuePtr& input : nodes[i].inputs()) {
      if (input->pass != pass) continue;
      ++changes[std::exchange(input->index, next)];
      --changes[next];
    }
    for (const ValuePtr& output : nodes[i].outputs()) {
      output->pass = pass;
      output->index = next;
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

// A run may begin anywhere in the loop's first iteration. The loop's own start is taken to be where
// the fewest values pass from one repeat to the next.
void shift_to_narrowest(Repeats& repeats, const std::vector<int>& crossings) {
  const auto second = crossings.begin() + repeats.start + repeats.period;
  const auto shift = static_cast<int>(std::min_element(second, second + repeats.period) - second);
  repeats.start += shift;
  if (shift > 0) --repeats.count;
}

}  // namespace

std::vector<size_t> Cutter::cut(std::span<const Node> nodes, runtime::Phase::Kind phase,
                                bool more_follow) {
  std::vector<size_t> ends;
  for (size_t begin = 0, end = 0; begin < nodes.size(); begin = end) {
    while (end < nodes.size() && !nodes[end].fragment->is_sealed()) ++end;
    if (end == begin) {
      ends.push_back(++end);
      continue;
    }
    const bool is_open = more_follow && end == nodes.size();
    const std::span<const Node> unsealed = nodes.subspan(begin, end - begin);
    const bool has_neighbour = unsealed.size() < nodes.size();
    const CutPreference side = has_neighbour ? cut_preference_of(unsealed) : CutPreference();
    if (side.strength > 0 && side.is_after && begin > 0) {
      ends.back() = end;
    } else if (side.strength == 0 || end == nodes.size()) {
      for (const size_t cut : cut_unsealed(unsealed, phase, is_open)) ends.push_back(begin + cut);
    }
  }
  return ends;
}

const std::vector<size_t>& Cutter::cut_unsealed(std::span<const Node> nodes,
                                                runtime::Phase::Kind phase, bool more_follow) {
  const bool is_optimizer = phase == runtime::Phase::kOptimizer;
  Key key{(more_follow ? 1U : 0U) | (is_optimizer ? 2U : 0U)};
  key.reserve(nodes.size() + 1);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (starts_op(nodes, i)) key.push_back(0);
    key.back() = hash_combine(key.back(), nodes[i].fragment->id);
  }
  if (const std::vector<size_t>* known = known_.find(key)) return *known;

  std::vector<OpSummary> ops;
  std::vector<CutPreference> preferences;
  std::vector<size_t> starts;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (starts_op(nodes, i)) {
      starts.push_back(i);
      ops.emplace_back();
      preferences.emplace_back();
    }
    add_to_summary(ops.back(), *nodes[i].fragment);
    preferences.back() = cut_preference_of(nodes[i]);
  }
  starts.push_back(nodes.size());
  // An optimizer's parameters each have sizes of their own, but those stay as they are.
  std::vector<Repeats> varying = is_optimizer ? std::vector<Repeats>() : varying_.find(ops);
  if (!varying.empty()) {
    const std::vector<int> crossings = count_crossings(nodes);
    for (Repeats& repeats : varying) shift_to_narrowest(repeats, crossings);
  }
  std::vector<size_t> ends;
  for (const int op : find_cuts({key.begin() + 1, key.end()}, preferences, varying, more_follow)) {
    ends.push_back(starts[op]);
  }
  return known_.insert(std::move(key), kMaxKnownCuts) = std::move(ends);
}

void group_by_parameter(std::vector<Node>& nodes) {
  std::vector<int32_t> leader(nodes.size());
  std::iota(leader.begin(), leader.end(), 0);
  const auto find = [&](int32_t i) {
    while (leader[i] != i) i = leader[i] = leader[leader[i]];
    return i;
  };
  const auto unite = [&](int32_t a, int32_t b) {
    a = find(a);
    b = find(b);
    leader[std::max(a, b)] = std::min(a, b);
  };

  const uint64_t pass = new_pass();
  std::vector<int32_t> order(leader);
  for (int32_t i : order) {
    if (!starts_op(nodes, i)) unite(i, i - 1);
    for (const ValuePtr& input : nodes[i].inputs()) {
      if (input->pass == pass) unite(i, input->index);
    }
    for (const ValuePtr& output : nodes[i].outputs()) {
      output->pass = pass;
      output->index = i;
    }
  }
  for (int32_t i : order) leader[i] = find(i);
  std::ranges::stable_sort(order, {}, [&](int32_t i) { return leader[i]; });

  std::vector<Node> grouped;
  grouped.reserve(nodes.capacity());
  for (int32_t i : order) grouped.push_back(std::move(nodes[i]));
  nodes = std::move(grouped);
}

}  // namespace torch_pjrt::graph
