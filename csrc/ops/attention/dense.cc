// Short sequences are one block, which is the plain formula.
#include "ops/attention/dense.h"

#include <algorithm>
#include <cmath>

#include "ops/attention/block_loop.h"
#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

using enum Attention::Operand;

Value sum_to(const Value& x, const Dims& dims) {
  Dims summed;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (dims[i] != x.size(i)) summed.push_back(i);
  }
  return reshape(sum_over(x, summed), dims);
}

Axis query_axis(const Attention& options, const Values& in) {
  return {in[kQuery].size(2), options.in_blocks ? kQueryBlock : INT64_MAX};
}

BlockLoop::Inputs loop_inputs(const Attention& options, const Values& in) {
  const Axis queries = query_axis(options, in);
  BlockLoop::Inputs inputs{options.platform, options.precision, queries.extended(in[kQuery], 2),
                           in[kScale]};
  if (options.drops) inputs.dropout = {in[kRate], in[kGain], in[kSeed]};
  if (in.size() > kGrad) {
    inputs.grad = queries.extended(in[kGrad], 2);
    inputs.out = queries.extended(in[kOut], 2);
    inputs.log_sum_exp = queries.extended(in[kLogSumExp], 2, INFINITY);
  }
  return inputs;
}

class DenseLoop final : public BlockLoop {
 public:
  DenseLoop(const Attention& options, const Values& in, const Value& keys)
      : BlockLoop(loop_inputs(options, in)),
        options_(options),
        queries_(query_axis(options, in)),
        keys_(in[kKey].size(kRows), options.in_blocks ? kKeyBlock : INT64_MAX),
        math_(op_math(in[kQuery].dtype())),
        real_keys_(keys.defined() || keys_.length % keys_.size == 0 ? keys
                                                                    : constant(keys_.length, kI32)),
        key_(keys_.extended(in[kKey], kRows)),
        value_(keys_.extended(in[kValue], kRows)) {
    pads_rows_ = options.in_blocks;
    totals_again_ = options.has_bias;
    if (options.has_bias) bias_ = keys_.extended(queries_.extended(in[kBias], kRows), kColumns);
  }

  Values outputs() const {
    const Value& query = inputs().query;
    const Dims rows = pick(query.dims(), {0, 1, 2});
    const Values all = forward({zeros({query.dtype(), join(rows, {value_.size(kColumns)})}),
                                zeros({math_, join(rows, {1})})});
    return {queries_.trimmed(all[0], kRows), queries_.trimmed(all[1], kRows)};
  }

  Values all_gradients() const {
    Values all = backward(
        {zeros(inputs().query.type()), zeros({math_, key_.dims()}), zeros({math_, value_.dims()})},
        options_.wants_bias_grad ? Values{zeros({math_, bias_.dims()})} : Values());
    all[0] = queries_.trimmed(all[0], kRows);
    for (const size_t i : {1, 2}) all[i] = keys_.trimmed(all[i], kRows);
    if (options_.wants_bias_grad) all[3] = keys_.trimmed(queries_.trimmed(all[3], kRows), kColumns);
    return all;
  }

 private:
  Values over_queries(const Values& state, const Step& step) const override {
    if (queries_.count() == 1) return step({constant(0, kI32)}, state);
    return for_loop(queries_.count(), state, [&](const Value& i, const Values& now) {
      return step({i * queries_.size}, now);
    });
  }

  // Skips the blocks that causality or padding hides from these queries.
  Values over_keys(const Block& block, const Values& state, const Step& step) const override {
    if (has_one_key_block()) return step({block.row, constant(0, kI32)}, state);
    Value end = real_keys_.defined() ? real_keys_ : constant(keys_.length, kI32);
    if (options_.is_causal) end = minimum(end, block.row + queries_.size);
    return count_up(
        constant(0, kI32), end, keys_.size, {mean_key_blocks(), keys_.count()}, state,
        [&](const Value& column, const Values& now) { return step({block.row, column}, now); });
  }

  bool has_one_key_block() const override { return keys_.count() == 1; }

  // How many blocks of keys a block of queries visits. With a causal mask it is about half.
  double mean_key_blocks() const {
    int64_t total = 0;
    for (int64_t i = 1; i <= queries_.count(); ++i) {
      const int64_t visible = options_.is_causal ? i * queries_.size : keys_.length;
      total += (std::min(visible, keys_.length) + keys_.size - 1) / keys_.size;
    }
    return static_cast<double>(total) / static_cast<double>(queries_.count());
  }

  Value rows(const Value& x, const Block& block, double /*fill*/) const override {
    return queries_.part(x, kRows, block.row);
  }

  Value with_rows(const Value& x, const Value& part, const Block& block) const override {
    return dynamic_update_dim(x, part, kRows, block.row);
  }

  Values keys_and_values(const Block& block) const override {
    return {keys_.part(key_, kRows, block.column), keys_.part(value_, kRows, block.column)};
  }

  Value add_to_columns(const Value& sum, const Value& part, const Block& block) const override {
    return dynamic_update_dim(sum, keys_.part(sum, kRows, block.column) + part, kRows,
                              block.column);
  }

  Value bias_at(const Value& bias, const Block& block) const {
    return keys_.part(queries_.part(bias, kRows, block.row), kColumns, block.column);
  }

  Value changed(const Value& scores, const Block& block, Values& /*carried*/) const override {
    Value s = options_.has_bias ? scores + convert(bias_at(bias_, block), math_) : scores;
    const Dims square{s.size(kRows), s.size(kColumns)};
    const auto columns = [&] { return iota(kI32, square, 1) + block.column; };
    if (options_.is_causal) {
      s = select(columns() <= iota(kI32, square, 0) + block.row, s, -INFINITY);
    }
    return real_keys_.defined() ? select(columns() < real_keys_, s, -INFINITY) : s;
  }

  // The bias's gradient is carried.
  Value gradient_of_change(const Value& /*scores*/, const Value& grad, const Block& block,
                           Values& carried) const override {
    if (options_.wants_bias_grad) {
      const Value old = bias_at(carried[0], block), zero = constant(0, kI32);
      carried[0] = dynamic_update_slice(carried[0], old + sum_to(grad, old.dims()),
                                        {zero, zero, block.row, block.column});
    }
    return grad;
  }

  const Attention& options_;
  const Axis queries_;
  const Axis keys_;
  const DType math_;
  const Value real_keys_;
  const Value key_;
  const Value value_;
  Value bias_;
};

}  // namespace

Values Attention::forward(const Values& in, const Value& keys) const {
  return DenseLoop(*this, in, keys).outputs();
}

Values Attention::backward(const Values& in, const Value& keys) const {
  return DenseLoop(*this, in, keys).all_gradients();
}

}  // namespace torch_pjrt::ops
