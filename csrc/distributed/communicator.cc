#include "distributed/communicator.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend/device/dtypes.h"
#include "backend/dispatch/recording.h"

namespace torch_pjrt::distributed {
namespace {

using hlo::Collective;
using Op = c10d::ReduceOp;

constexpr size_t kMaxFragments = 1024;
// A broadcast that is made from all-gathers asks for no more than this in each.
constexpr int64_t kMaxGatheredBytes = int64_t{1} << 28;

// Neuron's compiler computes an all-reduce or a reduce-scatter of integers in float32.
bool reduces_integers_exactly() {
  return backend::context().platform.kind != runtime::PlatformKind::kNeuron;
}

const char* name_of(Op::RedOpType op) {
  constexpr std::array kNames{"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                              "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  return kNames.at(op);
}

Tensor apply(Op::RedOpType op, const Tensor& a, const Tensor& b) {
  switch (op) {
    case Op::PRODUCT:
      return a * b;
    case Op::MIN:
      return a.minimum(b);
    case Op::MAX:
      return a.maximum(b);
    case Op::BAND:
      return a & b;
    case Op::BOR:
      return a | b;
    case Op::BXOR:
      return a ^ b;
    default:
      return a + b;
  }
}

// Combines the rows, halving their number each time.
Tensor fold(Op::RedOpType op, const Tensor& rows) {
  const int64_t half = rows.size(0) / 2;
  if (half == 0) return rows[0];
  const Tensor rest = fold(op, apply(op, rows.narrow(0, 0, half), rows.narrow(0, half, half)));
  return rows.size(0) % 2 == 0 ? rest : apply(op, rest, rows[-1]);
}

Tensor premultiplied(const Tensor& x, const Op& op) {
  const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  if (!factor.tensor_factor.defined()) return x * factor.double_factor;
  return x * factor.tensor_factor.reshape({});
}

// The dtype in which both gloo and a TPU can reduce it.
c10::ScalarType widened(c10::ScalarType dtype) {
  if (c10::isFloat8Type(dtype)) return at::kFloat;
  return c10::isIntegralType(dtype, true) && c10::elementSize(dtype) < 4 ? at::kInt : dtype;
}

template <class Change>
Tensors each_of(Tensors xs, Change change) {
  for (Tensor& x : xs) x = change(x);
  return xs;
}

// Passes `step` the tensors of each kind together, and puts its results in their places.
template <class KindOf, class Step>
Tensors by_kind(Tensors xs, KindOf kind_of, Step step) {
  std::map<decltype(kind_of(xs[0])), std::vector<size_t>> places;
  for (size_t i = 0; i < xs.size(); ++i) places[kind_of(xs[i])].push_back(i);
  for (const auto& [kind, own] : places) {
    Tensors part;
    for (const size_t i : own) part.push_back(xs[i]);
    part = step(kind, part);
    for (size_t i = 0; i < own.size(); ++i) xs[own[i]] = part[i];
  }
  return xs;
}

c10::ScalarType dtype_of(const Tensor& x) { return x.scalar_type(); }

hlo::Type type_of(const Tensor& x) {
  return {backend::stored_dtype(x.scalar_type()), x.sizes().vec()};
}

// With a first dimension that `parts` divides. A TPU would copy a matrix to flatten it.
Tensor with_even_rows(const Tensor& x, int64_t parts) {
  const Tensor rows = x.dim() > 0 && x.size(0) >= parts ? x : x.flatten();
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes[0] = (parts - (sizes[0] % parts)) % parts;
  return sizes[0] == 0 ? rows : at::cat({rows, rows.new_zeros(sizes)});
}

std::shared_ptr<Peers> connected(Membership members, milliseconds timeout, Connect connect) {
  members.gloo = connect(members, timeout);
  return std::make_shared<Peers>(std::move(members), timeout);
}

}  // namespace

Communicator::Communicator(Membership members, milliseconds timeout, Connect connect)
    : peers_(connected(std::move(members), timeout, connect)), connect_(connect) {}

Membership Communicator::part(const std::vector<int>& ranks,
                              c10::intrusive_ptr<c10d::Store> store) const {
  const Membership& all = peers_->members();
  const auto own = static_cast<int>(std::ranges::find(ranks, all.rank) - ranks.begin());
  Membership members{std::move(store), nullptr, own, {}};
  for (const int rank : ranks) members.global_ranks.push_back(all.global_ranks.at(rank));
  return members;
}

void Communicator::set_timeout(milliseconds timeout) {
  peers_->timeout = timeout;
  for (Communicator* each : {inside_slice_.get(), across_slices_.get()}) {
    if (each != nullptr) each->set_timeout(timeout);
  }
}

void Communicator::abort(const std::string& why) {
  peers_->abort(why);
  for (Communicator* each : {inside_slice_.get(), across_slices_.get()}) {
    if (each != nullptr) each->abort(why);
  }
}

Tensors Communicator::all_reduce(const Request& request, const Tensors& xs, const Op& op) {
  return by_kind(xs, dtype_of,
                 [&](auto, const Tensors& part) { return reduce(request, part, op, false); });
}

Tensors Communicator::reduce_scatter(const Request& request, const Tensors& xs, const Op& op) {
  return by_kind(xs, dtype_of,
                 [&](auto, const Tensors& part) { return reduce(request, part, op, true); });
}

Tensors Communicator::all_gather(const Request& request, Tensors xs) {
  xs = each_of(std::move(xs), [](const Tensor& x) { return x.dim() == 0 ? x.unsqueeze(0) : x; });
  return record(request, {Collective::kAllGather}, xs);
}

Tensor Communicator::all_to_all(const Request& request, const Tensor& x) {
  return record(request, {Collective::kAllToAll}, {x})[0];
}

Tensor Communicator::broadcast(const Request& request, const Tensor& x, int64_t root) {
  // The StableHLO for a broadcast sums bit patterns.
  if (reduces_integers_exactly() || x.numel() == 0) {
    return record(request, {.kind = Collective::kBroadcast, .root = root}, {x})[0];
  }
  const int64_t most = std::max<int64_t>(kMaxGatheredBytes / peers_->size() / x.element_size(), 1);
  Tensors pieces = x.flatten().split(most);
  for (Tensor& piece : pieces) piece = all_gather(request, {piece.unsqueeze(0)})[0][root];
  return at::cat(pieces).view(x.sizes());
}

// The tensors have one dtype.
Tensors Communicator::reduce(const Request& request, Tensors xs, const Op& op, bool scatters) {
  const c10::ScalarType dtype = xs[0].scalar_type();
  const bool is_whole = c10::isIntegralType(dtype, true);
  const bool is_bitwise = op.op_ == Op::BAND || op.op_ == Op::BOR || op.op_ == Op::BXOR;
  const bool is_refused = (is_bitwise && !is_whole) || (op.op_ == Op::PREMUL_SUM && is_whole) ||
                          (op.op_ == Op::AVG && dtype == at::kBool) ||
                          ((op.op_ == Op::MIN || op.op_ == Op::MAX) && xs[0].is_complex());
  check_as(ErrorKind::kType, !is_refused, request.name, ": ReduceOp.", name_of(op),
           " is not defined for ", backend::stored_dtype(dtype));

  Request named = request;
  named.name += str(" ", name_of(op));
  const int64_t ranks = peers_->size();
  // A sum might not fit in float16.
  const bool averages = op.op_ == Op::AVG, divides_first = averages && dtype == at::kHalf;
  xs = each_of(std::move(xs), [&](const Tensor& x) {
    const Tensor wide = x.to(widened(dtype));
    if (op.op_ == Op::PREMUL_SUM) return premultiplied(wide, op);
    return divides_first ? wide / ranks : wide;
  });
  xs = combine(named, std::move(xs), averages || op.op_ == Op::PREMUL_SUM ? Op::SUM : op.op_,
               scatters);
  return each_of(std::move(xs), [&](const Tensor& sum) {
    if (!averages || divides_first) return sum.to(dtype);
    return (is_whole ? sum.div(ranks, "trunc") : sum / ranks).to(dtype);
  });
}

Tensors Communicator::combine(const Request& request, Tensors xs, Op::RedOpType op, bool scatters) {
  // Of 64-bit numbers, a TPU can only take sums.
  const bool is_extreme = (op == Op::MIN || op == Op::MAX) && xs[0].element_size() < 8;
  const bool is_exact = !c10::isIntegralType(dtype_of(xs[0]), true) || reduces_integers_exactly();
  if ((op == Op::SUM || is_extreme) && xs[0].is_signed() && is_exact) {
    const auto reduction = op == Op::SUM   ? Collective::kSum
                           : op == Op::MIN ? Collective::kMin
                                           : Collective::kMax;
    return record(request,
                  {scatters ? Collective::kReduceScatter : Collective::kAllReduce, reduction}, xs);
  }
  const int64_t ranks = peers_->size();
  return each_of(std::move(xs), [&](const Tensor& x) {
    return fold(op, scatters ? all_to_all(request, x).unflatten(0, {ranks, x.size(0) / ranks})
                             : all_gather(request, {x.unsqueeze(0)})[0]);
  });
}

Tensors Communicator::record(const Request& request, const Collective& collective,
                             const Tensors& xs) {
  if (peers_->size() == 1) return xs;
  enum Form : uint8_t { kEmpty, kOnCpu, kComplex, kPlain };
  const auto form_of = [](const Tensor& x) {
    return x.numel() == 0 ? kEmpty : x.is_cpu() ? kOnCpu : x.is_complex() ? kComplex : kPlain;
  };
  return by_kind(xs, form_of, [&](Form form, const Tensors& part) {
    const auto through = [&](auto there, auto back) {
      return each_of(record(request, collective, each_of(part, there)), back);
    };
    if (form == kEmpty) {
      return each_of(part, [&](const Tensor& x) {
        return x.new_empty(collective.result(type_of(x), peers_->size()).dims);
      });
    }
    if (form == kOnCpu) {  // Only a dry run's groups serve the CPU.
      return through([](const Tensor& x) { return x.to(backend::kDeviceType); },
                     [](const Tensor& x) { return x.cpu(); });
    }
    if (form == kComplex) {
      return through([](const Tensor& x) { return at::view_as_real(x.resolve_conj()); },
                     [](const Tensor& x) { return at::view_as_complex(x); });
    }
    return append(request, collective, part);
  });
}

Tensors Communicator::append(const Request& request, const Collective& collective,
                             const Tensors& xs) {
  using backend::Recording;
  Recording::Observer::expect_collective();
  auto call = std::make_shared<GroupCall>(next_call(request, request.name));
  call->collective = collective;
  Key key{collective.kind, collective.reduction, static_cast<uint64_t>(collective.root)};
  Tensors results;
  for (const Tensor& x : xs) {
    check_as(ErrorKind::kValue, x.device() == xs[0].device(), request.name,
             ": all tensors must be on one device, got ", xs[0].device().str(), " and ",
             x.device().str());
    const hlo::Type& type = call->operands.emplace_back(type_of(x));
    call->description += str(results.empty() ? " of " : ", ", type);
    key.push_back(type.hash());
    results.push_back(x.new_empty(collective.result(type, peers_->size()).dims));
  }

  std::unique_lock lock(mutex_);
  backend::Queue& queue = bind(*call, xs[0].device().index());
  if (crosses_slices(*peers_)) {
    const SliceParts parts = parts_for(*call, *peers_, request.group_name);
    if (collective.kind == Collective::kAllReduce && parts.inside.size() > 1) {
      lock.unlock();
      return reduce_across_slices(request, parts, collective.reduction, xs);
    }
  }
  const graph::FragmentPtr* known = fragments_.find(key);
  const graph::FragmentPtr fragment = known != nullptr ? *known : graph::collective_fragment(*call);
  if (known == nullptr) fragments_.insert(key, kMaxFragments) = fragment;
  {
    Recording recording(queue, backend::current_phase());
    std::vector<graph::ValuePtr> operands;
    for (const Tensor& x : xs) operands.push_back(recording.read(backend::TensorView(x)));
    call->sequence = ++peers_->sequence;
    const std::span made = recording.append_collective(fragment, std::move(operands), call);
    for (size_t i = 0; i < xs.size(); ++i)
      recording.write(backend::TensorView(results[i]), made[i]);
    // Nothing can be fused with what goes through the host, so it need not wait for a cut.
    if (fragment->devices.empty() && !Recording::Observer::is_active())
      recording.recorder().flush();
  }
  if (backend::context().settings.launch_blocking) queue.synchronize();
  return results;
}

// Each rank sends only its share of its slice's sum, so a byte crosses once in each direction.
Tensors Communicator::reduce_across_slices(const Request& request, const SliceParts& parts,
                                           Collective::Reduction reduction, const Tensors& xs) {
  std::call_once(once_, [&] {
    backend::queue_of(device_).flush_if_collective_pending();
    const auto make = [&](const char* name, const std::vector<int>& ranks) {
      auto store =
          c10::make_intrusive<c10d::PrefixStore>(str(name, ranks[0]), peers_->members().store);
      return std::make_unique<Communicator>(part(ranks, store), peers_->timeout, connect_);
    };
    inside_slice_ = make("inside ", parts.inside);
    across_slices_ = make("across ", parts.across);
  });
  Tensors sums =
      each_of(xs, [&](const Tensor& x) { return with_even_rows(x, std::ssize(parts.inside)); });
  sums = inside_slice_->record(request, {Collective::kReduceScatter, reduction}, sums);
  sums = across_slices_->record(request, {Collective::kAllReduce, reduction}, sums);
  sums = inside_slice_->record(request, {Collective::kAllGather}, sums);
  for (size_t i = 0; i < xs.size(); ++i) {
    const int64_t row = sums[i].numel() / sums[i].size(0);
    sums[i] = sums[i].narrow(0, 0, xs[i].numel() / row).view(xs[i].sizes());
  }
  return sums;
}

std::vector<int64_t> Communicator::largest(const Request& request, c10::Device device,
                                           std::vector<int64_t> numbers) {
  if (peers_->size() == 1 || device.is_cpu()) return numbers;
  backend::Recording::Observer::interrupt();
  const GroupCall call = next_call(request, request.name);
  const std::scoped_lock lock(mutex_);
  bind(call, device.index()).flush_if_collective_pending();
  return peers_->members().gloo ? peers_->largest(call, std::move(numbers)) : numbers;
}

// It takes Python's lock, so no other may be held.
GroupCall Communicator::next_call(const Request& request, std::string description) const {
  return {peers_,
          {},
          {},
          peers_->sequence + 1,
          std::move(description),
          graph::site_name(backend::python_hooks.call_site()),
          request.timeout};
}

backend::Queue& Communicator::bind(const GroupCall& call, c10::DeviceIndex device) {
  backend::Queue& queue = backend::queue_of(device);
  if (device_ < 0) {
    queue.flush();
    peers_->connect(call, queue);
  } else if (device != device_) {
    backend::Queue& before = backend::queue_of(device_);
    check_as(
        ErrorKind::kValue,
        peers_->replicas().devices.empty() || before.device.info().id == queue.device.info().id,
        call.description, ": this rank joined the group with tpu:", int{device_},
        ", but the tensor is on tpu:", int{device});
    before.flush();  // Its collectives come first.
    before.device.drain();
    peers_->record_on(queue);
  }
  device_ = device;
  return queue;
}

}  // namespace torch_pjrt::distributed
