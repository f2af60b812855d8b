// Ranks launch a program with collectives only once they know that all will launch the same one.
//
// With several groups, they ask each in the order of first use, and stop at the first that differs.
// That is sound because the groups form a mesh: a row that stops never joins the next group's round
// with this proposal, and it has a rank in every column, so every other row stops there.
#pragma once

#include <future>

#include "runtime/launch/launcher.h"

namespace torch_pjrt::runtime {

// Ranks whose programs differ only in their sizes tell each other those, and later pad alike.
class SizeExchange {
 public:
  struct Range {
    hlo::Dims least;
    hlo::Dims largest;
    bool is_review = false;  // It is sent even if the programs are equal, so buckets can shrink.
  };
  using Outcome = std::shared_future<std::optional<Range>>;

  SizeExchange(uint64_t skeleton, Range own) : skeleton(skeleton), own(std::move(own)) {}
  ~SizeExchange() { promise_.set_value(std::move(all)); }
  SizeExchange(const SizeExchange&) = delete;
  SizeExchange& operator=(const SizeExchange&) = delete;

  // It becomes ready when this is destroyed, however the launch has ended.
  Outcome outcome() { return promise_.get_future(); }

  const uint64_t skeleton;
  const Range own;
  std::optional<Range> all;

 private:
  std::promise<std::optional<Range>> promise_;
};

// Consecutive launches of one flush, on which the ranks agree once. Only the last may have checks,
// since the others must be told of a failed check before the next collective.
class LaunchSeries {
 public:
  // These three are for the recording thread.
  bool admits(const Launch& launch) const;
  void add(const Launch& launch);
  void close() { closed_.set_value(); }

  // For each of its launches in turn. Null means that each must be agreed on alone.
  std::optional<int> next_launch_id();

 private:
  bool has_failed() const;

  std::vector<GroupCallPtr> first_calls_;
  std::vector<Program> programs_;
  std::vector<OutcomePtr> inputs_;
  uint64_t fingerprint_ = 0;
  std::promise<void> closed_;

  uint64_t launched_ = 0;
  std::optional<uint64_t> agreed_hash_;
};

// Gives an id that is the same on every rank and not 0, or null if the launch must be split around
// its collectives. Raises as Group::agree does.
std::optional<int> agree_to_launch(Launch& launch, bool has_failed);

}  // namespace torch_pjrt::runtime
