// The indices of sparse tensors: checking, converting and coalescing them.
#include "ops/indexing/selection.h"
#include "ops/reduction/reduction.h"
#include "ops/reduction/scan.h"
#include "ops/reduction/sorting.h"

namespace torch_pjrt::ops {
namespace {

DType index_dtype(const Call& c) { return c["out_int32"].boolean() ? kI32 : kI64; }

Value index_vector(const Arg& indices) {
  expect_rank(indices, 0, 1);
  check(is_integer(indices.dtype()), "expected integer indices, got ", indices.dtype());
  return flatten(indices.as(kI64));
}

Results offsets_from_rows(const Call& c) {
  const int64_t size = c["size"].integer();
  check(size >= 0, "expected a size of at least 0, got ", size);
  const Value rows = index_vector(c["self"]);
  require((rows >= 0) & (rows < size), ErrorKind::kIndex,
          str("row {} is out of bounds for size ", size), rows);
  if (rows.numel() == 0) return zeros({index_dtype(c), {size + 1}});
  require(rows >= pad_dim(rows, constant(0, kI64), 0, 1, -1), ErrorKind::kValue,
          "the rows must be sorted, but {} follows a larger one", rows);
  return convert(search_sorted(rows, iota(kI64, size + 1), false), index_dtype(c));
}

Results rows_from_offsets(const Call& c) {
  if (c[0].rank() != 1) unsupported("it has batch dimensions");
  const Value offsets = index_vector(c[0]), columns = index_vector(c[1]);
  const int64_t count = columns.numel();
  check(offsets.numel() > 0, "expected at least one offset");
  const Value places = iota(kI64, offsets.numel());
  const Value is_wrong_end =
      (eq(places, 0) & ne(offsets, 0)) | (eq(places, offsets.numel() - 1) & ne(offsets, count));
  require((offsets >= pad_dim(offsets, constant(0, kI64), 0, 1, -1)) & ~is_wrong_end,
          ErrorKind::kRuntime,
          str("compressed indices must rise from 0 to the number of entries, ", count, ", got {}"),
          offsets);
  Values both{convert(segment_ids(offsets, count), kI64), columns};
  if (c["transpose"].boolean()) std::swap(both[0], both[1]);
  return convert(stack(both, 0), index_dtype(c));
}

// A row for each sparse dimension.
Values checked_rows(const Call& c) {
  const Dims sizes = c["sizes"].integers();
  expect_dims(c["indices"], {std::ssize(sizes), c["indices"].size(-1)});
  Values rows;
  for (const int64_t size : sizes) {
    rows.push_back(
        checked_index(index_dim(c["indices"].as(kI64), 0, std::ssize(rows)), size, false));
  }
  return rows;
}

Results checked_indices(const Call& c) {
  const Values rows = checked_rows(c);
  return rows.empty() ? c["indices"].as(kI64) : stack(rows, 0);
}

// The distinct entries come first, in order. The rest are zeros at the first one's place, so the
// whole is the same tensor, and can be used without reading the count.
Results coalesce_entries(const Call& c) {
  const Dims sizes = c["sizes"].integers();
  const Values rows = checked_rows(c);
  const Value values = math(c["values"]);
  const int64_t count = values.size(0);
  if (count == 0) return {c["indices"].as(kI64), c["values"].value(), constant(0, kI64)};
  const DType dtype = position_dtype(product(sizes));
  Value places = constant(0, dtype, {count});
  for (size_t i = 0; i < rows.size(); ++i) places = (places * sizes[i]) + convert(rows[i], dtype);
  const auto [sorted, order] = sort_along(places, 0);
  const Value groups = cumulative_sum(convert(starts_run(sorted, 0), order.dtype()), 0) - 1;
  const Value firsts = scatter(broadcast_to(index_dim(order, 0, 0), {count}), {0}, {groups}, order);
  const Value sums =
      scatter(zeros(values.type()), {0}, {groups}, take(values, 0, order), std::plus());
  return {take(c["indices"].as(kI64), 1, firsts), convert(sums, c["values"].dtype()),
          convert(index_dim(groups, 0, -1) + 1, kI64)};
}

const Table kOps{
    {"_convert_indices_from_coo_to_csr", offsets_from_rows},
    {"_convert_indices_from_csr_to_coo", rows_from_offsets},
    {"_checked_indices", checked_indices},
    {"_coalesce_entries", coalesce_entries},
};

}  // namespace
}  // namespace torch_pjrt::ops
