// The ranks of one group, reached through the host: gloo carries their agreements, and the store
// tells who is missing.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/device/context.h"

namespace torch_pjrt::distributed {

using runtime::GroupCall;
using std::chrono::milliseconds;

// Gloo's tags below this one are the group's own.
constexpr int kFirstUserTag = 2;

struct Membership {
  c10::intrusive_ptr<c10d::Store> store;
  c10::intrusive_ptr<c10d::Backend> gloo;  // Null in a dry run, which has only one rank.
  int rank;
  std::vector<int> global_ranks;
};

class Peers final : public runtime::Group, public std::enable_shared_from_this<Peers> {
 public:
  Peers(Membership members, milliseconds timeout)
      : timeout(timeout), members_(std::move(members)) {}

  const Membership& members() const { return members_; }
  int size() const override { return static_cast<int>(members_.global_ranks.size()); }
  const runtime::ReplicaGroups& replicas() const override { return replicas_; }
  // The TPU slice of each rank, once it is connected.
  const hlo::Dims& slices() const { return slices_; }

  // These two wait for every rank, so pending collectives must have been started.
  void connect(const GroupCall& first, backend::Queue& queue);
  std::vector<int64_t> largest(const GroupCall& next, std::vector<int64_t> numbers);

  void record_on(backend::Queue& queue) { queue_ = &queue; }
  // Each future is ready once gloo has that send. It gives the last one's, or an invalid one.
  std::shared_future<void> take_turn_to_send(std::shared_future<void> own) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(last_send_, std::move(own));
  }
  // Later collectives raise, and no longer wait.
  void abort(const std::string& why);

  runtime::GroupCallPtr repeat(const GroupCall& call) override;
  std::optional<hlo::Dims> agree(const GroupCall& first,
                                 const runtime::Proposal& proposal) override;
  hlo::Dims largest_after_agreeing(const GroupCall& first, hlo::Dims numbers) override {
    return exchange(first, kLaunching, std::move(numbers));
  }
  void run_on_host(const GroupCall& call, std::byte* operands, const Deliver& deliver) override;
  uint64_t hash_of(const GroupCall& call) const override {
    return hash_combine(id_, call.sequence);
  }
  Error explain(const GroupCall& call, const std::string& cause) override;
  bool is_aborted() override;

  std::atomic<milliseconds> timeout;  // For a call that gives none.
  std::atomic<uint64_t> sequence;     // Of the last call.

 private:
  using Clock = std::chrono::steady_clock;
  // Each of the two threads that wait has a tag of its own.
  enum Tag : uint8_t { kLaunching, kRecording };
  struct Wait {
    std::string note;  // Empty once it is posted, or over.
    Clock::time_point since;
  };

  // The id of each rank's device, or none if the plugin does not span them.
  std::vector<int> find_devices(const GroupCall& first, backend::Queue& queue);
  // The largest of each number, over the ranks.
  std::vector<int64_t> exchange(const GroupCall& call, Tag waiter, std::vector<int64_t> numbers);
  std::string describe_missing_ranks(const GroupCall& call);
  void post(const std::string& note);
  void watch();
  void start_awaited_work();

  const Membership members_;
  uint64_t id_ = 0;
  runtime::ReplicaGroups replicas_;
  hlo::Dims slices_;
  std::atomic<backend::Queue*> queue_;

  std::mutex mutex_;
  std::array<Wait, 2> waits_;
  std::string failure_;
  std::shared_future<void> last_send_;

  // The watching thread's own.
  uint64_t last_op_ = 0;
  Clock::time_point last_op_seen_;
};

// Gloo's message, without its source line and its advice.
std::string brief(const std::exception& error);

}  // namespace torch_pjrt::distributed
