// The programs that were asked for most recently, and why each was new.
#pragma once

#include <deque>
#include <unordered_map>

#include "graph/program_text.h"

namespace torch_pjrt::graph {

// Threads may share it.
class ProgramLog {
 public:
  struct Entry {
    std::shared_ptr<const ProgramText> source;
    CallSite site;      // Of the op that made it new.
    uint64_t id;        // Of its key.
    uint64_t skeleton;  // Of its ops' names.
    uint64_t lines;
  };

  struct News {
    std::string text;
    bool is_warning;
  };

  static ProgramLog& instance();

  // Gives the program its story.
  void add(const std::shared_ptr<ProgramText>& source, uint64_t id);
  std::vector<Entry> entries();

  // What the user has yet to be told, from a place that may call Python.
  bool has_news() const { return has_news_.load(std::memory_order_relaxed); }
  std::vector<News> take_news();

 private:
  struct Repeats {
    uint64_t window = 0;
    int count = 0;
  };

  const Entry* closest_to(const Entry& entry) const;

  std::mutex mutex_;
  std::deque<Entry> entries_;
  std::unordered_map<CallSite, Repeats> repeats_;
  std::vector<News> news_;
  std::atomic<bool> has_news_;
};

}  // namespace torch_pjrt::graph
