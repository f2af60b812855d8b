#include "distributed/host_collectives.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "backend/device/dtypes.h"

namespace torch_pjrt::distributed {

at::Tensor bytes_at(void* data, int64_t count) { return at::from_blob(data, {count}, at::kByte); }

void run_over_gloo(c10d::Backend& gloo, const runtime::GroupCall& call, std::byte* operands,
                   const runtime::Group::Deliver& deliver) {
  using hlo::Collective;
  const Collective& collective = call.collective;
  const int64_t ranks = gloo.getSize();
  std::vector<int64_t> sizes;
  for (const hlo::Type& type : call.operands) sizes.push_back(type.bytes());
  at::Tensor all = bytes_at(operands, c10::sum_integers(sizes));

  if (collective.kind == Collective::kAllGather) {
    at::Tensor gathered = all.new_empty({ranks * all.numel()});
    gloo._allgather_base(gathered, all, {.timeout = call.timeout})->wait();
    all = gathered.view({ranks, -1});
  } else if (collective.kind == Collective::kBroadcast) {
    std::vector tensors{all};
    gloo.broadcast(tensors, {.rootRank = collective.root, .timeout = call.timeout})->wait();
  } else if (collective.kind != Collective::kAllToAll) {
    // Gloo's own reduce-scatter is an all-reduce too, with more copies.
    constexpr std::array kOps{c10d::ReduceOp::SUM, c10d::ReduceOp::MIN, c10d::ReduceOp::MAX};
    std::vector tensors{all.view(backend::to_torch(call.operands[0].dtype))};
    c10d::AllreduceOptions options;
    options.reduceOp = kOps.at(collective.reduction);
    options.timeout = call.timeout;
    gloo.allreduce(tensors, options)->wait();
  }

  std::vector<at::Tensor> pieces = all.split_with_sizes(sizes, -1);
  for (size_t i = 0; i < pieces.size(); ++i) {
    at::Tensor result = pieces[i].contiguous();
    if (collective.kind == Collective::kReduceScatter) {
      result = result.view({ranks, -1})[gloo.getRank()];
    } else if (collective.kind == Collective::kAllToAll) {
      std::vector<int64_t> even;
      result = result.new_empty(result.sizes());
      gloo.alltoall_base(result, pieces[i], even, even, {.timeout = call.timeout})->wait();
    }
    deliver(i, static_cast<const std::byte*>(result.const_data_ptr()));
  }
}

}  // namespace torch_pjrt::distributed
