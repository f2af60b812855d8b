// An embedding's sparse gradient has an entry for each index, so that making it reads nothing.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_embedding_bag_dense_backward.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/embedding_sparse_backward_native.h>
#include <torch/library.h>

namespace torch_pjrt::backend {
namespace {

// `op` gives the indices and the values.
at::Tensor gradient_of_table(const char* op, c10::Stack stack, int64_t rows, bool scales) {
  TORCH_CHECK(!scales,
              "embedding_backward: scale_grad_by_freq not supported with sparse gradients");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::Dispatcher::singleton().findSchemaOrThrow(op, "").callBoxed(stack);
  const at::Tensor& values = stack[1].toTensor();
  return at::_sparse_coo_tensor_with_dims_and_tensors(1, 1, {rows, values.size(1)},
                                                      stack[0].toTensor(), values,
                                                      values.options().layout(c10::kSparse));
}

at::Tensor embedding_gradient(const at::Tensor& grad, const at::Tensor& indices, int64_t rows,
                              int64_t padding, bool scales) {
  return gradient_of_table("torch_pjrt::_embedding_entries", {grad, indices, padding}, rows,
                           scales);
}

at::Tensor bag_gradient(const at::Tensor& grad, const at::Tensor& indices,
                        const at::Tensor& /*offsets*/, const at::Tensor& bags,
                        const at::Tensor& sizes, const at::Tensor& winners, int64_t rows,
                        bool scales, int64_t mode, bool is_sparse,
                        const std::optional<at::Tensor>& weights, int64_t padding) {
  if (!is_sparse) {
    return at::_embedding_bag_dense_backward(grad, indices, bags, sizes, winners, rows, scales,
                                             mode, weights, padding);
  }
  return gradient_of_table("torch_pjrt::_embedding_bag_entries",
                           {grad, indices, bags, sizes, mode, weights, padding}, rows, scales);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("embedding_sparse_backward", embedding_gradient);
  m.impl("_embedding_bag_backward", bag_gradient);
}

// For a second derivative, autograd needs the ops that PyTorch's own kernel is made of.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("embedding_sparse_backward", [](const at::Tensor& grad, const at::Tensor& indices,
                                         int64_t rows, int64_t padding, bool scales) {
    const bool is_differentiated = at::GradMode::is_enabled() && grad.requires_grad();
    return (is_differentiated ? at::native::embedding_sparse_backward : embedding_gradient)(
        grad, indices, rows, padding, scales);
  });
}

}  // namespace torch_pjrt::backend
