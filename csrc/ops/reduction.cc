#include "ops/reduction.h"

#include <cmath>

namespace torch_pjrt::ops {
namespace {

int64_t count_along(const Value& x, const Dims& dims) { return product(pick(x.dims(), dims)); }

Value squared_magnitude(const Value& x) {
  return is_complex(x.dtype()) ? (real(x) * real(x)) + (imag(x) * imag(x)) : x * x;
}

}  // namespace

Dims reduced_dims(const Call& c) {
  const Dims dims = c["dim"].integers();
  check(dims.empty() || c[0].rank() <= 64, "only tensors with up to 64 dims are supported, got ",
        c[0].rank());
  return dims.empty() ? range(c[0].rank()) : wrap_dims(dims, c[0].rank());
}

Value reduction_result(const Call& c, const Value& reduced, const Dims& dims, DType dtype) {
  return convert(c["keepdim"].boolean() ? keep_dims(reduced, dims) : reduced, dtype);
}

DType requested_dtype(const Call& c, DType otherwise) {
  if (c.outs.empty() && !c.in_place) return c["dtype"].dtype_or(otherwise);
  const DType written = c.in_place ? c[0].dtype() : c.outs[0].dtype();
  const DType dtype = c["dtype"].dtype_or(written);
  check(dtype == written, "Expected out tensor to have dtype ", dtype, ", but got ", written,
        " instead");
  return dtype;
}

void expect_elements(const Arg& x, const Dims& dims) {
  for (int64_t dim : dims) {
    check_as(ErrorKind::kIndex, x.size(dim) > 0, "Expected reduction dim ", dim,
             " to have non-zero size, got shape ", x.dims());
  }
}

Value positions(const Value& x, int64_t dim) {
  dim = wrap_dim(dim, x.rank());
  return x.rank() == 0 ? constant(0, kI32) : iota(position_dtype(x.size(dim)), x.dims(), dim);
}

Value reduce_mean(const Value& x, const Dims& dims) {
  return reduce_sum(x, dims) / count_along(x, dims);
}

Value log_sum_exp(const Value& x, const Dims& dims) {
  const Value largest = reduce_max(real(x), dims);
  const Value shift = convert(select(is_inf(largest), 0, largest), x.dtype());
  return log(reduce_sum(exp(x - keep_dims(shift, dims)), dims)) + shift;
}

Value vector_norm(const Value& x, const Scalar& p, const Dims& dims) {
  const DType dtype = real_of(x.dtype());
  if (p == 0) return convert(count_true(ne(x, 0), dims), dtype);
  // A lone element is not raised to the power, which could overflow.
  if (count_along(x, dims) == 1 || p == 1) return reduce_sum(abs(x), dims);
  if (p == 2) return sqrt(reduce_sum(squared_magnitude(x), dims));
  if (p == INFINITY) return reduce(abs(x), constant(0, dtype), dims, maximum);
  if (p == -INFINITY) return reduce_min(abs(x), dims);
  return pow(reduce_sum(pow(abs(x), p.as(dtype)), dims), (1 / p).as(dtype));
}

Value count_true(const Value& mask, const Dims& dims) {
  return reduce_sum(convert(mask, position_dtype(count_along(mask, dims))), dims);
}

Values find_extreme(const Value& x, int64_t dim, Extreme extreme) {
  const bool largest = extreme == Extreme::kLargest;
  const auto winner = [&](const Values& a, const Values& b) {
    Value better = largest ? a[0] > b[0] : a[0] < b[0], tied = eq(a[0], b[0]);
    if (is_float(x.dtype())) {
      better = better | (is_nan(a[0]) & ~is_nan(b[0]));
      tied = tied | (is_nan(a[0]) & is_nan(b[0]));
    }
    const Value wins = better | (tied & (a[1] < b[1]));
    return Values{select(wins, a[0], b[0]), select(wins, a[1], b[1])};
  };
  const Value position = positions(x, dim);
  return reduce({x, position},
                {largest ? lowest(x.dtype()) : highest(x.dtype()), highest(position.dtype())},
                wrap_dims({dim}, x.rank()), winner);
}

// Two passes: the mean of squares less the squared mean cancels badly.
Moments moments(const Value& x, const Dims& dims) {
  const Value mean = keep_dims(reduce_mean(x, dims), dims);
  return {mean, keep_dims(reduce_mean(squared_magnitude(x - mean), dims), dims)};
}

}  // namespace torch_pjrt::ops
