#include "graph/cutting/repeats.h"

#include <algorithm>

namespace torch_pjrt::graph {
namespace {

// Cutting inside a repeat adds launches, so it must save this many ops and half of the repeat.
constexpr int kLeastInnerSaving = 64;

// Ties go to the shorter period, then the earlier start.
Repeats most_saving(const Key& hashes, int begin, int end, int longest) {
  Repeats best;
  for (int period = kShortestRepeat; period <= std::min(longest, (end - begin) / 2); ++period) {
    for_each_run(hashes, begin, end, period, [&](const Repeats& repeats) {
      if (repeats.saving() > best.saving()) best = repeats;
    });
  }
  return best;
}

}  // namespace

// A run matches itself at `period` places in a row, so looking at one place in `period` finds it.
void for_each_run(const Key& hashes, int begin, int end, int period,
                  const std::function<void(const Repeats&)>& visit) {
  const auto matches = [&](int i) { return hashes[i] == hashes[i + period]; };
  for (int probe = begin + period - 1; probe < end - period; probe += period) {
    if (!matches(probe)) continue;
    int first = probe;
    while (first > begin && matches(first - 1)) --first;
    while (probe < end - period && matches(probe)) ++probe;
    if (probe - first >= period) visit({first, period, ((probe - first) / period) + 1});
  }
}

Repeats best_repeats(const Key& hashes, int begin, int end) {
  for (int longest = kLongestRepeat;;) {
    const Repeats outer = most_saving(hashes, begin, end, longest);
    if (outer.period < 2 * kLeastInnerSaving) return outer;
    // The first repeat may begin in the middle of the shorter ones, so two are searched.
    const Repeats inner =
        most_saving(hashes, outer.start, outer.start + (2 * outer.period), outer.period / 2);
    if (inner.saving() < outer.period / 2) return outer;
    longest = outer.period / 2;
  }
}

}  // namespace torch_pjrt::graph
