#include "ops/reduction/sorting.h"

#include <bit>
#include <cmath>

#include "ops/reduction/reduction.h"
#include "ops/reduction/scan.h"

namespace torch_pjrt::ops {
namespace {

Value precedes(const Value& a, const Value& b) {
  return is_float(a.dtype()) ? (a < b) | (is_nan(b) & ~is_nan(a)) : a < b;
}

Sorted sort_pairs(const Value& x, int64_t dim, bool descending) {
  const Values sorted = sort({x, positions(x, dim)}, dim, [&](const Values& a, const Values& b) {
    return descending ? precedes(b[0], a[0]) : precedes(a[0], b[0]);
  });
  return {sorted[0], sorted[1]};
}

Rule<Sorted(const Value&, int64_t, bool)> sort_rule(sort_pairs);

// An integer that orders as a float does, with NaN last.
Value ordered_key(const Value& x) {
  const bool is_wide = x.dtype() == kF64;
  const Value bits = is_wide ? bitcast(x, kI64) : bitcast(convert(x, kF32), kI32);
  const Value largest = highest(bits.dtype()), magnitude = bits & largest;
  return select(is_nan(x), largest, select(bits < 0, -magnitude, magnitude));
}

// XLA:CPU calls the comparator for each pair, unless it sorts one array of numbers by `<`. That is
// eight times as fast, so a 32-bit number and its position are packed into one ordered integer.
std::optional<Sorted> sort_packed(const Value& x, int64_t dim, bool descending) {
  const bool has_32_bits = x.dtype() == kF32 || x.dtype() == kI32;
  if (!has_32_bits || x.numel() <= 1 || position_dtype(x.size(dim)) != kI32) return std::nullopt;
  const Value key = x.dtype() == kF32 ? ordered_key(x) : x;
  const Value packed =
      (convert(descending ? ~key : key, kI64) << 32) | convert(positions(x, dim), kI64);
  const Values sorted =
      sort({packed}, dim, [](const Values& a, const Values& b) { return a[0] < b[0]; });
  const Value order = convert(sorted[0] & INT32_MAX, kI32);
  return Sorted{take_along(x, dim, order), order};
}
const Quirk kCpuSort(sort_rule, PlatformKind::kCpu, sort_packed);

// Neuron's compiler takes only a comparator that is one comparison.
std::optional<Sorted> sort_by_key(const Value& x, int64_t dim, bool descending) {
  if (!is_float(x.dtype()) || x.numel() <= 1) return std::nullopt;
  const Value order = sort_pairs(ordered_key(x), dim, descending).positions;
  return Sorted{take_along(x, dim, order), order};
}
const Quirk kNeuronSort(sort_rule, PlatformKind::kNeuron, sort_by_key);

// The k largest of each row of a float32 matrix. Of equal elements the first wins.
Sorted top_of_rows(const Value& rows, int64_t k) {
  const Dims kept{rows.size(0), k};
  const Values top =
      Function::current().emit("chlo.top_k", {rows}, {{kF32, kept}, {kI32, kept}}, attr::TopK{});
  return {top[0], top[1]};
}

Rule<Sorted(const Value&, int64_t)> top_rule(top_of_rows);

// XLA:CPU's kernel allocates a position for each element of a row, outside the program's buffers,
// and aborts if it cannot. So a long row is searched in blocks, and then the blocks' winners are.
std::optional<Sorted> top_in_blocks(const Value& rows, int64_t k) {
  constexpr int64_t kBlock = 1 << 20;
  const int64_t count = rows.size(0), size = rows.size(1), blocks = size / kBlock;
  if (size <= kBlock) return std::nullopt;
  if (k > kBlock / 4) {
    // Here a NaN with its sign set is the smallest key.
    const Value key =
        select(is_nan(rows) & (bitcast(rows, kI32) < 0), lowest(kI32), ordered_key(rows));
    const Value order = slice_dim(sort_pairs(key, 1, true).positions, 1, 0, k);
    return Sorted{take_along(rows, 1, order), order};
  }
  const int64_t end = blocks * kBlock;
  const Sorted top = top_of_rows(reshape(slice_dim(rows, 1, 0, end), {count * blocks, kBlock}), k);
  const Value within = reshape(top.positions, {count, blocks, k});
  const Value found = reshape(within + (positions(within, 1) * kBlock), {count, blocks * k});
  const Value rest = slice_dim(rows, 1, end, size);
  const Sorted best = top_rule(concatenate({reshape(top.values, found.dims()), rest}, 1), k);
  const Value among_found = take_along(found, 1, minimum(best.positions, (blocks * k) - 1));
  return Sorted{best.values, select(best.positions < blocks * k, among_found,
                                    best.positions + (end - (blocks * k)))};
}
const Quirk kCpuTop(top_rule, PlatformKind::kCpu, top_in_blocks);

}  // namespace

Sorted sort_along(const Value& x, int64_t dim, bool descending) {
  return sort_rule(x, dim, descending);
}

Sorted top_k(const Value& x, int64_t k, int64_t dim, bool largest) {
  const int64_t size = x.size(dim);
  if (x.dtype() != kF32 || x.numel() == 0 || k == 0 || position_dtype(size) != kI32) {
    const auto [values, order] = sort_along(x, dim, largest);
    return {slice_dim(values, dim, 0, k), slice_dim(order, dim, 0, k)};
  }
  // XLA's kernels take the rows of a float32 matrix, and order NaN by its sign.
  const Value moved = move_dim(x, dim, -1), rows = reshape(moved, {-1, size});
  const Value keys = select(is_nan(rows), largest ? NAN : -NAN, largest ? rows : -rows);
  const Sorted top = top_rule(keys, k);
  Dims shape = moved.dims();
  shape.back() = k;
  const auto restored = [&](const Value& y) { return move_dim(reshape(y, shape), -1, dim); };
  return {restored(largest ? top.values : -top.values), restored(top.positions)};
}

Value search_sorted(const Value& boundaries, const Value& x, bool right) {
  const int64_t size = boundaries.size(-1);
  const Value none = zeros({position_dtype(size), x.dims()});
  if (x.numel() == 0) return none;
  const auto halve = [&](const Value&, const Values& span) {
    const Value &low = span[0], &high = span[1];
    const Value middle = low + ((high - low) >> 1);
    const Value probe =
        boundaries.rank() == 1 ? take(boundaries, 0, middle) : take_along(boundaries, -1, middle);
    const Value onwards = (low < high) & ~(right ? probe > x : probe >= x);
    return Values{select(onwards, middle + 1, low), select(onwards, high, middle)};
  };
  const auto steps = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(size)));
  return for_loop(steps, {none, full_like(none, size)}, halve)[0];
}

Value starts_run(const Value& x, int64_t dim) {
  const int64_t size = x.size(dim);
  if (size == 0) return zeros({kBool, x.dims()});
  const Value differs = ne(slice_dim(x, dim, 1, size), slice_dim(x, dim, 0, size - 1));
  return pad_dim(differs, constant(true, kBool), dim, 1, 0);
}

namespace {

// The input, with a scalar as a vector of one.
Value sortable(const Call& c) {
  check(!is_complex(c[0].dtype()), "does not support complex dtypes, got ", c[0].dtype());
  expect_out_dtypes(c, {c[0].dtype(), kI64});
  return c[0].rank() == 0 ? flatten(math(c[0])) : math(c[0]);
}

Results sort_op(const Call& c) {
  const Arg& x = c[0];
  const int64_t dim = wrap_dim(c["dim"].integer(), x.rank());
  const auto [values, order] = sort_along(sortable(c), dim, c["descending"].boolean());
  return {strided_like(convert(reshape(values, x.dims()), x.dtype()), x),
          strided_like(convert(reshape(order, x.dims()), kI64), x)};
}

Results topk(const Call& c) {
  const int64_t dim = wrap_dim(c["dim"].integer(), c[0].rank()), k = c["k"].integer();
  const Value x = sortable(c);
  check(k >= 0 && k <= x.size(dim), "selected index k out of range: ", k, " of ", x.size(dim));
  const bool scalar = c[0].rank() == 0;
  const auto [values, order] = top_k(x, scalar ? 1 : k, dim, c["largest"].boolean());
  const Dims shape = scalar ? Dims{} : values.dims();
  return Values{convert(reshape(values, shape), c[0].dtype()),
                convert(reshape(order, shape), kI64)};
}

// Sorts along "dim" and takes one element of each row. `choose` gets the sorted values and gives
// that element's position among them, without the dimension.
Results order_statistic(const Call& c, const std::function<Value(const Value&, int64_t)>& choose) {
  const Dims dims = reduced_dims(c);
  expect_elements(c[0], dims);
  const int64_t dim = dims.empty() ? 0 : dims[0];
  const auto [values, order] = sort_along(sortable(c), dim);
  const Dims rows = pick(values.dims(), other_dims(values.rank(), {dim}));
  const Value chosen = unsqueeze(broadcast_to(choose(values, dim), rows), dim);
  const auto result = [&](const Value& x, DType dtype) {
    return reduction_result(c, squeeze(take_along(x, dim, chosen), dim), dims, dtype);
  };
  return Values{result(values, c[0].dtype()), result(order, kI64)};
}

Results kthvalue(const Call& c) {
  return order_statistic(c, [&](const Value& sorted, int64_t dim) {
    const Scalar k = c["k"].scalar();
    check(k >= 1 && k <= sorted.size(dim), "selected number k out of range: ", k, " of ",
          sorted.size(dim));
    return (k - 1).as(position_dtype(sorted.size(dim)));
  });
}

// The lower median. With a NaN in the row, `median` gives the first NaN.
Results median(const Call& c) {
  const auto middle = [&](const Value& sorted, int64_t dim) {
    const int64_t size = sorted.size(dim);
    const Value numbers = count_true(~is_nan(sorted), {dim});
    if (c.name == "nanmedian") return (select(numbers > 0, numbers, size) - 1) / 2;
    return select(numbers < size, numbers, (size - 1) / 2);
  };
  if (c["dim"].defined()) return order_statistic(c, middle);
  const DType dtype = c[0].dtype();
  if (c[0].numel() == 0)
    return is_inexact(dtype) ? constant(NAN, dtype) : cast(lowest(kF32), dtype);
  const Value sorted = sort_along(flatten(sortable(c)), 0).values;
  return convert(take(sorted, 0, middle(sorted, 0)), dtype);
}

// The smallest of the most frequent values, and its last position.
Results mode(const Call& c) {
  return order_statistic(c, [](const Value& sorted, int64_t dim) {
    const Value position = positions(sorted, dim);
    const Value start = cumulative_max(select(starts_run(sorted, dim), position, 0), dim);
    return find_extreme(position - start, dim, Extreme::kLargest)[1];
  });
}

Results search(const Call& c, const Arg& boundaries, bool right) {
  const Arg &x = c["self"], &sorter = c["sorter"];
  const int64_t rank = boundaries.rank();
  check(rank > 0, "boundaries tensor should have positive dimension, but got 0 dimension");
  check(rank == 1 || (x.rank() == rank &&
                      pick(x.dims(), range(rank - 1)) == pick(boundaries.dims(), range(rank - 1))),
        "boundaries tensor should be 1 dimension or match the input in all but the last, got ",
        boundaries.dims(), " and ", x.dims());
  const DType dtype = result_type({boundaries, x}), index = c["out_int32"].boolean() ? kI32 : kI64;
  expect_out_dtypes(c, {index});
  expect_dtype(!is_complex(dtype), dtype);
  Value sorted = boundaries.as(dtype);
  if (sorter.defined()) {
    expect_dims(sorter, boundaries.dims());
    check(sorter.dtype() == kI64, "sorter must be a tensor of long dtype, got ", sorter.dtype());
    sorted = take_along(sorted, -1,
                        checked_index(sorter.value(), sorted.size(-1), false, ErrorKind::kRuntime));
  }
  return convert(search_sorted(sorted, x.as(dtype), right), index);
}

Results searchsorted(const Call& c) {
  const std::string& side = c["side"].string();
  check(!c["side"].defined() || side == "left" || side == "right",
        "side can only be 'left' or 'right' but got ", side);
  check(side != "left" || !c["right"].boolean(), "side and right can't be set to opposites");
  return search(c, c["sorted_sequence"], side == "right" || c["right"].boolean());
}

Results bucketize(const Call& c) {
  expect_rank(c["boundaries"], 1, 1);
  return search(c, c["boundaries"], c["right"].boolean());
}

Results isin(const Call& c) {
  constexpr int64_t kMaxCompared = 64;  // Beyond this many candidates, a search is faster.
  for (const int i : {0, 1}) {
    check(c[i].dtype() != kBool && !is_complex(c[i].dtype()), "Unsupported input type ",
          c[i].dtype());
  }
  expect_out_dtypes(c, {kBool});
  const DType dtype = result_type({c[0], c[1]});
  const Value x = c[0].as(dtype), candidates = flatten(c[1].as(dtype));
  Value found;
  if (candidates.numel() <= kMaxCompared) {
    found = reduce_sum(eq(unsqueeze(x, -1), candidates), {x.rank()});
  } else {
    const Value sorted = sort_along(candidates, 0).values;
    const Value bounds = is_float(dtype) ? select(is_nan(sorted), INFINITY, sorted) : sorted;
    found = eq(take(sorted, 0, search_sorted(bounds, x, false)), x);
  }
  return c["invert"].boolean() ? ~found : found;
}

const Table kOps{
    {"sort", sort_op},        {"topk", topk},
    {"kthvalue", kthvalue},   {"median nanmedian", median},
    {"mode", mode},           {"searchsorted", searchsorted},
    {"bucketize", bucketize}, {"isin", isin},
};

}  // namespace
}  // namespace torch_pjrt::ops
