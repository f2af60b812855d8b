#include "graph/cutting/cuts.h"

#include <algorithm>
#include <utility>

namespace torch_pjrt::graph {
namespace {

constexpr int kShortestIrregular = 64;

void collect_repeats(const Key& hashes, int begin, int end, std::vector<Repeats>& found_repeats) {
  const Repeats repeats = best_repeats(hashes, begin, end);
  if (repeats.count == 0) return;
  collect_repeats(hashes, begin, repeats.start, found_repeats);
  found_repeats.push_back(repeats);
  collect_repeats(hashes, repeats.end(), end, found_repeats);
}

// Shifts the boundary between repeats to where an op prefers it. That leaves part of a repeat
// before the first and part after the last.
Repeats shifted(Repeats repeats, const std::vector<CutPreference>& preferences) {
  const auto first = preferences.begin() + repeats.start;
  const auto preference =
      std::ranges::max_element(first, first + repeats.period, {}, &CutPreference::strength);
  const int shift =
      static_cast<int>(preference - first + (preference->is_after ? 1 : 0)) % repeats.period;
  if (shift == 0) return repeats;
  return {repeats.start + shift, repeats.period, repeats.count - 1, repeats.group};
}

// Cuts where the hash of the recent ops is smallest, so that every iteration of a loop is cut
// alike. A cut after a fixed number of ops would drift.
int least_rolling_hash(const Key& hashes, int begin, int end) {
  constexpr int kWindow = 8;
  int best = begin;
  uint64_t least = UINT64_MAX;
  for (int i = begin; i < end; ++i) {
    uint64_t hash = 0;
    for (int j = i - kWindow; j < i; ++j) hash = hash_combine(hash, hashes[j]);
    if (hash < least) best = i;
    least = std::min(least, hash);
  }
  return best;
}

}  // namespace

std::vector<int> find_cuts(const Key& hashes, const std::vector<CutPreference>& preferences,
                           const std::vector<Repeats>& varying, bool more_follow) {
  const int size = static_cast<int>(hashes.size());
  std::vector<Repeats> found_repeats;
  int searched = 0;
  for (const Repeats& repeats : varying) {
    collect_repeats(hashes, std::exchange(searched, repeats.end()), repeats.start, found_repeats);
    found_repeats.push_back(repeats);
  }
  collect_repeats(hashes, searched, size, found_repeats);

  std::vector<int> ends;
  const auto done = [&] { return ends.empty() ? 0 : ends.back(); };
  const auto cut_irregular_until = [&](int end, int longest) {
    while (end - done() > longest) {
      ends.push_back(least_rolling_hash(hashes, done() + kShortestIrregular, done() + longest));
    }
  };
  for (const Repeats& found : found_repeats) {
    const Repeats repeats = shifted(found, preferences);
    cut_irregular_until(repeats.start, kMaxPendingOps);
    if (repeats.start > done()) ends.push_back(repeats.start);
    // If more repeats may follow, the last two stay pending, so that the pattern is found again.
    const bool open = more_follow && size - found.end() < repeats.period;
    const int grouped = ((repeats.count / repeats.group) - (open ? 2 : 0)) * repeats.group;
    for (int i = 1; i <= (open ? grouped : repeats.count); ++i) {
      if (i % repeats.group == 0 || i > grouped)
        ends.push_back(repeats.start + (i * repeats.period));
    }
    if (open) return ends;
  }
  cut_irregular_until(size, more_follow ? 2 * kLongestRepeat : kMaxPendingOps);
  if (!more_follow && size > done()) ends.push_back(size);
  return ends;
}

}  // namespace torch_pjrt::graph
