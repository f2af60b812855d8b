// Records a group's collectives, for tensors of any dtype and strides. Like other ops, they give
// new tensors and wait for nothing.
#pragma once

#include "base/lru_cache.h"
#include "distributed/slices.h"

namespace torch_pjrt::distributed {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// The user's call, for errors and for telling ranks' calls apart.
struct Request {
  std::string name;
  milliseconds timeout;
  std::string group_name = {};
};

// Returns the gloo of members that have none yet.
using Connect = c10::intrusive_ptr<c10d::Backend> (*)(const Membership&, milliseconds);

// Pieces are joined and split along dimension 0. Several tensors make one collective, in which each
// keeps its own shape.
class Communicator {
 public:
  Communicator(Membership members, milliseconds timeout, Connect connect);

  Peers& peers() const { return *peers_; }
  Connect connect() const { return connect_; }
  // The device of the last collective, or -1.
  c10::DeviceIndex device() const { return device_; }
  // The members at these positions, which must include this rank's.
  Membership part(const std::vector<int>& ranks, c10::intrusive_ptr<c10d::Store> store) const;
  void set_timeout(milliseconds timeout);
  void abort(const std::string& why);

  Tensors all_reduce(const Request& request, const Tensors& xs, const c10d::ReduceOp& op);
  Tensors reduce_scatter(const Request& request, const Tensors& xs, const c10d::ReduceOp& op);
  Tensors all_gather(const Request& request, Tensors xs);
  Tensor all_to_all(const Request& request, const Tensor& x);
  Tensor broadcast(const Request& request, const Tensor& x, int64_t root);
  // The largest of each over the ranks. It waits for them. A dry run gets its own back.
  std::vector<int64_t> largest(const Request& request, c10::Device device,
                               std::vector<int64_t> numbers);

 private:
  Tensors reduce(const Request& request, Tensors xs, const c10d::ReduceOp& op, bool scatters);
  Tensors combine(const Request& request, Tensors xs, c10d::ReduceOp::RedOpType op, bool scatters);
  Tensors record(const Request& request, const hlo::Collective& collective, const Tensors& xs);
  Tensors append(const Request& request, const hlo::Collective& collective, const Tensors& xs);
  Tensors reduce_across_slices(const Request& request, const SliceParts& parts,
                               hlo::Collective::Reduction reduction, const Tensors& xs);
  GroupCall next_call(const Request& request, std::string description) const;
  backend::Queue& bind(const GroupCall& call, c10::DeviceIndex device);

  const std::shared_ptr<Peers> peers_;
  const Connect connect_;
  std::mutex mutex_;
  std::atomic<c10::DeviceIndex> device_{-1};
  LruCache<graph::FragmentPtr> fragments_;
  // For a group with several ranks in each of several slices.
  std::once_flag once_;
  std::unique_ptr<Communicator> inside_slice_;
  std::unique_ptr<Communicator> across_slices_;
};

}  // namespace torch_pjrt::distributed
