#include "ops/random_bits.h"

#include <cmath>
#include <numbers>

namespace torch_pjrt::ops {
namespace {

// The state is the seed and a 128-bit counter: offset, then stream, then position.
Value philox(const Value& key, const Value& stream, const Type& type) {
  const Value state = stack({index_dim(key, 0, 0), stream << 40, index_dim(key, 0, 1)}, 0);
  return Function::current().emit("stablehlo.rng_bit_generator", {state}, {state.type(), type},
                                  "rng_algorithm = #stablehlo<rng_algorithm PHILOX>")[1];
}

// SplitMix64, of Steele, Lea and Flood (2014): its n-th output from `start`.
Value split_mix(const Value& start, const Value& n) {
  Value z = start + ((n + 1) * 0x9e3779b97f4a7c15ULL);
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31);
}

Rule<Value(const Value&, const Value&, const Type&)> bits_rule(philox);

// On XLA:CPU, dropout runs four times as fast and compiles three times as fast with a hash of the
// position as it does with Philox.
const Quirk kCpuBits(bits_rule, Family::kCpu,
                     [](const Value& key, const Value& stream, const Type& type) {
                       Value state = constant(0, kU64);
                       for (const Value& part : {index_dim(key, 0, 0), index_dim(key, 0, 1), stream,
                                                 iota(kU64, type.numel())}) {
                         state = split_mix(state, part);
                       }
                       return convert(state, type.dtype);
                     });

// A whole number of `digits` random bits, as a float.
Value random_whole(const Value& key, DType dtype, int digits, const Dims& dims,
                   const Term& stream) {
  const bool wide = dtype == kF64;
  const Value bits = random_bits(key, wide ? kU64 : kU32, dims, stream);
  return convert(convert(bits >> ((wide ? 64 : 32) - digits), wide ? kI64 : kI32), dtype);
}

}  // namespace

Value random_bits(const Value& key, DType dtype, const Dims& dims, const Term& stream) {
  const Type flat{dtype, {product(dims)}};
  if (flat.numel() == 0) return zeros({dtype, dims});
  return reshape(bits_rule(key, convert(stream.beside(key), kU64), flat), dims);
}

Value random_uniform(const Value& key, DType dtype, const Dims& dims, const Term& stream) {
  const int digits = significand_digits(dtype);
  return random_whole(key, dtype, digits, dims, stream) * std::ldexp(1.0, -digits);
}

Value random_open_uniform(const Value& key, DType dtype, const Dims& dims, const Term& stream) {
  const int digits = dtype == kF64 ? 63 : 31;
  // A TPU's float64 is a pair of float32, with 48 digits.
  const double below_one = 1 - (dtype == kF64 ? 0x1p-48 : 0x1p-24);
  const Value whole = random_whole(key, dtype, digits, dims, stream);
  return minimum((whole + 0.5) * std::ldexp(1.0, -digits), below_one);
}

Value random_normal(const Value& key, DType dtype, const Dims& dims, const Term& stream) {
  // The odd multiples of 2^-digits in (-1, 1), all exact.
  const int digits = dtype == kF64 ? 48 : 24;
  const Value whole = random_whole(key, dtype, digits, dims, stream);
  const Value centred = ((whole * 2) - (std::ldexp(1.0, digits) - 1)) * std::ldexp(1.0, -digits);
  return unary("chlo.erf_inv", centred) * std::numbers::sqrt2;
}

}  // namespace torch_pjrt::ops
