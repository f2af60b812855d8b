#include "backend/dispatch/partial_writes.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <array>

#include "backend/device/errors.h"
#include "backend/dispatch/recording.h"

namespace torch_pjrt::backend {
namespace {

using RunKernel = std::function<void(c10::Stack&)>;

bool is_narrow_float(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.itemsize() < 4;
}

bool views_another_dtype(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone() || tensor.numel() == 0) return false;
  return guarded([&] {
    const TensorView view(tensor);
    const std::scoped_lock lock(queue_of(view.slot->device).mutex);
    return view.slot->value && view.slot->layout->type.dtype != view.dtype;
  });
}

void write_bools(const c10::Stack& arguments, const RunKernel& run) {
  const at::Tensor& self = arguments[0].toTensor();
  const auto result_from = [&](bool start) {
    c10::Stack stack = arguments;
    stack[0] = self.new_full(self.sizes(), start);
    run(stack);
    return stack[0].toTensor();
  };
  // An element is written if its result does not depend on what it held.
  const at::Tensor from_false = result_from(false), from_true = result_from(true);
  const at::Tensor bytes = self.view(c10::kByte);
  bytes.copy_(from_false.to(c10::kByte).where(from_false.eq(from_true), bytes));
}

// The same call on integers with the same bits. Nothing if the op does arithmetic on them, or must
// first convert or refuse a value of another dtype.
std::optional<c10::Stack> on_bits(const c10::FunctionSchema& schema, c10::Stack arguments) {
  if (schema.name().ends_with("_add_")) return std::nullopt;
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  const c10::ScalarType bits = c10::elementSize(dtype) == 1 ? c10::kChar : c10::kShort;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    c10::IValue& argument = arguments[i];
    if (name == "reduce" || (name == "accumulate" && argument.toBool())) return std::nullopt;
    if (i > 0 && !name.starts_with("value") && name != "source" && name != "src") continue;
    if (!argument.isTensor()) {
      argument = at::scalar_tensor(argument.toScalar(), dtype).view(bits).item();
    } else if (argument.toTensor().scalar_type() == dtype && !argument.toTensor().is_neg()) {
      argument = argument.toTensor().view(bits);
    } else {
      return std::nullopt;
    }
  }
  return arguments;
}

}  // namespace

bool writes_some_elements(std::string_view op_name) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"_add_rows_", "_index_put_impl_", "index_add_", "index_copy_", "index_fill_", "index_put_",
       "index_reduce_", "masked_fill_", "masked_scatter_", "put_", "scatter_", "scatter_add_",
       "scatter_reduce_", "tril_", "triu_"});
  return std::ranges::find(kNames, op_name) != kNames.end();
}

void PartialWriter::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               c10::Stack* stack) const {
  const auto first = stack->end() - std::ssize(op.schema().arguments());
  const at::Tensor& self = first->toTensor();
  const bool is_bool = self.scalar_type() == c10::kBool;
  if (!(is_bool || is_narrow_float(self)) || !views_another_dtype(self)) {
    return kernel_(op, keys, stack);
  }
  const RunKernel run = [&](c10::Stack& arguments) { kernel_(op, keys, &arguments); };
  if (is_bool) {
    write_bools({first, stack->end()}, run);
  } else if (std::optional<c10::Stack> arguments = on_bits(op.schema(), {first, stack->end()})) {
    run(*arguments);
  } else {
    return run(*stack);
  }
  stack->erase(first + 1, stack->end());
}

}  // namespace torch_pjrt::backend
