// Rounding to an integer grid and back, for quantization-aware training.
#include <cmath>

#include "ops/core/lowering.h"
#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

// The levels `low` to `high` stand for (level - zero) * scale. Both values broadcast to the input.
struct Grid {
  Value level_of(const Value& x) const { return round_even(x * (1 / scale)) + zero; }
  Value holds(const Value& level) const { return (level >= low) & (level <= high); }
  Value value_at(const Value& level) const { return (clamp(level, low, high) - zero) * scale; }

  Value scale;
  Value zero;
  int64_t low;
  int64_t high;
};

// One number for the whole input, or one for each position along `axis`.
Value spread(const Value& numbers, const Arg& x, std::optional<int64_t> axis) {
  if (!axis) return reshape(numbers, {});
  check(*axis >= 0 && *axis < x.rank(), "`axis` must be between 0 and number of dimensions of ",
        "input, got ", *axis, " for shape ", x.dims());
  check(numbers.dims() == Dims{x.size(*axis)}, "expected a scale and a zero point for each of the ",
        x.size(*axis), " channels, got shape ", numbers.dims());
  return broadcast_in_dim(numbers, x.dims(), {*axis});
}

std::optional<int64_t> axis_of(const Call& c) {
  return c.has("axis") ? std::optional(c["axis"].integer()) : std::nullopt;
}

Grid grid_of(const Call& c, const Value& scale, const Value& zero, std::optional<int64_t> axis) {
  const Arg& x = c["self"];
  expect_float(x);
  const int64_t low = c["quant_min"].integer(), high = c["quant_max"].integer();
  check(low <= high, "`quant_min` should be less than or equal to `quant_max`, got ", low, " and ",
        high);
  const auto fit = [&](const Value& v) { return spread(convert(v, op_math(x.dtype())), x, axis); };
  return {fit(scale), fit(zero), low, high};
}

Results masked(const Arg& x, const Grid& grid, const Value& enabled) {
  const Value level = grid.level_of(math(x));
  return {strided_like(convert(select(enabled, grid.value_at(level), math(x)), x.dtype()), x),
          strided_like(grid.holds(level) | ~enabled, x)};
}

Value is_on(const Arg& flag) {
  return flag.defined() ? reshape(flag.as(kI32), {}) >= 1 : constant(true, kBool);
}

Results fake_quantize(const Call& c) {
  const Arg& zero = c["zero_point"];
  const Grid grid = grid_of(c, c["scale"].as(kF32), zero.as(kF32), axis_of(c));
  check(zero.is_tensor() || (zero.scalar() >= grid.low && zero.scalar() <= grid.high),
        "`zero_point` must be between `quant_min` and `quant_max`");
  return masked(c["self"], grid, is_on(c["fake_quant_enabled"]));
}

Grid learnt_grid(const Call& c) {
  Grid grid = grid_of(c, c["scale"].value(), round_even(c["zero_point"].as(kF32)), axis_of(c));
  grid.zero = clamp(grid.zero, grid.low, grid.high);
  return grid;
}

Results learnable(const Call& c) {
  return masked(c["self"], learnt_grid(c), constant(true, kBool))[0];
}

Results learnable_backward(const Call& c) {
  const Arg& self = c["self"];
  const Grid grid = learnt_grid(c);
  const Value x = math(self), grad = math(c["grad"], self.dtype()), level = grid.level_of(x);
  const Value inside = grid.holds(level);
  const auto total = [&](const Value& slope, const Arg& of) {
    const Dims dims = axis_of(c) ? other_dims(x.rank(), {*axis_of(c)}) : range(x.rank());
    const Value sum = sum_over(grad * slope * c["grad_factor"].as(x.dtype()), dims);
    return convert(reshape(sum, of.dims()), of.dtype());
  };
  return {strided_like(convert(select(inside, grad, 0), self.dtype()), self),
          total((grid.value_at(level) - select(inside, x, 0)) / grid.scale, c["scale"]),
          total(select(inside, 0, -grid.scale), c["zero_point"])};
}

// The scale and zero point of the levels that cover both the range and zero.
Values covering(const Value& least, const Value& most, double low, double high, bool symmetric) {
  constexpr double kSmallestScale = 6.1e-5, kScaleOfNothing = 0.1;
  const Value centred = (least < 0) & (most > 0) & constant(symmetric, kBool);
  const Value from = minimum(least, 0), to = maximum(most, 0);
  const double above = std::floor((high - low) / 2), below = above + 1;
  const Value width =
      select(centred, maximum(-from / below, to / above) * (above + below), to - from);
  const Value scale = select(is_inf((high - low) / width), kScaleOfNothing, width / (high - low));
  const Value zero = select(centred, (low + high) / 2, low - (from / scale));
  return {maximum(scale, kSmallestScale), round_even(clamp(zero, low, high))};
}

Results observe_and_quantize(const Call& c) {
  const Arg& x = c["self"];
  std::optional<int64_t> axis;
  if (c["per_row_fake_quant"].boolean()) axis = c["ch_axis"].integer();
  if (c["running_min"].numel() == 0) unsupported("its first call resizes the running statistics");
  const Dims dims = axis ? other_dims(x.rank(), {*axis}) : range(x.rank());
  const auto follow = [&](const Arg& running, const Value& seen) {
    const Value old = running.as(kF32), now = reshape(seen, running.dims());
    const Value moved =
        select(is_inf(old), now, old + (c["averaging_const"].as(kF32) * (now - old)));
    const Value next = select(is_on(c["observer_on"]), moved, old);
    c.write(running, next);
    return next;
  };
  const Values chosen =
      covering(follow(c["running_min"], reduce_min(x.as(kF32), dims)),
               follow(c["running_max"], reduce_max(x.as(kF32), dims)), c["quant_min"].real(),
               c["quant_max"].real(), c["symmetric_quant"].boolean());
  const Value enabled = is_on(c["fake_quant_on"]);
  c.write(c["scale"], select(enabled, chosen[0], c["scale"].as(kF32)));
  c.write(c["zero_point"], select(enabled, chosen[1], c["zero_point"].as(kF32)));
  return masked(x, grid_of(c, chosen[0], chosen[1], axis), enabled);
}

const Table kOps{
    {"fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask "
     "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
     fake_quantize},
    {"_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine",
     learnable},
    {"_fake_quantize_learnable_per_tensor_affine_backward "
     "_fake_quantize_learnable_per_channel_affine_backward",
     learnable_backward},
    {"_fused_moving_avg_obs_fq_helper.default", observe_and_quantize},
};

}  // namespace
}  // namespace torch_pjrt::ops
