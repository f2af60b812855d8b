// Updates of part of an array. They cost what they write, if the array's buffer can be donated.
#pragma once

#include "stablehlo/ir/value.h"

namespace torch_pjrt::ops {

// Whether a pass over the array would take far longer than writing this many of its elements.
bool is_small_part(int64_t elements, const hlo::Value& array);

// `dynamic_update_slice` and a `scatter` that replaces. The update may have been computed from the
// array that it goes into.
hlo::Value update_slice(const hlo::Value& array, const hlo::Value& update,
                        const hlo::Values& starts);
hlo::Value update_at(const hlo::Value& array, const hlo::Dims& dims, const hlo::Values& indices,
                     const hlo::Value& updates);

// Slices along the first dimension, from a large array that is updated in place.
hlo::Value take_slices(const hlo::Value& array, const hlo::Value& indices);

}  // namespace torch_pjrt::ops
