#include "graph/program_cache.h"

namespace torch_pjrt::graph {
namespace {

constexpr size_t kMostPrograms = 2048;

}  // namespace

runtime::Program ProgramCache::find_or_compile(ProgramText source) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = entries_.try_emplace(source.key());
  if (!is_new) {
    ages_.splice(ages_.begin(), ages_, entry->second.age);
    return entry->second.program;
  }
  entry->second = {launcher_.compile(std::make_shared<ProgramText>(std::move(source))),
                   ages_.insert(ages_.begin(), &entry->first)};
  if (entries_.size() > kMostPrograms) {
    entries_.erase(entries_.find(*ages_.back()));
    ages_.pop_back();
  }
  return entry->second.program;
}

}  // namespace torch_pjrt::graph
