#include "distributed/process_group.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend/device/errors.h"
#include "distributed/uneven.h"

namespace torch_pjrt::distributed {
namespace {

// Later ops on the device come after a collective, so there is nothing to wait for.
class Recorded : public c10d::Work {
 public:
  explicit Recorded(Tensors results) : results_(std::move(results)) { finish(); }

  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  Tensors results_;
};

class Barrier final : public Recorded {
 public:
  explicit Barrier(backend::Queue& queue) : Recorded({}), queue_(queue) { queue.flush(); }

  bool isCompleted() override { return queue_.device.is_idle(); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    backend::guarded([&] { queue_.synchronize(); });
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    return Recorded::getFuture();
  }

 private:
  backend::Queue& queue_;
};

// DDP warns about a device with no timer. The host's times would say nothing about the device.
class NoTimer final : public c10d::Timer {
 public:
  explicit NoTimer(c10::Device /*device*/) {}
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};
using c10d::RegistererTimerRegistry, c10d::TimerRegistry;
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kPrivateUse1, NoTimer)

template <class Item>
const Item& only(const char* name, const std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, name,
                    ": a rank has one device, so expected one tensor or list, got ", items.size());
  return items[0];
}

void check_paired(const Request& request, size_t outputs, size_t inputs) {
  check_as(ErrorKind::kValue, outputs == inputs, request.name, ": expected an output for each of ",
           inputs, " inputs, got ", outputs);
}

void fill_each(const Tensors& pieces, const Tensors& sources) {
  for (size_t i = 0; i < pieces.size(); ++i) fill_from(pieces[i], sources[i]);
}

}  // namespace

ProcessGroup::ProcessGroup(const Membership& members, std::chrono::milliseconds timeout,
                           Connect connect)
    : Backend(members.rank, static_cast<int>(members.global_ranks.size())),
      communicator_(members, timeout, connect) {}

template <class Step>
WorkPtr ProcessGroup::run(const char* name, std::chrono::milliseconds timeout, Tensors results,
                          Step step) {
  const at::AutoDispatchBelowADInplaceOrView no_history;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (timeout.count() <= 0) timeout = communicator_.peers().timeout;
  backend::guarded([&] { step(Request{name, timeout, getGroupDesc()}); });
  return c10::make_intrusive<Recorded>(std::move(results));
}

void ProcessGroup::check_root(const Request& request, int64_t root) const {
  check_as(ErrorKind::kValue, root >= 0 && root < size_, request.name,
           ": expected a rank of a group of ", size_, ", got ", root);
}

WorkPtr ProcessGroup::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const Tensor& x = only("broadcast", tensors);
  return run("broadcast", options.timeout, tensors, [&](Request request) {
    check_root(request, options.rootRank);
    request.name += str(" from rank ", members().global_ranks[options.rootRank]);
    fill_from(x, communicator_.broadcast(request, x, options.rootRank));
  });
}

WorkPtr ProcessGroup::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  only("all_reduce", tensors);
  return allreduce_coalesced(tensors, {options});
}

WorkPtr ProcessGroup::allreduce_coalesced(Tensors& tensors,
                                          const c10d::AllreduceCoalescedOptions& options) {
  return run("all_reduce", options.timeout, tensors, [&](const Request& request) {
    fill_each(tensors, communicator_.all_reduce(request, tensors, options.reduceOp));
  });
}

WorkPtr ProcessGroup::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const Tensor& x = only("reduce", tensors);
  return run("reduce", options.timeout, tensors, [&](Request request) {
    check_root(request, options.rootRank);
    request.name += str(" to rank ", members().global_ranks[options.rootRank]);
    const Tensor all = communicator_.all_reduce(request, {x}, options.reduceOp)[0];
    if (rank_ == options.rootRank) fill_from(x, all);
  });
}

WorkPtr ProcessGroup::allgather(Lists& outputs, Tensors& inputs,
                                const c10d::AllgatherOptions& options) {
  const Tensor& x = only("all_gather", inputs);
  const Tensors& pieces = only("all_gather", outputs);
  return run("all_gather", options.timeout, pieces, [&](const Request& request) {
    check_pieces(request, pieces, size_, x);
    check_whole(request, pieces[rank_], 1, x);
    const Tensor rows = communicator_.all_gather(request, {as_row(x, pieces)})[0];
    for (int i = 0; i < size_; ++i) fill_from(pieces[i], rows[i]);
  });
}

// Here `outputs` has a list for each rank.
WorkPtr ProcessGroup::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) {
  return run("all_gather_coalesced", options.timeout, {}, [&](const Request& request) {
    for (const Tensors& list : outputs) check_paired(request, list.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      Lists pieces(1);
      for (const Tensors& list : outputs) pieces[0].push_back(list[i]);
      Tensors input{inputs[i]};
      allgather(pieces, input, options);
    }
  });
}

WorkPtr ProcessGroup::_allgather_base(Tensor& output, Tensor& input,
                                      const c10d::AllgatherOptions& options) {
  Tensors outputs{output}, inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr ProcessGroup::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::AllgatherOptions& options) {
  return run("all_gather", options.timeout, outputs, [&](const Request& request) {
    check_paired(request, outputs.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) check_whole(request, outputs[i], size_, inputs[i]);
    fill_each(outputs, communicator_.all_gather(request, inputs));
  });
}

WorkPtr ProcessGroup::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const Tensor& x = only("gather", inputs);
  const Tensors pieces = rank_ == options.rootRank ? only("gather", outputs) : Tensors();
  return run("gather", options.timeout, pieces, [&](Request request) {
    check_root(request, options.rootRank);
    if (rank_ == options.rootRank) check_pieces(request, pieces, size_, x);
    for (const Tensor& piece : pieces) check_whole(request, piece, 1, x);
    request.name += str(" to rank ", members().global_ranks[options.rootRank]);
    const Tensor rows = communicator_.all_gather(request, {x.unsqueeze(0)})[0];
    for (int i = 0; i < std::ssize(pieces); ++i) fill_from(pieces[i], rows[i]);
  });
}

WorkPtr ProcessGroup::scatter(Tensors& outputs, Lists& inputs,
                              const c10d::ScatterOptions& options) {
  const Tensor& own = only("scatter", outputs);
  return run("scatter", options.timeout, outputs, [&](Request request) {
    check_root(request, options.rootRank);
    Tensors pieces =
        rank_ == options.rootRank ? only("scatter", inputs) : Tensors(size_, at::zeros_like(own));
    check_pieces(request, pieces, size_, own);
    for (Tensor& piece : pieces) {
      check_whole(request, piece, 1, own);
      piece = piece.reshape(own.sizes());
    }
    request.name += str(" from rank ", members().global_ranks[options.rootRank]);
    fill_from(own, communicator_.all_to_all(request, at::stack(pieces))[options.rootRank]);
  });
}

WorkPtr ProcessGroup::reduce_scatter(Tensors& outputs, Lists& inputs,
                                     const c10d::ReduceScatterOptions& options) {
  const Tensor& own = only("reduce_scatter", outputs);
  const Tensors& pieces = only("reduce_scatter", inputs);
  return run("reduce_scatter", options.timeout, outputs, [&](const Request& request) {
    check_pieces(request, pieces, size_, own);
    check_whole(request, pieces[rank_], 1, own);
    fill_from(own, communicator_.reduce_scatter(request, {as_rows(pieces)}, options.reduceOp)[0]);
  });
}

WorkPtr ProcessGroup::_reduce_scatter_base(Tensor& output, Tensor& input,
                                           const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output}, inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr ProcessGroup::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::ReduceScatterOptions& options) {
  return run("reduce_scatter", options.timeout, outputs, [&](const Request& request) {
    check_paired(request, outputs.size(), inputs.size());
    Tensors wholes;
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_whole(request, inputs[i], size_, outputs[i]);
      std::vector<int64_t> sizes = at::atleast_1d(outputs[i]).sizes().vec();
      sizes[0] *= size_;
      wholes.push_back(inputs[i].reshape(sizes));
    }
    fill_each(outputs, communicator_.reduce_scatter(request, wholes, options.reduceOp));
  });
}

WorkPtr ProcessGroup::alltoall_base(Tensor& output, Tensor& input, Splits& output_splits,
                                    Splits& input_splits, const c10d::AllToAllOptions& options) {
  return run("all_to_all", options.timeout, {output}, [&](const Request& request) {
    fill_from(output,
              all_to_all_split(request, communicator_, input, input_splits, output, output_splits));
  });
}

WorkPtr ProcessGroup::alltoall(Tensors& outputs, Tensors& inputs,
                               const c10d::AllToAllOptions& options) {
  return run("all_to_all", options.timeout, outputs, [&](const Request& request) {
    check_pieces(request, inputs, size_, inputs.at(0));
    check_pieces(request, outputs, size_, inputs[0]);
    Tensors flat;
    Splits sent, expected;
    for (int i = 0; i < size_; ++i) {
      flat.push_back(inputs[i].flatten());
      sent.push_back(inputs[i].numel());
      expected.push_back(outputs[i].numel());
    }
    const Tensor whole = inputs[0].new_empty({c10::sum_integers(expected)});
    const Tensors received =
        all_to_all_split(request, communicator_, at::cat(flat), sent, whole, expected)
            .split_with_sizes(expected);
    for (int i = 0; i < size_; ++i) fill_from(outputs[i], received[i]);
  });
}

Tensor ProcessGroup::even_all_to_all(const Tensor& input) {
  Tensor output;
  run("all_to_all", {}, {}, [&](const Request& request) {
    check_as(ErrorKind::kValue, input.dim() > 0 && input.size(0) % size_ == 0, request.name,
             ": the first of the sizes ", input.sizes().vec(), " must be a multiple of ", size_);
    output = communicator_.all_to_all(request, input).clone();
  });
  return output;
}

std::vector<int64_t> ProcessGroup::largest(c10::Device device, std::vector<int64_t> numbers) {
  run("all_reduce", {}, {}, [&](const Request& request) {
    numbers = communicator_.largest(request, device, std::move(numbers));
  });
  return numbers;
}

WorkPtr ProcessGroup::send(Tensors& tensors, int peer, int tag) {
  WorkPtr work;
  run("send", {}, {}, [&](const Request& request) {
    work = distributed::send(request, communicator_.peers(), only("send", tensors), peer, tag);
  });
  return noted(work);
}

WorkPtr ProcessGroup::recv(Tensors& tensors, int peer, int tag) {
  WorkPtr work;
  run("recv", {}, {}, [&](const Request& request) {
    work = receive(request, members(), only("recv", tensors), peer, tag);
  });
  return noted(work);
}

WorkPtr ProcessGroup::recvAnysource(Tensors& tensors, int tag) {
  WorkPtr work;
  run("recv", {}, {}, [&](const Request& request) {
    work = receive(request, members(), only("recv", tensors), std::nullopt, tag);
  });
  return noted(work);
}

WorkPtr ProcessGroup::barrier(const c10d::BarrierOptions& options) {
  c10::DeviceIndex device = communicator_.device();
  if (device < 0 && options.device && options.device->is_privateuseone())
    device = options.device->index();
  WorkPtr work;
  run("barrier", options.timeout, {}, [&](const Request& request) {
    communicator_.all_gather(
        request, {at::zeros({1}, at::device({backend::kDeviceType, device}).dtype(at::kInt))});
    work = c10::make_intrusive<Barrier>(backend::queue_of(device));
  });
  return work;
}

void ProcessGroup::startCoalescing() {
  const std::scoped_lock lock(mutex_);
  coalesced_.emplace();
}

WorkPtr ProcessGroup::noted(WorkPtr message) {
  const std::scoped_lock lock(mutex_);
  if (coalesced_) coalesced_->push_back(message);
  return message;
}

WorkPtr ProcessGroup::endCoalescing() {
  const std::scoped_lock lock(mutex_);
  std::optional<std::vector<WorkPtr>> messages = std::exchange(coalesced_, std::nullopt);
  if (messages && !messages->empty()) return batch_of(*std::move(messages));
  return c10::make_intrusive<Recorded>(Tensors());
}

c10::intrusive_ptr<c10d::Backend> ProcessGroup::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const std::vector<int>& ranks,
                                                      const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  return c10::make_intrusive<ProcessGroup>(
      communicator_.part(ranks, c10::make_intrusive<c10d::PrefixStore>("tpu/", store)),
      options->timeout, communicator_.connect());
}

c10::intrusive_ptr<c10d::Backend::Options> ProcessGroup::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), communicator_.peers().timeout);
}

void ProcessGroup::abort() { communicator_.abort("tpu_dist: the process group was aborted"); }

// Other ranks may be waiting for what is pending here.
void ProcessGroup::shutdown() {
  if (communicator_.device() >= 0) {
    backend::guarded([&] { backend::queue_of(communicator_.device()).synchronize(); });
  }
  communicator_.abort("tpu_dist: the process group was destroyed");
}

}  // namespace torch_pjrt::distributed
