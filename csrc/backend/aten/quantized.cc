// Quantized tensors get a short error, in place of the dispatcher's list of backends.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torch_pjrt::backend {
namespace {

void refuse_quantized(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              ": quantized tensors are not supported on \"tpu\". Use dequantize() "
                              "first, or an int8 tensor and its scales.");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"quantize_per_channel", "quantize_per_tensor",
                           "quantize_per_tensor.tensor_qparams", "quantize_per_tensor_dynamic"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&refuse_quantized>());
  }
}

TORCH_LIBRARY_IMPL(_, QuantizedPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_quantized>());
}

}  // namespace torch_pjrt::backend
