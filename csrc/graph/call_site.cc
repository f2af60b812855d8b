#include "graph/call_site.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace torch_pjrt::graph {
namespace {

constexpr size_t kMostSites = size_t{1} << 18;

struct Sites {
  std::mutex mutex;
  std::unordered_map<std::string, CallSite> numbers;
  std::vector<std::string> names{"an unknown line"};
};

Sites& sites() {
  static auto& all = *new Sites;
  return all;
}

// A long step has several starts at the cap between its flushes, and an unread loop has only those.
constexpr int kStartsPerFlush = 4;

std::atomic<int> starts_with_lines{kStartsPerFlush};

}  // namespace

void want_lines(int flushes) {
  starts_with_lines = std::max(starts_with_lines.load(), flushes * kStartsPerFlush);
}

void count_start(bool is_flush) {
  if (wants_lines()) starts_with_lines -= is_flush ? kStartsPerFlush : 1;
}

bool wants_lines() { return starts_with_lines.load(std::memory_order_relaxed) > 0; }

CallSite intern_site(const std::string& file_and_line) {
  Sites& all = sites();
  const std::scoped_lock lock(all.mutex);
  // Code that is generated as it runs has no end of lines.
  if (all.names.size() >= kMostSites && !all.numbers.contains(file_and_line)) return kUnknownSite;
  const auto [entry, is_new] = all.numbers.try_emplace(file_and_line, all.names.size());
  if (is_new) all.names.push_back(file_and_line);
  return entry->second;
}

std::string site_name(CallSite site) {
  Sites& all = sites();
  const std::scoped_lock lock(all.mutex);
  return all.names.at(site);
}

}  // namespace torch_pjrt::graph
