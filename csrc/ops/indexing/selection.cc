#include "ops/indexing/selection.h"

#include <algorithm>
#include <utility>

#include "ops/core/in_place.h"
#include "ops/reduction/reduction.h"
#include "ops/reduction/scan.h"
#include "ops/reduction/sorting.h"

namespace torch_pjrt::ops {
namespace {

// Finding equal indices takes about as long as this many passes over the updates.
constexpr int64_t kSortCost = 8;

Dims common_dims(const Values& indices) {
  Dims dims;
  for (const Value& index : indices) dims = broadcast_dims(dims, index.dims());
  return dims;
}

// XLA transposes a scatter's whole operand unless the indexed dimension leads, which a cache that
// gains one token a step cannot afford. A slice update is done in place.
Value write_one_slice(const Value& x, int64_t dim, const Value& index, const Value& update) {
  Dims dims = x.dims();
  dims[dim] = 1;
  Values starts(x.rank(), constant(0, index.dtype()));
  starts[dim] = reshape(index, {});
  return update_slice(x, reshape(update, dims), starts);
}

// Reduces into a copy of just the selected places, in which an index that repeats has one row.
Value reduce_in_copy(const Selection& selection, const Value& x, const Value& updates,
                     std::string_view reduction, bool include_self) {
  const Dims shape = common_dims(selection.indices);
  Value places = constant(0, kI64, shape), is_inside = constant(true, kBool, shape);
  for (size_t i = 0; i < selection.dims.size(); ++i) {
    const Value index = convert(selection.indices[i], kI64);
    const int64_t size = x.size(selection.dims[i]);
    places = (places * size) + index;
    is_inside = is_inside & (index >= 0) & (index < size);
  }
  places = flatten(select(is_inside, places, -1));
  const Sorted sorted = sort_along(places, 0);
  const Value first = take(sorted.positions, 0, search_sorted(sorted.values, places, false));

  const Value old = gather(x, selection.dims, selection.indices);
  const Dims rows = join({places.numel()}, pick(old.dims(), range(std::ssize(shape), old.rank())));
  const Value arranged = transpose(broadcast_to(updates, selection.block_dims(x.dims())),
                                   inverse_permutation(selection.order));
  const Value totals =
      Selection::slices(std::ssize(rows), 0, first)
          .reduce_into(reshape(old, rows), reshape(arranged, rows), reduction, include_self);
  return update_at(x, selection.dims, selection.indices,
                   reshape(take(totals, 0, first), old.dims()));
}

// The bits that are set in each uint32.
Value count_bits(const Value& words) {
  const Value pairs = words - ((words >> 1) & 0x55555555);
  const Value nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333);
  return convert((((nibbles + (nibbles >> 4)) & 0x0f0f0f0f) * 0x01010101) >> 24, kI32);
}

// With the mask packed into words, only those are scanned and scattered. Each position is then
// found by halving its word.
Value true_positions_by_words(const Value& mask, int64_t size) {
  constexpr int64_t kBits = 32;
  const int64_t count = (mask.numel() / kBits) + 1;
  const Value whole = pad_dim(mask, constant(false, kBool), 0, 0, (count * kBits) - mask.numel());
  const Value words =
      reduce_sum(convert(reshape(whole, {count, kBits}), kU32) << iota(kU32, kBits), {1});
  const Value counts = count_bits(words), ends = cumulative_sum(counts, 0);
  const Value own = segment_ids(ends - counts, size);
  Value word = take(words, 0, own), rank = iota(kI32, size) - take(ends - counts, 0, own);
  Value position = own * kBits;
  for (int64_t half = kBits / 2; half > 0; half /= 2) {
    const Value below = count_bits(word & ((int64_t{1} << half) - 1)), is_above = rank >= below;
    word = select(is_above, word >> half, word);
    rank = select(is_above, rank - below, rank);
    position = select(is_above, position + half, position);
  }
  return select(iota(kI32, size) < index_dim(ends, 0, -1), position, mask.numel());
}

// Integers round down.
Value average(const Value& total, const Value& count) {
  if (is_inexact(total.dtype())) return total / convert(count, total.dtype());
  const Value wide = convert(total, kI64), divisor = convert(count, kI64);
  return convert((wide / divisor) - convert(wide % divisor < 0, kI64), total.dtype());
}

}  // namespace

Selection Selection::at(int64_t rank, Dims dims, Values indices, int64_t position) {
  const int64_t batch = std::ssize(common_dims(indices));
  const int64_t end = batch + rank - std::ssize(dims);
  return {std::move(dims), std::move(indices),
          join(join(range(batch, batch + position), range(batch)), range(batch + position, end))};
}

Selection Selection::slices(int64_t rank, int64_t dim, const Value& index) {
  return at(rank, {dim}, {index}, dim);
}

Selection Selection::with_gaps() && {
  has_gaps = true;
  return std::move(*this);
}

Dims Selection::block_dims(const Dims& tensor_dims) const {
  const Dims others = pick(tensor_dims, other_dims(std::ssize(tensor_dims), dims));
  return pick(join(common_dims(indices), others), order);
}

Value Selection::read(const Value& x) const { return transpose(gather(x, dims, indices), order); }

Value Selection::write(const Value& x, const Value& updates, const Combine& combine) const {
  const Value block = broadcast_to(updates, block_dims(x.dims()));
  if (x.numel() == 0 || block.numel() == 0) return x;
  const Value arranged = transpose(block, inverse_permutation(order));
  if (!combine && !has_gaps && dims.size() == 1 && indices[0].numel() == 1) {
    return write_one_slice(x, dims[0], indices[0], arranged);
  }
  return combine ? scatter(x, dims, indices, arranged, combine)
                 : update_at(x, dims, indices, arranged);
}

Value Selection::add(const Value& x, const Value& updates) const {
  return reduce_into(x, updates, "sum", true);
}

Value Selection::reduce_into(const Value& x, const Value& updates, std::string_view reduction,
                             bool include_self) const {
  const bool picks = reduction.ends_with("max") || reduction.ends_with("min");
  expect_dtype(!picks || !is_complex(x.dtype()), x.dtype());
  expect_dtype(reduction != "mean" || x.dtype() != kBool, x.dtype());
  // Each of these would be a pass over x: widening it, counting for a mean, and the transpose that
  // XLA makes unless the indexed dimensions lead.
  const bool is_in_place =
      op_math(x.dtype()) == x.dtype() && reduction != "mean" && dims == range(std::ssize(dims));
  const int64_t elements = product(block_dims(x.dims()));
  if (!is_in_place && elements > 0 && is_small_part(kSortCost * elements, x)) {
    return reduce_in_copy(*this, x, updates, reduction, include_self);
  }
  const DType dtype = picks ? x.dtype() : op_math(x.dtype());
  const auto fold = [&](const Value& identity, const Combine& combine) {
    const Value start = convert(x, dtype);
    return write(include_self ? start : write(start, identity), convert(updates, dtype), combine);
  };
  if (reduction.ends_with("max")) return fold(lowest(dtype), maximum);
  if (reduction.ends_with("min")) return fold(highest(dtype), minimum);
  if (reduction == "prod") return convert(fold(constant(1, dtype), std::multiplies()), x.dtype());
  Value total = fold(constant(0, dtype), std::plus());
  if (reduction == "mean") {
    const Value counts = add(constant(include_self, kI32, x.dims()), constant(1, kI32));
    total = average(total, maximum(counts, 1));
  }
  return convert(total, x.dtype());
}

void expect_index(const Arg& index, ErrorKind kind) {
  check_as(kind, index.dtype() == kI64 || index.dtype() == kI32, "expected ", index.name,
           " to be int32 or int64, got ", index.dtype());
}

Value rank_among_true(const Value& mask) {
  const Value ones = convert(flatten(mask), position_dtype(mask.numel()));
  return cumulative_sum(ones, 0) - ones;
}

Value true_positions(const Value& mask, int64_t size) {
  constexpr int64_t kLongMask = 1 << 16;
  const DType dtype = position_dtype(mask.numel());
  if (mask.numel() > kLongMask && size > 0 && dtype == kI32)
    return true_positions_by_words(flatten(mask), size);
  return scatter(constant(mask.numel(), dtype, {size}), {0},
                 {select(flatten(mask), rank_among_true(mask), -1)}, iota(dtype, mask.numel()));
}

Values unravel(const Value& flat, const Dims& dims) {
  Values coordinates(dims.size());
  Value rest = flat;
  for (int64_t i = std::ssize(dims) - 1; i > 0; --i) {
    const int64_t size = std::max<int64_t>(dims[i], 1);
    coordinates[i] = rest % size;
    rest = rest / size;
  }
  if (!dims.empty()) coordinates[0] = rest;
  return coordinates;
}

Value segment_ids(const Value& starts, int64_t size) {
  const DType dtype = position_dtype(starts.numel());
  const Value marks =
      scatter(zeros({dtype, {size}}), {0}, {starts}, constant(1, dtype), std::plus());
  return cumulative_sum(marks, 0) - 1;
}

}  // namespace torch_pjrt::ops
