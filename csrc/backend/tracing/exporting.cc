#include "backend/tracing/exporting.h"

#include <ATen/ops/empty.h>

#include <bit>

#include "backend/device/dtypes.h"
#include "graph/programs/callees.h"
#include "stablehlo/builders/elementwise.h"
#include "stablehlo/builders/shape.h"

namespace torch_pjrt::backend {
namespace {

hlo::Type type_of(const at::Tensor& tensor) {
  return {stored_dtype(tensor.scalar_type()), tensor.sizes().vec()};
}

hlo::Value constant_of(hlo::DType dtype, uint64_t bits) {
  if (dtype == hlo::kF64) return constant(std::bit_cast<double>(bits), dtype);
  if (dtype == hlo::kF32) return constant(std::bit_cast<float>(static_cast<uint32_t>(bits)), dtype);
  return constant(bits, dtype);
}

}  // namespace

Exporter::Exporter(runtime::PlatformKind platform_kind, std::vector<at::Tensor> inputs)
    : queue_(queue_of(-1)),
      recorder_(queue_.null_launcher, false),
      signatures_(environment_for(platform_kind, {})),
      inputs_(std::move(inputs)) {
  for (const at::Tensor& input : inputs_) {
    graph::ValuePtr& start = starts_.emplace_back();
    if (input.numel() == 0) continue;
    start = std::make_shared<graph::Value>(type_of(input));
    Recording(queue_, {}).write(TensorView(input), start);
  }
}

// A traceback can keep tensors alive, and reading one must not crash.
Exporter::~Exporter() {
  const runtime::CellPtr nothing = runtime::Cell::failed(std::make_exception_ptr(
      Error(ErrorKind::kRuntime, "this tensor was made during an export, and holds no values")));
  const auto fill = [&](const graph::ValuePtr& value) {
    if (value && !value->cell) value->cell = nothing;
  };
  std::ranges::for_each(starts_, fill);
  for (const graph::Node& node : recorder_.pending()) std::ranges::for_each(node.outputs(), fill);
}

void Exporter::interrupted() {
  fail_as(ErrorKind::kNotImplemented,
          "it needs a tensor's values on the host, or other ranks, which one program cannot hold");
}

graph::ValuePtr Exporter::read(const at::Tensor& tensor) {
  return Recording(queue_, {}).read(TensorView(tensor));
}

Exporter::Module Exporter::finish(const std::vector<at::Tensor>& outputs) {
  Module module;
  std::vector<graph::ValuePtr> returned;
  for (const at::Tensor& output : outputs) {
    if (output.numel() > 0) returned.push_back(read(output));
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!starts_[i] || TensorView(inputs_[i]).slot->value == starts_[i]) continue;
    module.written.push_back(i);
    returned.push_back(read(inputs_[i]));
  }

  hlo::Function main;
  hlo::Values parameters;
  std::map<const graph::Value*, hlo::Value> known;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!starts_[i]) continue;
    known[starts_[i].get()] = parameters.emplace_back(main.parameter(type_of(inputs_[i])));
  }
  // Any other value that no op made was uploaded along the way.
  const auto find = [&](const graph::ValuePtr& value, const hlo::Type& type) {
    if (!known.contains(value.get())) {
      check(value->is_upload, "the program reads a tensor on the device that it was not given");
      const at::Tensor& host = module.constants.emplace_back(
          at::empty(type.dims, at::TensorOptions(to_torch(type.dtype)).device(c10::kCPU)));
      value->cell->buffer.download(host.mutable_data_ptr(), host.nbytes());
      known[value.get()] = parameters.emplace_back(main.parameter(type));
    }
    return known[value.get()];
  };

  const hlo::Value key = main.parameter({hlo::kI64, {2}});
  graph::Callees callees(runtime::TextVariant::kPlatform);
  for (size_t n = 0; n < recorder_.pending().size(); ++n) {
    const graph::Node& node = recorder_.pending()[n];
    const graph::Fragment& fragment = *node.fragment;
    hlo::Values arguments;
    for (size_t i = 0; i < fragment.inputs.size(); ++i) {
      arguments.push_back(find(node.values[i], fragment.inputs[i]));
    }
    for (size_t i = 0; i < fragment.operands.size(); ++i) {
      arguments.push_back(constant_of(fragment.operands[i], node.operands[i]));
    }
    for (const size_t seed : fragment.seed_operands) {
      // The ops inside a loop or a branch share a node, but not an offset.
      const uint64_t inner = node.operands[seed + 1] - node.operands[fragment.seed_operands[0] + 1];
      const size_t place = fragment.inputs.size() + seed;
      arguments[place] = convert(index_dim(key, 0, 0), hlo::kU64);
      arguments[place + 1] = convert(index_dim(key, 0, 1) + (n + (inner << 32)), hlo::kU64);
      module.draws = true;
    }
    const hlo::Values made = callees.call(fragment, arguments, std::nullopt);
    for (size_t i = 0; i < made.size(); ++i) known[node.outputs()[i].get()] = made[i];
    for (const graph::Check& check : fragment.checks) {
      module.checks.push_back(
          {check.kind, str(check.op.empty() ? fragment.op : check.op, ": ", check.message)});
    }
  }

  hlo::Values results;
  auto next = returned.begin();
  for (const at::Tensor& output : outputs) {
    if (output.numel() > 0) results.push_back(find(*next++, type_of(output)));
  }
  for (size_t i : module.written) results.push_back(find(*next++, type_of(inputs_[i])));
  if (module.draws) parameters.push_back(key);
  module.text = callees.module("exported", parameters, results);
  return module;
}

}  // namespace torch_pjrt::backend
