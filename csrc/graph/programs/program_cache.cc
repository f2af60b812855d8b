#include "graph/programs/program_cache.h"

#include "graph/programs/program_log.h"
#include "runtime/limits.h"

namespace torch_pjrt::graph {
namespace {

// Enough to reach the same place in the next step of a training loop.
constexpr int kFlushesWithLines = 6;

}  // namespace

ProgramCache::Entry ProgramCache::find_or_compile(ProgramText source) {
  const std::scoped_lock lock(mutex_);
  const Key key = source.key();
  const Entry* known = entries_.find(key);
  // The cause of a failure may have passed, as when the device was full.
  if (known != nullptr && !known->source->compile_info->has_failed) return *known;
  want_lines(kFlushesWithLines);
  const auto flat = std::make_shared<ProgramText>(std::move(source));
  flat->flatten();
  ProgramLog::instance().add(flat, KeyHash()(key));
  Entry& entry = entries_.insert(key, runtime::max_programs, known != nullptr ? 0 : 1);
  return entry = {launcher_.compile(flat), flat};
}

void ProgramCache::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace torch_pjrt::graph
