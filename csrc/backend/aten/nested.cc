// A nested tensor is a flat buffer on the device and its parts' sizes on the host. Most of
// PyTorch's CPU kernels for one only call dense ops on the buffer, so they serve here too.
#include "backend/aten/nested.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>

#include "backend/device/errors.h"
#include "backend/dispatch/fallback.h"
#include "backend/dispatch/registration.h"

namespace torch_pjrt::backend {
namespace {

using c10::DispatchKey;

// Their kernels address the buffer's memory, or are written for the CPU alone.
constexpr std::array<std::string_view, 3> kCpuOnly{"aten::_native_multi_head_attention",
                                                   "aten::_transform_bias_rescale_qkv",
                                                   "aten::_transformer_encoder_layer_fwd"};
// So are these, for which torch_pjrt/_device/_nested.py has kernels.
constexpr std::array<std::string_view, 4> kInPython{
    "aten::_nested_sum_backward", "aten::native_layer_norm", "aten::native_layer_norm_backward",
    "aten::sum"};

// PyTorch's own fallback takes only dense tensors. None of these ops writes an argument.
void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  guarded([&] {
    note_fallback(c10::toString(op.operator_name()), "it has no lowering for nested tensors");
  });
  const size_t base = stack->size() - op.schema().arguments().size();
  c10::Device device = c10::kCPU;
  for (c10::IValue& value : std::span(*stack).subspan(base)) {
    if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu()) continue;
    device = value.toTensor().device();
    value = value.toTensor().contiguous().cpu();
  }
  op.callBoxedForDispatchKey(DispatchKey::NestedTensorCPU, *stack);
  for (c10::IValue& value : std::span(*stack).subspan(base)) {
    if (value.isTensor() && value.toTensor().defined()) value = value.toTensor().to(device);
  }
}

void refuse(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              ": PyTorch has no kernel for nested tensors of the strided layout. "
                              "Use to_padded_tensor() or unbind() first.");
}

}  // namespace

void register_nested_ops() {
  static auto& library = *new torch::Library(
      torch::Library::IMPL, "aten", DispatchKey::NestedTensorPrivateUse1, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(DispatchKey::NestedTensorCPU)) continue;
    if (std::ranges::count(kCpuOnly, name.name) != 0) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
    } else if (std::ranges::count(kInPython, name.name) == 0) {
      borrow_kernel(c10::toString(name), DispatchKey::NestedTensorCPU,
                    DispatchKey::NestedTensorPrivateUse1);
    }
  }
  // These make a nested tensor of dense ones.
  for (const char* name :
       {"_nested_from_padded", "_nested_tensor_from_mask", "_nested_view_from_buffer"}) {
    borrow_kernel(name, DispatchKey::CPU, DispatchKey::PrivateUse1);
  }
}

TORCH_LIBRARY_IMPL(_, NestedTensorPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse>());
}

}  // namespace torch_pjrt::backend
