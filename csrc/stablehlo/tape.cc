#include "stablehlo/tape.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/key.h"
#include "stablehlo/limited.h"

namespace torch_pjrt::hlo {
namespace {

std::vector<Step> needed_steps(const std::vector<Step>& all, const Values& returned) {
  std::unordered_set<int> used;
  for (const Value& value : returned) used.insert(value.id());
  const auto is_used = [&](const Value& value) { return used.contains(value.id()); };
  std::vector<Step> needed;
  for (auto step = all.rbegin(); step != all.rend(); ++step) {
    if (std::ranges::none_of(step->results, is_used)) continue;
    used.insert(step->operands.begin(), step->operands.end());
    needed.push_back(*step);
  }
  std::ranges::reverse(needed);
  return needed;
}

}  // namespace

Tape::Tape(const Values& parameters, const std::vector<Step>& all, const Values& returned,
           bool can_replay)
    : parameter_count(parameters.size()), replayable(can_replay), is_limited(Limited::is_on()) {
  std::unordered_map<int, int> renumbered;
  const auto note = [&](uint64_t word) { skeleton = hash_combine(skeleton, word); };
  const auto add_numbers = [&](const Dims& more, Role role) {
    const size_t first = numbers.size();
    numbers.insert(numbers.end(), more.begin(), more.end());
    roles.resize(numbers.size(), role);
    note(more.size());
    return first;
  };
  const auto define = [&](const Value& value) {
    renumbered[value.id()] = static_cast<int>(types.size());
    types.push_back(value.type());
    first_size.push_back(add_numbers(value.dims(), Role::kSize));
    note(static_cast<uint64_t>(value.dtype()));
  };

  std::ranges::for_each(parameters, define);
  if (!replayable) {
    for (const Step& step : all) note(hash_bytes(step.op));
    std::ranges::for_each(returned, define);
    return;
  }
  steps = needed_steps(all, returned);
  for (Step& step : steps) {
    note(hash_bytes(step.op));
    for (int& operand : step.operands) note(operand = renumbered.at(operand));
    step.first_number = add_numbers(step.details.numbers, step.details.role);
    std::ranges::for_each(step.results, define);
  }
  for (const Value& value : returned) note(results.emplace_back(renumbered.at(value.id())));
}

}  // namespace torch_pjrt::hlo
