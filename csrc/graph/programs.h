// Turns a stretch of nodes into a launch: what it keeps, what it donates, and its key.
#pragma once

#include <list>
#include <unordered_map>

#include "base/key.h"
#include "graph/node.h"
#include "graph/program_text.h"
#include "graph/size_history.h"

namespace torch_pjrt::graph {

// Holds the programs used most recently, under keys that take no IR to make.
class Programs {
 public:
  Programs(runtime::Launcher& launcher, bool pads) : launcher_(launcher), pads_(pads) {}

  // Empties the nodes. Those before them must have been emptied, and those after must not.
  void launch(std::span<Node> nodes, uint64_t window);

 private:
  struct Wiring;
  struct Entry {
    runtime::Program program;
    std::list<const Key*>::iterator age;
  };

  void start(std::span<const Node> nodes, const Wiring& wiring, uint64_t window,
             runtime::Launch launch);
  runtime::CellPtr supply(Value& value, const hlo::Type& logical, const hlo::Type& wanted);
  runtime::CellPtr refit(runtime::CellPtr cell, const hlo::Type& from, const hlo::Type& to);
  runtime::Program find_or_compile(ProgramText source);

  runtime::Launcher& launcher_;
  const bool pads_;
  SizeHistory history_;
  std::unordered_map<Key, Entry, KeyHash> entries_;
  std::list<const Key*> ages_;  // Newest first.
};

}  // namespace torch_pjrt::graph
