#include "graph/cutting/forced_cuts.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/key.h"

namespace torch_pjrt::graph {
namespace {

// A program holds all its results at once, where eager code would free each that it discards.
constexpr int64_t kMaxDiscardedBytes = int64_t{64} << 20;

// Two nodes that must not share a program, and the place to cut between them.
struct Conflict {
  size_t first;
  size_t second;
  size_t cut;
};

size_t start_of_op(std::span<const Node> nodes, size_t i) {
  while (i > 0 && nodes[i - 1].op_number == nodes[i].op_number) --i;
  return i;
}

size_t end_of_op(std::span<const Node> nodes, size_t i) {
  while (i + 1 < nodes.size() && nodes[i + 1].op_number == nodes[i].op_number) ++i;
  return i + 1;
}

// The groups of a program must form a mesh, and a collective through the host is no program.
void add_groups(std::span<const Node> nodes, std::vector<Conflict>& conflicts) {
  std::vector<std::pair<const runtime::Group*, size_t>> groups;  // Each with its last node.
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i].collective) continue;
    const runtime::Group* group = nodes[i].collective->group.get();
    if (group->replicas().devices.empty()) {
      if (i > 0) conflicts.push_back({i - 1, i, i});
      if (i + 1 < nodes.size()) conflicts.push_back({i, i + 1, i + 1});
      continue;
    }
    // Those that came before this group's last node were compared with it then.
    const auto own = std::ranges::find(groups, group, [](auto& each) { return each.first; });
    for (const auto& [other, last] : groups) {
      const bool is_compared = own != groups.end() && last <= own->second;
      if (!is_compared && !form_mesh(other->replicas(), group->replicas())) {
        conflicts.push_back({last, i, i});
      }
    }
    (own == groups.end() ? groups.emplace_back() : *own) = {group, i};
  }
}

// No rank may be sent what came from a bad index, so a collective comes after the program whose
// check its operand depends on.
void add_collectives(std::span<const Node> nodes, std::vector<Conflict>& conflicts) {
  if (std::ranges::none_of(nodes, [](const Node& node) { return node.collective != nullptr; })) {
    return;
  }
  // In this pass, `index` is the last node with checks that a value depends on.
  const uint64_t pass = new_pass();
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    int32_t checked = node.fragment->checks.empty() ? -1 : static_cast<int32_t>(i);
    for (const ValuePtr& input : node.inputs()) {
      if (input->pass == pass) checked = std::max(checked, input->index);
    }
    for (const ValuePtr& output : node.outputs()) {
      output->pass = pass;
      output->index = checked;
    }
    if (node.collective && checked >= 0) conflicts.push_back({static_cast<size_t>(checked), i, i});
  }
}

// XLA computes equal ops of one program once, so a loop that times some work would measure one
// iteration. Cheap ops that others read may still merge: models repeat their casts and views.
void add_repeats(std::span<const Node> nodes, std::vector<Conflict>& conflicts) {
  const uint64_t pass = new_pass();
  std::vector<int64_t> bytes_before{0};
  bytes_before.reserve(nodes.size() + 1);
  for (const Node& node : nodes) {
    uint64_t hash = node.fragment->id;
    for (const uint64_t operand : node.operands) hash = hash_combine(hash, operand);
    for (const ValuePtr& input : node.inputs()) {
      const bool is_made_here = input->pass == pass;
      hash = hash_combine(hash, is_made_here ? input->hash : std::bit_cast<uintptr_t>(input.get()));
      ++input->uses;
    }
    for (const ValuePtr& output : node.outputs()) {
      output->pass = pass;
      output->hash = hash++;
      output->uses = 0;
    }
    bytes_before.push_back(bytes_before.back() + node.bytes());
  }

  const auto is_read = [&](size_t i) {
    return std::ranges::any_of(nodes[i].outputs(), [](const ValuePtr& x) { return x->uses > 0; });
  };
  std::vector<std::pair<uint64_t, size_t>> candidates;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    if (node.collective || node.inputs().empty() || node.outputs().empty()) continue;
    if (node.fragment->is_costly || !is_read(i))
      candidates.emplace_back(node.outputs()[0]->hash, i);
  }
  std::ranges::sort(candidates);
  for (size_t n = 1; n < candidates.size(); ++n) {
    if (candidates[n - 1].first != candidates[n].first) continue;
    const size_t first = candidates[n - 1].second, second = candidates[n].second;
    if (bytes_before[second] - bytes_before[first] < kLaunchBytes) continue;
    const size_t cut = is_read(first) ? start_of_op(nodes, second) : end_of_op(nodes, first);
    if (first < cut && cut <= second) conflicts.push_back({first, second, cut});
  }
}

void add_discards(std::span<const Node> nodes, std::vector<Conflict>& conflicts) {
  int64_t bytes = 0;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i].is_discarded || nodes[i].fragment->is_sealed()) continue;
    for (const ValuePtr& output : nodes[i].outputs()) bytes += output->bytes;
    if (bytes < kMaxDiscardedBytes) continue;
    bytes = 0;
    if (const size_t end = end_of_op(nodes, i); end < nodes.size()) {
      conflicts.push_back({i, end, end});
    }
  }
}

// The last op before `writer` that reads `old`, but whose results the writer does not wait for.
std::optional<size_t> unordered_reader(std::span<const Node> nodes, size_t writer,
                                       const ValuePtr& old) {
  const uint64_t awaited = new_pass();
  const auto is_awaited = [&](const ValuePtr& value) { return value->pass == awaited; };
  for (size_t i = writer + 1; i-- > 0;) {
    const Node& node = nodes[i];
    if (node.op_number == nodes[writer].op_number ||
        std::ranges::any_of(node.outputs(), is_awaited)) {
      for (const ValuePtr& input : node.inputs()) input->pass = awaited;
    } else if (std::ranges::count(node.inputs(), old) > 0) {
      return i;
    }
  }
  return std::nullopt;
}

// XLA copies an array before it updates a part, unless all that read the old values must run first.
void add_updates(std::span<const Node> nodes, std::vector<Conflict>& conflicts) {
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const PartialUpdate& update : nodes[i].fragment->updates) {
      const ValuePtr& old = nodes[i].inputs()[update.input];
      if (old->storage_id == 0 || old.use_count() == 1) continue;
      if (const std::optional<size_t> reader = unordered_reader(nodes, i, old)) {
        conflicts.push_back({*reader, i, start_of_op(nodes, i)});
      }
    }
  }
}

// The end of each program, the last being the number of nodes.
std::vector<size_t> forced_cuts(std::span<const Node> nodes) {
  if (nodes.size() == 1) return {1};
  std::vector<Conflict> conflicts;
  add_updates(nodes, conflicts);
  add_groups(nodes, conflicts);
  add_collectives(nodes, conflicts);
  add_repeats(nodes, conflicts);
  add_discards(nodes, conflicts);
  std::ranges::stable_sort(conflicts, {}, &Conflict::second);
  std::vector<size_t> ends;
  for (const Conflict& conflict : conflicts) {
    if (ends.empty() || ends.back() <= conflict.first) ends.push_back(conflict.cut);
  }
  ends.push_back(nodes.size());
  return ends;
}

}  // namespace

void for_each_program(std::span<Node> nodes, const std::vector<size_t>& ends,
                      const std::function<void(std::span<Node>)>& visit) {
  size_t done = 0;
  for (const size_t end : ends) {
    const size_t begin = done;
    for (const size_t cut : forced_cuts(nodes.subspan(begin, end - begin))) {
      visit(nodes.subspan(done, begin + cut - done));
      done = begin + cut;
    }
  }
}

}  // namespace torch_pjrt::graph
