#include "ops/reduction/reduction.h"

#include <algorithm>
#include <cmath>

#include "stablehlo/passes/padded_step.h"

namespace torch_pjrt::ops {
namespace {

int64_t count_along(const Value& x, const Dims& dims) { return product(pick(x.dims(), dims)); }

Value squared_magnitude(const Value& x) {
  return is_complex(x.dtype()) ? (real(x) * real(x)) + (imag(x) * imag(x)) : x * x;
}

using ReductionRule = Rule<Value(const Value&, const Dims&)>;
ReductionRule sum_rule(reduce_sum), max_rule(reduce_max), min_rule(reduce_min);

// XLA:CPU multiplies a matrix by ones about three times as fast as it sums its rows or columns.
// The product adds in sequence, so long sums keep the more accurate tree.
std::optional<Value> sum_by_dot(const Value& x, const Dims& dims) {
  constexpr int64_t kMinElements = 1 << 14, kLongestRow = 1 << 13, kLongestColumn = 1 << 11;
  const int64_t count = count_along(x, dims), rank = x.rank(), reduced = std::ssize(dims);
  const bool rows = dims == range(rank - reduced, rank) && count <= kLongestRow;
  const bool columns = dims == range(reduced) && count <= kLongestColumn;
  if (x.dtype() != kF32 || x.numel() < kMinElements || count <= 32 || !(rows || columns)) {
    return std::nullopt;
  }
  const Value matrix = reshape(x, rows ? Dims{-1, count} : Dims{count, -1});
  const Value sums = dot_general(matrix, constant(1, kF32, {count}), {{rows ? 1 : 0}, {0}}, kF32,
                                 Precision::kHighest);
  return reshape(sums, pick(x.dims(), other_dims(rank, dims)));
}
const Quirk kCpuSum(sum_rule, PlatformKind::kCpu, sum_by_dot);

// XLA:CPU's tree takes up to 32 elements of every dimension at once, and adds them in sequence,
// which for four dimensions can lose 1% of a float32 sum. The barrier keeps the stages apart.
std::optional<Value> sum_in_stages(const Value& x, const Dims& dims) {
  constexpr int64_t kWindow = 32, kLongestSequence = 256;
  Dims outer = dims, inner;
  std::ranges::sort(outer);  // Dropping the last dimensions leaves the others their numbers.
  for (int64_t sequence = 1; !outer.empty(); outer.pop_back()) {
    sequence *= std::min(x.size(outer.back()), kWindow);
    if (sequence > kLongestSequence) break;
    inner.insert(inner.begin(), outer.back());
  }
  if (outer.empty() || !is_inexact(x.dtype())) return std::nullopt;
  const Value partial = barrier({sum_rule.on(PlatformKind::kCpu, x, inner)})[0];
  return sum_rule.on(PlatformKind::kCpu, partial, outer);
}
const Quirk kCpuSumInStages(sum_rule, PlatformKind::kCpu, sum_in_stages);

// XLA:CPU does not vectorise a `maximum` that keeps NaN; a select is ten times as fast.
template <Extreme kExtreme>
std::optional<Value> extreme_by_select(const Value& x, const Dims& dims) {
  if (!is_float(x.dtype())) return std::nullopt;
  constexpr bool kLargest = kExtreme == Extreme::kLargest;
  return reduce(x, kLargest ? lowest(x.dtype()) : highest(x.dtype()), dims,
                [](const Value& a, const Value& b) {
                  return select((kLargest ? a > b : a < b) | is_nan(a), a, b);
                });
}
const Quirk kCpuMax(max_rule, PlatformKind::kCpu, extreme_by_select<Extreme::kLargest>);
const Quirk kCpuMin(min_rule, PlatformKind::kCpu, extreme_by_select<Extreme::kSmallest>);

Values extreme_of_pairs(const Value& x, int64_t dim, Extreme extreme) {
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

Rule<Values(const Value&, int64_t, Extreme)> extreme_rule(extreme_of_pairs);

// Neuron's compiler has no reduction of pairs.
Values extreme_then_position(const Value& x, int64_t dim, Extreme extreme) {
  const Dims dims = wrap_dims({dim}, x.rank());
  const Value best = extreme == Extreme::kLargest ? reduce_max(x, dims) : reduce_min(x, dims);
  const Value position = positions(x, dim);
  const auto first = [&](const Value& mask) {
    return reduce_min(select(mask, position, highest(position.dtype())), dims);
  };
  const Value at = first(eq(x, keep_dims(best, dims)));
  if (!is_float(x.dtype())) return {best, at};
  const Value has_nan = reduce_sum(is_nan(x), dims);
  return {select(has_nan, NAN, best), select(has_nan, first(is_nan(x)), at)};
}
const Quirk kNeuronExtreme(extreme_rule, PlatformKind::kNeuron, extreme_then_position);

}  // namespace

// One step, so that a quirk chooses by the padded sizes.
Value sum_over(const Value& x, const Dims& dims) {
  if (dims.empty() || x.numel() == 0) return reduce_sum(x, dims);
  const auto sum = [dims, platform = target_platform()](const Values& in) {
    return Values{sum_rule.on(platform, in[0], dims)};
  };
  return Function::current().composite(
      "sum", {x}, sum, [=](PaddedStep& s) { return sum({s.in[0].zeroed(dims)}); })[0];
}

Value max_over(const Value& x, const Dims& dims) { return max_rule(x, dims); }
Value max_on(PlatformKind platform, const Value& x, const Dims& dims) {
  return max_rule.on(platform, x, dims);
}
Value min_over(const Value& x, const Dims& dims) { return min_rule(x, dims); }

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
  return sum_over(x, dims) / count_along(x, dims);
}

Value log_sum_exp(const Value& x, const Dims& dims) {
  const Value largest = max_over(real(x), dims);
  const Value shift = convert(select(is_inf(largest), 0, largest), x.dtype());
  return log(sum_over(exp(x - keep_dims(shift, dims)), dims)) + shift;
}

Value vector_norm(const Value& x, const Scalar& p, const Dims& dims) {
  const DType dtype = real_of(x.dtype());
  if (p == 0) return convert(count_true(ne(x, 0), dims), dtype);
  // A lone element is not raised to the power, which could overflow.
  if (count_along(x, dims) == 1 || p == 1) return sum_over(abs(x), dims);
  if (p == 2) return sqrt(sum_over(squared_magnitude(x), dims));
  if (p == INFINITY) return maximum(max_over(abs(x), dims), 0);
  if (p == -INFINITY) return min_over(abs(x), dims);
  return pow(sum_over(pow(abs(x), p.as(dtype)), dims), (1 / p).as(dtype));
}

Value count_true(const Value& mask, const Dims& dims) {
  return reduce_sum(convert(mask, position_dtype(count_along(mask, dims))), dims);
}

Values find_extreme(const Value& x, int64_t dim, Extreme extreme) {
  return extreme_rule(x, dim, extreme);
}

// Two passes: the mean of squares less the squared mean cancels badly. Equal elements must have
// exactly their own mean and no variance, so if the first two are equal, the mean is taken around
// them. Other rows are not shifted, because a shift adds rounding errors of its own size.
Moments moments(const Value& x, const Dims& dims) {
  const auto element = [&](int64_t position) {
    Dims start(x.rank(), 0), limit = x.dims();
    for (int64_t dim : dims) {
      start[dim] = std::clamp<int64_t>(x.size(dim) - 1, 0, position);
      limit[dim] = start[dim] + 1;
    }
    if (x.numel() > 0) return slice(x, start, limit);
    for (int64_t dim : dims) limit[dim] = 1;
    return zeros({x.dtype(), limit});
  };
  const Value first = element(0);
  const Value pivot = select(eq(first, element(1)) & is_finite(first), first, 0);
  const Value mean = pivot + keep_dims(reduce_mean(x - pivot, dims), dims);
  return {mean, keep_dims(reduce_mean(squared_magnitude(x - mean), dims), dims)};
}

}  // namespace torch_pjrt::ops
