// The programs used most recently, under keys that take no IR to make.
#pragma once

#include <mutex>

#include "base/lru_cache.h"
#include "graph/programs/program_text.h"
#include "runtime/launch/launcher.h"

namespace torch_pjrt::graph {

// Threads may share it.
class ProgramCache {
 public:
  explicit ProgramCache(runtime::Launcher& launcher) : launcher_(launcher) {}

  struct Entry {
    runtime::Program program;
    std::shared_ptr<const ProgramText> source;  // Flat, and with the lines of its first use.
  };

  Entry find_or_compile(ProgramText source);
  void clear();

 private:
  runtime::Launcher& launcher_;
  std::mutex mutex_;
  LruCache<Entry> entries_;
};

}  // namespace torch_pjrt::graph
