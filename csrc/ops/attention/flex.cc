#include "ops/attention/flex.h"

#include <bit>
#include <cmath>

#include "ops/attention/block_loop.h"

namespace torch_pjrt::ops {
namespace {

using Input = FlexAttention::Input;
using CallBody = graph::ControlFlow::CallBody;

// A block of the mask that is too large to hold is taken in equal parts.
struct MaskAxis : Axis {
  MaskAxis(int64_t length, int64_t block, int64_t most)
      : Axis(length, part_size(length, block, most)),
        parts((std::min(block, length) + size - 1) / size) {}

  static int64_t part_size(int64_t length, int64_t block, int64_t most) {
    while (block < length && block % most != 0) --most;
    return most;
  }

  int64_t parts;
};

// A block covers the whole batch, or all the heads, where they share a mask.
struct Geometry {
  explicit Geometry(const FlexAttention& flex)
      : queries(flex.inputs[Input::kQuery].dims[2], flex.query_block, kQueryBlock),
        keys(flex.inputs[Input::kKey].dims[2], flex.key_block, kKeyBlock) {
    for (const int dim : {0, 1}) {
      const bool is_shared = flex.inputs[Input::kCounts].dims[dim] == 1 &&
                             flex.inputs[Input::kFullCounts].dims[dim] == 1;
      block.push_back(is_shared ? flex.inputs[Input::kQuery].dims[dim] : 1);
    }
    block.insert(block.end(), {queries.size, keys.size});
  }

  MaskAxis queries;
  MaskAxis keys;
  Dims block;  // Of scores.
};

BlockLoop::Inputs loop_inputs(const FlexAttention& flex, PlatformKind platform, const Values& in) {
  const Axis queries = Geometry(flex).queries;
  BlockLoop::Inputs inputs{platform, flex.precision, queries.extended(in[Input::kQuery], 2),
                           constant(flex.scale, op_math(in[Input::kQuery].dtype()))};
  if (in.size() > Input::kGrad) {
    const Value totals = unsqueeze(in[Input::kLogSumExp], 3);
    inputs.grad = queries.extended(in[Input::kGrad], 2);
    inputs.out = queries.extended(in[Input::kOut], 2);
    // A row that sees no key adds nothing, just as one that is padding.
    inputs.log_sum_exp =
        queries.extended(select(eq(totals, -INFINITY), INFINITY, totals), 2, INFINITY);
    inputs.grad_log_sum_exp = queries.extended(unsqueeze(in[Input::kGradLogSumExp], 3), 2);
  }
  return inputs;
}

// It carries the flags of the bodies' checks, after the gradients of what they read.
class FlexLoop final : public BlockLoop {
 public:
  FlexLoop(const FlexAttention& flex, PlatformKind platform, const Values& in, const CallBody& call)
      : BlockLoop(loop_inputs(flex, platform, in)),
        flex_(flex),
        shape_(flex),
        in_(in),
        call_(call),
        key_(shape_.keys.extended(in[Input::kKey], kRows)),
        value_(shape_.keys.extended(in[Input::kValue], kRows)) {}

  Values outputs(const Values& flags) const {
    const Dims rows = pick(inputs().query.dims(), {0, 1, 2});
    const Value none = sums(join(rows, {1}));
    Values all = forward({sums(join(rows, {value_.size(-1)})), none, none}, flags);
    all[0] = convert(shape_.queries.trimmed(all[0], kRows), key_.dtype());
    for (const size_t i : {1, 2}) all[i] = squeeze(shape_.queries.trimmed(all[i], kRows), 3);
    return all;
  }

  Values all_gradients(const Values& flags) const {
    Values carried;
    for (const Type& type : flex_.read_gradients) {
      carried.push_back(zeros({op_math(type.dtype), type.dims}));
    }
    Values all = backward({sums(inputs().query.dims()), sums(key_.dims()), sums(value_.dims())},
                          concat(carried, flags));
    for (const size_t i : {0, 1, 2}) {
      all[i] =
          convert((i == 0 ? shape_.queries : shape_.keys).trimmed(all[i], kRows), key_.dtype());
    }
    for (size_t i = 0; i < carried.size(); ++i) {
      all[3 + i] = convert(all[3 + i], flex_.read_gradients[i].dtype);
    }
    return all;
  }

 private:
  // In `Block::place`.
  enum Place : uint8_t { kBatch, kHead, kIsFull };

  Value sums(const Dims& dims) const { return zeros({inputs().scale.dtype(), dims}); }

  Values over_queries(const Values& state, const Step& step) const override {
    const int64_t rows = shape_.queries.count(), heads = inputs().query.size(1) / shape_.block[1];
    const int64_t batch = inputs().query.size(0) / shape_.block[0];
    return for_loop(batch * heads * rows, state, [&](const Value& i, const Values& now) {
      return step({i % rows * shape_.queries.size, {}, {i / (heads * rows), i / rows % heads}},
                  now);
    });
  }

  // One entry of a part of the mask. A slice's start is clamped, so a size of 1 broadcasts.
  Value entry(Input part, const Block& block, const Values& column = {}) const {
    const Value row = block.row / (shape_.queries.size * shape_.queries.parts);
    const Values starts = concat({block.place[kBatch], block.place[kHead], row}, column);
    return reshape(dynamic_slice(in_[part], starts, Dims(starts.size(), 1)), {});
  }

  Values over_keys(const Block& block, const Values& state, const Step& step) const override {
    const MaskAxis& keys = shape_.keys;
    const int64_t most_partial = in_[Input::kColumns].size(3);
    const int64_t most_full = in_[Input::kFullColumns].size(3);
    const Value partial = clamp(entry(Input::kCounts, block), 0, most_partial);
    const Value count = partial + clamp(entry(Input::kFullCounts, block), 0, most_full);
    // The mask's values are not known here, so it is priced as a causal one.
    const double expected = static_cast<double>((most_partial + 1) * keys.parts) / 2;
    const auto visit = [&](const Value& i, const Values& now) {
      const Value place = i / keys.parts, is_full = place >= partial;
      const Value listed = select(is_full, entry(Input::kFullColumns, block, {place - partial}),
                                  entry(Input::kColumns, block, {place}));
      const Value column = ((listed * keys.parts) + (i % keys.parts)) * keys.size;
      return step({block.row, column, concat(block.place, {is_full})}, now);
    };
    return count_up(constant(0, kI32), count * keys.parts, 1,
                    {expected, (most_partial + most_full) * keys.parts}, state, visit);
  }

  // Where a block starts in an array of queries, keys or values.
  Values starts(const Value& x, const Block& block, const Value& first) const {
    const int64_t sharing = inputs().query.size(1) / x.size(1);
    return {block.place[kBatch], block.place[kHead] / sharing, first, constant(0, kI32)};
  }

  Value part(const Value& x, const Block& block, const Value& first, int64_t size) const {
    const int64_t heads = std::min(shape_.block[1], x.size(1));
    return dynamic_slice(x, starts(x, block, first), {shape_.block[0], heads, size, x.size(3)});
  }

  Value rows(const Value& x, const Block& block, double /*fill*/) const override {
    return part(x, block, block.row, shape_.queries.size);
  }

  Value with_rows(const Value& x, const Value& made, const Block& block) const override {
    return dynamic_update_slice(x, made, starts(x, block, block.row));
  }

  Values keys_and_values(const Block& block) const override {
    return {part(key_, block, block.column, shape_.keys.size),
            part(value_, block, block.column, shape_.keys.size)};
  }

  Value add_to_columns(const Value& sum, const Value& more, const Block& block) const override {
    return dynamic_update_slice(sum, part(sum, block, block.column, shape_.keys.size) + more,
                                starts(sum, block, block.column));
  }

  // Padding repeats the last position, so that the bodies index nothing out of range.
  Values call(size_t body, const Values& arguments, const Block& block, Values& carried) const {
    const Values firsts{block.place[kBatch], block.place[kHead], block.row, block.column};
    const Dims lengths = join(pick(in_[Input::kQuery].dims(), {0, 1, 2}), {shape_.keys.length});
    Values all{arguments[0]};
    for (size_t dim = 0; dim < firsts.size(); ++dim) {
      all.push_back(clamp(iota(kI32, shape_.block[dim]) + firsts[dim], 0, lengths[dim] - 1));
    }
    all.push_back(block.place[kIsFull]);
    all.insert(all.end(), arguments.begin() + 1, arguments.end());
    const auto first_flag = carried.begin() + std::ssize(flex_.read_gradients);
    Values flags(first_flag, carried.end());
    Values results = call_(body, all, flags);
    std::ranges::copy(flags, first_flag);
    return results;
  }

  Value is_real_key(const Block& block) const {
    const Value columns = iota(kI32, shape_.keys.size) + block.column;
    return (columns >= 0) & (columns < shape_.keys.length);
  }

  Value changed(const Value& scores, const Block& block, Values& carried) const override {
    return select(is_real_key(block), call(0, {scores}, block, carried)[0], -INFINITY);
  }

  Value gradient_of_change(const Value& scores, const Value& grad, const Block& block,
                           Values& carried) const override {
    const Values found = call(1, {scores, grad}, block, carried);
    for (size_t i = 1; i < found.size(); ++i) {
      carried[i - 1] = carried[i - 1] + convert(found[i], carried[i - 1].dtype());
    }
    // A derivative may be infinite at the score of zero that padding has.
    const Value row = iota(kI32, {shape_.queries.size, 1}, 0) + block.row;
    return select(is_real_key(block) & (row < shape_.queries.length), found[0], 0);
  }

  Values statistics(const Value& largest, const Value& total) const override {
    return {largest + log(total), largest};
  }

  const FlexAttention& flex_;
  const Geometry shape_;
  const Values& in_;
  const CallBody& call_;
  const Value key_;
  const Value value_;
};

}  // namespace

std::vector<Type> FlexAttention::body_arguments() const {
  const Dims block = Geometry(*this).block;
  std::vector<Type> types{{op_math(inputs[kQuery].dtype), block}};
  for (const int64_t size : block) types.push_back({kI32, {size}});
  types.push_back({kBool, {}});
  return types;
}

graph::ControlFlow::Loop FlexAttention::loop() const {
  const bool is_backward = inputs.size() > kGrad;
  graph::ControlFlow::Loop loop{
      is_backward ? "higher_order::flex_attention_backward" : "higher_order::flex_attention",
      {static_cast<uint64_t>(query_block), static_cast<uint64_t>(key_block),
       std::bit_cast<uint64_t>(scale), static_cast<uint64_t>(precision)},
      inputs};
  const Type& query = inputs[kQuery];
  const Type totals{op_math(query.dtype), pick(query.dims, {0, 1, 2})};
  loop.results = {{query.dtype, join(totals.dims, {inputs[kValue].dims[3]})}, totals, totals};
  if (is_backward) loop.results = {query, inputs[kKey], inputs[kValue]};
  loop.results.insert(loop.results.end(), read_gradients.begin(), read_gradients.end());
  loop.emit = [flex = *this, is_backward](PlatformKind platform, const Values& in,
                                          const Values& flags, const CallBody& call) {
    const FlexLoop blocks(flex, platform, in, call);
    return is_backward ? blocks.all_gradients(flags) : blocks.outputs(flags);
  };
  return loop;
}

}  // namespace torch_pjrt::ops
