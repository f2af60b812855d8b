#pragma once

#include <pybind11/pybind11.h>

#include "graph/nodes/call_site.h"

namespace torch_pjrt {

using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;

void bind_costs(pybind11::module_& module);
void bind_diagnostics(pybind11::module_& module);
void bind_exporting(pybind11::module_& module);
void bind_distributed(pybind11::module_& module);
void bind_graphs(pybind11::module_& module);
void bind_journal(pybind11::module_& module);
void bind_kernels(pybind11::module_& module);
void bind_lowerings(pybind11::module_& module);
void bind_patches(pybind11::module_& module);

// Whether a Python file is neither installed nor generated.
bool is_user_file(std::string_view file);
graph::CallSite user_line();
void log_in_python(const std::string& text);

}  // namespace torch_pjrt
