// Dots and convolutions.
#pragma once

#include "stablehlo/regions.h"

namespace torch_pjrt::hlo {

// How many bfloat16 passes a TPU spends on a float32 product: one, three or six.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

// The result has the batch dimensions, then the free ones of the left, then those of the right.
struct DotDims {
  Dims left_contracted;
  Dims right_contracted;
  Dims left_batch = {};
  Dims right_batch = {};
};

Value dot_general(const Value& left, const Value& right, const DotDims& dims, DType result,
                  Precision precision);

// Each list gives the positions of: the batch (for the kernel, the output feature), the feature
// (for the kernel, the input feature), and then the spatial dimensions.
struct ConvDims {
  Dims input;
  Dims kernel;
  Dims output;
  int64_t feature_groups = 1;
  int64_t batch_groups = 1;
};

// `window` covers the spatial dimensions; its sizes are taken from the kernel.
Value convolution(const Value& input, const Value& kernel, Window window, const ConvDims& dims,
                  DType result, Precision precision);

}  // namespace torch_pjrt::hlo
