// A serving step's attention: it writes the new keys and values into a cache of pages, and then
// attends over each sequence's. The cache is [pages, slots, 2 * heads, features], with each head's
// key before its value, which is what JAX's kernel for a TPU reads.
#include <cmath>

#include "ops/attention/ragged.h"
#include "ops/core/external.h"
#include "ops/core/in_place.h"
#include "ops/indexing/selection.h"

namespace torch_pjrt::ops {
namespace {

constexpr int64_t kPrefillQueries = 128;

struct Trip {
  int64_t keys;
  int64_t sequences;
};

// A trip of a loop costs a chip some tens of microseconds, in which it reads tens of megabytes.
Rule<Trip(int64_t)> trip_rule([](int64_t queries) {
  return queries == 1 ? Trip{256, 32} : Trip{512, 1};
});

// It costs XLA:CPU almost nothing, so small trips win by reading less padding.
const Quirk kCpuTrip(trip_rule, PlatformKind::kCpu,
                     [](int64_t queries) { return Trip{queries == 1 ? 64 : 128, 1}; });

bool is_quantized(const Call& c) { return c["cache"].dtype() != c["query"].dtype(); }

void check_arrays(const Call& c) {
  const Arg &q = c["query"], &k = c["key"], &v = c["value"], &cache = c["cache"];
  expect_float(q);
  expect_same_dtype({q, k, v});
  expect_rank(q, 3, 3);
  expect_rank(cache, 4, 4);
  const int64_t heads = cache.size(2) / 2;
  check(cache.numel() > 0 && cache.size(2) % 2 == 0 && q.size(1) % heads == 0 &&
            cache.size(3) == q.size(2),
        "expected a cache of [pages, slots, 2 * key heads, features], whose key heads divide the "
        "query's, got ",
        cache.dims(), " for a query of ", q.dims());
  const DType stored = cache.dtype();
  check(stored == q.dtype() || stored == kI8 || stored == kF8E4M3FN || stored == kF8E5M2,
        "expected a cache of ", q.dtype(), ", int8, float8_e4m3fn or float8_e5m2, got ", stored);
  check(k.defined() == v.defined(), "expected both a key and a value, or neither");
  for (const Arg& x : ArgRefs{k, v}) expect_dims(x, {q.size(0), heads, q.size(2)});
  for (const char* name : {"alibi_slopes", "sinks"}) expect_dims(c[name], {q.size(1)});
}

void check_options(const Call& c) {
  const Arg &table = c["page_table"], &lengths = c["lengths"];
  expect_rank(table, 2, 2);
  check(table.dtype() == kI32 && lengths.dtype() == kI32 && table.numel() > 0,
        "expected an int32 page_table that is not empty and int32 lengths, got ", table.dtype(),
        " of shape ", table.dims(), " and ", lengths.dtype());
  expect_dims(lengths, {table.size(0)});
  expect_dims(c["query_starts"], {table.size(0) + 1});
  for (const char* name : {"window", "soft_cap", "key_scale", "value_scale"}) {
    const Scalar number = c[name].scalar_or(1);
    check(number > 0, "expected ", name, " to be positive, got ", number);
  }
  check(is_quantized(c) || (c["key_scale"].real() == 1 && c["value_scale"].real() == 1),
        "key_scale and value_scale are for an 8-bit cache, and this one is ", c["cache"].dtype());
}

Value stored(const Call& c, const char* name, const char* scale) {
  const DType dtype = c["cache"].dtype();
  if (!is_quantized(c)) return c[name].value();
  const Value x = math(c[name]) * (1 / c[scale].real());
  if (dtype == kI8) return convert(clamp(round_even(x), -127, 127), dtype);
  return convert(clamp(x, -largest_finite(dtype), largest_finite(dtype)), dtype);
}

// Tokens after the last sequence's are padding, and are not written.
Value written_cache(const Call& c, const Sequences& sequences) {
  const Value cache = c["cache"].value();
  if (!c["key"].defined()) return cache;
  const int64_t tokens = c["query"].size(0), page_size = cache.size(1);
  const Value sequence = segment_ids(sequences.query_starts, tokens);
  const Value to_end =
      take(sequences.query_starts + sequences.query_counts, 0, sequence) - iota(kI32, tokens);
  const Value position = take(sequences.key_counts, 0, sequence) - to_end;
  const Value page = gather(c["page_table"].value(), {0, 1}, {sequence, position / page_size});
  const Value both = stack({stored(c, "key", "key_scale"), stored(c, "value", "value_scale")}, 2);
  const Value made =
      update_at(cache, {0, 1}, {select(to_end > 0, page, cache.size(0)), position % page_size},
                reshape(both, {tokens, cache.size(2), cache.size(3)}));
  c.write(c["cache"], made);
  return made;
}

double scale_of(const Call& c) {
  const double usual = 1 / std::sqrt(static_cast<double>(c["query"].size(2)));
  return c["scale"].scalar_or(usual).real() * c["key_scale"].real();
}

int64_t most_keys(const Call& c) { return c["page_table"].size(1) * c["cache"].size(1); }
int64_t window_of(const Call& c) {
  return std::min(c["window"].integer_or(most_keys(c)), most_keys(c));
}

// The lengths are not known here, so each sequence is priced as filling half of its row.
double visited_keys(const Call& c) {
  return static_cast<double>(std::min(window_of(c), (most_keys(c) + 1) / 2));
}

void describe_attention(const Call& c) {
  const Arg &q = c["query"], &cache = c["cache"];
  const int64_t slot_bytes = cache.size(2) * cache.size(3) * byte_size(cache.dtype());
  const double slots = static_cast<double>(c["lengths"].numel()) * visited_keys(c);
  const int64_t token_bytes = (2 * q.type.bytes()) + (2 * q.size(0) * slot_bytes);
  describe_kernel({true, static_cast<double>(q.size(0) * q.size(1)) * visited_keys(c),
                   Dims(2, q.size(2)), q.dtype(), matmul_precision(q.dtype()),
                   (slots * static_cast<double>(slot_bytes)) + static_cast<double>(token_bytes)});
}

std::optional<Value> by_kernel(const Call& c, const Value& cache) {
  const Provider& provider = kernel_provider("paged_attention");
  if (!provider || c["alibi_slopes"].defined() || c["sinks"].defined() ||
      target_platform() != PlatformKind::kTpu) {
    return std::nullopt;
  }
  const Values operands{c["query"].value(), cache, c["page_table"].value(), c["lengths"].value(),
                        c["query_starts"].value()};
  std::vector<Specification> asked;
  for (const Value& operand : operands) asked.push_back({operand.type()});
  asked.insert(asked.end(),
               {{scale_of(c)}, {c["window"].integer_or(0)}, {c["soft_cap"].scalar_or(0).real()}});
  const std::optional<Module> module = provider(PlatformKind::kTpu, asked);
  if (!module) return std::nullopt;
  return convert(call_module(*module, operands)[0], op_math(c["query"].dtype()));
}

// A sequence that decodes has one query, and would waste most of a larger block. So those take one
// loop, and the others a second.
Value by_loops(const Call& c, const Value& cache, const Sequences& sequences) {
  const Arg& q = c["query"];
  const DType dtype = op_math(q.dtype());
  const int64_t tokens = q.size(0), block = std::min(tokens, kPrefillQueries);
  const BlockLoop::Inputs inputs{target_platform(), matmul_precision(q.dtype()),
                                 RaggedLoop::extended(q.value(), block - 1),
                                 constant(scale_of(c), dtype)};
  const Distances distances{constant(window_of(c) - 1, kI32), constant(0, kI32),
                            c["alibi_slopes"].defined() ? c["alibi_slopes"].value() : Value(),
                            c["soft_cap"].scalar_or(0).real()};
  const auto read = [&](const Value& pages) {
    const Value both = reshape(convert(take_slices(cache, pages), q.dtype()),
                               {pages.numel(), cache.size(1), cache.size(2) / 2, 2, q.size(2)});
    return Values{index_dim(both, 3, 0), index_dim(both, 3, 1)};
  };
  Values results{zeros({dtype, inputs.query.dims()})};
  if (c["sinks"].defined()) results.push_back(zeros({dtype, {inputs.query.size(0), q.size(1), 1}}));
  const auto attend = [&](const Value& is_chosen, int64_t queries) {
    const Sequences chosen{sequences.query_starts, select(is_chosen, sequences.query_counts, 0),
                           sequences.key_counts};
    const Trip trip = trip_rule(queries);
    const RaggedLoop::Sizes sizes{queries, trip.keys, most_keys(c), visited_keys(c),
                                  std::min(trip.sequences, c["lengths"].numel())};
    results =
        PagedLoop(inputs, chosen, distances, sizes, c["page_table"].value(), cache.size(1), read)
            .forward(results);
  };
  attend(eq(sequences.query_counts, 1), 1);
  if (block > 1) attend(sequences.query_counts > 1, block);
  // A sink is one more score for each head, whose value is zero.
  if (c["sinks"].defined()) {
    results[0] = results[0] * logistic(results[1] - unsqueeze(c["sinks"].as(dtype), 1));
  }
  return slice_dim(results[0], 0, 0, tokens);
}

Results paged_attention(const Call& c) {
  check_arrays(c);
  check_options(c);
  const Arg& q = c["query"];
  if (q.numel() == 0) return q.value();
  const Value lengths = c["lengths"].value(), counts = counts_between(c["query_starts"], q.size(0));
  require(lengths >= counts, ErrorKind::kRuntime,
          "a sequence's length counts its new tokens too, so it cannot be as small as {}", lengths);
  check_page_table(c["page_table"].value(), lengths, c["cache"].size(0), c["cache"].size(1));
  const Sequences sequences{slice_dim(c["query_starts"].value(), 0, 0, counts.numel()), counts,
                            lengths};
  const double value_scale = c["value_scale"].real();
  describe_attention(c);
  const Value cache = written_cache(c, sequences);
  const std::optional<Value> made = by_kernel(c, cache);
  const Value out = made ? *made : by_loops(c, cache, sequences);
  return convert(value_scale == 1 ? out : out * value_scale, q.dtype());
}

const Table kOps{{"paged_attention", paged_attention}};

}  // namespace
}  // namespace torch_pjrt::ops
