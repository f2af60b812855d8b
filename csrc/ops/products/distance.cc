// Distances between all pairs of rows, in any p-norm.
#include <cmath>

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {
namespace {

using C = const Call&;

// They broadcast to [..., rows of a, rows of b, columns].
Values paired(const Value& a, const Value& b) { return {unsqueeze(a, -2), unsqueeze(b, -3)}; }

Scalar exponent(C c) {
  Scalar p = c["p"].scalar();
  check(p >= 0, "only non-negative p values are supported, got ", p);
  return p;
}

// Reduces `terms(operands)` over `dim`, a negative dimension that each operand has at full size
// or 1.
using Terms = std::function<Value(const Values&)>;
Rule<Value(const Values&, const Terms&, int64_t, bool)> fold_rule([](const Values& operands,
                                                                     const Terms& terms,
                                                                     int64_t dim, bool takes_max) {
  const Value all = terms(operands);
  return (takes_max ? reduce_max : reduce_sum)(all, {all.rank() + dim});
});

// XLA:CPU stores the operand of a reduction, which here is a difference for each pair and column.
std::optional<Value> fold_in_loop(const Values& operands, const Terms& terms, int64_t dim,
                                  bool takes_max) {
  constexpr int64_t kManyTerms = 1 << 20, kLargeSlice = 1 << 10;
  Dims dims;
  for (const Value& x : operands) dims = broadcast_dims(dims, x.dims());
  const int64_t all = product(dims), count = dims.end()[dim];
  if (all <= kManyTerms || all / count < kLargeSlice) return std::nullopt;
  dims.end()[dim] = 1;
  const auto step = [&](const Value& trip, const Values& total) {
    Values slices;
    for (const Value& x : operands)
      slices.push_back(x.size(dim) == 1 ? x : dynamic_slice_dim(x, dim, trip, 1));
    return Values{takes_max ? maximum(total[0], terms(slices)) : total[0] + terms(slices)};
  };
  return squeeze(for_loop(count, {zeros({operands[0].dtype(), dims})}, step)[0], dim);
}
const Quirk kCpuFold(fold_rule, PlatformKind::kCpu, fold_in_loop);

Value distances(const Value& a, const Value& b, const Scalar& p) {
  const auto fold = [&](const std::function<Value(const Value&)>& term) {
    return fold_rule(
        paired(a, b), [&](const Values& x) { return term(abs(x[0] - x[1])); }, -1, p == INFINITY);
  };
  if (p == 0) return fold([](const Value& size) { return minimum(ceil(size), 1); });
  if (p == 1) return fold(std::identity());
  if (p == 2) return sqrt(fold([](const Value& size) { return size * size; }));
  if (p == INFINITY) return maximum(fold(std::identity()), 0);
  const Value power = p.as(a.dtype());
  return pow(fold([&](const Value& size) { return pow(size, power); }), (1 / p).as(a.dtype()));
}

// The gradient for the rows of `a`.
Value distances_backward(const Value& grad, const Value& a, const Value& b, const Value& distance,
                         const Scalar& p) {
  const auto slope = [&](const Value& delta, const Value& whole) {
    const Value sign = unary("stablehlo.sign", delta);
    if (p == 0) return full_like(delta, 0);
    if (p == 1) return sign;
    if (p == INFINITY) return select(eq(abs(delta), whole), sign, 0);
    if (p == 2) return select(eq(whole, 0), 0, delta / whole);
    return select(eq(whole, 0) | eq(delta, 0), 0,
                  sign * pow(abs(delta) / whole, (p - 1).as(delta.dtype())));
  };
  const Values operands = concat(paired(a, b), {unsqueeze(distance, -1), unsqueeze(grad, -1)});
  return fold_rule(
      operands, [&](const Values& x) { return slope(x[0] - x[1], x[2]) * x[3]; }, -2, false);
}

void expect_points(const Arg& a, const Arg& b) {
  check(a.rank() >= 2 && b.rank() >= 2, "only tensors of at least 2 dimensions are supported, got ",
        a.dims(), " and ", b.dims());
  expect_float(a);
  expect_same_dtype({a, b});
  check(a.size(-1) == b.size(-1),
        "X1 and X2 must have the same number of columns. X1: ", a.size(-1), " X2: ", b.size(-1));
}

Results cdist(C c) {
  expect_points(c["x1"], c["x2"]);
  return convert(distances(math(c["x1"]), math(c["x2"]), exponent(c)), c["x1"].dtype());
}

Results cdist_backward(C c) {
  expect_points(c["x1"], c["x2"]);
  const Value a = math(c["x1"]), b = math(c["x2"]);
  const Scalar p = exponent(c);
  // The largest difference is found by equality, which rounding to 16 bits would spoil.
  const Value distance = a.dtype() == c["x1"].dtype() ? math(c["cdist"]) : distances(a, b, p);
  return convert(distances_backward(math(c["grad"]), a, b, distance, p), c["x1"].dtype());
}

// pdist lists the pairs i < j row by row. This is the place of a pair in that list.
Value pair_position(const Value& i, const Value& j, int64_t n) {
  return (i * ((2 * n) - 1 - i) / 2) + (j - i - 1);
}

int64_t pair_count(const Arg& x) {
  expect_rank(x, 2, 2);
  expect_float(x);
  return x.size(0) * (x.size(0) - 1) / 2;
}

DType position_dtype(int64_t n) { return n < (1 << 15) ? kI32 : kI64; }

Results pdist(C c) {
  const int64_t count = pair_count(c["self"]), n = c["self"].size(0);
  const Value x = math(c["self"]), position = iota(position_dtype(n), count);
  // Counted from the end, row t has t pairs. The root may be one off, which the comparisons
  // correct.
  const Value from_end = convert(count - position, kF32);
  Value i = n - 1 - convert(round_even(sqrt(2 * from_end)), position.dtype());
  i = select(pair_position(i, i + 1, n) > position, i - 1, i);
  i = select(pair_position(i + 1, i + 2, n) <= position, i + 1, i);
  const Value j = position - pair_position(i, full_like(i, 0), n);
  return convert(gather(distances(x, x, exponent(c)), {0, 1}, {i, j}), c["self"].dtype());
}

Results pdist_backward(C c) {
  const int64_t count = pair_count(c["self"]), n = c["self"].size(0);
  expect_dims(c["grad"], {count});
  const Value x = math(c["self"]);
  const Value i = iota(position_dtype(n), {n, n}, 0), j = iota(position_dtype(n), {n, n}, 1);
  const Value position = pair_position(minimum(i, j), maximum(i, j), n);
  const Value grad = select(eq(i, j), 0, take(math(c["grad"]), 0, position));
  const Scalar p = exponent(c);
  return convert(distances_backward(grad, x, x, distances(x, x, p), p), c["self"].dtype());
}

const Table kOps{
    {"_cdist_forward", cdist},
    {"_cdist_backward", cdist_backward},
    {"_pdist_forward", pdist},
    {"_pdist_backward", pdist_backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
