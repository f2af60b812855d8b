// Products of int4, int8 and float8 matrices.
#include "ops/products/dot.h"

namespace torch_pjrt::ops {
namespace {

using C = const Call&;

constexpr bool is_float8(DType t) { return is_float(t) && byte_size(t) == 1; }

// `inner` is the dimension of `right` that is summed over.
void expect_factors(const Arg& left, const Arg& right, int64_t inner = 0) {
  expect_rank(left, 2, 2);
  expect_rank(right, 2, 2);
  check(left.size(1) == right.size(inner), "shapes ", left.dims(), " and ", right.dims(),
        " cannot be multiplied");
}

Results int_mm(C c) {
  const Arg &a = c["self"], &b = c["mat2"];
  expect_factors(a, b);
  check((a.dtype() == kI8 || a.dtype() == kU8) && b.dtype() == kI8,
        "expected int8 or uint8 times int8, got ", a.dtype(), " and ", b.dtype());
  expect_out_dtypes(c, {kI32});
  const DType common = a.dtype() == kI8 ? kI8 : kI32;
  return dot_general(a.as(common), b.as(common), {{1}, {0}}, kI32, Precision::kDefault);
}

Results weight_int8pack_mm(C c) {
  const Arg &x = c["self"], &weight = c["mat2"];
  expect_factors(x, weight, 1);
  expect_float(x);
  check(weight.dtype() == kI8, "expected an int8 weight, got ", weight.dtype());
  expect_dims(c["scales"], {weight.size(0)});
  const Value sum = dot(x.value(), weight.as(x.dtype()), {{1}, {1}});
  return convert(sum * c["scales"].as(sum.dtype()), x.dtype());
}

// Packed int4 weights have CUDA's layout, so that its checkpoints load. An int32 array is [tiles of
// 8 rows, blocks of columns, row in the tile and quarter, pairs of tiles of 16 columns]. Each
// element holds the even and then the odd columns of four pairs, which lie 8 columns apart.
const Dims kPackedToWeight{0, 2, 1, 4, 6, 3, 5};

Value nibble_shifts() { return iota(kI32, 8) * 4; }

Results convert_weight_to_int4pack(C c) {
  const Arg& bytes = c["self"];
  const int64_t tiles = c["innerKTiles"].integer();
  expect_rank(bytes, 2, 2);
  check(bytes.dtype() == kU8 && (tiles == 2 || tiles == 4 || tiles == 8),
        "expected uint8 and 2, 4 or 8 inner tiles, got ", bytes.dtype(), " and ", tiles);
  const Dims padding{-bytes.size(0) & 7, -bytes.size(1) & ((8 * tiles) - 1)};
  const Value pairs = pad(bytes.as(kI32), constant(0, kI32), {0, 0}, padding);
  const Dims dims{pairs.size(0) / 8, pairs.size(1) / (8 * tiles), 32, tiles / 2};
  const Value weight =
      reshape(stack({pairs >> 4, pairs & 15}, 2), {dims[0], 8, dims[1], dims[3], 4, 4, 2});
  const Value nibbles = transpose(weight, inverse_permutation(kPackedToWeight));
  return reduce_sum(reshape(nibbles, join(dims, {8})) << nibble_shifts(), {4});
}

Results weight_int4pack_mm(C c) {
  const Arg &x = c["self"], &packed = c["mat2"], &factors = c["qScaleAndZeros"];
  expect_float(x);
  expect_rank(x, 2, 2);
  check(packed.dtype() == kI32 && packed.rank() == 4 && packed.size(2) == 32,
        "expected a weight that _convert_weight_to_int4pack made, got ", packed.type);
  const int64_t rows = 8 * packed.size(0), columns = 32 * packed.size(1) * packed.size(3);
  const int64_t group = c["qGroupSize"].integer();
  check(x.size(1) == columns && group > 0 && columns % group == 0, "an input of shape ", x.dims(),
        " does not fit a weight of ", columns, " columns in groups of ", group);
  expect_dims(factors, {columns / group, rows, 2});
  const Value nibbles = (unsqueeze(packed.value(), 4) >> nibble_shifts()) & 15;
  const Dims parts{packed.size(0), packed.size(1), 8, 4, packed.size(3), 2, 4};
  const Value codes =
      reshape(transpose(reshape(nibbles, parts), kPackedToWeight), {rows, -1, group});
  const Value both = swap_dims(factors.as(kF32), 0, 1);
  const Value weight =
      (convert(codes - 8, kF32) * slice_dim(both, 2, 0, 1)) + slice_dim(both, 2, 1, 2);
  const Value matrix = convert(reshape(weight, {rows, columns}), x.dtype());
  return convert(dot(x.value(), matrix, {{1}, {1}}), x.dtype());
}

Rule<Value(const Value&, DType)> rounding_rule(cast);

// NVIDIA's conversions to float8 saturate, and XLA may fuse one into the product. So only values in
// range are converted, and the bits of the others are written out as the CPU has them.
std::optional<Value> with_explicit_overflow(const Value& sum, DType dtype) {
  if (!is_float8(dtype) || dtype == kF8E8M0FNU) return std::nullopt;
  const double largest = largest_finite(dtype);
  Value bits = bitcast(convert(clamp(sum, -largest, largest), dtype), kU8);
  const int nan = dtype == kF8E4M3FNUZ || dtype == kF8E5M2FNUZ ? 0x80 : 0x7f;
  // Rounding overflows from half a step above the largest value. float8_e4m3fn saturates.
  if (dtype != kF8E4M3FN) {
    const Value overflows = abs(sum) >= (dtype == kF8E4M3FNUZ ? 248 : 61440);
    // Infinity's bits follow those of the largest value.
    bits = dtype == kF8E5M2 ? select(overflows, bits + 1, bits) : select(overflows, nan, bits);
  }
  return bitcast(select(is_nan(sum), nan, bits), dtype);
}
const Quirk kGpuFloat8(rounding_rule, PlatformKind::kOther, with_explicit_overflow);

// One scale for each matrix, or one for each row of the first and each column of the second.
Results scaled_product(C c, const Arg& scale_a, const Arg& scale_b) {
  const Arg &a = c["self"], &b = c["mat2"], &bias = c["bias"];
  expect_factors(a, b);
  const bool per_tensor = scale_a.numel() == 1 && scale_b.numel() == 1;
  const bool per_row = scale_a.dims() == Dims{a.size(0), 1} && scale_b.dims() == Dims{1, b.size(1)};
  check_as(ErrorKind::kValue,
           is_float8(a.dtype()) && is_float8(b.dtype()) && scale_a.dtype() == kF32 &&
               scale_b.dtype() == kF32 && (per_tensor || per_row),
           "Invalid scaling configuration: expected float8 matrices with float32 scales, either "
           "single or shaped [rows, 1] and [1, columns], got ",
           a.type, " and ", b.type, " with ", scale_a.type, " and ", scale_b.type);
  check(!bias.defined() || bias.numel() == b.size(1), "Bias must be size ", b.size(1), " but got ",
        bias.numel());
  const DType dtype = c["out_dtype"].dtype_or(c.outs.empty() ? a.dtype() : c.outs[0].dtype());
  expect_out_dtypes(c, {dtype});
  // bfloat16 holds every float8 exactly.
  const DType common = a.dtype() == b.dtype() ? a.dtype() : kBF16;
  Value sum = matmul(a.as(common), b.as(common)) * reshape(scale_a.value(), {scale_a.numel(), 1}) *
              flatten(scale_b.value());
  if (bias.defined()) sum = sum + flatten(bias.as(kF32));
  if (const Arg& scale = c["scale_result"]; scale.defined()) {
    check(scale.numel() == 1 && scale.dtype() == kF32, "scale_result must be a float scalar");
    if (is_float8(dtype)) sum = sum / flatten(scale.value());
  }
  return rounding_rule(sum, dtype);
}

Results scaled_mm_v2(C c) {
  const auto scale = [&](const char* scales, const char* recipe,
                         const char* swizzle) -> const Arg& {
    const Dims recipes = c[recipe].integers(), swizzles = c[swizzle].integers();
    check_as(ErrorKind::kValue,
             c[scales].list().size() == 1 && (recipes == Dims{0} || recipes == Dims{1}) &&
                 (swizzles.empty() || swizzles == Dims{0}),
             "Invalid scaling configuration: only one tensorwise or rowwise scale with no swizzle "
             "is supported, got recipes ",
             recipes, " and swizzles ", swizzles);
    return c[scales].list()[0];
  };
  const Dims contracted = c["contraction_dim"].integers();
  check_as(ErrorKind::kValue,
           contracted.empty() || contracted == Dims{1, 0} || contracted == Dims{-1, -2},
           "only contraction_dim=(1, 0) is supported, got ", contracted);
  return scaled_product(c, scale("scale_a", "recipe_a", "swizzle_a"),
                        scale("scale_b", "recipe_b", "swizzle_b"));
}

const Table kOps{
    {"_int_mm", int_mm},
    {"_convert_weight_to_int4pack", convert_weight_to_int4pack},
    {"_weight_int4pack_mm", weight_int4pack_mm},
    {"_weight_int8pack_mm", weight_int8pack_mm},
    {"_scaled_mm", [](C c) { return scaled_product(c, c["scale_a"], c["scale_b"]); }},
    {"_scaled_mm_v2", scaled_mm_v2},
};

}  // namespace
}  // namespace torch_pjrt::ops
