// The arguments of scaled dot-product attention, and the choice of algorithm.
#include <cmath>

#include "ops/attention/dense.h"
#include "ops/core/external.h"
#include "stablehlo/passes/padded_step.h"

namespace torch_pjrt::ops {
namespace {

// The plain formula holds all the scores at once. These bound them for one head, and in all.
constexpr int64_t kMaxScoresOfAHead = int64_t{2048} * 2048;
constexpr int64_t kMaxScores = int64_t{1} << 28;

void check_shapes(const Call& c) {
  const Arg &q = c["query"], &k = c["key"], &v = c["value"], &bias = c["attn_bias"];
  expect_same_dtype({q, k, v});
  expect_float(q);
  for (const Arg& x : ArgRefs{q, k, v}) {
    expect_rank(x, 4, 4);
    check(x.size(0) == q.size(0) && x.size(1) > 0 && q.size(1) % x.size(1) == 0, "expected ",
          x.name,
          " to have the query's batch size and a number of heads that divides the query's, got ",
          x.dims(), " and ", q.dims());
  }
  check(k.size(3) == q.size(3) && k.size(2) == v.size(2),
        "expected keys as wide as the queries and as many as the values, got query ", q.dims(),
        ", key ", k.dims(), " and value ", v.dims());
  check(!bias.defined() || is_float(bias.dtype()), "expected a floating-point attn_bias");
  const Scalar p = c["dropout_p"].scalar();
  check(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
}

Attention options_of(const Call& c, bool wants_bias_grad) {
  const Arg& q = c["query"];
  const int64_t scores = q.size(2) * c["key"].size(2);
  return {.platform = target_platform(),
          .precision = matmul_precision(q.dtype()),
          .has_bias = c["attn_bias"].defined(),
          .wants_bias_grad = wants_bias_grad,
          .is_causal = c["is_causal"].boolean(),
          .drops = c["dropout_p"].scalar() > 0,
          .in_blocks = scores >= kMaxScoresOfAHead || scores * q.size(0) * q.size(1) > kMaxScores};
}

// With four dimensions. Where only its values matter, an expanded one shrinks to 1.
Value bias_of(const Call& c, const Attention& options) {
  if (!options.has_bias) return constant(0, kF32);
  const Arg &q = c["query"], &bias = c["attn_bias"];
  const Dims scores{q.size(0), q.size(1), q.size(2), c["key"].size(2)};
  check(broadcast_dims(bias.dims(), scores) == scores, "attn_bias of shape ", bias.dims(),
        " cannot be broadcast to ", scores);
  Value x = bias.value();
  for (int64_t dim = 0; dim < bias.rank() && !options.wants_bias_grad; ++dim) {
    if (bias.strides[dim] == 0) x = slice_dim(x, dim, 0, 1);
  }
  return keep_dims(x, range(4 - x.rank()));
}

Values operands_of(const Call& c, const Attention& options, const Value& seed) {
  const Arg& q = c["query"];
  const DType dtype = op_math(q.dtype());
  const Scalar p = options.drops ? c["dropout_p"].scalar() : 0;
  return {q.value(),
          c["key"].value(),
          c["value"].value(),
          bias_of(c, options),
          c["scale"].scalar_or(1 / std::sqrt(static_cast<double>(q.size(3)))).as(dtype),
          p.as(kF32),
          p.map([](double rate) { return rate < 1 ? 1 / (1 - rate) : 0; }).as(dtype),
          seed};
}

// A Pallas kernel's results, where one suits. It takes queries that are already scaled, so that
// the scale stays an operand.
std::optional<Values> by_kernel(const Attention& options, const Values& in) {
  const Provider& provider = kernel_provider("attention");
  if (options.platform != PlatformKind::kTpu || options.has_bias || options.drops || !provider) {
    return std::nullopt;
  }
  const Value &q = in[Attention::kQuery], &scale = in[Attention::kScale];
  Values operands{q, in[Attention::kKey], in[Attention::kValue]};
  operands.insert(operands.end(), in.begin() + Attention::kGrad, in.end());
  std::vector<Specification> asked{{options.is_causal}};
  for (const Value& operand : operands) asked.push_back({operand.type()});
  const std::optional<Module> module = provider(options.platform, asked);
  if (!module) return std::nullopt;
  const auto scaled = [&](const Value& x) {
    return convert(convert(x, scale.dtype()) * scale, x.dtype());
  };
  operands[0] = scaled(q);
  Values made = call_module(*module, operands);
  if (in.size() > Attention::kGrad) made[0] = scaled(made[0]);
  return made;
}

// The scores and the weighted sum going forward. Going back, the scores again and four gradients.
void describe_attention(const Attention& options, const Values& in) {
  // A kernel works on blocks of this many queries and keys, and gains nothing on fewer than a tile.
  constexpr double kBlock = 512;
  constexpr int64_t kShortest = 128;
  const Value &q = in[Attention::kQuery], &v = in[Attention::kValue];
  if (std::min(q.size(2), v.size(2)) < kShortest) return;
  const auto queries = static_cast<double>(q.size(2)), keys = static_cast<double>(v.size(2));
  const double visited = options.is_causal ? std::min((queries + kBlock) / 2, keys) : keys;
  Dims inner{q.size(3), v.size(3)};
  if (in.size() > Attention::kGrad) inner = join(inner, {q.size(3), q.size(3), v.size(3)});
  describe_kernel({true, static_cast<double>(q.size(0) * q.size(1)) * queries * visited, inner,
                   q.dtype(), options.precision});
}

using Pass = Values (Attention::*)(const Values&, const Value&) const;

// The number of blocks follows from the padded lengths, so the loops are built again for those.
// They already handle fewer keys than there is room for.
Values run(const Attention& options, Pass pass, const Values& operands) {
  describe_attention(options, operands);
  const auto exact = [&](const Values& in) { return (options.*pass)(in, {}); };
  if (std::optional<Values> made = by_kernel(options, operands)) return *std::move(made);
  if (!options.in_blocks) return exact(operands);
  return Function::current().composite("attention", operands, exact, [=](PaddedStep& s) {
    const Padded &q = s.in[Attention::kQuery], &k = s.in[Attention::kKey];
    if (q.varies({1}) || k.varies({1}) || s.in[Attention::kValue].varies({1})) PaddedStep::refuse();
    Values in;
    for (const Padded& x : s.in) in.push_back(x.zeroed(range(x.value.rank())));
    // An infinite total marks a query as padding.
    if (s.in.size() > Attention::kLogSumExp) {
      const Padded& totals = s.in[Attention::kLogSumExp];
      in[Attention::kLogSumExp] = totals.masked(range(4), constant(INFINITY, totals.value.dtype()));
    }
    if (options.has_bias) {
      // Its sizes may have varied apart from those of the scores, and a 1 must still broadcast.
      const Dims scores{q.value.size(0), q.value.size(1), q.value.size(2), k.value.size(2)};
      const Padded& bias = s.in[Attention::kBias];
      Dims added;
      for (const Extent& size : bias.sizes) {
        added.push_back((size.logical == 1 ? 1 : scores[added.size()]) - size.padded);
      }
      in[Attention::kBias] =
          pad(in[Attention::kBias], constant(0, bias.value.dtype()), Dims(4, 0), added);
    }
    return (options.*pass)(in, k.sizes[2].operand);
  });
}

Results attention(const Call& c) {
  check_shapes(c);
  const Arg& q = c["query"];
  const Attention options = options_of(c, false);
  const Value seed = options.drops ? random_key() : zeros({kU64, {2}});
  const Values made = run(options, &Attention::forward, operands_of(c, options, seed));
  const bool cpu_would_fuse = !options.drops && q.strides[3] == 1;
  return {cpu_would_fuse ? strided_like(made[0], q) : made[0],
          squeeze(made[1], 3),
          Result(),
          Result(),
          Result::number(q.size(2)),
          Result::number(c["key"].size(2)),
          convert(index_dim(seed, 0, 0), kI64),
          convert(index_dim(seed, 0, 1), kI64),
          Result()};
}

// The flash op keeps both words of the key in the seed.
Value saved_seed(const Call& c) {
  const Value seed = c["philox_seed"].as(kU64);
  return seed.rank() == 1 ? seed : stack({seed, c["philox_offset"].as(kU64)}, 0);
}

Results gradients(const Call& c, const Dims& wanted) {
  check_shapes(c);
  const Arg &q = c["query"], &bias = c["attn_bias"];
  const Attention options = options_of(c, wanted[3] != 0 && bias.defined());
  Values operands = operands_of(c, options, options.drops ? saved_seed(c) : zeros({kU64, {2}}));
  operands.insert(operands.end(), {c["grad_out"].as(q.dtype()), c["out"].value(),
                                   unsqueeze(c["logsumexp"].as(op_math(q.dtype())), 3)});
  const Values made = run(options, &Attention::backward, operands);
  Results grads{Result(), Result(), Result(), Result()};
  const ArgRefs inputs{q, c["key"], c["value"]};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (wanted[i] != 0) grads[i] = strided_like(convert(made[i], q.dtype()), inputs[i]);
  }
  if (options.wants_bias_grad) grads[3] = convert(reshape(made[3], bias.dims()), bias.dtype());
  return grads;
}

Results attention_backward(const Call& c) { return gradients(c, c["grad_input_mask"].integers()); }

// FlashAttention's causal mask ends at the last key, and this one's starts at the first.
void check_flash_call(const Call& c) {
  check_shapes(c);
  check_as(ErrorKind::kNotImplemented,
           !c["is_causal"].boolean() || c["query"].size(2) == c["key"].size(2),
           "a causal mask needs as many queries as keys, got ", c["query"].size(2), " and ",
           c["key"].size(2), "; varlen_attn takes other lengths");
  check(!c["return_debug_mask"].boolean(), "return_debug_mask is not supported");
}

// Ring attention calls these two.
Results flash_attention(const Call& c) {
  check_flash_call(c);
  Results made = attention(c);
  made[0] = strided_like(made[0].value, c["query"]);
  made[6] = convert(stack({made[6].value, made[7].value}, 0), kU64);
  made[7] = zeros({kU64, {}});
  made[8] = zeros({c["query"].dtype(), {0}});
  return made;
}

Results flash_attention_backward(const Call& c) {
  check_flash_call(c);
  Results grads = gradients(c, {1, 1, 1, 0});
  grads.pop_back();
  return grads;
}

const Table kOps{
    {"_scaled_dot_product_fused_attention_overrideable", attention},
    {"_scaled_dot_product_fused_attention_overrideable_backward", attention_backward},
    {"_scaled_dot_product_flash_attention.default", flash_attention},
    {"_scaled_dot_product_flash_attention_backward", flash_attention_backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
