// Element types and tensor types.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

namespace torch_pjrt::hlo {

enum class DType : uint8_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF8E4M3FN,
  kF8E5M2,
  kF8E4M3FNUZ,
  kF8E5M2FNUZ,
  kF8E8M0FNU,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC64,
  kC128,
};
using enum DType;

constexpr bool is_signed(DType t) { return t >= kI8 && t <= kI64; }
constexpr bool is_unsigned(DType t) { return t >= kU8 && t <= kU64; }
constexpr bool is_integer(DType t) { return is_signed(t) || is_unsigned(t); }  // Not bool.
constexpr bool is_float(DType t) { return t >= kF8E4M3FN && t <= kF64; }
constexpr bool is_complex(DType t) { return t == kC64 || t == kC128; }
constexpr bool is_inexact(DType t) { return is_float(t) || is_complex(t); }
// XLA:CPU updates an array of bfloat16 or float8 by converting all of it to a wider float and back.
constexpr bool is_widened_on_cpu(DType t) { return t >= kF8E4M3FN && t <= kBF16 && t != kF16; }
constexpr DType real_of(DType t) { return t == kC64 ? kF32 : t == kC128 ? kF64 : t; }
constexpr DType complex_of(DType t) { return real_of(t) == kF64 ? kC128 : kC64; }

int64_t byte_size(DType dtype);
double largest_finite(DType dtype);  // Of a float or complex dtype.
DType unsigned_of_size(int64_t bytes);
// Prints PyTorch's name, such as float32.
std::ostream& operator<<(std::ostream& out, DType dtype);

using Dims = std::vector<int64_t>;

int64_t product(const Dims& dims);
// The numbers begin, ..., end - 1.
Dims range(int64_t begin, int64_t end);
inline Dims range(int64_t end) { return range(0, end); }
Dims join(Dims front, const Dims& back);
// items[positions[0]], items[positions[1]], ...
Dims pick(const Dims& items, const Dims& positions);
// The numbers below `rank` that are not in `dims`.
Dims other_dims(int64_t rank, const Dims& dims);
Dims inverse_permutation(const Dims& permutation);
// NumPy's rule.
Dims broadcast_dims(const Dims& a, const Dims& b);

struct Type {
  DType dtype = kF32;
  Dims dims;

  int64_t numel() const { return product(dims); }
  int64_t bytes() const { return numel() * byte_size(dtype); }
  uint64_t hash() const;
  // MLIR's spelling, such as tensor<2x3xf32>.
  std::string text() const;
  bool operator==(const Type&) const = default;
};

// Prints float32[2, 3].
std::ostream& operator<<(std::ostream& out, const Type& type);

}  // namespace torch_pjrt::hlo
