// Lets Python supply StableHLO.
#include <pybind11/complex.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "backend/device/errors.h"
#include "backend/dispatch/fallback.h"
#include "backend/dispatch/registration.h"
#include "ops/core/external.h"
#include "python/bindings.h"

namespace torch_pjrt {
namespace {

namespace py = pybind11;

hlo::DType dtype_named(const std::string& name) {
  for (int i = 0; i <= static_cast<int>(hlo::kC128); ++i) {
    if (str(static_cast<hlo::DType>(i)) == name) return static_cast<hlo::DType>(i);
  }
  fail_as(ErrorKind::kType, "a kernel cannot use the dtype ", name);
}

py::list to_python(const std::vector<ops::Specification>& specifications) {
  const auto convert = []<class T>(const T& value) -> py::object {
    if constexpr (std::is_same_v<T, std::vector<ops::Specification>>) {
      return to_python(value);
    } else if constexpr (std::is_same_v<T, hlo::DType>) {
      return py::module_::import("torch").attr(str(value).c_str());
    } else {
      return py::cast(value);
    }
  };
  py::list list;
  for (const ops::Specification& each : specifications)
    list.append(std::visit(convert, each.value));
  return list;
}

// The function is never released: a kernel may outlive the interpreter.
ops::Provider provider_from(py::function function) {
  return [callable = function.release()](runtime::PlatformKind platform_kind,
                                         const std::vector<ops::Specification>& arguments) {
    const py::gil_scoped_acquire gil;
    return callable(platform_kind == runtime::PlatformKind::kTpu, to_python(arguments))
        .cast<std::optional<ops::Module>>();
  };
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::class_<hlo::Type>(module, "Type")
      .def(py::init([](const std::string& dtype, hlo::Dims dims) {
        return hlo::Type{dtype_named(dtype), std::move(dims)};
      }))
      .def_property_readonly("dtype", [](const hlo::Type& type) { return str(type.dtype); })
      .def_readonly("dims", &hlo::Type::dims)
      .def("__str__", &hlo::Type::text);
  py::class_<ops::Module>(module, "Module")
      .def(py::init<std::string, std::string, std::vector<hlo::Type>>())
      .def("add_check",
           [](ops::Module& given, const std::string& kind, std::string message) {
             const size_t found = std::ranges::find(kErrorNames, kind) - kErrorNames.begin();
             given.checks.emplace_back(static_cast<ErrorKind>(found % kErrorNames.size()),
                                       std::move(message));
           })
      .def_readonly("results", &ops::Module::results);
  module.def("register_kernel", [](const std::string& name, py::function provider) {
    backend::register_kernel(name, provider_from(std::move(provider)));
  });
  module.def("register_lowerings_in", backend::register_lowerings_in);
  module.def("borrow_kernel",
             [](const std::string& name, const std::string& from, const std::string& to) {
               backend::borrow_kernel(name, c10::parseDispatchKey(from), c10::parseDispatchKey(to));
             });
  module.def("note_fallback",
             torch::wrap_pybind_function([](const std::string& op, const std::string& why) {
               backend::guarded([&] { backend::note_fallback(op, why); });
             }));
  module.def("set_kernel_provider", [](const std::string& name, py::function provider) {
    ops::kernel_provider(name) = provider_from(std::move(provider));
  });
}

}  // namespace torch_pjrt
