// The product that every lowering uses.
#pragma once

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {

// Takes any dtype, follows PyTorch's matmul precision, and gives op_math(dtype), so that a bias is
// added before rounding. Pass 16-bit operands as they are: that is what makes a TPU fast.
Value dot(const Value& left, const Value& right, const DotDims& dims);

// The same for a composite, whose padding rule runs when no lowering does.
Value dot_on(PlatformKind platform, const Value& left, const Value& right, const DotDims& dims,
             Precision precision);

// [m, k] by [k, n], or with `is_transposed` by [n, k].
Value matrix_by_matrix(const Value& left, const Value& right, bool is_transposed);

// [..., m, k] by [..., k, n], with equal batch dimensions.
Value matmul(const Value& left, const Value& right);

}  // namespace torch_pjrt::ops
