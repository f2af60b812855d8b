#include "ops/products/dot.h"

namespace torch_pjrt::ops {
namespace {

using Special = std::optional<Value>;

Value general_dot(const Value& left, const Value& right, const DotDims& dims, Precision precision) {
  return dot_general(left, right, dims, op_math(left.dtype()), precision);
}

Value multiply_and_sum(const Value& left, const Value& right, const DotDims& dims) {
  const Dims left_free = other_dims(left.rank(), join(dims.left_batch, dims.left_contracted));
  const Dims right_free = other_dims(right.rank(), join(dims.right_batch, dims.right_contracted));
  Value a = transpose(left, join(join(dims.left_batch, left_free), dims.left_contracted));
  Value b = transpose(right, join(join(dims.right_batch, right_free), dims.right_contracted));
  const int64_t batch = std::ssize(dims.left_batch), rows = batch + std::ssize(left_free);
  const int64_t kept = rows + std::ssize(right_free);
  a = keep_dims(a, range(rows, kept));
  b = keep_dims(b, range(batch, rows));
  return reduce_sum(a * b, range(kept, a.rank()));
}

Rule<Value(const Value&, const Value&, const DotDims&, Precision)> dot_rule(general_dot);

// XLA:CPU leaves a bfloat16 dot to a library that refuses a transposed left factor, and the run
// then fails. It may fold in a transpose from any earlier op, so no lowering can rule one out.
Special widen_bfloat16(const Value& left, const Value& right, const DotDims& dims,
                       Precision precision) {
  if (left.dtype() != kBF16) return std::nullopt;
  return general_dot(convert(left, kF32), convert(right, kF32), dims, precision);
}
const Quirk kCpuBfloat16Dot(dot_rule, PlatformKind::kCpu, widen_bfloat16);

// The TPU compiler refuses a dot of 64-bit integers.
Special sum_if_wide(const Value& left, const Value& right, const DotDims& dims,
                    Precision /*precision*/) {
  if (left.dtype() != kI64 && left.dtype() != kU64) return std::nullopt;
  return multiply_and_sum(left, right, dims);
}
const Quirk kTpuInt64Dot(dot_rule, PlatformKind::kTpu, sum_if_wide);

// Neuron's compiler refuses a dot of integers, or rounds it through float32.
Special sum_if_integer(const Value& left, const Value& right, const DotDims& dims,
                       Precision /*precision*/) {
  if (is_inexact(left.dtype())) return std::nullopt;
  return multiply_and_sum(left, right, dims);
}
const Quirk kNeuronIntegerDot(dot_rule, PlatformKind::kNeuron, sum_if_integer);

Rule<Value(const Value&, const Value&, bool, Precision)> matrix_rule(
    [](const Value& left, const Value& right, bool is_transposed, Precision precision) {
      return dot_rule(left, right, {{1}, {is_transposed ? 1 : 0}}, precision);
    });

constexpr int64_t kLargeFactor = 1 << 16;

Value fixed(const Value& x) { return barrier({x})[0]; }

// Widening a large weight takes far longer than its product. Here barriers keep transposes from
// being folded into the left factor instead.
Special keep_bfloat16(const Value& left, const Value& right, bool is_transposed,
                      Precision precision) {
  if (left.dtype() != kBF16 || left.numel() == 0 || right.numel() < kLargeFactor)
    return std::nullopt;
  // A single row is not left to the library, and is slow against a matrix stored by rows.
  const int64_t rows = left.size(0);
  const Value tall =
      broadcast_to(left, {std::max<int64_t>(rows, is_transposed ? 1 : 2), left.size(1)});
  const Value product = general_dot(fixed(tall), right, {{1}, {is_transposed ? 1 : 0}}, precision);
  return slice_dim(fixed(product), 0, 0, rows);
}
const Quirk kCpuBfloat16Matrices(matrix_rule, PlatformKind::kCpu, keep_bfloat16);

// XLA:CPU repacks a transposed right factor an element at a time, which for a few rows takes far
// longer than the arithmetic. As the left factor, it is read as it is stored.
Special swap_factors(const Value& left, const Value& right, bool is_transposed,
                     Precision precision) {
  const int64_t rows = left.size(0);
  if (!is_float(left.dtype()) || !is_transposed || rows <= 1 || right.numel() < kLargeFactor ||
      4 * rows * (right.size(0) + right.size(1)) > right.numel()) {
    return std::nullopt;
  }
  const Value product = general_dot(right, fixed(swap_dims(left, 0, 1)), {{1}, {0}}, precision);
  return swap_dims(fixed(product), 0, 1);
}
const Quirk kCpuFewRows(matrix_rule, PlatformKind::kCpu, swap_factors);

}  // namespace

Value dot(const Value& left, const Value& right, const DotDims& dims) {
  return dot_rule(left, right, dims, matmul_precision(left.dtype()));
}

Value dot_on(PlatformKind platform, const Value& left, const Value& right, const DotDims& dims,
             Precision precision) {
  return dot_rule.on(platform, left, right, dims, precision);
}

Value matrix_by_matrix(const Value& left, const Value& right, bool is_transposed) {
  return matrix_rule(left, right, is_transposed, matmul_precision(left.dtype()));
}

Value matmul(const Value& left, const Value& right) {
  const int64_t rank = left.rank();
  return dot(left, right, {{rank - 1}, {rank - 2}, range(rank - 2), range(rank - 2)});
}

}  // namespace torch_pjrt::ops
