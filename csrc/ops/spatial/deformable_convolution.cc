// torchvision's deformable convolution: a product with bilinear samples of the input.
#include "ops/products/dot.h"
#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

// A sample is at [batch, offset group, tap, row, column], and then has its group's channels.
class Samples {
 public:
  explicit Samples(const Call& c) : c_(c), input_(c["input"]), weight_(c["weight"]) {
    expect_float(input_);
    for (const Arg& x : ArgRefs{input_, weight_, c["offset"]}) expect_rank(x, 4, 4);
    const int64_t channels = input_.size(1), offset_groups = c["offset_groups"].integer();
    groups_ = c["groups"].integer();
    check(groups_ > 0 && offset_groups > 0 && weight_.size(1) * groups_ == channels &&
              weight_.size(0) % groups_ == 0 && channels % offset_groups == 0,
          "an input of shape ", input_.dims(), " does not fit a weight of shape ", weight_.dims(),
          " with ", groups_, " groups and ", offset_groups, " offset groups");
    taps_ = weight_.size(2) * weight_.size(3);
    dims_ = {input_.size(0), offset_groups, taps_, output_size(2, "_h"), output_size(3, "_w")};
    expect_dims(c["offset"], {dims_[0], 2 * offset_groups * taps_, dims_[3], dims_[4]});
    const Value offsets =
        reshape(c["offset"].as(dtype()), join(pick(dims_, {0, 1, 2}), {2, dims_[3], dims_[4]}));
    const Value tap = iota(kI32, dims_, 2);
    rows_ = unmoved(3, tap / weight_.size(3), "_h") + index_dim(offsets, 3, 0);
    columns_ = unmoved(4, tap % weight_.size(3), "_w") + index_dim(offsets, 3, 1);
    const Dims grouped{dims_[0], offset_groups, channels / offset_groups, input_.size(2),
                       input_.size(3)};
    pixels = move_dim(reshape(math(input_), grouped), 2, 4);
    if (c["use_mask"].boolean()) {
      expect_dims(c["mask"], {dims_[0], offset_groups * taps_, dims_[3], dims_[4]});
      mask = unsqueeze(reshape(c["mask"].as(dtype()), dims_), 5);
    } else {
      mask = constant(1, dtype());
    }
  }

  struct Corner {
    Values at;
    Value value;
    Value row_weight;
    Value column_weight;
    int row_sign;  // The slope of its weight as the sample moves.
    int column_sign;
  };

  std::vector<Corner> corners() const {
    std::vector<Corner> all;
    for (const int down : {0, 1}) {
      for (const int right : {0, 1}) {
        const Value row = floor(rows_) + down, column = floor(columns_) + right;
        const Value is_inside =
            (row >= 0) & (row < input_.size(2)) & (column >= 0) & (column < input_.size(3));
        const Values at{iota(kI32, dims_, 0), iota(kI32, dims_, 1),
                        select(is_inside, convert(row, kI32), -1), convert(column, kI32)};
        all.push_back({at, select(unsqueeze(is_inside, 5), gather(pixels, range(4), at), 0),
                       unsqueeze(1 - abs(row - rows_), 5), unsqueeze(1 - abs(column - columns_), 5),
                       (2 * down) - 1, (2 * right) - 1});
      }
    }
    return all;
  }

  Value interpolated(const std::vector<Corner>& corners) const {
    Value sum = constant(0, dtype());
    for (const Corner& each : corners) {
      sum = sum + (each.value * (each.row_weight * each.column_weight));
    }
    return sum;
  }

  // Between the samples' order and [batch, row, column, tap, group, the group's channels].
  Value as_columns(const Value& samples) const {
    const Dims dims = join(pick(dims_, {0, 3, 4, 2}), {groups_, weight_.size(1)});
    return convert(reshape(transpose(samples, kToColumns), dims), input_.dtype());
  }
  Value as_samples(const Value& columns) const {
    const Dims dims = pick(join(dims_, {pixels.size(4)}), kToColumns);
    return transpose(reshape(columns, dims), inverse_permutation(kToColumns));
  }

  // [group, its outputs, its channels, tap].
  Value kernel() const {
    return reshape(weight_.as(input_.dtype()),
                   {groups_, weight_.size(0) / groups_, weight_.size(1), taps_});
  }
  Dims output_dims() const { return {dims_[0], weight_.size(0), dims_[3], dims_[4]}; }
  DType dtype() const { return op_math(input_.dtype()); }

  Value pixels;  // [batch, offset group, row, column, the group's channels].
  Value mask;

 private:
  int64_t option(const char* name, const char* side) const {
    return c_[str(name, side).c_str()].integer();
  }

  int64_t output_size(int64_t dim, const char* side) const {
    const int64_t stride = option("stride", side), padding = option("pad", side);
    const int64_t reach = (option("dilation", side) * (weight_.size(dim) - 1)) + 1;
    check(stride > 0 && padding >= 0 && reach > 0 && reach <= input_.size(dim) + (2 * padding),
          "a kernel that spans ", reach, " with stride ", stride, " and padding ", padding,
          " does not fit an input of shape ", input_.dims());
    return ((input_.size(dim) + (2 * padding) - reach) / stride) + 1;
  }

  Value unmoved(int64_t dim, const Value& tap, const char* side) const {
    const Value start = (iota(kI32, dims_, dim) * option("stride", side)) - option("pad", side);
    return convert(start + (tap * option("dilation", side)), dtype());
  }

  static inline const Dims kToColumns{0, 3, 4, 2, 1, 5};

  const Call& c_;
  const Arg& input_;
  const Arg& weight_;
  int64_t groups_;
  int64_t taps_;
  Dims dims_;
  Value rows_;
  Value columns_;
};

Results forward(const Call& c) {
  const Samples samples(c);
  expect_dims(c["bias"], {c["weight"].size(0)});
  const Value columns = samples.as_columns(samples.interpolated(samples.corners()) * samples.mask);
  const Value sums = dot(columns, samples.kernel(), {{3, 5}, {3, 2}, {4}, {0}});
  const Value out = reshape(transpose(sums, {1, 0, 4, 2, 3}), samples.output_dims());
  return convert(out + keep_dims(c["bias"].as(out.dtype()), {1, 2}), c["input"].dtype());
}

Results backward(const Call& c) {
  const Samples samples(c);
  const Dims out = samples.output_dims();
  expect_dims(c["grad"], out);
  const Value kernel = samples.kernel();
  const Value grad = reshape(c["grad"].as(kernel.dtype()),
                             {out[0], kernel.size(0), kernel.size(1), out[2], out[3]});
  const Value grad_columns = dot(grad, kernel, {{2}, {1}, {1}, {0}});
  const Value grad_masked = samples.as_samples(transpose(grad_columns, {1, 2, 3, 5, 0, 4}));
  const Value grad_samples = grad_masked * samples.mask;

  const std::vector<Samples::Corner> corners = samples.corners();
  Value grad_pixels = zeros(samples.pixels.type());
  Values slopes(2, constant(0, samples.dtype()));
  for (const Samples::Corner& each : corners) {
    const Value share = grad_samples * (each.row_weight * each.column_weight);
    grad_pixels = scatter(grad_pixels, range(4), each.at, share, std::plus());
    slopes[0] = slopes[0] + (each.value * (each.column_weight * each.row_sign));
    slopes[1] = slopes[1] + (each.value * (each.row_weight * each.column_sign));
  }
  for (Value& slope : slopes) slope = reduce_sum(slope * grad_samples, {5});
  const Value sampled = samples.interpolated(corners);
  const Value columns = samples.as_columns(sampled * samples.mask);
  const auto like = [&](const Value& x, const char* name) {
    return convert(reshape(x, c[name].dims()), c[name].dtype());
  };
  return Values{
      like(move_dim(grad_pixels, 4, 2), "input"),
      like(swap_dims(dot(grad, columns, {{0, 3, 4}, {0, 1, 2}, {1}, {4}}), 2, 3), "weight"),
      like(stack(slopes, 3), "offset"),
      c["use_mask"].boolean() ? like(reduce_sum(grad_masked * sampled, {5}), "mask")
                              : zeros(c["mask"].type),
      like(sum_over(math(c["grad"]), {0, 2, 3}), "bias")};
}

const Table kOps{
    {"torchvision::deform_conv2d", forward},
    {"torchvision::_deform_conv2d_backward", backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
