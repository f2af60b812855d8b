#include "ops/core/lowering.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace torch_pjrt::ops {
namespace {

// Bool, integer, float, complex.
int category(DType t) { return is_complex(t) ? 3 : is_float(t) ? 2 : t == kBool ? 0 : 1; }

// `minor` comes from tensors of rank 0 or from Python numbers, and counts only by its category.
DType combine_tiers(std::optional<DType> major, DType minor) {
  if (!major) return minor;
  if (category(minor) <= category(*major)) return *major;
  if (is_complex(minor) && is_float(*major)) return complex_of(*major);
  return minor;
}

// Positive if `a` is the slower dimension, negative if `b` is, and 0 if no input tells.
int compare_dims(const std::vector<Dims>& strides, const Dims& sizes, int64_t a, int64_t b) {
  for (const Dims& stride : strides) {
    if (stride[a] == 0 || stride[b] == 0) continue;
    if (stride[a] != stride[b]) return stride[a] > stride[b] ? 1 : -1;
    if (sizes[a] > sizes[b]) return 1;
  }
  return 0;
}

// An insertion sort, fastest dimension first, that steps over pairs with no order.
Dims stride_order(const std::vector<Dims>& strides, const Dims& sizes) {
  Dims order = range(std::ssize(sizes));
  std::ranges::reverse(order);
  for (int64_t next = 1; next < std::ssize(order); ++next) {
    int64_t moving = next;
    for (int64_t before = next - 1; before >= 0; --before) {
      const int outcome = compare_dims(strides, sizes, order[before], order[moving]);
      if (outcome < 0) break;
      if (outcome > 0) std::swap(order[before], order[std::exchange(moving, before)]);
    }
  }
  std::ranges::reverse(order);
  return order;
}

bool is_dense_in(const Arg& x, const Dims& order) {
  int64_t expected = 1;
  for (int64_t i = x.rank() - 1; i >= 0; --i) {
    if (x.size(order[i]) != 1 && x.strides[order[i]] != expected) return false;
    expected *= x.size(order[i]);
  }
  return true;
}

Dims channels_last_order(int64_t rank) { return join(join({0}, range(2, rank)), {1}); }

}  // namespace

DType promote(DType a, DType b) {
  if (a == b) return a;
  const auto is_float8 = [](DType t) { return is_float(t) && byte_size(t) == 1; };
  const auto is_wide_unsigned = [](DType t) { return is_unsigned(t) && t != kU8; };
  check(!is_float8(a) && !is_float8(b) &&
            (is_float(a) || is_float(b) || !(is_wide_unsigned(a) || is_wide_unsigned(b))),
        "Promotion is not supported between ", a, " and ", b);
  if (category(a) < category(b)) std::swap(a, b);
  if (a == kC64 && b == kF64) return kC128;
  if (category(a) != category(b)) return a;
  if (byte_size(a) != byte_size(b)) return byte_size(a) > byte_size(b) ? a : b;
  return is_float(a) ? kF32 : kI16;  // float16 with bfloat16, or int8 with uint8.
}

DType result_type(const ArgRefs& args) {
  std::array<std::optional<DType>, 3> tiers;  // Python numbers, rank 0, higher ranks.
  for (const Arg& arg : args) {
    if (!arg.defined()) continue;
    DType dtype = arg.dtype();
    if (arg.weak && is_float(dtype)) dtype = default_dtype();
    if (arg.weak && is_complex(dtype)) dtype = complex_of(default_dtype());
    std::optional<DType>& tier = tiers[arg.weak ? 0 : arg.rank() == 0 ? 1 : 2];
    tier = tier ? promote(*tier, dtype) : dtype;
  }
  std::optional<DType> result;
  for (const std::optional<DType>& tier : tiers) {
    if (tier) result = result ? combine_tiers(tier, *result) : *tier;
  }
  if (!result) fail("expected at least one tensor");
  return *result;
}

bool can_cast(DType from, DType to) { return category(from) <= category(to); }

Value math(const Arg& arg, DType dtype) {
  return arg.is_scalar() ? arg.as(op_math(dtype)) : convert(arg.as(dtype), op_math(dtype));
}

Value cast(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  // XLA saturates, while the CPU goes through a wider integer and wraps.
  if (is_inexact(x.dtype()) && is_integer(dtype) && byte_size(dtype) < 4) {
    return convert(convert(x, kI32), dtype);
  }
  // The CPU saturates for this dtype, which has no infinity, while XLA gives NaN.
  if (dtype == kF8E4M3FN) return convert(clamp(convert(x, kF32), -448, 448), dtype);
  // The CPU rounds to float32 first.
  return convert(op_math(dtype) != dtype ? convert(x, kF32) : x, dtype);
}

Value checked_scalar(const Arg& arg, DType dtype) {
  if (arg.is_scalar()) {
    check(arg.scalar().fits(dtype), "value ", arg.scalar(), " cannot be converted to type ", dtype,
          " without overflow");
  }
  return arg.as(dtype);
}

Value scaled(const Value& x, const Arg& factor) {
  if (!factor.defined() || (factor.is_scalar() && factor.scalar() == 1)) return x;
  return x * factor.as(x.dtype());
}

void expect_dtype(bool ok, DType dtype) {
  check_as(ErrorKind::kNotImplemented, ok, "not implemented for ", dtype);
}

void expect_same_dtype(const ArgRefs& args) {
  const Arg& first = args[0];
  for (const Arg& arg : args) {
    if (!arg.defined() || arg.dtype() == first.dtype()) continue;
    fail("expected ", first.name, " and ", arg.name, " to have the same dtype, got ", first.dtype(),
         " and ", arg.dtype());
  }
}

void expect_rank(const Arg& x, int64_t least, int64_t most) {
  check(!x.defined() || (x.rank() >= least && x.rank() <= most), "expected ", x.name, " to have ",
        least, least == most ? "" : str(" to ", most), " dimensions, got shape ", x.dims());
}

void expect_dims(const Arg& x, const Dims& dims) {
  check(!x.defined() || x.dims() == dims, "expected ", x.name, " to have shape ", dims, ", got ",
        x.dims());
}

void expect_out_dtypes(const Call& c, const std::vector<DType>& dtypes) {
  for (size_t i = 0; i < c.outs.size(); ++i) {
    check(c.outs[i].dtype() == dtypes.at(i), "Expected out tensor to have dtype ", dtypes[i],
          ", but got ", c.outs[i].dtype(), " instead");
  }
}

Dims wrap_dims(const Dims& dims, int64_t rank) {
  Dims wrapped;
  for (int64_t dim : dims) wrapped.push_back(wrap_dim(dim, rank));
  std::ranges::sort(wrapped);
  if (const auto repeat = std::ranges::adjacent_find(wrapped); repeat != wrapped.end()) {
    fail("dim ", *repeat, " appears multiple times in the list of dims");
  }
  return rank == 0 ? Dims{} : wrapped;
}

Result elementwise_result(const Value& value, const ArgRefs& inputs) {
  const int64_t rank = value.rank();
  const bool has_channels = rank == 4;
  bool contiguous = true, channels_last = has_channels;
  std::vector<Dims> strides;
  for (const Arg& input : inputs) {
    if (!input.defined() || input.rank() > rank) continue;
    const bool whole = input.dims() == value.dims();
    contiguous = contiguous && whole && is_dense_in(input, range(rank));
    channels_last = channels_last && whole && is_dense_in(input, channels_last_order(rank));
    Dims& stride = strides.emplace_back(rank, 0);
    for (int64_t i = -input.rank(); i < 0; ++i) {
      if (input.size(i) == value.size(i)) stride[rank + i] = input.strides[input.rank() + i];
    }
  }
  if (contiguous || channels_last) return in_format(value, !contiguous);
  return {value, stride_order(strides, value.dims())};
}

Result strided_like(const Value& value, const Arg& input) {
  if (input.rank() != value.rank()) return value;
  return {value, stride_order({input.strides}, input.dims())};
}

bool is_channels_last(const Arg& input) {
  if ((input.rank() != 4 && input.rank() != 5) || input.strides[1] == 0) return false;
  const Dims order = channels_last_order(input.rank());
  int64_t least = 0;
  for (int64_t i = input.rank() - 1; i >= 0; --i) {
    const int64_t dim = order[i];
    if (input.size(dim) == 0 || input.strides[dim] < least) return false;
    if (dim == 0 && least == input.strides[1]) return false;  // N111 could be either.
    least = input.strides[dim] * input.size(dim);
  }
  return true;
}

Result in_format(const Value& value, bool channels_last) {
  if (!channels_last || (value.rank() != 4 && value.rank() != 5)) return value;
  return {value, channels_last_order(value.rank())};
}

Result column_major(const Value& value) {
  const int64_t rank = value.rank();
  if (rank < 2) return value;
  return {value, join(range(rank - 2), {rank - 1, rank - 2})};
}

Value checked_index(const Value& index, int64_t size, bool wrap, ErrorKind kind) {
  const Value wide =
      byte_size(index.dtype()) < 4 || size > INT32_MAX ? convert(index, kI64) : index;
  require((wide >= (wrap ? -size : 0)) & (wide < size), kind,
          str("index {} is out of range for a dimension of size ", size), wide);
  return wrap ? select(wide < 0, wide + size, wide) : wide;
}

}  // namespace torch_pjrt::ops
