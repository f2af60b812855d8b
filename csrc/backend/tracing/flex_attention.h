// Records flex attention as one op, with the user's functions traced on one block of scores.
#pragma once

#include "backend/tracing/control_flow.h"

namespace torch_pjrt::backend {

// `ops::FlexAttention` describes the inputs, the bodies and the results. The backward pass has a
// second body, and `read` are the tensors whose gradients it gives.
Tensors record_flex_attention(const Tensors& inputs, int64_t query_block, int64_t key_block,
                              double scale, const std::vector<BodyFunction>& bodies,
                              const Tensors& read);

}  // namespace torch_pjrt::backend
