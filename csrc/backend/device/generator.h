// A generator is a seed and an offset, both on the host, so saving and restoring it is exact.
#pragma once

#include <ATen/core/Generator.h>

#include "graph/nodes/fragment.h"

namespace torch_pjrt::backend {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

// Code written for CUDA expects offsets to be multiples of four.
constexpr uint64_t kOffsetsPerDraw = 4;

// The seed and the offset, which the generator then moves past by `offsets`.
graph::RandomKey next_key(at::Generator generator, uint64_t offsets);

}  // namespace torch_pjrt::backend
