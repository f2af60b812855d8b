#include "backend/dispatch/kernel.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <c10/util/ScopeExit.h>

#include "backend/device/dtypes.h"
#include "backend/device/errors.h"
#include "backend/device/generator.h"
#include "backend/dispatch/fallback.h"
#include "backend/dispatch/jit_tracing.h"
#include "backend/dispatch/recording.h"

namespace torch_pjrt::backend {
namespace {

at::Tensor new_tensor(const ops::Layout& layout, c10::DeviceIndex device) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      new_storage(layout.type.bytes(), device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::scalarTypeToTypeMeta(to_torch(layout.type.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.type.dims, layout.strides);
  return tensor;
}

void count_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

// As on CUDA, indices may be on the CPU.
void move_indices(c10::IValue& indices, c10::Device device) {
  const auto on_cpu = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().is_cpu();
  };
  if (device.type() != kDeviceType || std::ranges::none_of(indices.toListRef(), on_cpu)) return;
  c10::impl::GenericList moved = indices.toList().copy();
  for (size_t i = 0; i < moved.size(); ++i) {
    if (on_cpu(moved.get(i))) moved.set(i, moved.get(i).toTensor().to(device));
  }
  indices = moved;
}

std::span<const graph::ValuePtr> append(Recording& recording, const ops::Lowered& lowered,
                                        const Arguments& arguments, graph::CallSite site) {
  std::vector<graph::ValuePtr> inputs;
  inputs.reserve(lowered.inputs.size() + lowered.fragment->results.size());
  for (const int input : lowered.inputs) {
    TensorView view(*arguments.tensors[input]);
    std::array<int64_t, 2> sizes{}, strides{};
    if (input == lowered.transposed_input) {
      view.sizes = sizes = {view.sizes[1], view.sizes[0]};
      view.strides = strides = {view.strides[1], view.strides[0]};
    }
    inputs.push_back(recording.read(view));
  }
  return recording.append(lowered.fragment, std::move(inputs),
                          lowered.operand_bits(arguments.numbers), site);
}

graph::CallSite prepare(const ops::Lowered& lowered, Arguments& arguments) {
  if (!lowered.fragment->seed_operands.empty() && !std::exchange(arguments.has_drawn, true)) {
    const graph::RandomKey key = draw(arguments.generator, arguments.device);
    arguments.numbers[ops::kSeedNumber] = ops::Number::of(static_cast<int64_t>(key.seed));
    arguments.numbers[ops::kOffsetNumber] = ops::Number::of(static_cast<int64_t>(key.offset));
  }
  return site_of(*lowered.fragment);
}

}  // namespace

Kernel::Kernel(const c10::FunctionSchema& schema, ops::Lowering lowering, bool per_tensor)
    : lowering_(std::move(lowering)),
      library_(schema.name().substr(0, schema.name().find(':'))),
      name_(schema.name().substr(schema.name().rfind(':') + 1)),
      overload_(schema.overload_name()),
      parameters_(schema.arguments().begin(), schema.arguments().end()),
      first_out_(std::ranges::find_if(parameters_, &Parameter::is_out) - parameters_.begin()),
      return_count_(schema.returns().size()),
      returns_list_(return_count_ == 1 &&
                    schema.returns()[0].type()->kind() == c10::TypeKind::ListType),
      in_place_(name_.ends_with('_') && !parameters_.empty() &&
                schema.is_mutable({c10::SchemaArgType::input, 0}) &&
                (return_count_ == 0 || schema.returns()[0].alias_info() != nullptr)),
      per_tensor_(per_tensor),
      dtype_from_out_(first_out_ + 1 == parameters_.size() &&
                      std::ranges::none_of(parameters_, [](const Parameter& parameter) {
                        return parameter.is_dtype || (parameter.holds_tensors && !parameter.is_out);
                      })) {
  for (const c10::Argument& result : schema.returns()) {
    returns_bool_.push_back(result.type()->kind() == c10::TypeKind::BoolType);
  }
  for (size_t i = 0; i < parameters_.size() && library_ != "aten"; ++i) {
    if (schema.arguments()[i].alias_info() != nullptr) versioned_.push_back(i);
  }
}

void Kernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                        c10::Stack* stack) const {
  constexpr auto kComposite = c10::DispatchKey::CompositeExplicitAutograd;
  if (tracer_expects_inner_ops() && op.hasKernelForDispatchKey(kComposite)) {
    return op.callBoxedForDispatchKey(kComposite, *stack);
  }
  guarded([&] {
    const size_t count = parameters_.size(), base = stack->size() - count;
    for (size_t i = 1; i < count; ++i) {
      if (parameters_[i].is_indices)
        move_indices((*stack)[base + i], (*stack)[base].toTensor().device());
    }
    Returns returns;
    const c10::ArrayRef<c10::IValue> values(stack->data() + base, count);
    const Refusal refusal =
        per_tensor_ ? call_for_each(values, returns) : call_once(values, returns);
    if (refusal) return fall_back(op, stack, *refusal);
    stack->resize(base);
    for (c10::IValue& value : returns) stack->push_back(std::move(value));
    emit_compile_logs();
  });
}

Kernel::Refusal Kernel::call_once(c10::ArrayRef<c10::IValue> stack, Returns& returns) const {
  c10::SmallVector<const c10::IValue*, 12> values;
  for (const c10::IValue& value : stack) values.push_back(&value);
  if (Refusal refusal = record(values, returns)) return refusal;
  for (const size_t i : versioned_) count_write(stack[i].toTensor());

  if (returns_list_) {
    c10::List<at::Tensor> list;
    for (c10::IValue& result : returns) list.push_back(std::move(result).toTensor());
    returns.assign(1, list);
  } else if (in_place_) {
    returns.assign(return_count_, stack[0]);
  }
  check(returns.size() == return_count_, name_, ": the lowering gave ", returns.size(),
        " results for ", return_count_, " returns");
  return std::nullopt;
}

Kernel::Refusal Kernel::call_for_each(c10::ArrayRef<c10::IValue> stack, Returns& returns) const {
  const auto is_spread = [&](size_t i) {
    return stack[i].isList() && (parameters_[i].holds_tensors || parameters_[i].is_scalar);
  };
  std::vector<c10::IValue> lists(stack.begin(), stack.end());
  std::vector<std::optional<c10::ArrayRef<c10::IValue>>> items(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) {
    if (is_spread(i)) items[i] = stack[i].toListRef();
    if (parameters_[i].name != "scalars" || !stack[i].isTensor()) continue;
    const at::Tensor& packed = stack[i].toTensor();
    check(packed.is_cpu() && packed.dim() == 1, name_,
          ": expected scalars to be a CPU tensor of 1 dimension, got ", packed.sizes(), " on ",
          packed.device());
    c10::List<c10::Scalar> scalars;
    for (int64_t k = 0; k < packed.numel(); ++k) scalars.push_back(packed[k].item());
    lists[i] = scalars;
    items[i] = lists[i].toListRef();
  }

  const bool is_foreach = name_.starts_with("_foreach_");
  const size_t length = stack[is_spread(0) ? 0 : 1].toListRef().size();  // pow(2, list) is second.
  check(length > 0 || !is_foreach, name_, ": Tensor list must have at least one tensor.");
  for (const auto& list : items) {
    if (!list || list->size() == length || (list->empty() && !is_foreach)) continue;
    fail(name_, ": Tensor lists must have the same number of tensors, got ", length, " and ",
         list->size());
  }

  const c10::IValue none;
  c10::List<at::Tensor> collected;
  c10::SmallVector<const c10::IValue*, 16> values(stack.size());
  for (size_t position = 0; position < length; ++position) {
    for (size_t i = 0; i < stack.size(); ++i) {
      const auto& list = items[i];
      values[i] = !list ? &stack[i] : list->empty() ? &none : &(*list)[position];
    }
    Returns results;
    if (Refusal refusal = record(values, results)) {
      // Earlier positions are already updated, so the fallback may not repeat them.
      check_as(ErrorKind::kNotImplemented, position == 0 || !in_place_, name_, ": ", *refusal);
      return refusal;
    }
    if (returns_list_) collected.push_back(std::move(results[0]).toTensor());
    // PyTorch leaves this to the kernel for ops that return nothing.
    if (in_place_) count_write(values[0]->toTensor());
  }
  if (returns_list_) returns.emplace_back(std::move(collected));
  return std::nullopt;
}

Kernel::Refusal Kernel::record(Values values, Returns& results) const {
  // A kernel's writer or a signal handler may run other ops before the last lookup. So the call
  // takes the thread's buffer away while it runs, and an inner call allocates its own.
  thread_local Key spare;
  Key key = std::move(spare);
  const auto return_buffer = c10::make_scope_exit([&] { spare = std::move(key); });
  key.assign(1, reinterpret_cast<uintptr_t>(this));
  Arguments arguments(name_, key);
  describe(values, arguments, nullptr);
  if (arguments.foreign_dtype) return c10::str("StableHLO has no dtype ", *arguments.foreign_dtype);
  arguments.device = checked_index(arguments.device);
  Queue& queue = queue_of(arguments.device);
  const graph::Phase phase = current_phase(per_tensor_);

  std::vector<int64_t> reads;
  ops::LoweredPtr lowered = find_or_lower(values, arguments, key, reads);
  while (lowered->is_probe) {
    const graph::CallSite site = prepare(*lowered, arguments);
    graph::ValuePtr count;
    {
      Recording recording(queue, phase);
      count = append(recording, *lowered, arguments, site)[0];
    }
    download(queue, count, &reads.emplace_back());
    lowered = find_or_lower(values, arguments, key, reads);
  }
  if (lowered->unsupported) return lowered->unsupported;

  for (size_t i = 0; i < lowered->results.size(); ++i) {
    const ops::Lowered::Output& output = lowered->results[i];
    if (output.integer) {
      results.push_back(returns_bool_.at(i) ? c10::IValue(*output.integer != 0) : *output.integer);
    } else if (output.layout) {
      results.emplace_back(destination(values, arguments, i, *output.layout));
    } else {
      results.push_back(first_out_ + i < values.size() ? *values[first_out_ + i] : at::Tensor());
    }
  }
  if (!lowered->fragment) return std::nullopt;

  const graph::CallSite site = prepare(*lowered, arguments);
  {
    Recording recording(queue, phase);
    const std::span<const graph::ValuePtr> made = append(recording, *lowered, arguments, site);
    const auto write = [&](const at::Tensor& tensor, const ops::Lowered::Output& output) {
      recording.write(TensorView(tensor), made[output.result], output.layout);
    };
    for (size_t i = 0; i < results.size(); ++i) {
      if (lowered->results[i].result >= 0) write(results[i].toTensor(), lowered->results[i]);
    }
    for (const ops::Lowered::Output& output : lowered->writes) {
      if (output.result >= 0) write(*arguments.tensors[output.tensor], output);
    }
  }
  if (context().settings.launch_blocking) queue.synchronize();
  return std::nullopt;
}

void Kernel::describe(Values values, Arguments& arguments, ops::Call* call) const {
  for (size_t i = 0; i < values.size(); ++i) {
    if (i < first_out_) {
      arguments.add(parameters_[i], *values[i], call ? &call->args.emplace_back() : nullptr);
    } else {
      arguments.add_out(parameters_[i], values[i]->toTensor(),
                        call ? &call->outs.emplace_back() : nullptr);
    }
  }
}

ops::LoweredPtr Kernel::find_or_lower(Values values, const Arguments& arguments, const Key& key,
                                      std::span<const int64_t> reads) const {
  ops::Signatures& signatures = current_signatures();
  if (ops::LoweredPtr lowered = signatures.find(key, arguments.numbers, reads)) return lowered;

  graph::want_lines(1);
  ops::Call call{name_, overload_, in_place_, {}, {}};
  call.library = library_;
  Key unused;
  Arguments again(name_, unused);
  describe(values, again, &call);
  if (dtype_from_out_) call.args.emplace_back(call.outs[0]).name = "dtype";
  check(!in_place_ || call[0].kind == ops::Arg::kTensor, name_,
        ": Expected all tensors to be on the same device, but the tensor written is on the CPU");
  return signatures.lower(key, lowering_, call, arguments.numbers, reads);
}

at::Tensor Kernel::destination(Values values, const Arguments& arguments, size_t result,
                               const ops::Layout& layout) const {
  const bool is_self = in_place_ && result == 0;
  if (!is_self && first_out_ + result >= values.size()) return new_tensor(layout, arguments.device);
  const at::Tensor& tensor = values[is_self ? 0 : first_out_ + result]->toTensor();
  if (!is_self && tensor.sizes() != layout.type.dims) {
    // Resizing an input would change what the op is about to read.
    for (const at::Tensor* input : arguments.tensors) {
      check(!input->is_same(tensor), name_, ": an output that is also an input has shape ",
            tensor.sizes(), ", but the result has shape ", layout.type.dims);
    }
    at::native::resize_output(tensor, layout.type.dims);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.type.dims, layout.strides);
  }
  check_overlap(tensor, arguments);
  return tensor;
}

void Kernel::check_overlap(const at::Tensor& written, const Arguments& arguments) const {
  const bool writes_one_number = name_ == "fill_" || name_ == "zero_";
  if (!written.is_non_overlapping_and_dense() && !writes_one_number) {
    at::assert_no_internal_overlap(written);
  }
  for (const at::Tensor* input : arguments.tensors) {
    if (!input->is_same(written) && !writes_one_number)
      at::assert_no_partial_overlap(written, *input);
  }
}

}  // namespace torch_pjrt::backend
