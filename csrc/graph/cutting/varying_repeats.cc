#include "graph/cutting/varying_repeats.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace torch_pjrt::graph {
namespace {

constexpr size_t kMaxLoops = 4096;
// Two of anything are common, as with a last, short batch.
constexpr int kFewest = 3;
// A model seldom has so many layers of distinct sizes in a row, so these are cut at first sight.
constexpr int kManyLongRepeats = 6;
constexpr int kManyShortRepeats = 24;

Key hashes_of(std::span<const OpSummary> ops, uint64_t OpSummary::* field) {
  Key hashes(ops.size());
  std::ranges::transform(ops, hashes.begin(), field);
  return hashes;
}

// Whether no shorter period describes the same run.
bool is_primitive(const Key& hashes, const Repeats& run) {
  const auto first = hashes.begin() + run.start;
  for (int period = 1; period <= run.period / 2; ++period) {
    if (run.period % period == 0 && std::equal(first + period, first + run.period, first)) {
      return false;
    }
  }
  return true;
}

// Names a loop by the ops before it and by its first iteration. With fewer of those, the same few
// ops in unrelated places would pass for one loop.
uint64_t loop_key(std::span<const OpSummary> ops, const Repeats& run, uint64_t OpSummary::* field) {
  constexpr int kContext = 8;
  uint64_t key = 0;
  for (int i = std::max(run.start - kContext, 0); i < run.start; ++i)
    key = hash_combine(key, ops[i].name);
  for (const OpSummary& op : ops.subspan(run.start, run.period)) key = hash_combine(key, op.*field);
  return key;
}

int count_distinct(const Key& ids, const Repeats& run) {
  std::set<uint64_t> distinct;
  for (int start = run.start; start < run.end(); start += run.period) {
    uint64_t hash = 0;
    for (int i = start; i < start + run.period; ++i) hash = hash_combine(hash, ids[i]);
    distinct.insert(hash);
  }
  return static_cast<int>(distinct.size());
}

// For each size in the run, the one iteration that has it, or -1 if several do.
std::map<int64_t, int> owners_of_sizes(std::span<const OpSummary> ops, const Repeats& run) {
  std::map<int64_t, int> owners;
  for (int i = run.start; i < run.end(); ++i) {
    const int iteration = (i - run.start) / run.period;
    for (const auto* types : {&ops[i].fragment->inputs, &ops[i].fragment->results}) {
      for (const hlo::Type& type : *types) {
        for (const int64_t size : type.dims) {
          int& owner = owners.try_emplace(size, iteration).first->second;
          if (owner != iteration) owner = -1;
        }
      }
    }
  }
  return owners;
}

}  // namespace

std::vector<Repeats> VaryingRepeats::find(std::span<const OpSummary> ops) {
  ++calls_;
  const int size = static_cast<int>(ops.size());
  const Key ids = hashes_of(ops, &OpSummary::id), names = hashes_of(ops, &OpSummary::name);
  std::vector<Repeats> found;
  const auto is_free = [&](const Repeats& run) {
    return std::ranges::all_of(found, [&](const Repeats& other) {
      return run.end() <= other.start || other.end() <= run.start;
    });
  };
  // The shortest periods come first, so that a loop is found and not the layers around it.
  for (int period = 1; period <= std::min(kLongestRepeat, size / kFewest); ++period) {
    for_each_run(names, 0, size, period, [&](const Repeats& run) {
      if (run.count >= kFewest && is_free(run) && is_primitive(names, run) &&
          sizes_vary(ops, ids, run)) {
        found.push_back(run);
      }
    });
  }
  // Longer repeats that are equal get a program each in any case.
  for (int period = 1; period < kShortestRepeat; ++period) {
    for_each_run(ids, 0, size, period, [&](Repeats run) {
      run.group = (kShortestRepeat + period - 1) / period;
      if (is_free(run) && is_primitive(ids, run) && count_varies(ops, run)) found.push_back(run);
    });
  }
  std::ranges::sort(found, {}, &Repeats::start);
  return found;
}

bool VaryingRepeats::sizes_vary(std::span<const OpSummary> ops, const Key& ids,
                                const Repeats& run) {
  const int distinct = count_distinct(ids, run);
  // Cutting at equal layers within an iteration leaves the rest of it as a program too.
  if (distinct == 1 || best_repeats(ids, run.start, run.start + run.period).count > 0) return false;
  const uint64_t key = loop_key(ops, run, &OpSummary::name);
  SizesSeen* seen = sizes_.find(key);
  if (seen != nullptr && seen->varies) return true;
  if (distinct < kFewest || distinct <= run.count / 2) return false;

  // A new batch size shows in every layer, but a new size of a ragged item in its iteration alone.
  hlo::Dims sizes;
  std::set<int> with_new_size;
  for (const auto& [size, owner] : owners_of_sizes(ops, run)) {
    sizes.push_back(size);
    if (owner >= 0 && seen != nullptr && !std::ranges::binary_search(seen->sizes, size)) {
      with_new_size.insert(owner);
    }
  }
  const bool varies =
      with_new_size.size() >= kFewest ||
      run.count >= (run.period >= kShortestRepeat ? kManyLongRepeats : kManyShortRepeats);
  sizes_.insert(key, kMaxLoops, seen == nullptr ? 1 : 0) = {std::move(sizes), varies};
  return varies;
}

bool VaryingRepeats::count_varies(std::span<const OpSummary> ops, const Repeats& run) {
  const uint64_t key = loop_key(ops, run, &OpSummary::skeleton);
  CountsSeen* seen = counts_.find(key);
  if (seen == nullptr) seen = &counts_.insert(key, kMaxLoops);
  // Counts that differ within one call belong to different loops.
  if (seen->counts.size() < kFewest && std::ranges::count(seen->counts, run.count) == 0 &&
      std::exchange(seen->last_call, calls_) != calls_) {
    seen->counts.push_back(run.count);
  }
  return seen->counts.size() == kFewest;
}

}  // namespace torch_pjrt::graph
