// The ranks that share collectives, as a launch sees them.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "base/error.h"
#include "runtime/replica_groups.h"
#include "stablehlo/builders/collective.h"

namespace torch_pjrt::runtime {

class Group;

// One collective. Each operand gives a result, as if it had a call of its own.
struct GroupCall {
  std::shared_ptr<Group> group;
  hlo::Collective collective;
  std::vector<hlo::Type> operands;  // Those of a reduction have one dtype.
  uint64_t sequence;                // Counts the group's collectives, from 1.
  std::string description;          // The same on every rank of a correct job.
  std::string site;
  std::chrono::milliseconds timeout;
};
using GroupCallPtr = std::shared_ptr<const GroupCall>;

// What a rank is about to launch, as it describes that to the other ranks.
struct Proposal {
  enum Extent : uint8_t { kCollective, kProgram, kSeries };

  Extent extent;
  uint64_t hash;
  bool has_failed;    // It cannot be launched.
  hlo::Dims numbers;  // Every proposal has equally many.
};

class Group {
 public:
  // Takes the position of a result, and its bytes.
  using Deliver = std::function<void(size_t, const std::byte*)>;

  virtual ~Group() = default;

  virtual int size() const = 0;
  virtual const ReplicaGroups& replicas() const = 0;
  // The same call as the group's next one, for a replay.
  virtual GroupCallPtr repeat(const GroupCall& call) = 0;
  // Waits for all ranks' proposals. If they are equal, it gives the largest of each number. If not,
  // it gives nothing, and this rank must propose a smaller extent. Raises if a rank is lost, has
  // failed, or calls another collective.
  virtual std::optional<hlo::Dims> agree(const GroupCall& first, const Proposal& proposal) = 0;
  // The largest of each over the ranks, which must have just agreed.
  virtual hlo::Dims largest_after_agreeing(const GroupCall& first, hlo::Dims numbers) = 0;
  // For ranks that the plugin does not span. The operands lie end to end, and may be overwritten.
  virtual void run_on_host(const GroupCall& call, std::byte* operands, const Deliver& deliver) = 0;
  // A hash that is the same on every rank, and differs from call to call and from group to group.
  virtual uint64_t hash_of(const GroupCall& call) const = 0;
  // Aborts the group, and returns an error that names the ranks that are missing or differ.
  virtual Error explain(const GroupCall& call, const std::string& cause) = 0;
  virtual bool is_aborted() = 0;
};

}  // namespace torch_pjrt::runtime
