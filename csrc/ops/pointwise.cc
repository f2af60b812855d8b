#include "ops/pointwise.h"

namespace torch_pjrt::ops {

Result pointwise(const Call& c, Takes takes, int arity,
                 const std::function<Value(const Values&)>& body) {
  ArgRefs inputs;
  for (int i = 0; i < arity; ++i) inputs.emplace_back(c[i]);
  DType dtype = result_type(inputs);
  if ((takes & kPromotesToFloat) != 0) dtype = to_inexact(dtype);
  const Takes needed = is_complex(dtype) ? kTakesComplex
                       : is_float(dtype) ? kTakesFloats
                       : dtype == kBool  ? kTakesBool
                                         : kTakesIntegers;
  expect_dtype((takes & needed) != 0, dtype);

  Values values;
  Dims dims;
  for (const Arg& input : inputs) {
    values.push_back(math(input, dtype));
    dims = broadcast_dims(dims, input.dims());
  }
  Value result = broadcast_to(body(values), dims);
  if (result.dtype() == op_math(dtype)) result = convert(result, dtype);
  return elementwise_result(result, inputs);
}

}  // namespace torch_pjrt::ops
