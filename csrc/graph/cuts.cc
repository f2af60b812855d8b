#include "graph/cuts.h"

#include <algorithm>

namespace torch_pjrt::graph {
namespace {

constexpr int kShortestIrregular = 64;

struct Run {
  int start = 0;
  int period = 0;
  int count = 0;

  int end() const { return start + (period * count); }
  int saving() const { return period * (count - 1); }
};

// The run that saves the most compiling. Ties go to the shorter period, then the earlier start.
Run best_run(const Key& hashes, int begin, int end) {
  Run best;
  for (int period = kShortestRepeat; period <= std::min(kLongestRepeat, (end - begin) / 2);
       ++period) {
    int start = begin;
    for (int i = begin; i <= end - period; ++i) {
      if (i < end - period && hashes[i] == hashes[i + period]) continue;
      if (i - start >= period) {
        const Run run{start, period, ((i - start) / period) + 1};
        if (run.saving() > best.saving()) best = run;
      }
      start = i + 1;
    }
  }
  return best;
}

void collect_runs(const Key& hashes, int begin, int end, std::vector<Run>& runs) {
  const Run run = best_run(hashes, begin, end);
  if (run.count == 0) return;
  collect_runs(hashes, begin, run.start, runs);
  runs.push_back(run);
  collect_runs(hashes, run.end(), end, runs);
}

// The same repeats, begun where an op wishes. That leaves part of one before them and part after.
Run turned(Run run, const std::vector<Wish>& wishes) {
  const auto first = wishes.begin() + run.start;
  const auto wish = std::ranges::max_element(first, first + run.period, {}, &Wish::strength);
  const int turn = static_cast<int>(wish - first + (wish->is_after ? 1 : 0)) % run.period;
  return turn == 0 ? run : Run{run.start + turn, run.period, run.count - 1};
}

// A cut chosen by content falls in the same place each time round a loop; one by count does not.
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

std::vector<int> find_cuts(const Key& hashes, const std::vector<Wish>& wishes, bool more_follow) {
  const int size = static_cast<int>(hashes.size());
  std::vector<Run> runs;
  collect_runs(hashes, 0, size, runs);

  std::vector<int> ends;
  const auto done = [&] { return ends.empty() ? 0 : ends.back(); };
  const auto cut_irregular_until = [&](int end, int longest) {
    while (end - done() > longest) {
      ends.push_back(least_rolling_hash(hashes, done() + kShortestIrregular, done() + longest));
    }
  };
  for (const Run& found : runs) {
    const Run run = turned(found, wishes);
    cut_irregular_until(run.start, kMostPendingOps);
    if (run.start > done()) ends.push_back(run.start);
    // A run that may go on keeps two repeats back, so that it is recognised next time.
    const bool open = more_follow && size - found.end() < run.period;
    for (int i = 1; i <= run.count - (open ? 2 : 0); ++i)
      ends.push_back(run.start + (i * run.period));
    if (open) return ends;
  }
  cut_irregular_until(size, more_follow ? 2 * kLongestRepeat : kMostPendingOps);
  if (!more_follow && size > done()) ends.push_back(size);
  return ends;
}

}  // namespace torch_pjrt::graph
