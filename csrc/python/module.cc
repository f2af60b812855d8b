// torch_pjrt._base._C: what `torch.accelerator` does not already reach.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <unistd.h>

#include "backend/aten/attention_choice.h"
#include "backend/aten/nested.h"
#include "backend/device/context.h"
#include "backend/device/errors.h"
#include "backend/device/generator.h"
#include "backend/dispatch/fallback.h"
#include "backend/dispatch/registration.h"
#include "python/bindings.h"
#include "runtime/counters.h"
#include "runtime/switches.h"
#include "runtime/waiting.h"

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

int count_transforms() {
  const py::gil_scoped_acquire gil;
  const py::object functorch = py::module_::import("torch._C._functorch");
  return functorch.attr("get_dynamic_layer_stack_depth")().cast<int>();
}

std::atomic<bool> was_interrupted;

// Python runs signal handlers on its main thread alone.
void raise_if_interrupted() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  was_interrupted = true;
  python_error error;
  error.persist();
  throw std::move(error);
}

void run_without_lock(const std::function<void()>& step) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  step();
}

// After Ctrl-C, the exit does not wait for the work that the user gave up on.
std::vector<std::string> shut_down(bool is_interrupted) {
  if (!backend::is_open()) return {};
  const auto is_idle = [](backend::Queue& queue) { return queue.device.is_idle(); };
  if ((is_interrupted || was_interrupted) &&
      !std::ranges::all_of(backend::context().queues, is_idle)) {
    backend::abandon_work();
    return {};
  }
  try {
    return backend::shut_down();
  } catch (const python_error&) {
    backend::abandon_work();
    throw;
  }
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
          {"forced_copies", c.forced_copies},
          {"collectives", c.collectives},
          {"fused_collectives", c.fused_collectives},
          {"agreements", c.agreements},
          {"target_compiles", c.target_compiles},
          {"target_cache_loads", c.target_cache_loads}};
}

void bind_settings(py::module_& module) {
  using runtime::Settings;
  py::class_<runtime::Target>(module, "Target")
      .def(py::init<std::string, std::string, std::vector<int64_t>>());
  module.def(
      "set_switches",
      [](bool excess, bool narrows, bool host) { runtime::switches = {excess, narrows, host}; },
      py::kw_only(), py::arg("allows_excess_precision"), py::arg("narrows_int64"),
      py::arg("subgroups_use_host"));
  py::class_<Settings>(module, "Settings")
      .def(py::init())
      .def_readwrite("platform", &Settings::platform)
      .def_readwrite("plugin_path", &Settings::plugin_path)
      .def_readwrite("slice_number", &Settings::slice_number)
      .def_readwrite("slice_size", &Settings::slice_size)
      .def_readwrite("has_one_chip", &Settings::has_one_chip)
      .def("add_client_option",
           [](Settings& settings, std::string name, decltype(pjrt::Option::value) value) {
             std::erase_if(settings.client_options, [&](auto& old) { return old.name == name; });
             settings.client_options.push_back({std::move(name), std::move(value)});
           })
      .def_readwrite("cache_folder", &Settings::cache_folder)
      .def_readwrite("cache_bytes", &Settings::cache_bytes)
      .def_readwrite("cache_is_shared", &Settings::cache_is_shared)
      .def_readwrite("max_programs", &Settings::max_programs)
      .def_readwrite("compiler_settings", &Settings::compiler_settings)
      .def("lower_for",
           [](Settings& settings, const std::string& platform) {
             settings.target_kinds.push_back(runtime::platform_kind_named(platform));
           })
      .def_readwrite("targets", &Settings::targets)
      .def_readwrite("libtpu_path", &Settings::libtpu_path)
      .def_readwrite("target_compiler_path", &Settings::target_compiler_path)
      .def_readwrite("dry_run", &Settings::dry_run)
      .def_readwrite("small_bytes", &Settings::small_bytes)
      .def_readwrite("journal", &Settings::journal)
      .def_readwrite("slice_name", &Settings::slice_name)
      .def_readwrite("padding", &Settings::padding)
      .def_readwrite("launch_blocking", &Settings::launch_blocking)
      .def_readwrite("fallback_is_error", &Settings::fallback_is_error);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  backend::python_hooks = {open_from_python, user_line, log_in_python, run_without_lock};
  runtime::check_interrupt = raise_if_interrupted;
  backend::count_transforms = count_transforms;
  backend::register_lowerings();
  backend::register_nested_ops();
  bind_settings(module);
  bind_distributed(module);
  bind_diagnostics(module);
  bind_exporting(module);
  bind_graphs(module);
  bind_kernels(module);
  bind_lowerings(module);
  bind_journal(module);
  bind_costs(module);
  bind_patches(module);

  module.def("set_devices", backend::set_devices);
  module.def("device_count", [] { return int{backend::device_count()}; });
  module.def("current_device", [] { return int{backend::current_device()}; });
  module.def("open", backend::open, Unlocked());
  module.def("is_in_bad_fork", backend::is_in_bad_fork);
  module.def("shut_down", shut_down, py::arg("is_interrupted") = false, Unlocked());
  module.def("device_kind",
             [](int8_t device) { return backend::queue_of(device).device.info().kind; });
  module.def("default_generator", [](int8_t device) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(backend::default_generator(device)));
  });
  module.def("get_sync_debug_mode",
             [] { return static_cast<int>(backend::sync_debug_mode.load()); });
  module.def("set_sync_debug_mode",
             [](uint8_t mode) { backend::sync_debug_mode = backend::SyncDebugMode{mode}; });
  module.def("counters", counters, Unlocked());
  module.def("fallback_counts", backend::fallback_counts);
  module.def("lowered_counts", ops::lowered_counts);
  module.def("repeated_rows", ops::repeated_rows);
}

}  // namespace torch_pjrt
