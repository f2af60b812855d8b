#include "graph/program_cache.h"

#include "graph/program_log.h"

namespace torch_pjrt::graph {
namespace {

constexpr size_t kMostPrograms = 2048;
// Enough to reach the same place in the next step of a training loop.
constexpr int kFlushesWithLines = 6;

}  // namespace

runtime::Program ProgramCache::find_or_compile(ProgramText source) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = entries_.try_emplace(source.key());
  if (!is_new) {
    ages_.splice(ages_.begin(), ages_, entry->second.age);
    return entry->second.program;
  }
  want_lines(kFlushesWithLines);
  const auto kept = std::make_shared<ProgramText>(std::move(source));
  ProgramLog::instance().add(kept, KeyHash()(entry->first));
  entry->second = {launcher_.compile(kept), ages_.insert(ages_.begin(), &entry->first)};
  if (entries_.size() > kMostPrograms) {
    entries_.erase(entries_.find(*ages_.back()));
    ages_.pop_back();
  }
  return entry->second.program;
}

}  // namespace torch_pjrt::graph
