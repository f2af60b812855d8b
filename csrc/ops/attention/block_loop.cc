// Each block of queries keeps a running maximum and total, as in Dao et al. (2022).
#include "ops/attention/block_loop.h"

#include <cmath>

#include "ops/products/dot.h"
#include "ops/random/random_bits.h"
#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

// The query heads that share one of `heads` key heads get a dimension of their own.
Value grouped(const Value& x, int64_t heads) {
  return reshape(x, {x.size(0), heads, x.size(1) / heads, x.size(2), x.size(3)});
}

Value row_sums(const Value& x) { return unsqueeze(reduce_sum(x, {3}), 3); }

// A row that is masked throughout has no weights to normalise, and gives zeros.
Value nonzero(const Value& total) { return select(eq(total, 0), 1, total); }
Value finite(const Value& largest) { return select(eq(largest, -INFINITY), 0, largest); }

Values after(const Values& values, size_t count) {
  return {values.begin() + static_cast<std::ptrdiff_t>(count), values.end()};
}

Value zeros_for_rows(const Value& block, int64_t features) {
  return zeros({op_math(block.dtype()), {block.size(0), block.size(1), block.size(2), features}});
}

}  // namespace

Values BlockLoop::forward(const Values& results, const Values& carried) const {
  return over_queries(concat(results, carried), [&](const Block& block, const Values& state) {
    const Values sums = weighted_sums(block, state[0].size(-1), after(state, results.size()));
    const Values made = concat({sums[2] / nonzero(sums[1])}, statistics(sums[0], sums[1]));
    Values next;
    for (size_t i = 0; i < results.size(); ++i) {
      next.push_back(with_rows(state[i], convert(made[i], state[i].dtype()), block));
    }
    return concat(next, after(sums, 3));
  });
}

Values BlockLoop::backward(const Values& gradients, const Values& carried) const {
  Values all = over_queries(concat(gradients, carried), [&](const Block& block, const Values& now) {
    Values next = this->gradients(block, after(now, 1));
    next[0] = with_rows(now[0], convert(next[0] * in_.scale, now[0].dtype()), block);
    return next;
  });
  all[1] = all[1] * in_.scale;
  return all;
}

Values BlockLoop::statistics(const Value& largest, const Value& total) const {
  return {finite(largest) + log(nonzero(total))};
}

Values BlockLoop::count_up(const Value& first, const Value& end, int64_t stride, Trips trips,
                           const Values& state,
                           const std::function<Values(const Value&, const Values&)>& step) {
  Values last = while_loop(
      concat(state, {first}), [&](const Values& now) { return now.back() < end; },
      [&](const Values& now) {
        const Values next = step(now.back(), {now.begin(), now.end() - 1});
        return concat(next, {now.back() + stride});
      },
      trips);
  last.pop_back();
  return last;
}

// For each row: the largest score, the total weight, and the weighted sum of the values.
Values BlockLoop::weighted_sums(const Block& block, int64_t features, const Values& carried) const {
  const Value query = rows(in_.query, block, 0), none = zeros_for_rows(query, 1);
  const Values start{full_like(none, -INFINITY), none, zeros_for_rows(query, features)};
  return over_keys(block, concat(start, carried), [&](const Block& at, const Values& before) {
    Values fetched = keys_and_values(at), kept = after(before, 3);
    if (hides_values_) {  // The rows that do see such a value get NaN through its key.
      const Value is_sound = is_finite(fetched[1]);
      fetched = {select(unsqueeze(reduce_prod(is_sound, {3}), 3), fetched[0], NAN),
                 select(is_sound, fetched[1], 0)};
    }
    const Value scores = changed(with_shared(query, fetched[0], kColumns) * in_.scale, at, kept);
    Value largest = unsqueeze(max_on(in_.platform, scores, {kColumns}), kColumns);
    if (!has_one_key_block()) largest = maximum(largest, before[0]);
    Value weights = exp(scores - finite(largest));
    const Value total = row_sums(weights);
    if (in_.dropout) weights = weights * dropout_factors(scores.dims(), at);
    const Value sum = with_shared(weights, fetched[1], kRows);
    if (has_one_key_block()) return concat({largest, total, sum}, kept);
    const Value fade = exp(before[0] - finite(largest));
    return concat({largest, (before[1] * fade) + total, (before[2] * fade) + sum}, kept);
  });
}

// The gradient of these queries, and then `state` with their share added.
Values BlockLoop::gradients(const Block& block, const Values& state) const {
  const DType math = in_.scale.dtype();
  const Value query = rows(in_.query, block, 0), grad = rows(in_.grad, block, 0);
  const Value shift = rows(in_.log_sum_exp, block, INFINITY);
  Value expected = row_sums(convert(grad, math) * convert(rows(in_.out, block, 0), math));
  if (in_.grad_log_sum_exp.defined()) expected = expected - rows(in_.grad_log_sum_exp, block, 0);
  // Queries that are padding add nothing, even against an infinite key, value or bias.
  const auto of_real_rows = [&](const Value& x) {
    return pads_rows_ ? select(eq(shift, INFINITY), 0, x) : x;
  };
  const auto scores_of = [&](const Value& keys) {
    return with_shared(query, keys, kColumns) * in_.scale;
  };
  const auto weights_of = [&](const Value& scores, const Block& at, Values& carried) {
    return of_real_rows(exp(changed(scores, at, carried) - shift));
  };
  const auto add_weights = [&](const Block& at, const Values& sum) {
    Values unused = after(state, 2);
    return Values{sum[0] + row_sums(weights_of(scores_of(keys_and_values(at)[0]), at, unused))};
  };
  Value share;
  if (totals_again_) share = 1 / nonzero(over_keys(block, {full_like(shift, 0)}, add_weights)[0]);

  const auto add_block = [&](const Block& at, const Values& sums) {
    const Values fetched = keys_and_values(at);
    const Value scores = scores_of(fetched[0]);
    Values carried = after(sums, 3);
    Value weights = weights_of(scores, at, carried);
    if (share.defined()) weights = weights * share;
    Value kept = weights, grad_weights = with_shared(grad, fetched[1], kColumns);
    if (in_.dropout) {
      const Value factors = dropout_factors(weights.dims(), at);
      kept = kept * factors;
      grad_weights = grad_weights * factors;
    }
    const Value grad_scores =
        gradient_of_change(scores, of_real_rows(weights * (grad_weights - expected)), at, carried);
    const int64_t heads = fetched[0].size(1);
    return concat({sums[0] + with_shared(grad_scores, fetched[0], kRows),
                   add_to_columns(sums[1], over_rows(grad_scores, query, heads), at),
                   add_to_columns(sums[2], over_rows(kept, grad, heads), at)},
                  carried);
  };
  return over_keys(block, concat({zeros_for_rows(query, query.size(-1))}, state), add_block);
}

Value BlockLoop::product(const Value& a, const Value& b, const Dims& left,
                         const Dims& right) const {
  return dot_on(in_.platform, a, b, {left, right, {0, 1}, {0, 1}}, in_.precision);
}

// Contracts the last dimension of x with dimension `dim` of keys or values.
Value BlockLoop::with_shared(const Value& x, const Value& shared, int64_t dim) const {
  const Value narrow = convert(x, shared.dtype());
  if (x.size(1) == shared.size(1)) return product(narrow, shared, {kColumns}, {dim});
  const Value y = product(grouped(narrow, shared.size(1)), shared, {4}, {dim});
  return reshape(y, {x.size(0), x.size(1), x.size(kRows), y.size(-1)});
}

// The gradient of keys or values: a sum over the queries of all the heads that share them.
Value BlockLoop::over_rows(const Value& weights, const Value& x, int64_t heads) const {
  const Value narrow = convert(weights, x.dtype());
  if (x.size(1) == heads) return product(narrow, x, {kRows}, {kRows});
  return product(grouped(narrow, heads), grouped(x, heads), {2, 3}, {2, 3});
}

// Zero for a dropped weight, and otherwise what makes up for those. A draw depends on no size, so
// the two passes agree however each is blocked or padded.
Value BlockLoop::dropout_factors(const Dims& dims, const Block& block) const {
  constexpr uint32_t kGoldenRatio = 0x9e3779b9;
  const Dropout dropout = in_.dropout.value_or(Dropout());
  const auto along = [&](int64_t outer, int64_t inner, const Value& start) {
    return (iota(kU32, dims, outer) * kGoldenRatio) + iota(kU32, dims, inner) +
           convert(start, kU32);
  };
  const Value bits = random_bits_at(in_.platform, dropout.seed,
                                    {along(0, kRows, block.row), along(1, kColumns, block.column)});
  const Value uniform = convert(convert(bits >> 8, kI32), kF32) * 0x1p-24;
  return select(uniform >= dropout.rate, dropout.gain, 0);
}

}  // namespace torch_pjrt::ops
