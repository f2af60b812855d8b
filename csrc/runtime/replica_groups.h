// The devices that a group's programs are compiled for. libtpu refuses most parts of a slice, such
// as every second chip, so a program spans the whole slice, and the group is one of its replica
// groups.
#pragma once

#include "stablehlo/ir/type.h"

namespace torch_pjrt::runtime {

struct ReplicaGroups {
  std::vector<int> devices;       // A replica for each. None for a group that uses the host.
  std::vector<hlo::Dims> groups;  // Of replicas, all of one size.
};

// `members` are device ids in the order of ranks. The slice's ids count from 0; with a size of 0,
// or one that the group's does not divide, the span is the members alone.
ReplicaGroups replica_groups_of(const std::vector<int>& members, int slice_size);

// Whether one program can hold both's collectives. They must span the same devices, and be axes of
// a mesh, or one must divide the other.
bool form_mesh(const ReplicaGroups& a, const ReplicaGroups& b);

}  // namespace torch_pjrt::runtime
