#include "runtime/launch/agreement.h"

#include <algorithm>
#include <span>

#include "base/key.h"
#include "runtime/counters.h"

namespace torch_pjrt::runtime {
namespace {

using Calls = std::vector<GroupCallPtr>;

// The numbers of a proposal. The largest complement gives the least value.
enum Number : uint8_t { kFingerprint, kFingerprintComplement, kIsReview, kCallHash };

bool has_group(const Calls& calls, const GroupCall& call) {
  return std::ranges::count(calls, call.group, &GroupCall::group) > 0;
}

void add_first_calls(Calls& first_calls, const Calls& calls) {
  for (const GroupCallPtr& call : calls) {
    if (!has_group(first_calls, *call)) first_calls.push_back(call);
  }
}

std::optional<hlo::Dims> ask_each_group(const Calls& first_calls, Proposal::Extent extent,
                                        uint64_t hash, bool has_failed, uint64_t fingerprint,
                                        bool is_review) {
  ++counters.agreements;
  const auto bits = static_cast<int64_t>(fingerprint);
  Proposal proposal{extent, hash_combine(hash, extent), has_failed, {bits, ~bits, is_review, 0}};
  for (const GroupCallPtr& call : first_calls) {
    int64_t& call_hash = proposal.numbers[kCallHash];
    call_hash = std::max(call_hash, static_cast<int64_t>(call->group->hash_of(*call) / 2));
  }
  for (const GroupCallPtr& call : first_calls) {
    std::optional<hlo::Dims> largest = call->group->agree(*call, proposal);
    if (!largest) return std::nullopt;
    proposal.numbers = *std::move(largest);
    ++proposal.hash;  // A round must never match another rank's earlier one.
  }
  return proposal.numbers;
}

SizeExchange::Range exchange_sizes(const Calls& first_calls, const SizeExchange::Range& own) {
  hlo::Dims numbers = own.largest;
  std::ranges::transform(own.least, std::back_inserter(numbers), std::bit_not());
  for (const GroupCallPtr& call : first_calls) {
    numbers = call->group->largest_after_agreeing(*call, std::move(numbers));
  }
  SizeExchange::Range all;
  std::ranges::transform(std::span(numbers).last(own.least.size()), std::back_inserter(all.least),
                         std::bit_not());
  numbers.resize(own.largest.size());
  all.largest = std::move(numbers);
  return all;
}

int launch_id(uint64_t hash, uint64_t position) {
  return static_cast<int>(hash_combine(hash, position) % INT32_MAX) + 1;
}

}  // namespace

bool LaunchSeries::admits(const Launch& launch) const {
  return std::ranges::all_of(launch.collectives, [&](const GroupCallPtr& call) {
    const auto forms_mesh = [&](const GroupCallPtr& first) {
      return form_mesh(first->group->replicas(), call->group->replicas());
    };
    return has_group(first_calls_, *call) || std::ranges::all_of(first_calls_, forms_mesh);
  });
}

void LaunchSeries::add(const Launch& launch) {
  add_first_calls(first_calls_, launch.collectives);
  programs_.push_back(launch.program);
  for (const CellPtr& input : launch.inputs) inputs_.push_back(input->outcome);
  fingerprint_ = hash_combine(fingerprint_, launch.fingerprint);
}

bool LaunchSeries::has_failed() const {
  try {
    for (const Program& program : programs_) program.get();
  } catch (...) {
    return true;
  }
  return std::ranges::any_of(inputs_, [](const OutcomePtr& x) { return x->failure() != nullptr; });
}

std::optional<int> LaunchSeries::next_launch_id() {
  if (launched_++ == 0) {
    closed_.get_future().wait();
    if (programs_.size() == 1) return std::nullopt;
    const std::optional<hlo::Dims> numbers =
        ask_each_group(first_calls_, Proposal::kSeries, fingerprint_, has_failed(), 0, false);
    if (numbers) agreed_hash_ = (*numbers)[kCallHash];
  }
  return agreed_hash_ ? std::optional(launch_id(*agreed_hash_, launched_)) : std::nullopt;
}

std::optional<int> agree_to_launch(Launch& launch, bool has_failed) {
  const std::shared_ptr<SizeExchange> sizes = std::move(launch.sizes);
  if (launch.series) {
    if (const std::optional<int> id = launch.series->next_launch_id()) return id;
  }
  Calls first_calls;
  add_first_calls(first_calls, launch.collectives);
  const std::optional<hlo::Dims> numbers =
      ask_each_group(first_calls, launch.is_fused ? Proposal::kProgram : Proposal::kCollective,
                     sizes ? sizes->skeleton : launch.fingerprint, has_failed, launch.fingerprint,
                     sizes && sizes->own.is_review);
  if (!numbers) return std::nullopt;
  const bool is_same = (*numbers)[kFingerprint] == ~(*numbers)[kFingerprintComplement];
  const bool is_review = (*numbers)[kIsReview] != 0;
  if (sizes && (!is_same || is_review)) {
    sizes->all = exchange_sizes(first_calls, sizes->own);
    sizes->all->is_review = is_review;
  }
  return is_same ? std::optional(launch_id((*numbers)[kCallHash], 0)) : std::nullopt;
}

}  // namespace torch_pjrt::runtime
