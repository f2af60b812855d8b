// "tpu_dist": each of c10d's collectives, made from the communicator's five.
#pragma once

#include "distributed/messages.h"

namespace torch_pjrt::distributed {

class ProcessGroup final : public c10d::Backend {
 public:
  using Lists = std::vector<Tensors>;
  using Splits = std::vector<int64_t>;

  ProcessGroup(const Membership& members, std::chrono::milliseconds timeout, Connect connect);

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(Tensor& output, Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall_base(Tensor& output, Tensor& input, Splits& output_splits, Splits& input_splits,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

  // Every rank must call this same form, with the same sizes, so the hosts need not agree on them.
  Tensor even_all_to_all(const Tensor& input);

  // The greatest of each number over the ranks. The hosts exchange them, so nothing is read.
  std::vector<int64_t> largest(c10::Device device, std::vector<int64_t> numbers);

  // Neighbouring collectives share a program anyway, so this only gathers sends and receives.
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override;
  c10::intrusive_ptr<Options> getBackendOptions() override;

  const std::string getBackendName() const override { return "tpu_dist"; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    communicator_.set_timeout(timeout);
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return communicator_.peers().sequence; }
  void abort() override;
  void shutdown() override;

 private:
  // `step` takes the Request, and fills `results`.
  template <class Step>
  WorkPtr run(const char* name, std::chrono::milliseconds timeout, Tensors results, Step step);
  const Membership& members() const { return communicator_.peers().members(); }
  void check_root(const Request& request, int64_t root) const;
  // Adds a send or a receive to the batch that is being coalesced, if there is one.
  WorkPtr noted(WorkPtr message);

  Communicator communicator_;
  std::mutex mutex_;
  std::optional<std::vector<WorkPtr>> coalesced_;
};

}  // namespace torch_pjrt::distributed
