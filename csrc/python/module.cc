// torch_pjrt._C: what `torch.accelerator` does not already reach.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>

#include "backend/context.h"
#include "backend/errors.h"
#include "backend/fallback.h"
#include "backend/generator.h"
#include "backend/registration.h"
#include "python/bindings.h"
#include "runtime/counters.h"

namespace torch_pjrt {
namespace {

namespace py = pybind11;

void open_from_python() {
  const py::gil_scoped_acquire gil;
  try {
    py::module_::import("torch.tpu").attr("_lazy_init")();
  } catch (const py::error_already_set& error) {
    fail(py::str(error.value()).cast<std::string>());
  }
}

// The innermost line outside installed packages, or failing that the innermost of all.
graph::CallSite user_line() {
  if (Py_IsInitialized() == 0) return graph::kUnknownSite;
  const py::gil_scoped_acquire gil;
  std::string line;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
    const char* name = PyUnicode_AsUTF8(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
    if (name == nullptr) PyErr_Clear();
    const std::string_view file = name != nullptr ? name : "?";
    const bool is_users = file.find("-packages/") == std::string_view::npos &&
                          file.find("/torch_pjrt/") == std::string_view::npos &&
                          !file.starts_with("<eval_with_key>");
    if (is_users || line.empty()) {
      line = std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(raw));
    }
    if (is_users) break;
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return line.empty() ? graph::kUnknownSite : graph::intern_site(line);
}

std::map<std::string, int64_t> counters() {
  if (backend::is_open()) {
    for (backend::Queue& queue : backend::context().queues) {
      // Another thread's rank may be waiting for this one.
      if (!queue.device.has_peers() || &queue == &backend::queue_of(-1)) queue.device.drain();
    }
  }
  const runtime::Counters& c = runtime::counters;
  return {{"compiles", c.compiles},
          {"compiled_ops", c.compiled_ops},
          {"cache_loads", c.cache_loads},
          {"launches", c.launches},
          {"host_reads", c.host_reads},
          {"fallbacks", c.fallbacks},
          {"collectives", c.collectives},
          {"fused_collectives", c.fused_collectives},
          {"target_compiles", c.target_compiles},
          {"target_cache_loads", c.target_cache_loads}};
}

// Each launch's text for the TPU, the devices that it spans, and the bytes alive while it runs.
auto take_dry_launches() {
  backend::Queue& queue = backend::queue_of(-1);
  const std::scoped_lock lock(queue.mutex);
  queue.recorder.flush();
  std::vector<std::tuple<std::string, std::vector<int>, int64_t>> launches;
  for (const auto& [source, live_bytes] : queue.dry_run.take_launches()) {
    launches.emplace_back(source->text(runtime::Flavor::kTarget), source->devices(), live_bytes);
  }
  return launches;
}

void bind_settings(py::module_& module) {
  using runtime::Settings;
  py::class_<runtime::Target>(module, "Target")
      .def(py::init<std::string, std::string, std::vector<int64_t>>());
  py::class_<Settings>(module, "Settings")
      .def(py::init())
      .def_readwrite("platform", &Settings::platform)
      .def_readwrite("plugin_path", &Settings::plugin_path)
      .def_readwrite("slice_size", &Settings::slice_size)
      .def_readwrite("has_one_chip", &Settings::has_one_chip)
      .def("add_client_option",
           [](Settings& settings, std::string name, decltype(pjrt::Option::value) value) {
             settings.client_options.push_back({std::move(name), std::move(value)});
           })
      .def_readwrite("cache_folder", &Settings::cache_folder)
      .def_readwrite("cache_bytes", &Settings::cache_bytes)
      .def_readwrite("targets", &Settings::targets)
      .def_readwrite("libtpu_path", &Settings::libtpu_path)
      .def_readwrite("target_compiler_path", &Settings::target_compiler_path)
      .def_readwrite("dry_run", &Settings::dry_run)
      .def_readwrite("padding", &Settings::padding)
      .def_readwrite("launch_blocking", &Settings::launch_blocking)
      .def_readwrite("fallback_is_error", &Settings::fallback_is_error);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  backend::python_hooks = {open_from_python, user_line};
  backend::register_lowerings();
  bind_settings(module);
  bind_distributed(module);
  bind_graphs(module);
  bind_kernels(module);

  module.def("set_devices", backend::set_devices);
  module.def("device_count", [] { return int{backend::device_count()}; });
  module.def("current_device", [] { return int{backend::current_device()}; });
  module.def("open", backend::open, Unlocked());
  module.def("is_in_bad_fork", backend::is_in_bad_fork);
  module.def("shut_down", backend::shut_down, Unlocked());
  module.def("device_kind",
             [](int8_t device) { return backend::queue_of(device).device.info().kind; });
  module.def("default_generator", [](int8_t device) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(backend::default_generator(device)));
  });
  module.def("counters", counters, Unlocked());
  module.def("take_dry_launches", take_dry_launches, Unlocked());
  module.def("target_figures", [](const std::string& text, const std::vector<int>& devices) {
    std::string figures;
    {
      const py::gil_scoped_release unlocked;
      figures = backend::context().compiler.target_figures(text, devices);
    }
    return py::bytes(figures);
  });
  module.def("fallback_counts", backend::fallback_counts);
  module.def("lowered_counts", ops::lowered_counts);
  module.def("repeated_rows", ops::repeated_rows);
}

}  // namespace torch_pjrt
