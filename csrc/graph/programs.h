// Turns a stretch of nodes into a launch: what it keeps, what it donates, and its key.
#pragma once

#include <list>
#include <unordered_map>

#include "base/key.h"
#include "graph/node.h"

namespace torch_pjrt::graph {

// Holds the programs used most recently, under keys that take no IR to make.
class Programs {
 public:
  explicit Programs(runtime::Launcher& launcher) : launcher_(launcher) {}

  // Empties the nodes. Those before them must have been emptied, and those after must not.
  void launch(std::span<Node> nodes);

 private:
  struct Wiring;
  struct Entry {
    runtime::Program program;
    std::list<const Key*>::iterator age;
  };

  runtime::Program find_or_compile(std::span<const Node> nodes, const Wiring& wiring);

  runtime::Launcher& launcher_;
  std::unordered_map<Key, Entry, KeyHash> entries_;
  std::list<const Key*> ages_;  // Newest first.
};

}  // namespace torch_pjrt::graph
