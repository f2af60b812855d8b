// Distributions that draw again until a candidate is accepted: gamma, Dirichlet, Poisson, binomial.
#include <cfloat>
#include <cmath>

#include "ops/random_bits.h"

namespace torch_pjrt::ops {
namespace {

struct Candidate {
  Value value;
  Value rejected;  // False for NaN, so that a bad parameter ends the loop.
};

// `propose` may use the stream it is given and the next one. Stream 0 is left to the caller.
Value first_accepted(const Type& type, const std::function<Candidate(const Value&)>& propose) {
  return while_loop(
      {zeros(type), constant(true, kBool, type.dims), constant(1, kI32)},
      [](const Values& state) { return reduce_sum(state[1], range(state[1].rank())); },
      [&](const Values& state) {
        const Candidate candidate = propose(state[2]);
        return Values{select(state[1], candidate.value, state[0]), state[1] & candidate.rejected,
                      state[2] + 2};
      })[0];
}

// The logarithm of a gamma variate, by Marsaglia and Tsang (2000). A shape below 1 is raised by 1
// and the draw scaled back, which often underflows outside logarithms.
Value log_of_gamma_draw(const Value& shape) {
  const Value key = random_key();
  const DType dtype = shape.dtype();
  const Dims& dims = shape.dims();
  const Value d = select(shape < 1, shape + 1, shape) - (1.0 / 3), spread = rsqrt(d * 9);
  const Value raised = first_accepted(shape.type(), [&](const Value& stream) {
    const Value x = random_normal(key, dtype, dims, stream), w = x * spread;
    const Value log_cube = log1p(w) * 3, cube_minus_one = w * (3 + (w * (3 + w)));
    const Value bound = (x * x / 2) + (d * (log_cube - cube_minus_one));
    return Candidate{log_cube,
                     (w <= -1) | (log(random_open_uniform(key, dtype, dims, stream + 1)) > bound)};
  });
  return log(d) + raised + select(shape < 1, log(random_open_uniform(key, dtype, dims)) / shape, 0);
}

// The smallest normal number. A sample of 0 would have a density of NaN.
double tiny(DType dtype) { return dtype == kF64 ? DBL_MIN : dtype == kF16 ? 0x1p-14 : FLT_MIN; }

Results standard_gamma(const Call& c) {
  expect_float(c[0]);
  const DType dtype = c[0].dtype();
  return convert(maximum(exp(log_of_gamma_draw(math(c[0]))), tiny(dtype)), dtype);
}

Results dirichlet(const Call& c) {
  const DType dtype = c[0].dtype();
  expect_float(c[0]);
  const Value logs = maximum(log_of_gamma_draw(math(c[0])), -FLT_MAX);
  const Dims last = wrap_dims({-1}, logs.rank());
  const Value draws = exp(logs - keep_dims(reduce_max(logs, last), last));
  const Value shares = draws / keep_dims(reduce_sum(draws, last), last);
  return convert(clamp(shares, tiny(dtype), 1 - std::ldexp(1.0, -significand_digits(dtype))),
                 dtype);
}

// Below this mean a count is found by walking its distribution, of which kWalk terms hold all but
// 1e-22. Counts are worked in float64, since large log-factorials nearly cancel.
constexpr int kSmallMean = 10;
constexpr int kWalk = 56;

// `ratio(k)` is the mass at k + 1 over the mass at k.
Value walk_up(const Value& key, const Value& mass_at_zero,
              const std::function<Value(const Value&)>& ratio) {
  const Value target = random_open_uniform(key, kF64, mass_at_zero.dims());
  return for_loop(kWalk, {full_like(target, 0), mass_at_zero, target},
                  [&](const Value& k, const Values& state) {
                    const Value mass = state[1] * ratio(convert(k, kF64)),
                                left = state[2] - state[1];
                    return Values{state[0] + convert((left > 0) & (mass > 0), kF64), mass, left};
                  })[0];
}

// The hat function of Hörmann's transformed rejection (1993), in the papers' letters.
struct Hat {
  Value a, b, c, alpha;
};

Value transformed_rejection(const Value& key, const Hat& hat, const Value& largest,
                            const std::function<Value(const Value&)>& log_mass) {
  const Dims& dims = hat.a.dims();
  return first_accepted(hat.a.type(), [&](const Value& stream) {
    const Value u = random_open_uniform(key, kF64, dims, stream) - 0.5, margin = 0.5 - abs(u);
    const Value k = floor((((2 * hat.a / margin) + hat.b) * u) + hat.c);
    const Value height = hat.alpha / ((hat.a / (margin * margin)) + hat.b);
    const Value v = random_open_uniform(key, kF64, dims, stream + 1);
    return Candidate{k, (k < 0) | (k > largest) | (log(v * height) > log_mass(k))};
  });
}

Results poisson(const Call& c) {
  expect_float(c[0]);
  const Value key = random_key(), rate = c[0].as(kF64);
  require(rate >= 0, ErrorKind::kRuntime, "invalid Poisson rate, expected rate to be non-negative");
  const Value small = walk_up(key, exp(-rate), [&](const Value& k) { return rate / (k + 1); });

  const Value mean = maximum(rate, kSmallMean), b = 0.931 + (2.53 * sqrt(mean));
  const Hat hat{(0.02483 * b) - 0.059, b, mean + 0.43, 1.1239 + (1.1328 / (b - 3.4))};
  const Value large = transformed_rejection(key, hat, highest(kF64), [&](const Value& k) {
    return (k * log(mean)) - mean - lgamma(k + 1);
  });
  return convert(select(rate < kSmallMean, small, large), c[0].dtype());
}

Results binomial(const Call& c) {
  check_as(ErrorKind::kValue, is_float(c[0].dtype()) && is_float(c[1].dtype()),
           "only supports floating-point dtypes, got ", c[0].dtype(), " and ", c[1].dtype());
  expect_same_dtype({c[0], c[1]});
  const Dims dims = broadcast_dims(c[0].dims(), c[1].dims());
  const Value key = random_key(), trials = broadcast_to(maximum(c[0].as(kF64), 0), dims);
  // The rarer outcome is counted.
  const Value given = clamp(c[1].as(kF64), 0, 1), rare = minimum(given, 1 - given);
  const Value small = walk_up(key, exp(trials * log1p(-rare)), [&](const Value& k) {
    return maximum(floor(trials) - k, 0) / (k + 1) * (rare / (1 - rare));
  });

  const Value is_small = trials * rare < kSmallMean;
  const Value n = select(is_small, 2 * kSmallMean, trials), p = select(is_small, 0.5, rare);
  const Value deviation = sqrt(n * p * (1 - p)), b = 1.15 + (2.53 * deviation);
  const Hat hat{(0.0248 * b) + (0.01 * p) - 0.0873, b, (n * p) + 0.5,
                (2.83 + (5.1 / b)) * deviation};
  const auto log_weight = [&](const Value& k) {
    return (k * log(p / (1 - p))) - lgamma(k + 1) - lgamma(n - k + 1);
  };
  const Value at_mode = log_weight(floor((n + 1) * p));
  const Value large =
      transformed_rejection(key, hat, n, [&](const Value& k) { return log_weight(k) - at_mode; });
  const Value count = select(is_small, small, large);
  return convert(select(given > 0.5, trials - count, count), c[0].dtype());
}

const Table kOps{
    {"_standard_gamma", standard_gamma},
    {"_sample_dirichlet", dirichlet},
    {"poisson", poisson},
    {"binomial", binomial},
};

}  // namespace
}  // namespace torch_pjrt::ops
