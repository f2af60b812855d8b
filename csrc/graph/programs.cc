#include "graph/programs.h"

#include <algorithm>

#include "graph/program_text.h"

namespace torch_pjrt::graph {
namespace {

constexpr size_t kMostPrograms = 2048;

runtime::CheckFailure check_failure(const Node& node, size_t index) {
  return [fragment = node.fragment, index, site = node.site](int64_t culprit) {
    const Check& check = fragment->checks[index];
    std::string message = check.message;
    if (const size_t hole = message.find("{}"); hole != std::string::npos) {
      message.replace(hole, 2, std::to_string(culprit));
    }
    return Error(check.kind,
                 str(fragment->op, ": ", message, " (called at ", site_name(site), ")"));
  };
}

}  // namespace

// Numbered as in ProgramText.
struct Programs::Wiring {
  explicit Wiring(std::span<const Node> nodes) {
    const uint64_t pass = new_pass();
    std::vector<const ValuePtr*> results;
    const auto number = [&](const ValuePtr& value, int32_t index) {
      value->pass = pass;
      value->index = index;
      value->uses = 0;
    };
    for (const Node& node : nodes) {
      for (const ValuePtr& input : node.inputs()) {
        if (input->pass != pass) {
          number(input, ~static_cast<int32_t>(parameters.size()));
          parameters.push_back(&input);
        }
        ++input->uses;
        inputs.push_back(input->index);
      }
      for (const ValuePtr& output : node.outputs()) {
        number(output, static_cast<int32_t>(results.size()));
        ++output->uses;
        results.push_back(&output);
      }
    }

    // Any reference beyond these nodes' own is a storage's or a later node's.
    const auto is_shared = [](const ValuePtr& value) { return value.use_count() > value->uses; };
    std::vector<Value*> spare;
    for (const ValuePtr* parameter : parameters) {
      if ((*parameter)->lineage != 0 && !is_shared(*parameter)) spare.push_back(parameter->get());
    }
    std::ranges::stable_sort(spare, {}, &Value::lineage);
    for (const ValuePtr* result : results) {
      if (!is_shared(*result)) continue;
      kept.push_back(result->get());
      donors.push_back(take_donor(spare, **result));
    }
  }

  static Value* take_donor(std::vector<Value*>& spare, const Value& heir) {
    const auto donor = std::ranges::lower_bound(spare, heir.lineage, {}, &Value::lineage);
    if (donor == spare.end() || (*donor)->lineage != heir.lineage ||
        (*donor)->type_hash != heir.type_hash) {
      return nullptr;
    }
    Value* taken = *donor;
    spare.erase(donor);
    return taken;
  }

  std::vector<const ValuePtr*> parameters;
  std::vector<int32_t> inputs;
  std::vector<Value*> kept;
  std::vector<Value*> donors;  // For each of `kept`; may be null.
};

void Programs::launch(std::span<Node> nodes) {
  const Wiring wiring(nodes);
  runtime::Launch launch;
  for (const Node& node : nodes) {
    const Fragment& fragment = *node.fragment;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      pack_operand(fragment.operands[i], node.operands[i], launch.words, launch.doubles);
    }
    for (size_t i = 0; i < fragment.checks.size(); ++i) {
      launch.checks.push_back(check_failure(node, i));
    }
  }

  if (!wiring.kept.empty() || !launch.checks.empty()) {
    launch.program = find_or_compile(nodes, wiring);
    launch.inputs.reserve(wiring.parameters.size() + 2);
    for (const ValuePtr* parameter : wiring.parameters) launch.inputs.push_back((*parameter)->cell);
    runtime::MemoryMeter& memory = launcher_.memory();
    launch.outputs.reserve(wiring.kept.size());
    for (size_t i = 0; i < wiring.kept.size(); ++i) {
      if (wiring.donors[i] != nullptr) wiring.donors[i]->uncount();
      launch.outputs.push_back(std::make_shared<runtime::Cell>());
      wiring.kept[i]->make_real(launch.outputs.back(), memory);
    }
    launch.live_bytes = memory.stats().bytes.current;
    launcher_.launch(std::move(launch));
  }
  for (Node& node : nodes) node = {};
}

runtime::Program Programs::find_or_compile(std::span<const Node> nodes, const Wiring& wiring) {
  const auto donor_index = [&](size_t i) { return wiring.donors[i] ? wiring.donors[i]->index : 0; };
  Key key;
  key.reserve(1 + nodes.size() + wiring.inputs.size() + (2 * wiring.kept.size()));
  key.push_back(nodes.size());
  for (const Node& node : nodes) key.push_back(node.fragment->id);
  key.insert(key.end(), wiring.inputs.begin(), wiring.inputs.end());
  for (size_t i = 0; i < wiring.kept.size(); ++i) {
    key.push_back(wiring.kept[i]->index);
    key.push_back(donor_index(i));
  }

  const auto [entry, is_new] = entries_.try_emplace(std::move(key));
  if (!is_new) {
    ages_.splice(ages_.begin(), ages_, entry->second.age);
    return entry->second.program;
  }

  auto source = std::make_shared<ProgramText>();
  for (const Node& node : nodes) source->fragments.push_back(node.fragment);
  source->inputs = wiring.inputs;
  for (size_t i = 0; i < wiring.kept.size(); ++i) {
    source->outputs.push_back(wiring.kept[i]->index);
    source->donors.push_back(donor_index(i));
  }
  entry->second = {launcher_.compile(std::move(source)),
                   ages_.insert(ages_.begin(), &entry->first)};
  if (entries_.size() > kMostPrograms) {
    entries_.erase(entries_.find(*ages_.back()));
    ages_.pop_back();
  }
  return entry->second.program;
}

}  // namespace torch_pjrt::graph
