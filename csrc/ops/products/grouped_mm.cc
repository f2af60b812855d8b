// The products of a mixture of experts. One dimension is cut into groups at offsets that stay on
// the device, so a new routing neither waits for the host nor compiles.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/products/dot.h"

namespace torch_pjrt::ops {
namespace {

// A run of rows of fixed length, of which some belong to one group.
struct Tile {
  Value group;
  Value start;
  int64_t length;
  Value in_group;  // bool[length, 1].

  Value of(const Value& x) const { return dynamic_slice_dim(x, 0, start, length); }
};

// Folds `visit` over tiles that cover each group once. That takes at most one tile more for each
// group than the rows fill, and none for an empty group.
Value for_each_tile(const Value& ends, int64_t rows, const Value& init,
                    const std::function<Value(const Tile&, const Value&)>& visit) {
  if (rows == 0 || ends.numel() == 0 || init.numel() == 0) return init;
  const auto typical = static_cast<int64_t>(std::bit_ceil<uint64_t>(rows / ends.numel()));
  const int64_t length = std::min(std::clamp<int64_t>(typical, 8, 512), rows);
  const Value total = minimum(index_dim(ends, 0, -1), rows);
  const auto step = [&](const Values& state) -> Values {
    const Value &from = state[0], passed = ends <= from;
    const Value to = minimum(reduce_min(select(passed, total, ends), {0}), from + length);
    const Value start = minimum(from, rows - length), row = start + iota(kI32, {length, 1}, 0);
    const Tile tile{reduce_sum(convert(passed, kI32), {0}), start, length,
                    (row >= from) & (row < to)};
    return {to, visit(tile, state[1])};
  };
  // On average, the last tile of each group is half empty.
  const Trips trips{
      static_cast<double>((2 * rows) + (ends.numel() * length)) / static_cast<double>(2 * length),
      (rows / length) + 1 + ends.numel()};
  return while_loop(
      {constant(0, kI32), init}, [&](const Values& state) { return state[0] < total; }, step,
      trips)[1];
}

// A kernel skips the empty groups, and leaves the last tile of each other one half empty.
void describe_groups(const Value& x, int64_t groups, int64_t columns, bool reads_matrices) {
  constexpr double kTileRows = 256;
  const auto rows = static_cast<double>(x.size(0)), inner = static_cast<double>(x.size(1));
  const double used = -std::expm1(-rows / static_cast<double>(groups)) * groups;
  const double elements =
      (rows * (inner + columns)) + ((reads_matrices ? used : groups) * inner * columns);
  describe_kernel({false,
                   (rows + (used * std::min(kTileRows / 2, rows))) * columns,
                   {x.size(1)},
                   x.dtype(),
                   matmul_precision(x.dtype()),
                   elements * byte_size(x.dtype())});
}

Value tiles_by_rows(const Value& x, const Value& matrices, int64_t contracted, const Value& ends) {
  const Value init = constant(0, x.dtype(), {x.size(0), matrices.size(3 - contracted)});
  return for_each_tile(ends, x.size(0), init, [&](const Tile& tile, const Value& out) {
    const Value matrix = squeeze(dynamic_slice_dim(matrices, 0, tile.group, 1), 0);
    const Value block = convert(dot(tile.of(x), matrix, {{1}, {contracted - 1}}), x.dtype());
    return dynamic_update_dim(out, select(tile.in_group, block, tile.of(out)), 0, tile.start);
  });
}

Value tiles_by_contraction(const Value& x, const Value& y, const Value& ends) {
  const Value init = constant(0, op_math(x.dtype()), {ends.numel(), x.size(1), y.size(1)});
  const int64_t rows = std::min(x.size(0), y.size(0));
  return for_each_tile(ends, rows, init, [&](const Tile& tile, const Value& out) {
    // Both are masked, since another group's NaN would come through a zero.
    const Value block =
        dot(select(tile.in_group, tile.of(x), 0), select(tile.in_group, tile.of(y), 0), {{0}, {0}});
    return dynamic_update_dim(out, dynamic_slice_dim(out, 0, tile.group, 1) + block, 0, tile.group);
  });
}

Rule<Value(const Value&, const Value&, int64_t, const Value&)> rows_rule(tiles_by_rows);
Rule<Value(const Value&, const Value&, const Value&)> contraction_rule(tiles_by_contraction);

// The dtypes for which JAX's models use a TPU's own grouped product.
bool suits_ragged_dot(const Value& x, const Value& y, const Value& ends) {
  return (x.dtype() == kBF16 || x.dtype() == kF32) && x.numel() > 0 && y.numel() > 0 &&
         ends.numel() > 0;
}

Value group_sizes(const Value& ends, int64_t rows) {
  const Value inside = minimum(maximum(ends, 0), rows);
  return maximum(inside - pad_dim(inside, constant(0, kI32), 0, 1, -1), 0);
}

Value only_grouped_rows(const Value& x, const Value& ends) {
  return select(iota(kI32, {x.size(0), 1}, 0) < index_dim(ends, 0, -1), x, 0);
}

std::optional<Value> ragged_by_rows(const Value& x, const Value& matrices, int64_t contracted,
                                    const Value& ends) {
  if (!suits_ragged_dot(x, matrices, ends)) return std::nullopt;
  const attr::RaggedDot form{1, contracted, matmul_precision(x.dtype())};
  return only_grouped_rows(ragged_dot(x, matrices, group_sizes(ends, x.size(0)), form, x.dtype()),
                           ends);
}
const Quirk kTpuRows(rows_rule, PlatformKind::kTpu, ragged_by_rows);

std::optional<Value> ragged_by_contraction(const Value& x, const Value& y, const Value& ends) {
  if (!suits_ragged_dot(x, y, ends) || x.size(0) != y.size(0)) return std::nullopt;
  return ragged_dot(only_grouped_rows(x, ends), only_grouped_rows(y, ends),
                    group_sizes(ends, x.size(0)), {0, 0, matmul_precision(x.dtype())}, x.dtype());
}
const Quirk kTpuContraction(contraction_rule, PlatformKind::kTpu, ragged_by_contraction);

// Each group of rows of `x` times its own matrix, whose dimension `contracted` is summed over.
// Rows past the last group give zeros.
Value by_rows(const Value& x, const Value& matrices, int64_t contracted, const Value& ends) {
  check(matrices.size(0) == ends.numel(), "matrix batch sizes have to match: got ",
        matrices.size(0), " matrices and ", ends.numel(), " offsets");
  if (ends.numel() > 0) describe_groups(x, ends.numel(), matrices.size(3 - contracted), true);
  return rows_rule(x, matrices, contracted, ends);
}

// x^T y for each group of their rows: the gradient of the matrices above.
Value by_contraction(const Value& x, const Value& y, const Value& ends) {
  if (ends.numel() > 0) describe_groups(x, ends.numel(), y.size(1), false);
  return contraction_rule(x, y, ends);
}

Value checked_ends(const Arg& offsets) {
  expect_rank(offsets, 1, 1);
  check(offsets.dtype() == kI32, "Offsets have to be int32, got ", offsets.dtype());
  Value ends = offsets.value();
  require(ends >= pad_dim(ends, constant(0, kI32), 0, 1, -1), ErrorKind::kRuntime,
          "offsets must not be negative or decrease, got {}", ends);
  return ends;
}

Results grouped_mm(const Call& c) {
  const Arg &left = c["self"], &right = c["mat2"];
  expect_rank(left, 2, 3);
  expect_rank(right, 2, 3);
  expect_float(left);
  expect_same_dtype({left, right});
  const DType dtype = c["out_dtype"].dtype_or(left.dtype());
  check(dtype == left.dtype(), "out_dtype must be the inputs' ", left.dtype(), ", got ", dtype);
  check(!c["bias"].defined(), "Bias not supported yet");
  const bool left_flat = left.rank() == 2, right_flat = right.rank() == 2;
  check(c["offs"].defined() == (left_flat || right_flat),
        "Have to provide offsets if there is a 2d matrix, or no offset if both matrices are 3d");
  check((left_flat && right_flat) || left.size(-1) == right.size(-2),
        "contraction dimension of mat_a and mat_b must match, got shapes ", left.dims(), " and ",
        right.dims());
  const Value a = left.value(), b = right.value();
  if (!left_flat && !right_flat) return convert(matmul(a, b), dtype);
  const Value ends = checked_ends(c["offs"]);
  if (!right_flat) return by_rows(a, b, 1, ends);
  if (!left_flat) return swap_dims(by_rows(swap_dims(b, 0, 1), a, 2, ends), 0, 1);
  return convert(by_contraction(swap_dims(a, 0, 1), b, ends), dtype);
}

const Table kOps{{"_grouped_mm", grouped_mm}};

}  // namespace
}  // namespace torch_pjrt::ops
