#include "graph/programs/launch_span.h"

#include <algorithm>

#include "graph/nodes/subgraph.h"

namespace torch_pjrt::graph {
namespace {

constexpr size_t kOpsInName = 3;

// Totals by name, in the order in which the names first appear.
class Counts {
 public:
  void add(const std::string& name, int64_t amount) {
    const auto [entry, is_new] = places_.try_emplace(name, rows_.size());
    if (is_new) rows_.emplace_back(name, 0);
    rows_[entry->second].second += amount;
  }

  std::string counts() const {
    std::string text;
    for (const auto& [name, count] : rows_) {
      text += str(text.empty() ? "" : ", ", name, count > 1 ? str(" x", count) : "");
    }
    return text;
  }

  std::string largest(size_t most) const {
    auto sorted = rows_;
    std::ranges::stable_sort(sorted, std::greater(), [](const auto& row) { return row.second; });
    std::string text;
    for (size_t i = 0; i < std::min(most, sorted.size()); ++i) {
      text += (i > 0 ? ", " : "") + sorted[i].first;
    }
    return sorted.size() > most ? text + ", ..." : text;
  }

 private:
  std::map<std::string, size_t> places_;
  std::vector<std::pair<std::string, int64_t>> rows_;
};

}  // namespace

runtime::SpanPtr span_of(std::span<const Node> nodes, const std::vector<CallSite>& sites) {
  auto span = std::make_shared<runtime::Span>();
  Counts ops, lines, weights;
  int64_t most = -1;
  const auto add = [&](const Fragment& fragment, CallSite site, uint32_t profiled_op) {
    int64_t bytes = 0;
    for (const hlo::Type& type : fragment.inputs) bytes += type.bytes();
    for (const hlo::Type& type : fragment.results) bytes += type.bytes();
    if (fragment.is_view()) bytes = 0;  // XLA fuses views away.
    ops.add(fragment.op, 1);
    weights.add(fragment.op, bytes);
    if (site != kUnknownSite) lines.add(site_name(site), 1);
    if (profiled_op != 0 && bytes > most) {
      most = bytes;
      span->op = profiled_op;
    }
  };
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Subgraph* inner = nodes[i].fragment->subgraph.get();
    if (inner == nullptr) add(*nodes[i].fragment, sites[i], nodes[i].profiled_op);
    for (size_t n = 0; inner != nullptr && n < inner->fragments.size(); ++n) {
      add(*inner->fragments[n], inner->sites[n], nodes[i].profiled_op);
    }
  }
  span->name = ": " + weights.largest(kOpsInName);
  span->metadata = {{"ops", ops.counts()}, {"lines", lines.counts()}};
  return span;
}

}  // namespace torch_pjrt::graph
