#include "distributed/slices.h"

#include <ranges>

namespace torch_pjrt::distributed {
namespace {

// Metrics and batch statistics are gathered too, and are smaller than this.
constexpr int64_t kMaxBytesGatheredAcross = 1 << 20;

// Objects, as of a checkpoint's plan, travel as integers.
bool shards_model(const GroupCall& call) {
  using enum hlo::Collective::Kind;
  int64_t bytes = 0;
  for (const hlo::Type& type : call.operands) bytes += is_float(type.dtype) ? type.bytes() : 0;
  const hlo::Collective::Kind kind = call.collective.kind;
  if (kind == kAllGather) return bytes > kMaxBytesGatheredAcross;
  return (kind == kReduceScatter || kind == kAllToAll) && bytes > 0;
}

}  // namespace

bool crosses_slices(const Peers& peers) {
  return std::ranges::adjacent_find(peers.slices(), std::not_equal_to()) != peers.slices().end();
}

SliceParts parts_for(const GroupCall& call, const Peers& peers, const std::string& group_name) {
  std::map<int64_t, std::vector<int>> by_slice;
  for (int i = 0; i < peers.size(); ++i) by_slice[peers.slices()[i]].push_back(i);
  const auto expect = [&](bool holds, const char* rule) {
    if (holds) return;
    const auto numbers = std::views::keys(by_slice);
    const std::vector<int>& ranks = peers.members().global_ranks;
    fail_as(ErrorKind::kNotImplemented, call.description, ": the group \"", group_name,
            "\" of ranks ", hlo::Dims(ranks.begin(), ranks.end()), " crosses the slices ",
            hlo::Dims(numbers.begin(), numbers.end()), ", ", rule);
  };
  expect(!shards_model(call),
         "which only the replicated axis of HSDP or DDP may do; make that the mesh's first axis");

  const int rank = peers.members().rank;
  SliceParts parts{by_slice[peers.slices()[rank]], {}};
  const size_t place = std::ranges::find(parts.inside, rank) - parts.inside.begin();
  for (const std::vector<int>& ranks : std::views::values(by_slice)) {
    expect(ranks.size() == parts.inside.size(), "and so must have equally many ranks in each");
    parts.across.push_back(ranks[place]);
  }
  return parts;
}

}  // namespace torch_pjrt::distributed
