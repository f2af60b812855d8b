// The padded forms of the ops that move elements.
#pragma once

#include "stablehlo/padding.h"

namespace torch_pjrt::hlo {

Values padded_broadcast(Replay& r);
Values padded_concatenate(Replay& r);
Values padded_dynamic_slice(Replay& r);
Values padded_dynamic_update(Replay& r);
Values padded_pad(Replay& r);
Values padded_reshape(Replay& r);
Values padded_reverse(Replay& r);
Values padded_slice(Replay& r);

}  // namespace torch_pjrt::hlo
