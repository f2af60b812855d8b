// One run of a lowering: notes what it reads, what it asks and what it writes.
#pragma once

#include "ops/core/signature.h"

namespace torch_pjrt::ops {

struct Traced {
  std::vector<Signatures::Step> steps;
  LoweredPtr lowered;
};

Traced trace(const Environment& environment, const Lowering& lowering, const Call& call,
             Numbers numbers, std::span<const int64_t> reads);

// For Arg and Scalar, about the run in progress on this thread.
Value traced_input(const Arg& tensor);
Value traced_operand(DType dtype, Formula formula);
uint64_t ask(Signatures::Question question);
Numbers traced_numbers();
// Says that the first result of this size is the first such input with a small part changed. The
// lowering may see the array in another shape, or as its bits.
void note_partial_update(int64_t bytes);

}  // namespace torch_pjrt::ops
