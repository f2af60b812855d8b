// Fragments that are wired together. A sealed one is a fragment itself, so that recording and
// launching it cost the same however many ops it holds.
#pragma once

#include "base/key.h"
#include "graph/nodes/fragment.h"

namespace torch_pjrt::graph {

// Results are numbered from 0 in the order that they are made, and parameters -1, -2, ...
struct Subgraph {
  bool is_flat() const;
  // Replaces each sealed fragment by those that it holds. Parameters, operands and checks keep
  // their order.
  void flatten();
  Key wiring_key() const;

  Fragments fragments;
  std::vector<int32_t> inputs;   // Of each fragment in turn.
  std::vector<int32_t> outputs;  // The results that are kept.
  std::vector<CallSite> sites;   // For each fragment, or none. They are outside the key.
};

// The fragments, with each sealed one replaced by those that it holds.
Fragments leaves_of(const Fragments& fragments);

// Gives `whole` the operands, checks and random keys of `part`, after those that it has.
void add_part(Fragment& whole, const Fragment& part, CallSite site);

// The subgraph's parameters must be numbered in the order of first use.
FragmentPtr sealed_fragment(Subgraph subgraph);

}  // namespace torch_pjrt::graph
