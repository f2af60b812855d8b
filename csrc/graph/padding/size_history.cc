#include "graph/padding/size_history.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "runtime/limits.h"

namespace torch_pjrt::graph {
namespace {

using hlo::Dims;

// Two sizes are common, as with a last, short batch. Padding starts with the third.
constexpr size_t kExactSizes = 2;
// A size is compiled again without padding once it has had kFrequentUses uses, if those were at
// least 1 / kFrequentShare of its pattern's uses over that time.
constexpr int64_t kFrequentUses = 64;
constexpr int64_t kFrequentShare = 8;
constexpr size_t kMaxExact = 64;
// A size gets its own bucket once it has used a larger one this often.
constexpr int64_t kUsesOfBorrowed = 16;
constexpr size_t kMaxBuckets = 256;
constexpr size_t kMaxSamples = 6;
constexpr size_t kMaxPatterns = 16;
constexpr size_t kMaxDeclared = 1024;
constexpr size_t kOpsPerProgram = 256;
constexpr size_t kOpsOfOverhead = 16;  // Remembering a sequence costs about as much as these.

// Both caches count ops.
size_t capacity() { return kOpsPerProgram * runtime::max_programs; }
size_t cost_of(const Fragments& sequence) { return sequence.size() + kOpsOfOverhead; }

// Padding a large embedding table would copy it at each step, so each size has its own history.
uint64_t history_key(const Fragments& leaves) {
  static constexpr auto kTableOps = std::to_array<std::string_view>(
      {"aten::embedding", "aten::_embedding_bag", "aten::_embedding_bag_forward_only",
       "torch_pjrt::_take_rows", "torch_pjrt::_add_rows_"});
  constexpr int64_t kLargeTable = 1 << 18;  // In elements.
  uint64_t key = skeleton_of(leaves);
  for (const FragmentPtr& leaf : leaves) {
    if (std::ranges::count(kTableOps, leaf->op) == 0 || leaf->inputs.empty()) continue;
    const int64_t size = leaf->inputs[0].numel();
    if (size >= kLargeTable) key = hash_combine(key, size);
  }
  return key;
}

template <class T>
void remember(std::deque<T>& items, T item, size_t most) {
  if (items.size() == most) items.pop_front();
  items.push_back(std::move(item));
}

}  // namespace

PaddedFragmentsPtr SizeHistory::choose(const Fragments& sequence, const Wiring& wiring,
                                       uint64_t flush_number) {
  if (std::exchange(flush_number_, flush_number) != flush_number) ++iteration_;
  Key key(sequence.size());
  std::ranges::transform(sequence, key.begin(), &Fragment::id);
  Choice* choice = choices_.find(key);
  if (choice == nullptr) {
    Choice first = first_choice(sequence, wiring);
    const size_t cost = cost_of(leaves_of(sequence));
    choice = &(choices_.insert(std::move(key), capacity(), cost) = std::move(first));
  }
  if (choice->padded && choice->pattern && is_frequent(*choice)) {
    *choice = {};
    remember_exact(leaves_of(sequence), {});
  }
  if (choice->is_borrowed && choice->uses.count >= kUsesOfBorrowed) {
    *choice = padded_choice(sequence, choice->pattern, false);
  }
  return choice->padded;
}

void SizeHistory::declare(const std::vector<Fragments>& samples) {
  // By a program's position in the graph and its skeleton. The size of a whole table, for one, may
  // give another skeleton than the sizes below it.
  std::map<std::pair<size_t, uint64_t>, std::pair<Fragments, std::vector<Dims>>> programs;
  for (const Fragments& sample : samples) {
    for (size_t n = 0; n < sample.size(); ++n) {
      const Fragments leaves = leaves_of({sample[n]});
      auto& [example, numbers] = programs[{n, history_key(leaves)}];
      example = leaves;
      numbers.push_back(numbers_of(leaves));
    }
  }
  for (const auto& [place, program] : programs) {
    const auto& [leaves, numbers] = program;
    Declared declared{Variation(leaves, numbers), {}};
    for (const Variation::Symbol& symbol : declared.variation.symbols()) {
      const auto own = [&](const Dims& all) { return all[symbol.position]; };
      declared.sizes.push_back(own(std::ranges::max(numbers, {}, own)));
    }
    SkeletonHistory& known = skeletons_.insert(place.second, capacity(), /*cost=*/0);
    const auto is_same = [&](const Declared& other) {
      return other.sizes == declared.sizes && other.variation.fits(numbers[0]);
    };
    if (std::ranges::none_of(known.declared, is_same)) {
      remember(known.declared, std::move(declared), kMaxDeclared);
    }
  }
}

// The smallest bucket that holds these numbers.
const SizeHistory::Declared* SizeHistory::find_declared(const SkeletonHistory& known,
                                                        const Dims& numbers) {
  const Declared* best = nullptr;
  int64_t least_padding = INT64_MAX;
  for (const Declared& declared : known.declared) {
    bool holds = declared.variation.fits(numbers);
    int64_t padding = 0;
    for (size_t i = 0; holds && i < declared.sizes.size(); ++i) {
      const Variation::Symbol& symbol = declared.variation.symbols()[i];
      if (symbol.role != hlo::Role::kSize) continue;
      holds = numbers[symbol.position] <= declared.sizes[i];
      padding += declared.sizes[i] - numbers[symbol.position];
    }
    if (!holds || padding >= least_padding) continue;
    best = &declared;
    least_padding = padding;
  }
  return best;
}

// The history keeps the sequence's fragments alive, so each one counts towards the cache's limit.
void SizeHistory::remember_exact(const Fragments& leaves, Key values) {
  std::ranges::sort(values);
  SkeletonHistory& known = skeletons_.insert(history_key(leaves), capacity(), cost_of(leaves));
  remember(known.exact, {leaves, iteration_, std::move(values)}, kMaxExact);
}

Key SizeHistory::serials_of(std::span<const ValuePtr* const> values) {
  Key serials;
  for (const ValuePtr* value : values) {
    if ((*value)->serial == 0) (*value)->serial = ++serials_;
    serials.push_back((*value)->serial);
  }
  return serials;
}

bool SizeHistory::is_frequent(Choice& choice) const {
  Uses& all = choice.pattern->uses;
  all.note(iteration_);
  choice.uses.note(iteration_);
  if (choice.uses.count < kFrequentUses) return false;
  choice.uses.count = 0;
  return all.count - std::exchange(choice.pattern_uses_before, all.count) <=
         kFrequentShare * kFrequentUses;
}

// Another layer has weights of its own. The same layer's next iteration mostly reads what the last
// one read or made.
void SizeHistory::notice_next_iteration(const SkeletonHistory& known, const Key& parameters) {
  const auto is_continued = [&](const Exact& exact) {
    const auto is_known = [&](uint64_t x) { return std::ranges::binary_search(exact.values, x); };
    return exact.iteration == iteration_ &&
           2 * std::ranges::count_if(parameters, is_known) > std::ssize(parameters);
  };
  if (std::ranges::any_of(known.exact, is_continued)) ++iteration_;
}

SizeHistory::Choice SizeHistory::first_choice(const Fragments& sequence, const Wiring& wiring) {
  const Fragments leaves = leaves_of(sequence);
  const Dims numbers = numbers_of(leaves);
  SkeletonHistory& known = skeletons_.insert(history_key(leaves), capacity(), /*cost=*/0);
  if (const Declared* declared = find_declared(known, numbers)) {
    return {PaddedFragments::make(sequence, declared->variation, numbers, declared->sizes,
                                  padded_codes_)};
  }
  const auto is_this_sequence = [&](const Exact& exact) {
    return std::ranges::equal(exact.leaves, leaves, {}, &Fragment::id, &Fragment::id);
  };
  if (std::ranges::any_of(known.exact, is_this_sequence)) return {};

  std::shared_ptr<Pattern> pattern;
  for (const std::shared_ptr<Pattern>& candidate : known.patterns) {
    if (!pattern && candidate->variation.fits(numbers)) pattern = candidate;
  }
  if (!pattern) {
    Key values = serials_of(wiring.parameters);
    notice_next_iteration(known, values);
    const bool has_padded_inputs = std::ranges::any_of(
        wiring.parameters, [](const ValuePtr* value) { return (*value)->padding != nullptr; });
    pattern = infer_pattern(known, leaves, numbers, has_padded_inputs ? 1 : kExactSizes);
    if (!pattern) {
      std::ranges::copy(serials_of(wiring.kept), std::back_inserter(values));
      remember_exact(leaves, std::move(values));
      return {};
    }
    remember(known.patterns, pattern, kMaxPatterns);
  }
  return padded_choice(sequence, pattern, true);
}

// A rare short batch is not worth a compile, so it borrows the next bucket's program if that
// exists.
SizeHistory::Choice SizeHistory::padded_choice(const Fragments& sequence,
                                               const std::shared_ptr<Pattern>& pattern,
                                               bool may_borrow) {
  const Fragments leaves = leaves_of(sequence);
  const Dims numbers = numbers_of(leaves);
  const Variation& variation = pattern->variation;
  std::optional<Dims> sizes = affordable_sizes(leaves, variation, numbers);
  if (!sizes) return {};
  for (size_t i = 0; i < sizes->size(); ++i) {
    if (variation.symbols()[i].role != hlo::Role::kSize) (*sizes)[i] = 0;
  }
  const auto is_free = [&](const Dims& other) {
    return is_affordable(leaves, variation, other, Buckets::kWide);
  };
  const auto can_serve = [&](const Dims& other) {
    const auto is_near = [](int64_t own, int64_t theirs) { return theirs <= 2 * own; };
    return std::ranges::equal(*sizes, other, std::less_equal()) &&
           (is_free(other) || (std::ranges::equal(*sizes, other, is_near) &&
                               is_affordable(leaves, variation, other)));
  };
  std::vector<Dims>& buckets = pattern->buckets;
  const bool is_new = std::ranges::count(buckets, *sizes) == 0;
  const auto lender =
      is_new && may_borrow ? std::ranges::find_if(buckets, can_serve) : buckets.end();
  const bool borrows = lender != buckets.end();
  if (borrows) sizes = *lender;
  if (is_new && !borrows && buckets.size() < kMaxBuckets) buckets.push_back(*sizes);
  return {PaddedFragments::make(sequence, variation, numbers, *sizes, padded_codes_),
          pattern,
          {},
          pattern->uses.count,
          borrows && !is_free(*sizes)};
}

std::shared_ptr<SizeHistory::Pattern> SizeHistory::infer_pattern(const SkeletonHistory& known,
                                                                 const Fragments& leaves,
                                                                 const Dims& numbers,
                                                                 size_t needed) const {
  struct Sample {
    int64_t differences;
    uint64_t iteration;
    Dims numbers;
  };
  std::vector<Sample> earlier;
  for (const Exact& exact : known.exact) {
    if (exact.iteration == iteration_) continue;
    Dims theirs = numbers_of(exact.leaves);
    const int64_t differences = count_differences(numbers, theirs);
    if (differences > 0) earlier.push_back({differences, exact.iteration, std::move(theirs)});
  }
  // The nearest, and of those the newest, one from each iteration.
  std::ranges::reverse(earlier);
  std::ranges::stable_sort(earlier, {}, &Sample::differences);
  std::map<uint64_t, Dims> chosen;
  for (Sample& sample : earlier) {
    // One that differs in far more has another cause, such as another batch size, and proves
    // nothing. One that differs in a few more only lacks the nearest one's coincidences.
    if (chosen.size() == kMaxSamples || 2 * sample.differences > 3 * earlier[0].differences) break;
    chosen.try_emplace(sample.iteration, std::move(sample.numbers));
  }
  if (chosen.size() < needed) return nullptr;

  std::vector<Dims> samples;
  // If new patterns keep being needed, some number varies that each of them took to be fixed.
  std::set<uint64_t> pattern_iterations;
  for (const std::shared_ptr<Pattern>& pattern : known.patterns)
    pattern_iterations.insert(pattern->iteration);
  if (pattern_iterations.size() > kExactSizes) {
    const auto distance = [&](const std::shared_ptr<Pattern>& pattern) {
      return count_differences(numbers, pattern->variation.sample());
    };
    samples.push_back(std::ranges::min(known.patterns, {}, distance)->variation.sample());
  }
  for (auto& [when, sample] : chosen) samples.push_back(std::move(sample));
  samples.push_back(numbers);
  return std::make_shared<Pattern>(Pattern{Variation(leaves, samples), iteration_});
}

}  // namespace torch_pjrt::graph
