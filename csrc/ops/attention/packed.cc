// FlashAttention's own ops, which `varlen_attn` calls, and a pair of ours that also has a soft cap,
// and gradients with slopes. Without starts, the arrays are [batch, length, heads, features].
#include <cmath>

#include "ops/attention/ragged.h"
#include "ops/core/in_place.h"

namespace torch_pjrt::ops {
namespace {

// They do not follow the number of tokens, so that one padded program serves many.
constexpr int64_t kQueries = 128;
constexpr int64_t kKeys = 256;

bool is_packed(const Call& c) { return c["cum_seq_q"].defined(); }
bool is_paged(const Call& c) { return c["block_table"].defined(); }

void check_arguments(const Call& c) {
  const Arg &q = c["query"], &k = c["key"], &v = c["value"];
  expect_float(q);
  expect_same_dtype({q, k, v});
  const int64_t rank = is_packed(c) ? 3 : 4, key_rank = is_paged(c) ? 4 : rank;
  expect_rank(q, rank, rank);
  expect_rank(k, key_rank, key_rank);
  expect_dims(v, k.dims());
  check(q.numel() > 0 && k.numel() > 0 && k.size(-1) == q.size(-1) && q.size(-2) % k.size(-2) == 0,
        "expected queries and keys of one width, with key heads that divide the query's, got ",
        q.dims(), " and ", k.dims());
  check(is_packed(c) || k.size(0) == q.size(0), "expected one batch size, got ", q.dims(), " and ",
        k.dims());
  check(is_paged(c) ? is_packed(c) && c["seqused_k"].defined()
                    : is_packed(c) == c["cum_seq_k"].defined(),
        "cum_seq_q goes with cum_seq_k, or with block_table and seqused_k");
  const int64_t sequences = is_packed(c) ? c["cum_seq_q"].numel() - 1 : q.size(0);
  if (!is_paged(c)) expect_dims(c["cum_seq_k"], {sequences + 1});
  expect_dims(c["seqused_k"], {sequences});
  if (const Arg& table = c["block_table"]; table.defined()) {
    check(table.dtype() == kI32 && table.rank() == 2 && table.size(0) == sequences,
          "expected an int32 block_table with a row for each of the ", sequences,
          " sequences, got ", table.dtype(), " of shape ", table.dims());
  }
  if (const Arg& slopes = c["alibi_slopes"]; slopes.defined()) {
    expect_dims(slopes, slopes.rank() == 1 ? Dims{q.size(-2)} : Dims{sequences, q.size(-2)});
  }
  const Scalar p = c["dropout_p"].scalar();
  check(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  check(!c["return_debug_mask"].boolean(), "return_debug_mask is not supported");
}

// [tokens, heads, features], with room for a block after the last.
Value tokens_of(const Value& x, int64_t block) {
  return RaggedLoop::extended(reshape(x, {-1, x.size(-2), x.size(-1)}), block);
}

Value shaped_like(const Value& tokens, const Dims& dims) {
  return reshape(slice_dim(tokens, 0, 0, product(dims) / dims.back() / dims.end()[-2]), dims);
}

// Each sequence's first token, and its count.
Values spans_of(const Arg& x, const Arg& starts) {
  if (!starts.defined()) {
    return {iota(kI32, x.size(0)) * x.size(1), constant(x.size(1), kI32, {x.size(0)})};
  }
  const Value counts = counts_between(starts, x.size(0));
  return {slice_dim(starts.value(), 0, 0, counts.numel()), counts};
}

Distances distances_of(const Call& c) {
  const auto reach = [&](const char* name) {
    const auto limited = [](double size) {
      return size < 0 ? Distances::kUnlimited : std::min<double>(size, Distances::kUnlimited);
    };
    return convert(c[name].scalar_or(-1).map(limited).as(kF32), kI32);
  };
  return {reach("window_size_left"),
          c["is_causal"].boolean() ? constant(0, kI32) : reach("window_size_right"),
          c["alibi_slopes"].defined() ? c["alibi_slopes"].value() : Value(),
          c["soft_cap"].scalar_or(0.0).real()};
}

BlockLoop::Inputs inputs_of(const Call& c, const Value& seed) {
  const Arg& q = c["query"];
  const DType dtype = op_math(q.dtype());
  BlockLoop::Inputs inputs{
      target_platform(), matmul_precision(q.dtype()), tokens_of(q.value(), kQueries),
      c["scale"].scalar_or(1 / std::sqrt(static_cast<double>(q.size(-1)))).as(dtype)};
  if (const Scalar p = c["dropout_p"].scalar(); p > 0) {
    const Scalar gain = p.map([](double rate) { return rate < 1 ? 1 / (1 - rate) : 0; });
    inputs.dropout = {p.as(kF32), gain.as(dtype), seed};
  }
  return inputs;
}

std::unique_ptr<RaggedLoop> loop_of(const Call& c, const BlockLoop::Inputs& inputs) {
  const Arg &k = c["key"], &v = c["value"], &used = c["seqused_k"];
  const Values queries = spans_of(c["query"], c["cum_seq_q"]);
  if (is_paged(c)) {
    const Value table = c["block_table"].value();
    const int64_t most = table.size(1) * k.size(1);
    check_page_table(table, used.as(kI32), k.size(0), k.size(1));
    const auto read = [keys = k.value(), values = v.value()](const Value& pages) {
      return Values{take_slices(keys, pages), take_slices(values, pages)};
    };
    return std::make_unique<PagedLoop>(
        inputs, Sequences{queries[0], queries[1], used.as(kI32)}, distances_of(c),
        RaggedLoop::Sizes{kQueries, kKeys, most, static_cast<double>(most) / 2}, table, k.size(1),
        read);
  }
  Values keys = spans_of(k, c["cum_seq_k"]);
  if (used.defined()) {
    require((used.as(kI32) >= 0) & (used.as(kI32) <= keys[1]), ErrorKind::kRuntime,
            "seqused_k cannot pass a sequence's keys, got {}", used.as(kI32));
    keys[1] = used.as(kI32);
  }
  const int64_t total = k.numel() / k.size(-1) / k.size(-2);
  const double visited = static_cast<double>(total) / static_cast<double>(keys[1].numel()) /
                         (c["is_causal"].boolean() ? 2 : 1);
  return std::make_unique<PackedLoop>(
      inputs, Sequences{queries[0], queries[1], keys[1]}, distances_of(c),
      RaggedLoop::Sizes{kQueries, kKeys, total, visited}, keys[0],
      Values{tokens_of(k.value(), kKeys), tokens_of(v.value(), kKeys)});
}

// The output, the logarithm of each row's total with the heads before the rows, and the seed.
Values attend(const Call& c) {
  check_arguments(c);
  const Arg& q = c["query"];
  const Value seed = c["dropout_p"].scalar() > 0 ? random_key() : zeros({kU64, {2}});
  const BlockLoop::Inputs inputs = inputs_of(c, seed);
  const DType dtype = inputs.scale.dtype();
  const Values made = loop_of(c, inputs)->forward(
      {zeros({dtype, inputs.query.dims()}), zeros({dtype, {inputs.query.size(0), q.size(-2), 1}})});
  const Value totals = shaped_like(made[1], join(pick(q.dims(), range(q.rank() - 1)), {1}));
  return {convert(shaped_like(made[0], q.dims()), q.dtype()),
          swap_dims(squeeze(totals, -1), -1, -2), seed};
}

Results forward(const Call& c) {
  const Values made = attend(c);
  return {strided_like(made[0], c["query"]), made[1], made[2], zeros({kU64, {}}),
          zeros({made[0].dtype(), {0}})};
}

Results forward_with_seed(const Call& c) { return attend(c); }

Results forward_into(const Call& c) {
  expect_same_dtype({c["query"], c["out"]});
  expect_dims(c["out"], c["query"].dims());
  const Values made = attend(c);
  c.write(c["out"], made[0]);
  return made[1];
}

Results backward(const Call& c) {
  check_arguments(c);
  const Arg &q = c["query"], &k = c["key"];
  for (const char* name : {"grad_out", "out"}) expect_dims(c[name], q.dims());
  const bool drops = c["dropout_p"].scalar() > 0;
  BlockLoop::Inputs inputs = inputs_of(c, drops ? c["rng_state"].as(kU64) : Value());
  const DType dtype = inputs.scale.dtype();
  inputs.grad = tokens_of(c["grad_out"].as(q.dtype()), kQueries);
  inputs.out = tokens_of(c["out"].value(), kQueries);
  inputs.log_sum_exp =
      tokens_of(unsqueeze(swap_dims(c["logsumexp"].as(dtype), -1, -2), q.rank() - 1), kQueries);
  const Value none = tokens_of(zeros({dtype, k.dims()}), kKeys);
  const Values made =
      loop_of(c, inputs)->backward({zeros({dtype, inputs.query.dims()}), none, none});
  Results grads;
  for (const Arg& x : ArgRefs{q, k, c["value"]}) {
    grads.push_back(strided_like(convert(shaped_like(made[grads.size()], x.dims()), x.dtype()), x));
  }
  return grads;
}

const Table kOps{
    {"_flash_attention_forward.default", forward},
    {"_flash_attention_forward_no_dropout_inplace", forward_into},
    {"_packed_attention", forward_with_seed},
    {"_flash_attention_backward _packed_attention_backward", backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
