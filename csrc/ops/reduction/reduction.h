// What reductions share, and the reductions that other lowerings are built from.
#pragma once

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {

// The call's "dim", wrapped and sorted. None and an empty list mean every dimension.
Dims reduced_dims(const Call& c);
// `reduced` as `dtype`, with `dims` put back if the call has "keepdim".
Value reduction_result(const Call& c, const Value& reduced, const Dims& dims, DType dtype);
// The call's "dtype", else that of the tensor it writes, else `otherwise`.
DType requested_dtype(const Call& c, DType otherwise);
// Sums and products of bool and integers are int64.
constexpr DType total_dtype(DType t) { return is_inexact(t) ? t : kI64; }
// For ops with no identity: raises IndexError if one of `dims` has size 0.
void expect_elements(const Arg& x, const Dims& dims);

// The narrowest dtype for positions up to `size`. 64-bit integers are emulated on a TPU.
constexpr DType position_dtype(int64_t size) { return size < INT32_MAX ? kI32 : kI64; }
// Each element's position along `dim`.
Value positions(const Value& x, int64_t dim);

// These drop `dims`, as `reduce` does, and compute in the dtype of x.
// Prefer the first three to `reduce_sum`, `reduce_max` and `reduce_min` on large float tensors.
// A float sum over several dimensions needs `sum_over` to be accurate.
Value sum_over(const Value& x, const Dims& dims);
Value max_over(const Value& x, const Dims& dims);
Value max_on(PlatformKind platform, const Value& x, const Dims& dims);  // Outside a lowering.
Value min_over(const Value& x, const Dims& dims);
Value reduce_mean(const Value& x, const Dims& dims);
Value log_sum_exp(const Value& x, const Dims& dims);
// The p-norm, which is real.
Value vector_norm(const Value& x, const Scalar& p, const Dims& dims);
// In the `position_dtype` of the count.
Value count_true(const Value& mask, const Dims& dims);

enum class Extreme : uint8_t { kLargest, kSmallest };
// The extreme along `dim`, and its first position. NaN beats every number.
Values find_extreme(const Value& x, int64_t dim, Extreme extreme);

// With `dims` kept. The variance is the biased one, and is real.
struct Moments {
  Value mean;
  Value variance;
};
Moments moments(const Value& x, const Dims& dims);

}  // namespace torch_pjrt::ops
