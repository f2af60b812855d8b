// Collectives of host memory, for ranks that no plugin spans.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/group.h"

namespace torch_pjrt::distributed {

// A CPU tensor that borrows the memory.
at::Tensor bytes_at(void* data, int64_t count);

// See Group::run_on_host.
void run_over_gloo(c10d::Backend& gloo, const runtime::GroupCall& call, std::byte* operands,
                   const runtime::Group::Deliver& deliver);

}  // namespace torch_pjrt::distributed
