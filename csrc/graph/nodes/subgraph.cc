#include "graph/nodes/subgraph.h"

#include <algorithm>

namespace torch_pjrt::graph {

bool Subgraph::is_flat() const {
  return std::ranges::none_of(fragments, [](const FragmentPtr& x) { return x->is_sealed(); });
}

void Subgraph::flatten() {
  if (is_flat()) return;
  Subgraph flat;
  std::vector<int32_t> numbers;  // In `flat`, of each result.
  const auto renumbered = [&](int32_t value) { return value < 0 ? value : numbers[value]; };
  int32_t made = 0;
  auto input = inputs.begin();
  for (size_t n = 0; n < fragments.size(); input += std::ssize(fragments[n++]->inputs)) {
    const Fragment& fragment = *fragments[n];
    const CallSite site = sites.empty() ? kUnknownSite : sites[n];
    if (!fragment.is_sealed()) {
      flat.fragments.push_back(fragments[n]);
      flat.sites.push_back(site);
      std::transform(input, input + std::ssize(fragment.inputs), std::back_inserter(flat.inputs),
                     renumbered);
      for (size_t i = 0; i < fragment.results.size(); ++i) numbers.push_back(made++);
      continue;
    }
    const Subgraph& inner = *fragment.subgraph;
    for (const int32_t value : inner.inputs) {
      flat.inputs.push_back(value < 0 ? renumbered(input[~value]) : made + value);
    }
    for (const int32_t output : inner.outputs) numbers.push_back(made + output);
    for (size_t i = 0; i < inner.fragments.size(); ++i) {
      flat.fragments.push_back(inner.fragments[i]);
      flat.sites.push_back(inner.sites[i] == kUnknownSite ? site : inner.sites[i]);
      made += static_cast<int32_t>(inner.fragments[i]->results.size());
    }
  }
  std::ranges::transform(outputs, std::back_inserter(flat.outputs), renumbered);
  *this = std::move(flat);
}

Key Subgraph::wiring_key() const {
  Key key{fragments.size(), outputs.size()};
  key.reserve(key.size() + fragments.size() + inputs.size() + (2 * outputs.size()) + 2);
  for (const FragmentPtr& fragment : fragments) key.push_back(fragment->id);
  key.insert(key.end(), inputs.begin(), inputs.end());
  key.insert(key.end(), outputs.begin(), outputs.end());
  return key;
}

Fragments leaves_of(const Fragments& fragments) {
  Fragments leaves;
  for (const FragmentPtr& fragment : fragments) {
    if (fragment->is_sealed()) {
      std::ranges::copy(fragment->subgraph->fragments, std::back_inserter(leaves));
    } else {
      leaves.push_back(fragment);
    }
  }
  return leaves;
}

void add_part(Fragment& whole, const Fragment& part, CallSite site) {
  for (const size_t seed : part.seed_operands) {
    whole.seed_operands.push_back(whole.operands.size() + seed);
  }
  std::ranges::copy(part.operands, std::back_inserter(whole.operands));
  std::ranges::copy(part.shared_operands, std::back_inserter(whole.shared_operands));
  for (Check check : part.checks) {
    if (check.op.empty()) check.op = part.op;
    if (check.site == kUnknownSite) check.site = site;
    whole.checks.push_back(std::move(check));
  }
  whole.is_costly = whole.is_costly || part.is_costly;
}

FragmentPtr sealed_fragment(Subgraph subgraph) {
  subgraph.flatten();
  auto whole = std::make_shared<Fragment>();
  whole->op = "subgraph";
  whole->id = KeyHash()(subgraph.wiring_key());
  std::vector<hlo::Type> results;
  std::map<int32_t, PartialUpdate> updates;  // By result, those that start from a parameter.
  auto input = subgraph.inputs.begin();
  for (size_t n = 0; n < subgraph.fragments.size(); ++n) {
    const Fragment& part = *subgraph.fragments[n];
    add_part(*whole, part, subgraph.sites[n]);
    for (const PartialUpdate& update : part.updates) {
      const int32_t base = input[update.input];
      const auto result = static_cast<int32_t>(results.size()) + update.result;
      if (base < 0) updates[result] = {~base, 0, subgraph.sites[n]};
      if (updates.contains(base)) updates[result] = updates[base];
    }
    for (const hlo::Type& type : part.inputs) {
      if (~*input++ == std::ssize(whole->inputs)) whole->inputs.push_back(type);
    }
    std::ranges::copy(part.results, std::back_inserter(results));
  }
  for (const int32_t output : subgraph.outputs) {
    if (const auto update = updates.find(output); update != updates.end()) {
      whole->updates.push_back(update->second);
      whole->updates.back().result = static_cast<int32_t>(whole->results.size());
    }
    whole->results.push_back(results[output]);
  }
  whole->subgraph = std::make_shared<Subgraph>(std::move(subgraph));
  return whole;
}

}  // namespace torch_pjrt::graph
