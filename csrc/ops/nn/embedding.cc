// Embeddings and embedding bags.
#include "ops/indexing/selection.h"
#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

enum Mode : uint8_t { kSum, kMean, kMax };

// Adds each of `rows` to the row that its index names; an index out of range is skipped.
Value sum_rows(const Value& rows, const Value& indices, int64_t count) {
  return scatter(zeros({rows.dtype(), {count, rows.size(1)}}), {0}, {indices}, rows, std::plus());
}

// How often each number below `count` occurs.
Value occurrences(const Value& indices, int64_t count) {
  return scatter(zeros({kI32, {count}}), {0}, {indices}, constant(1, kI32), std::plus());
}

Value divide_rows(const Value& rows, const Value& counts) {
  return rows / unsqueeze(convert(maximum(counts, 1), rows.dtype()), 1);
}

Value flat_indices(const Call& c) {
  expect_index(c["indices"]);
  return flatten(c["indices"].value());
}

Value is_padding(const Call& c, const Value& indices) {
  return eq(indices, c["padding_idx"].integer());
}

Value look_up(const Arg& weight, const Value& indices) {
  check(weight.rank() == 2, "'weight' must be 2-D, got shape ", weight.dims());
  return take(weight.value(), 0, checked_index(indices, weight.size(0), false));
}

Results embedding(const Call& c) {
  expect_index(c["indices"]);
  return look_up(c["weight"], c["indices"].value());
}

// The gradient of the table, from a row of gradients for each index that is not -1.
Value table_gradient(const Call& c, const Value& rows, const Value& indices) {
  const int64_t count = c["num_weights"].integer();
  const Value kept = select(is_padding(c, indices), -1, indices);
  Value total = sum_rows(rows, kept, count);
  if (c["scale_grad_by_freq"].boolean()) total = divide_rows(total, occurrences(kept, count));
  return convert(total, c[0].dtype());
}

Results embedding_dense_backward(const Call& c) {
  const Value indices = checked_index(flat_indices(c), c["num_weights"].integer(), false);
  return table_gradient(c, reshape(math(c[0]), {indices.numel(), c[0].size(-1)}), indices);
}

Results embedding_renorm(const Call& c) {
  expect_rank(c[0], 2, 2);
  expect_inexact(c[0]);
  const Value weight = c[0].value(), indices = checked_index(flat_indices(c), weight.size(0), true);
  const Value rows = convert(take(weight, 0, indices), op_math(weight.dtype()));
  const Value norms = unsqueeze(vector_norm(rows, c["norm_type"].scalar(), {1}), 1);
  const Value limit = c["max_norm"].as(norms.dtype());
  const Value scales = select(norms > limit, limit / (norms + 1e-7), 1);
  const Value shrunk = convert(rows * convert(scales, rows.dtype()), weight.dtype());
  return strided_like(scatter(weight, {0}, {indices}, shrunk), c[0]);
}

Value weighted(const Call& c, const Value& rows) {
  const Arg& weights = c["per_sample_weights"];
  if (!weights.defined()) return rows;
  check(c["mode"].integer() == kSum, "per_sample_weights is only supported with mode='sum'");
  expect_same_dtype({c[0], weights});
  expect_dims(weights, {rows.size(0)});
  return rows * unsqueeze(math(weights), 1);
}

// The bag of each index. Indices past the last offset, where that ends the last bag, are in none.
Value bag_of_each(const Arg& offsets, int64_t count) {
  expect_index(offsets);
  expect_rank(offsets, 1, 1);
  const Value starts = convert(offsets.value(), kI64);
  if (starts.numel() > 0) {
    const Value ends = pad_dim(starts, constant(count, kI64), 0, -1, 1);
    require((starts <= ends) & (eq(starts, 0) | (positions(starts, 0) > 0)), ErrorKind::kRuntime,
            str("offsets must rise from 0 to at most the number of indices, ", count, ", got {}"),
            starts);
  }
  return segment_ids(starts, count);
}

// Each bag's largest entries, and the first index that gave each. Both are 0 for an empty bag.
Values largest_in_bags(const Value& rows, const Value& indices, const Value& bags,
                       const Value& sizes) {
  const Dims dims{sizes.numel(), rows.size(1)};
  const Value best = scatter(broadcast_to(lowest(rows.dtype()), dims), {0}, {bags}, rows, maximum);
  const Value wins = eq(rows, take(best, 0, bags)) | is_nan(rows);
  const Value places = select(wins, positions(rows, 0), rows.size(0));
  const Value first =
      scatter(constant(rows.size(0), places.dtype(), dims), {0}, {bags}, places, minimum);
  const Value filled = unsqueeze(sizes > 0, 1);
  return {select(filled, best, 0), select(filled, take(indices, 0, first), 0)};
}

Results embedding_bag(const Call& c) {
  const Arg &weight = c["weight"], &offsets = c["offsets"];
  const int64_t mode = c["mode"].integer();
  check(is_float(weight.dtype()), "expected weight to be a float tensor, got ", weight.dtype());
  check(mode >= kSum && mode <= kMax, "mode must be 0 (sum), 1 (mean) or 2 (max), got ", mode);
  expect_rank(c["indices"], 1, 2);
  const Value indices = flat_indices(c), all_bags = bag_of_each(offsets, indices.numel());
  const int64_t count = offsets.numel() - (c["include_last_offset"].boolean() ? 1 : 0);
  check(count >= 0, "include_last_offset needs at least one offset");

  const Value rows = weighted(c, convert(look_up(weight, indices), op_math(weight.dtype())));
  const Value bags = select(is_padding(c, indices), -1, all_bags), sizes = occurrences(bags, count);
  Values reduced = mode == kMax ? largest_in_bags(rows, indices, bags, sizes)
                                : Values{sum_rows(rows, bags, count), full_like(sizes, 0)};
  if (mode == kMean) reduced[0] = divide_rows(reduced[0], sizes);
  const DType integers = promote(indices.dtype(), offsets.dtype());
  return {convert(reduced[0], weight.dtype()), convert(all_bags, integers),
          convert(sizes, integers), convert(reduced[1], integers)};
}

Value is_in_a_bag(const Call& c, const Value& indices) {
  expect_dims(c["offset2bag"], indices.dims());
  const Value bags = c["offset2bag"].value();
  return (bags >= 0) & (bags < c["grad"].size(0)) & ~is_padding(c, indices);
}

// A row for each index.
Value bag_gradients(const Call& c) {
  const Value grad = math(c["grad"]);
  const Value shares =
      c["mode"].integer() == kMean ? divide_rows(grad, c["bag_size"].value()) : grad;
  return weighted(c, take(shares, 0, c["offset2bag"].value()));
}

Results embedding_bag_backward(const Call& c) {
  expect_rank(c["grad"], 2, 2);
  const Value grad = math(c["grad"]), sizes = c["bag_size"].value();
  if (c["mode"].integer() == kMax) {
    const Value table = zeros({grad.dtype(), {c["num_weights"].integer(), grad.size(1)}});
    const Value winners = select(unsqueeze(sizes > 0, 1), c["maximum_indices"].value(), -1);
    return convert(put_along(table, 0, winners, grad, std::plus()), c["grad"].dtype());
  }
  const Value indices = flat_indices(c), counted = select(is_in_a_bag(c, indices), indices, -1);
  return table_gradient(c, bag_gradients(c), counted);
}

// Those of a sparse gradient. An index that does not count keeps its entry, which is zero.
Results entries(const Value& indices, const Value& counts, const Value& rows, DType dtype) {
  return {unsqueeze(convert(indices, kI64), 0),
          convert(select(unsqueeze(counts, 1), rows, 0), dtype)};
}

Results embedding_entries(const Call& c) {
  const Value indices = flat_indices(c);
  const Value rows = reshape(c["grad"].value(), {indices.numel(), c["grad"].size(-1)});
  return entries(indices, ~is_padding(c, indices), rows, rows.dtype());
}

Results embedding_bag_entries(const Call& c) {
  check(c["mode"].integer() != kMax, "max mode does not support sparse weights");
  const Value indices = flat_indices(c);
  return entries(indices, is_in_a_bag(c, indices), bag_gradients(c), c["grad"].dtype());
}

Results per_sample_weights_backward(const Call& c) {
  check(c["mode"].integer() == kSum, "per_sample_weights is only supported with mode='sum'");
  const Value indices = flat_indices(c), counted = is_in_a_bag(c, indices);
  const Value grads = take(math(c["grad"]), 0, c["offset2bag"].value());
  const Value products = grads * convert(look_up(c["weight"], indices), grads.dtype());
  return convert(select(counted, reduce_sum(products, {1}), 0), c["grad"].dtype());
}

const Table kOps{
    {"embedding", embedding},
    {"embedding_dense_backward", embedding_dense_backward},
    {"embedding_renorm", embedding_renorm},
    {"_embedding_bag _embedding_bag_forward_only", embedding_bag},
    {"_embedding_bag_dense_backward", embedding_bag_backward},
    {"_embedding_entries", embedding_entries},
    {"_embedding_bag_entries", embedding_bag_entries},
    {"_embedding_bag_per_sample_weights_backward", per_sample_weights_backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
