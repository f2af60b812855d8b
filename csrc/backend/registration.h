#pragma once

namespace torch_pjrt::backend {

// Call once, after static initialisation has filled the tables of lowerings.
void register_lowerings();

}  // namespace torch_pjrt::backend
