// Dots and convolutions.
#pragma once

#include "stablehlo/ir/function.h"

namespace torch_pjrt::hlo {

Value dot_general(const Value& left, const Value& right, const DotDims& dims, DType result,
                  Precision precision);

// `sizes` is int32, with the rows of each group. What the rows after the last group give, or add to
// a sum, is not defined. Only a TPU's compiler takes it.
Value ragged_dot(const Value& left, const Value& right, const Value& sizes,
                 const attr::RaggedDot& form, DType result);

// `window` covers the spatial dimensions; its sizes are taken from the kernel.
Value convolution(const Value& input, const Value& kernel, Window window, const ConvDims& dims,
                  DType result, Precision precision);

}  // namespace torch_pjrt::hlo
