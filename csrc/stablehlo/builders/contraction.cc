#include "stablehlo/builders/contraction.h"

#include "base/error.h"
#include "stablehlo/builders/elementwise.h"

namespace torch_pjrt::hlo {

Value dot_general(const Value& left, const Value& right, const DotDims& dims, DType result,
                  Precision precision) {
  const Dims left_used = join(dims.left_batch, dims.left_contracted);
  const Dims right_used = join(dims.right_batch, dims.right_contracted);
  check(left.dtype() == right.dtype() &&
            pick(left.dims(), left_used) == pick(right.dims(), right_used),
        left.type(), " and ", right.type(), " cannot be multiplied");
  const Type type{result,
                  join(pick(left.dims(), join(dims.left_batch, other_dims(left.rank(), left_used))),
                       pick(right.dims(), other_dims(right.rank(), right_used)))};
  if (left.numel() == 0) return zeros(type);
  const Value sums = emit("stablehlo.dot_general", {left, right}, type, attr::Dot{dims, precision});
  // XLA turns a sum of one term into an elementwise product.
  const bool has_one_term = product(pick(left.dims(), dims.left_contracted)) == 1;
  return has_one_term ? Value(sums.id(), type, Origin::kProduct) : sums;
}

Value ragged_dot(const Value& left, const Value& right, const Value& sizes,
                 const attr::RaggedDot& form, DType result) {
  check(left.dtype() == right.dtype() &&
            left.size(form.left_contracted) == right.size(form.right_contracted),
        left.type(), " and ", right.type(), " cannot be multiplied");
  const Dims dims = form.left_contracted == 0
                        ? Dims{sizes.numel(), left.size(1), right.size(1)}
                        : Dims{left.size(0), right.size(3 - form.right_contracted)};
  return emit("chlo.ragged_dot", {left, right, sizes}, {result, dims}, form);
}

Value convolution(const Value& input, const Value& kernel, Window window, const ConvDims& dims,
                  DType result, Precision precision) {
  const Dims in = pick(input.dims(), dims.input), taps = pick(kernel.dims(), dims.kernel);
  check(input.dtype() == kernel.dtype() && input.rank() == kernel.rank() && input.rank() >= 2 &&
            dims.feature_groups > 0 && dims.batch_groups > 0 &&
            in[1] == taps[1] * dims.feature_groups && in[0] % dims.batch_groups == 0 &&
            taps[0] % (dims.feature_groups * dims.batch_groups) == 0,
        "cannot convolve ", input.type(), " with ", kernel.type(), " in ",
        dims.feature_groups * dims.batch_groups, " groups");
  const Dims spatial = range(2, input.rank());
  window.sizes = pick(taps, spatial);
  window = window.completed();
  const Dims out = join({in[0] / dims.batch_groups, taps[0]}, window.count(pick(in, spatial)));
  const Type type{result, pick(out, inverse_permutation(dims.output))};
  if (input.numel() == 0 || kernel.numel() == 0) return zeros(type);
  return emit("stablehlo.convolution", {input, kernel}, type,
              attr::Convolution{window, dims, precision});
}

}  // namespace torch_pjrt::hlo
