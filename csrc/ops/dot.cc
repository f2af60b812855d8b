#include "ops/dot.h"

namespace torch_pjrt::ops {
namespace {

Value general_dot(const Value& left, const Value& right, const DotDims& dims) {
  return dot_general(left, right, dims, op_math(left.dtype()), matmul_precision(left.dtype()));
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

Rule<Value(const Value&, const Value&, const DotDims&)> dot_rule(general_dot);

// The TPU compiler refuses a dot of 64-bit integers.
const Quirk kTpuInt64Dot(dot_rule, Family::kTpu,
                         [](const Value& left, const Value& right, const DotDims& dims) {
                           const bool wide = left.dtype() == kI64 || left.dtype() == kU64;
                           return wide ? std::optional(multiply_and_sum(left, right, dims))
                                       : std::nullopt;
                         });

// Neuron's compiler refuses a dot of integers, or rounds it through float32.
const Quirk kNeuronIntegerDot(dot_rule, Family::kNeuron,
                              [](const Value& left, const Value& right, const DotDims& dims) {
                                return is_inexact(left.dtype())
                                           ? std::nullopt
                                           : std::optional(multiply_and_sum(left, right, dims));
                              });

}  // namespace

Value dot(const Value& left, const Value& right, const DotDims& dims) {
  return dot_rule(left, right, dims);
}

Value matmul(const Value& left, const Value& right) {
  const int64_t rank = left.rank();
  return dot(left, right, {{rank - 1}, {rank - 2}, range(rank - 2), range(rank - 2)});
}

}  // namespace torch_pjrt::ops
