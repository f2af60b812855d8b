// Sparse and quantized tensors get a short error, in place of the dispatcher's list of backends.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torch_pjrt::backend {
namespace {

void refuse_sparse(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              ": sparse tensors are not supported on \"tpu\". Use a dense tensor, "
                              "and pass sparse=False to an embedding.");
}

void refuse_quantized(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              ": quantized tensors are not supported on \"tpu\". Use dequantize() "
                              "first, or an int8 tensor and its scales.");
}

}  // namespace

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_sparse>());
}

TORCH_LIBRARY_IMPL(_, SparseCsrPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_sparse>());
}

TORCH_LIBRARY_IMPL(_, QuantizedPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_quantized>());
}

}  // namespace torch_pjrt::backend
