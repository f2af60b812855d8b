// Convolutions as patches and a dot, for the platforms and shapes where that is the better form.
#pragma once

#include "ops/windows.h"

namespace torch_pjrt::ops {

// Tensors are [batch, channels, spatial...], and weights [outputs, channels / groups, taps...].
struct Convolution {
  Dims image() const { return last_sizes(input, std::ssize(window.sizes)); }

  Window window;
  int64_t groups;
  Dims input;
};

}  // namespace torch_pjrt::ops
