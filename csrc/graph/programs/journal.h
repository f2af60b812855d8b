// What a recorder launched and what the host waited for, with the user's lines, for `check` and
// `plan`. It is used under the recorder's lock.
#pragma once

#include <unordered_map>
#include <utility>

#include "graph/nodes/node.h"
#include "graph/programs/program_text.h"

namespace torch_pjrt::graph {

class Journal {
 public:
  // A program, as launched from one set of lines.
  struct Use {
    ProgramText source;
    uint64_t id;  // Of the program alone.
  };

  struct Entry {
    enum Kind : uint8_t { kLaunch, kRead, kPlaceholderRead, kFallback, kSend, kReceive, kCopy };

    Kind kind;
    uint64_t op_number;
    double time;
    CallSite site = kUnknownSite;
    std::string what = {};
    int peer = 0;                        // Of a message.
    int64_t bytes = 0;                   // Of a message or a forced copy.
    std::shared_ptr<Use> use = nullptr;  // This and the rest are a launch's.
    int64_t live_bytes = 0;
    uint64_t flush_number = 0;
    // Numbers of values: the program's parameters, its outputs, and those freed before it.
    std::vector<uint64_t> inputs = {};
    std::vector<uint64_t> outputs = {};
    std::vector<uint64_t> freed = {};
  };

  using Values = std::span<const ValuePtr* const>;

  // Stops the journal's clock for its lifetime, so that the host's time excludes the tool's own
  // work.
  class Pause {
   public:
    Pause() : start_(now()) {}
    ~Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

    double start() const { return start_; }

   private:
    double start_;
  };

  // Following values takes memory for each launch, so only a dry run, which is short, does it.
  explicit Journal(bool follows_values) : follows_values_(follows_values) {}

  static double now();

  void note_launch(const ProgramText& source, std::span<const Node> nodes, Values inputs,
                   Values outputs, int64_t live_bytes);
  Entry& note(Entry::Kind kind, uint64_t op_number, CallSite site, std::string what = {});
  std::vector<Entry> take() { return std::exchange(entries_, {}); }

 private:
  std::vector<uint64_t> numbers_of(Values values);
  std::vector<uint64_t> take_freed();

  const bool follows_values_;
  std::unordered_map<Key, std::shared_ptr<Use>, KeyHash> uses_;
  std::vector<Entry> entries_;
  uint64_t last_launched_ = 0;
  // A weak pointer keeps the address from being used again.
  std::unordered_map<const Value*, std::pair<std::weak_ptr<Value>, uint64_t>> live_;
  uint64_t next_number_ = 0;
  size_t launches_since_sweep_ = 0;
};

}  // namespace torch_pjrt::graph
