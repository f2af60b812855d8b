#pragma once

#include <pybind11/pybind11.h>

namespace torch_pjrt {

void bind_distributed(pybind11::module_& module);
void bind_graphs(pybind11::module_& module);
void bind_kernels(pybind11::module_& module);

}  // namespace torch_pjrt
