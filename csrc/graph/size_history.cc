#include "graph/size_history.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/limits.h"

namespace torch_pjrt::graph {
namespace {

using hlo::Dims;

// Two sizes are common, as with a last, short batch. Padding starts with the third.
constexpr size_t kExactSizes = 2;
// A padded size that makes up this share of its family's last uses gets its own program.
constexpr int64_t kSettlingUses = 64;
constexpr int64_t kSettlingShare = 8;
constexpr size_t kMostExact = 64;
constexpr size_t kMostFamilies = 16;
constexpr size_t kOpsPerProgram = 256;
constexpr size_t kOpsOfOverhead = 16;  // Remembering a run costs about as much as these.

template <class T>
void remember(std::deque<T>& items, T item, size_t most) {
  if (items.size() == most) items.pop_front();
  items.push_back(std::move(item));
}

}  // namespace

PaddedRunPtr SizeHistory::choose(const Run& run, uint64_t window, bool has_padded_inputs) {
  Key key(run.size());
  std::ranges::transform(run, key.begin(), &Fragment::id);
  auto choice = choices_.find(key);
  if (choice == choices_.end()) {
    remembered_ops_ += run.size() + kOpsOfOverhead;
    if (remembered_ops_ > kOpsPerProgram * runtime::most_programs) {
      // Choices follow from the skeletons, so those are kept unless they are what has grown.
      if (2 * skeletons_.size() > choices_.size()) skeletons_.clear();
      choices_.clear();
      remembered_ops_ = run.size();
    }
    choice = choices_.emplace(std::move(key), first_choice(run, window, has_padded_inputs)).first;
  }
  if (choice->second.padded && has_settled(choice->second, window)) {
    choice->second = {};
    remember(skeletons_[skeleton_of(run)].exact, {run, window}, kMostExact);
  }
  return choice->second.padded;
}

bool SizeHistory::has_settled(Choice& choice, uint64_t window) {
  Uses& all = choice.family->uses;
  all.note(window);
  choice.uses.note(window);
  if (choice.uses.count < kSettlingUses) return false;
  choice.uses.count = 0;
  return all.count - std::exchange(choice.family_uses_before, all.count) <=
         kSettlingShare * kSettlingUses;
}

SizeHistory::Choice SizeHistory::first_choice(const Run& run, uint64_t window,
                                              bool has_padded_inputs) {
  Skeleton& known = skeletons_[skeleton_of(run)];
  const auto is_this_run = [&](const Exact& exact) {
    return std::ranges::equal(exact.run, run, {}, &Fragment::id, &Fragment::id);
  };
  if (std::ranges::any_of(known.exact, is_this_run)) return {};

  const Dims numbers = numbers_of(run);
  std::shared_ptr<Family> family;
  for (const std::shared_ptr<Family>& candidate : known.families) {
    if (!family && candidate->variation.fits(numbers)) family = candidate;
  }
  if (!family) {
    family = found_family(known, run, numbers, window, has_padded_inputs ? 1 : kExactSizes);
    if (family) remember(known.families, family, kMostFamilies);
  }
  if (!family) {
    remember(known.exact, {run, window}, kMostExact);
    return {};
  }
  return {PaddedRun::make(run, family->variation, numbers), family, {}, family->uses.count};
}

std::shared_ptr<SizeHistory::Family> SizeHistory::found_family(const Skeleton& known,
                                                               const Run& run, const Dims& numbers,
                                                               uint64_t window, size_t needed) {
  struct Sample {
    int64_t differences;
    uint64_t window;
    Dims numbers;
  };
  std::vector<Sample> earlier;
  for (const Exact& exact : known.exact) {
    if (exact.window == window) continue;
    Dims theirs = numbers_of(exact.run);
    const int64_t differences = count_differences(numbers, theirs);
    if (differences > 0) earlier.push_back({differences, exact.window, std::move(theirs)});
  }
  // The nearest, and of those the newest, one from each window.
  std::ranges::reverse(earlier);
  std::ranges::stable_sort(earlier, {}, &Sample::differences);
  std::map<uint64_t, Dims> chosen;
  for (Sample& sample : earlier) {
    // One that differs in more has another cause, such as another batch size, and proves nothing.
    if (chosen.size() == kExactSizes || sample.differences > earlier[0].differences) break;
    chosen.try_emplace(sample.window, std::move(sample.numbers));
  }
  if (chosen.size() < needed) return nullptr;

  std::vector<Dims> samples;
  // If families keep being founded, something varies that each took to be fixed.
  std::set<uint64_t> foundings;
  for (const std::shared_ptr<Family>& family : known.families) foundings.insert(family->window);
  if (foundings.size() > kExactSizes) {
    const auto distance = [&](const std::shared_ptr<Family>& family) {
      return count_differences(numbers, family->variation.sample());
    };
    samples.push_back(std::ranges::min(known.families, {}, distance)->variation.sample());
  }
  for (auto& [when, sample] : chosen) samples.push_back(std::move(sample));
  samples.push_back(numbers);
  return std::make_shared<Family>(Family{Variation(run, samples), window});
}

}  // namespace torch_pjrt::graph
