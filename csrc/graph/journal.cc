#include "graph/journal.h"

#include <chrono>

namespace torch_pjrt::graph {
namespace {

std::atomic<double> paused_seconds;

}  // namespace

Journal::Pause::~Pause() { paused_seconds += std::max(now() - start_, 0.0); }

double Journal::now() {
  const std::chrono::duration<double> time = std::chrono::steady_clock::now().time_since_epoch();
  return time.count() - paused_seconds;
}

void Journal::note_launch(const ProgramText& source, std::span<const Node> nodes,
                          int64_t live_bytes, uint64_t window) {
  const Pause pause;
  Key key = source.key();
  const uint64_t id = KeyHash()(key);
  // Views and plain copies have no line of their own, and take their op's or the one before.
  std::vector<CallSite> sites(source.fragments.size());
  for (size_t begin = 0, end = 0; begin < nodes.size(); begin = end) {
    CallSite site = kUnknownSite;
    for (; end < nodes.size() && nodes[end].op_number == nodes[begin].op_number; ++end) {
      site = std::max(site, nodes[end].site);
    }
    if (site != kUnknownSite) last_site_ = site;
    std::ranges::fill(std::span(sites).subspan(begin, end - begin), last_site_);
  }
  key.insert(key.end(), sites.begin(), sites.end());
  std::shared_ptr<Use>& use = uses_[std::move(key)];
  if (!use) use = std::make_shared<Use>(source, id, std::move(sites));
  if (!nodes.empty()) last_launched_ = nodes[nodes.size() / 2].op_number;
  entries_.push_back({Entry::kLaunch, last_launched_, now(), {}, {}, use, live_bytes, window});
}

void Journal::note(Entry::Kind kind, uint64_t op_number, CallSite site, std::string what) {
  entries_.push_back({kind, op_number, now(), site, std::move(what)});
}

}  // namespace torch_pjrt::graph
