// Sends and receives. They go through the host on every platform: a chip runs its programs in
// order, so two ranks that each send before they receive would wait for one another.
#pragma once

#include "distributed/communicator.h"

namespace torch_pjrt::distributed {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// It waits neither for the tensor's values nor for the peer.
WorkPtr send(const Request& request, Peers& peers, const Tensor& tensor, int peer, int tag);
// With no peer, from any.
WorkPtr receive(const Request& request, const Membership& members, const Tensor& tensor,
                std::optional<int> peer, int tag);
// It is complete once all of them are.
WorkPtr batch_of(std::vector<WorkPtr> messages);

}  // namespace torch_pjrt::distributed
