// Sums, extremes, moments and norms over dimensions.
#include <algorithm>
#include <cmath>

#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

using Reducer = Value (*)(const Value&, const Dims&);

// The input is rounded to the result's dtype before it is reduced.
Value reduce_as(const Call& c, DType dtype, Reducer reducer) {
  const Dims dims = reduced_dims(c);
  const Value x = convert(cast(c[0].value(), dtype), op_math(dtype));
  return reduction_result(c, reducer(x, dims), dims, dtype);
}

template <Reducer kReducer>
Results total(const Call& c) {
  return reduce_as(c, requested_dtype(c, total_dtype(c[0].dtype())), kReducer);
}

Results nansum(const Call& c) {
  const DType dtype = requested_dtype(c, total_dtype(c[0].dtype()));
  const Dims dims = reduced_dims(c);
  const Value x = c[0].value(), numbers = cast(select(is_nan(x), 0, x), dtype);
  return reduction_result(c, sum_over(convert(numbers, op_math(dtype)), dims), dims, dtype);
}

Results mean(const Call& c) {
  const DType dtype = requested_dtype(c, c[0].dtype());
  check(is_inexact(dtype) && is_inexact(c["dtype"].dtype_or(c[0].dtype())),
        "could not infer output dtype: it must be a floating point or complex dtype, got ",
        c["dtype"].dtype_or(c[0].dtype()));
  return reduce_as(c, dtype, reduce_mean);
}

template <Reducer kReducer>
Results truth(const Call& c) {
  const DType dtype = !c.outs.empty() ? c.outs[0].dtype() : c[0].dtype() == kU8 ? kU8 : kBool;
  check(dtype == kBool || dtype == kU8, "only supports bool tensor for result, got: ", dtype);
  // Here alone, an empty list reduces nothing.
  const Dims dims = c["dim"].defined() && c["dim"].integers().empty() ? Dims{} : reduced_dims(c);
  return reduction_result(c, kReducer(c[0].as(kBool), dims), dims, dtype);
}

Results count_nonzero(const Call& c) {
  return convert(count_true(c[0].as(kBool), reduced_dims(c)), kI64);
}

Results logsumexp(const Call& c) {
  const DType dtype = to_inexact(c[0].dtype());
  const Dims dims = reduced_dims(c);
  return reduction_result(c, log_sum_exp(math(c[0], dtype), dims), dims, dtype);
}

Results trace(const Call& c) {
  expect_rank(c[0], 2, 2);
  const DType dtype = total_dtype(c[0].dtype());
  const int64_t size = std::ranges::min(c[0].dims());
  const Value places = iota(position_dtype(size), size);
  return convert(reduce_sum(gather(math(c[0], dtype), {0, 1}, {places, places}), {0}), dtype);
}

// The dimensions of a reduction that has no identity.
Dims occupied_dims(const Call& c) {
  check(c[0].numel() > 0 || !c["dim"].integers().empty(),
        "Expected reduction dim to be specified for input.numel() == 0, got shape ", c[0].dims());
  Dims dims = reduced_dims(c);
  expect_elements(c[0], dims);
  return dims;
}

Results hash_tensor(const Call& c) {
  expect_real(c[0]);
  check(c["mode"].integer() == 0, "Unknown hash_tensor mode: ", c["mode"].integer());
  const Dims dims = occupied_dims(c);
  const Value bits = bitcast(c[0].as(is_float(c[0].dtype()) ? kF64 : kI64), kU64);
  return reduction_result(c, reduce(bits, constant(0, kU64), dims, std::bit_xor()), dims, kU64);
}

template <Reducer... kReducers>
Results extreme_values(const Call& c) {
  expect_real(c[0]);
  const DType dtype = c[0].dtype();
  expect_out_dtypes(c, {dtype, dtype});
  const Dims dims = occupied_dims(c);
  return Values{reduction_result(c, kReducers(math(c[0]), dims), dims, dtype)...};
}

template <Extreme kExtreme, Reducer kReducer>
Results max_or_min(const Call& c) {
  if (!c["dim"].defined()) return extreme_values<kReducer>(c);
  const Dims dims = occupied_dims(c);
  check(!is_complex(c[0].dtype()), "does not support complex input, got ", c[0].dtype());
  expect_out_dtypes(c, {c[0].dtype(), kI64});
  const Values best = find_extreme(math(c[0]), c["dim"].integer(), kExtreme);
  return Values{reduction_result(c, best[0], dims, c[0].dtype()),
                reduction_result(c, best[1], dims, kI64)};
}

template <Extreme kExtreme>
Results extreme_position(const Call& c) {
  const DType dtype = c[0].dtype();
  check(dtype != kBool && !is_complex(dtype), "does not support ", dtype, " input");
  expect_out_dtypes(c, {kI64});
  const Dims dims = reduced_dims(c);
  expect_elements(c[0], dims);
  const Value x = c["dim"].defined() ? math(c[0]) : flatten(math(c[0]));
  return reduction_result(c, find_extreme(x, c["dim"].integer_or(0), kExtreme)[1], dims, kI64);
}

// var, std, var_mean and std_mean.
Results spread(const Call& c) {
  const DType dtype = c[0].dtype();
  check(is_inexact(dtype), "only supports floating point and complex dtypes, got ", dtype);
  const Dims dims = reduced_dims(c);
  const int64_t count = product(pick(c[0].dims(), dims));
  const Moments biased = moments(math(c[0]), dims);
  const Scalar freedom =
      (count - c["correction"].scalar_or(1)).map([](double n) { return std::max(n, 0.0); });
  Value variance = biased.variance * (count / freedom).as(biased.variance.dtype());
  if (c.name.starts_with("std")) variance = sqrt(variance);
  const Dims shape =
      c["keepdim"].boolean() ? variance.dims() : pick(c[0].dims(), other_dims(c[0].rank(), dims));
  Values results{convert(reshape(variance, shape), real_of(dtype))};
  if (c.name.ends_with("_mean")) results.push_back(convert(reshape(biased.mean, shape), dtype));
  return results;
}

// The dtype that a norm's input is converted to.
DType norm_dtype(const Call& c) {
  const DType dtype = c["dtype"].dtype_or(c[0].dtype());
  check(is_inexact(dtype), "Expected a floating point or complex dtype, got ", dtype);
  check(c[1].scalar_or(2).kind() != Number::kComplex, "Expected a non-complex scalar as the order");
  expect_out_dtypes(c, {real_of(dtype)});
  return dtype;
}

Results norm(const Call& c) {
  const DType dtype = norm_dtype(c);
  const Dims dims = reduced_dims(c);
  const Value norms = vector_norm(math(c[0], dtype), c[1].scalar_or(2), dims);
  return reduction_result(c, norms, dims, real_of(dtype));
}

Results linalg_vector_norm(const Call& c) {
  const DType from = c[0].dtype(), to = norm_dtype(c);
  check(is_inexact(from), "Expected a floating point or complex tensor as input. Got ", from);
  check(is_complex(from) == is_complex(to) && promote(from, to) == to, "the dtype of the input (",
        from, ") should be convertible without narrowing to ", to,
        ", and both should be real or both complex");
  if (product(pick(c[0].dims(), reduced_dims(c))) == 0) {
    const Scalar p = c["ord"].scalar();
    check(!(p < 0) && p != INFINITY, "cannot compute the ", p, " norm over an empty dimension of ",
          c[0].dims(), " because the operation does not have an identity");
  }
  return norm(c);
}

// A norm without its root, so that the shards of a tensor can be added up.
Results powsum(const Call& c) {
  const DType dtype = norm_dtype(c);
  const Dims dims = reduced_dims(c);
  const Scalar p = c["ord"].scalar();
  const Value x = abs(math(c[0], dtype));
  const Value powers = p == 2 ? x * x : p == 1 ? x : pow(x, p.as(x.dtype()));
  return reduction_result(c, sum_over(powers, dims), dims, real_of(dtype));
}

const Table kOps{
    {"sum", total<sum_over>},
    {"prod", total<reduce_prod>},
    {"nansum", nansum},
    {"mean", mean},
    {"all _is_all_true", truth<reduce_prod>},
    {"any _is_any_true", truth<reduce_sum>},
    {"count_nonzero", count_nonzero},
    {"logsumexp", logsumexp},
    {"trace", trace},
    {"hash_tensor", hash_tensor},
    {"amax", extreme_values<max_over>},
    {"amin", extreme_values<min_over>},
    {"aminmax _aminmax", extreme_values<min_over, max_over>},
    {"max", max_or_min<Extreme::kLargest, max_over>},
    {"min", max_or_min<Extreme::kSmallest, min_over>},
    {"argmax", extreme_position<Extreme::kLargest>},
    {"argmin", extreme_position<Extreme::kSmallest>},
    {"var std var_mean std_mean", spread},
    {"norm", norm},
    {"linalg_vector_norm _foreach_norm", linalg_vector_norm},
    {"linalg__powsum _foreach_powsum", powsum},
};

}  // namespace
}  // namespace torch_pjrt::ops
