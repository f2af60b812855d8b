// Groups that cross TPU slices. No program spans two slices, so such a group goes through the host,
// which is fast enough only to sum the gradients of replicas.
#pragma once

#include "distributed/peers.h"

namespace torch_pjrt::distributed {

// Positions in the group, each with this rank among them.
struct SliceParts {
  std::vector<int> inside;  // The ranks of this slice.
  std::vector<int> across;  // The rank at the same place in each slice.
};

bool crosses_slices(const Peers& peers);
// Raises for a collective that shards a model, and for a group with more ranks in some slice.
SliceParts parts_for(const GroupCall& call, const Peers& peers, const std::string& group_name);

}  // namespace torch_pjrt::distributed
