#include "graph/nodes/wiring.h"

#include <algorithm>

namespace torch_pjrt::graph {
namespace {

Value* take_donor(std::vector<Value*>& donatable, const Value& result) {
  const auto donor = std::ranges::lower_bound(donatable, result.storage_id, {}, &Value::storage_id);
  if (donor == donatable.end() || (*donor)->storage_id != result.storage_id ||
      (*donor)->type_hash != result.type_hash) {
    return nullptr;
  }
  Value* taken = *donor;
  donatable.erase(donor);
  return taken;
}

}  // namespace

Wiring::Wiring(std::span<const Node> nodes) {
  const uint64_t pass = new_pass();
  std::vector<const ValuePtr*> results;
  results.reserve(nodes.size());
  inputs.reserve(2 * nodes.size());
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
      // A discarded result then counts as shared, and so is kept.
      if (!node.is_discarded) ++output->uses;
      results.push_back(&output);
    }
  }

  // Any reference beyond these nodes' own is a storage's or a later node's.
  const auto is_shared = [](const ValuePtr& value) { return value.use_count() > value->uses; };
  std::vector<Value*> donatable;
  for (const ValuePtr* parameter : parameters) {
    if ((*parameter)->storage_id != 0 && !is_shared(*parameter)) {
      donatable.push_back(parameter->get());
    }
  }
  std::ranges::stable_sort(donatable, {}, &Value::storage_id);
  for (const ValuePtr* result : results) {
    if (!is_shared(*result)) continue;
    kept.push_back(result);
    donors.push_back(take_donor(donatable, **result));
  }
}

std::vector<CallSite> sites_of(std::span<const Node> nodes, CallSite& last) {
  std::vector<CallSite> sites(nodes.size());
  for (size_t begin = 0, end = 0; begin < nodes.size(); begin = end) {
    CallSite site = kUnknownSite;
    for (; end < nodes.size() && nodes[end].op_number == nodes[begin].op_number; ++end) {
      site = std::max(site, nodes[end].site);
    }
    if (site != kUnknownSite) last = site;
    std::ranges::fill(std::span(sites).subspan(begin, end - begin), last);
  }
  return sites;
}

}  // namespace torch_pjrt::graph
