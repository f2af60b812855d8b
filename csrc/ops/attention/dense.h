// Attention over a batch of equal lengths. Tensors are [batch, heads, length, features].
#pragma once

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {

// It asks nothing of the running lowering, so a padding rule may keep one.
struct Attention {
  // Positions among the operands. The last three are for the backward pass.
  enum Operand : uint8_t {
    kQuery,
    kKey,
    kValue,
    kBias,
    kScale,
    kRate,
    kGain,
    kSeed,
    kGrad,
    kOut,
    kLogSumExp
  };

  // Returns the output and the logarithm of each row's total, in the dtype that maths is done in.
  // `keys` is an int32 scalar, or undefined if all the keys are real.
  Values forward(const Values& in, const Value& keys) const;
  // Returns the gradients of the queries, keys, values and, if it is wanted, the bias.
  Values backward(const Values& in, const Value& keys) const;

  PlatformKind platform;
  Precision precision;
  bool has_bias;
  bool wants_bias_grad;
  bool is_causal;
  bool drops;
  bool in_blocks;  // So that memory is linear in the lengths.
};

}  // namespace torch_pjrt::ops
