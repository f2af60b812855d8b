// Finds the places where a sequence of hashes repeats itself back to back.
#pragma once

#include <functional>

#include "base/key.h"

namespace torch_pjrt::graph {

// The lengths, in ops, of a repeat that gets a program of its own.
constexpr int kShortestRepeat = 16;
constexpr int kLongestRepeat = 512;

struct Repeats {
  int end() const { return start + (period * count); }
  // The ops that need no compiling if all the repeats share a program.
  int saving() const { return period * (count - 1); }

  int start = 0;
  int period = 0;
  int count = 0;
  // How many share a program. Those that are left over get one each.
  int group = 1;
};

// Visits each longest run of two or more repeats of this period, from the first to the last.
void for_each_run(const Key& hashes, int begin, int end, int period,
                  const std::function<void(const Repeats&)>& visit);

// The repeats that save the most compiling, or none. If each is mostly made of shorter repeats, as
// a token is of layers, those are taken instead.
Repeats best_repeats(const Key& hashes, int begin, int end);

}  // namespace torch_pjrt::graph
