#include "graph/padding/group_sizes.h"

#include <algorithm>
#include <utility>

#include "graph/nodes/subgraph.h"
#include "runtime/limits.h"

namespace torch_pjrt::graph {
namespace {

using hlo::Dims;

// After this many flushes, the bucket shrinks to the largest that any rank needed in them.
constexpr int kFlushesBetweenReviews = 256;
constexpr size_t kMaxSamples = 32;

Dims larger_of(Dims numbers, const Dims& others) {
  for (size_t i = 0; i < others.size(); ++i) numbers[i] = std::max(numbers[i], others[i]);
  return numbers;
}

}  // namespace

void GroupSizes::Known::learn(const Fragments& leaves, const runtime::SizeExchange::Range& range) {
  if (!variation && range.least == range.largest) return;
  largest = larger_of(range.largest, range.is_review ? Dims() : largest);
  if (range.is_review) {
    recent_largest.clear();
    flushes = 0;
  }
  const bool fits = variation && variation->fits(range.least) && variation->fits(range.largest);
  if (fits || samples.size() >= kMaxSamples) return;
  samples.insert(samples.end(), {range.least, range.largest});
  variation.emplace(leaves, samples);
}

GroupSizes::Choice GroupSizes::choose(const Fragments& sequence, uint64_t flush_number,
                                      runtime::Phase::Kind phase) {
  const Fragments leaves = leaves_of(sequence);
  const Dims numbers = numbers_of(leaves);
  uint64_t skeleton = skeleton_of(leaves);
  for (const FragmentPtr& fragment : leaves) {
    if (fragment->is_collective) skeleton = hash_combine(skeleton, fragment->id);
  }
  Known* known = known_.find(skeleton);
  if (known == nullptr) known = &known_.insert(skeleton, runtime::max_programs);

  bool is_review = false;
  if (std::exchange(known->flush_number, flush_number) != flush_number) {
    for (const runtime::SizeExchange::Outcome& outcome : std::exchange(known->outcomes, {})) {
      if (const auto& range = outcome.get()) known->learn(leaves, *range);
    }
    is_review = known->variation && ++known->flushes >= kFlushesBetweenReviews;
  }
  known->recent_largest = larger_of(numbers, known->recent_largest);
  const auto exchange = std::make_shared<runtime::SizeExchange>(
      skeleton, runtime::SizeExchange::Range{numbers, known->recent_largest, is_review});
  last_in_phase_[phase] = {flush_number, known->outcomes.emplace_back(exchange->outcome())};
  return {pad(sequence, *known, numbers), exchange};
}

// A size past the group's bucket gets its own, which the others then learn of.
PaddedFragmentsPtr GroupSizes::pad(const Fragments& sequence, const Known& known,
                                   const Dims& numbers) {
  if (!known.variation || !known.variation->fits(numbers)) return nullptr;
  const Variation& variation = *known.variation;
  Dims sizes = variation.padded_sizes(larger_of(numbers, known.largest), Buckets::kTight);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (variation.symbols()[i].role != hlo::Role::kSize) sizes[i] = 0;
  }
  Key key(sizes.begin(), sizes.end());
  key.push_back(known.samples.size());
  std::ranges::transform(sequence, std::back_inserter(key), &Fragment::id);
  if (const PaddedFragmentsPtr* padded = padded_.find(key)) return *padded;
  const bool fits = is_affordable(leaves_of(sequence), variation, sizes, Buckets::kShared);
  return padded_.insert(std::move(key), runtime::max_programs) =
             fits ? PaddedFragments::make(sequence, variation, numbers, sizes, padded_codes_)
                  : nullptr;
}

}  // namespace torch_pjrt::graph
