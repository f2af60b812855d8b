#include "ops/random_bits.h"

#include <cmath>

namespace torch_pjrt::ops {

Value random_bits(const Value& key, DType dtype, const Dims& dims, const Term& stream) {
  const Type flat{dtype, {product(dims)}};
  if (flat.numel() == 0) return zeros({dtype, dims});
  // Philox's state is the seed and a 128-bit counter: offset, then stream, then position.
  const Value position = convert(stream.beside(key), kU64) << 40;
  const Value state = stack({index_dim(key, 0, 0), position, index_dim(key, 0, 1)}, 0);
  const Values drawn =
      Function::current().emit("stablehlo.rng_bit_generator", {state}, {state.type(), flat},
                               "rng_algorithm = #stablehlo<rng_algorithm PHILOX>");
  return reshape(drawn[1], dims);
}

Value random_uniform(const Value& key, DType dtype, const Dims& dims, const Term& stream) {
  const int width = dtype == kF64 ? 64 : 32, digits = dtype == kF64 ? 53 : 24;
  const Value bits = random_bits(key, unsigned_of_size(width / 8), dims, stream);
  return convert(convert(bits >> (width - digits), dtype == kF64 ? kI64 : kI32), dtype) *
         std::ldexp(1.0, -digits);
}

}  // namespace torch_pjrt::ops
