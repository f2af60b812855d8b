// Scaled dot-product attention by the plain formula. Tensors are [batch, heads, length, features].
#include <cmath>

#include "ops/dot.h"
#include "ops/random_bits.h"

namespace torch_pjrt::ops {
namespace {

// The query heads that share one of `heads` key heads become more rows of that head.
Value grouped(const Value& x, int64_t heads) {
  return reshape(x, {x.size(0), heads, x.size(1) / heads * x.size(2), x.size(3)});
}

// Contracts the last dimension of x with dimension `dim` of keys or values.
Value with_shared(const Value& x, const Value& shared, int64_t dim) {
  const Value y = dot(grouped(x, shared.size(1)), shared, {{3}, {dim}, {0, 1}, {0, 1}});
  return reshape(y, {x.size(0), x.size(1), x.size(2), y.size(3)});
}

// The gradient of keys or values: a sum over the queries of all the heads that share them.
Value over_queries(const Value& weights, const Value& x, int64_t heads) {
  return dot(grouped(weights, heads), grouped(x, heads), {{2}, {2}, {0, 1}, {0, 1}});
}

Value row_sums(const Value& x) { return unsqueeze(reduce_sum(x, {3}), 3); }

void check_shapes(const Call& c) {
  const Arg &q = c["query"], &k = c["key"], &v = c["value"], &bias = c["attn_bias"];
  expect_same_dtype({q, k, v});
  expect_float(q);
  for (const Arg& x : ArgRefs{q, k, v}) {
    expect_rank(x, 4, 4);
    check(x.size(0) == q.size(0) && x.size(1) > 0 && q.size(1) % x.size(1) == 0, "expected ",
          x.name,
          " to have the query's batch size and a number of heads that divides the query's, got ",
          x.dims(), " and ", q.dims());
  }
  check(k.size(3) == q.size(3) && k.size(2) == v.size(2),
        "expected keys as wide as the queries and as many as the values, got query ", q.dims(),
        ", key ", k.dims(), " and value ", v.dims());
  check(!bias.defined() || is_float(bias.dtype()), "expected a floating-point attn_bias");
  const Scalar p = c["dropout_p"].scalar();
  check(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
}

Value scale_of(const Call& c) {
  const Arg& q = c["query"];
  return c["scale"].scalar_or(1 / std::sqrt(static_cast<double>(q.size(3)))).as(op_math(q.dtype()));
}

Value masked_scores(const Call& c) {
  Value s = with_shared(c["query"].value(), c["key"].value(), 3) * scale_of(c);
  if (c["attn_bias"].defined()) s = s + broadcast_to(c["attn_bias"].as(s.dtype()), s.dims());
  if (!c["is_causal"].boolean()) return s;
  const Dims square{s.size(2), s.size(3)};
  return select(iota(kI32, square, 1) <= iota(kI32, square, 0), s, -INFINITY);
}

// A row that is masked throughout has no weights to normalise, and gives zeros.
Value nonzero_totals(const Value& weights) {
  const Value total = row_sums(weights);
  return select(eq(total, 0), 1, total);
}

// Zero for a dropped weight, and otherwise what makes up for those.
Value dropout_factors(const Call& c, const Value& key, const Type& type) {
  const Scalar p = c["dropout_p"].scalar();
  const Scalar gain = p.map([](double rate) { return rate < 1 ? 1 / (1 - rate) : 0; });
  return select(random_uniform(key, kF32, type.dims) >= p.as(kF32), gain.as(type.dtype), 0);
}

Results attention(const Call& c) {
  check_shapes(c);
  const Arg& q = c["query"];
  const bool drops = c["dropout_p"].scalar() > 0;
  const Value key = drops ? random_key() : zeros({kU64, {2}});
  const Value scores = masked_scores(c);
  const Value largest = unsqueeze(reduce_max(scores, {3}), 3);
  const Value shift = select(eq(largest, -INFINITY), 0, largest);
  Value weights = exp(scores - shift);
  const Value total = nonzero_totals(weights);
  if (drops) weights = weights * dropout_factors(c, key, weights.type());
  const Value out = with_shared(convert(weights, q.dtype()), c["value"].value(), 2) / total;
  return {strided_like(convert(out, q.dtype()), q),
          squeeze(shift + log(total), 3),
          Result(),
          Result(),
          Result::number(q.size(2)),
          Result::number(c["key"].size(2)),
          convert(index_dim(key, 0, 0), kI64),
          convert(index_dim(key, 0, 1), kI64),
          Result()};
}

Value sum_to(const Value& x, const Dims& dims) {
  const int64_t extra = x.rank() - std::ssize(dims);
  Dims summed;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (i < extra || dims[i - extra] != x.size(i)) summed.push_back(i);
  }
  return reshape(reduce_sum(x, summed), dims);
}

Results attention_backward(const Call& c) {
  check_shapes(c);
  const Arg &q = c["query"], &k = c["key"], &v = c["value"], &bias = c["attn_bias"];
  const Value grad = c["grad_out"].as(q.dtype()), scores = masked_scores(c);
  // Normalised again, since a mask of large finite numbers swallows the logarithm in `logsumexp`.
  Value weights = exp(scores - unsqueeze(c["logsumexp"].as(scores.dtype()), 3));
  weights = weights * (1 / nonzero_totals(weights));
  Value kept = weights, grad_weights = with_shared(grad, v.value(), 3);
  if (c["dropout_p"].scalar() > 0) {
    const Value key = stack({c["philox_seed"].as(kU64), c["philox_offset"].as(kU64)}, 0);
    const Value factors = dropout_factors(c, key, weights.type());
    kept = kept * factors;
    grad_weights = grad_weights * factors;
  }
  const Value grad_scores =
      weights * (grad_weights - row_sums(math(c["grad_out"]) * math(c["out"])));
  const Value narrow = convert(grad_scores, q.dtype());
  const auto like = [](const Value& x, const Arg& of) {
    return strided_like(convert(x, of.dtype()), of);
  };
  const Dims wanted = c["grad_input_mask"].integers();
  Results grads{Result(), Result(), Result(), Result()};
  if (wanted[0]) grads[0] = like(with_shared(narrow, k.value(), 2) * scale_of(c), q);
  if (wanted[1]) grads[1] = like(over_queries(narrow, q.value(), k.size(1)) * scale_of(c), k);
  if (wanted[2]) grads[2] = like(over_queries(convert(kept, q.dtype()), grad, v.size(1)), v);
  if (wanted[3] && bias.defined())
    grads[3] = convert(sum_to(grad_scores, bias.dims()), bias.dtype());
  return grads;
}

const Table kOps{
    {"_scaled_dot_product_fused_attention_overrideable", attention},
    {"_scaled_dot_product_fused_attention_overrideable_backward", attention_backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
