// Lets Python write a lowering with the builders, so that what it emits is a tape like any other.
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "backend/dispatch/registration.h"
#include "ops/core/trace.h"
#include "ops/products/dot.h"
#include "python/bindings.h"

namespace torch_pjrt {
namespace {

namespace py = pybind11;
using hlo::Term;
using hlo::Value;

using Operand = std::variant<Value, int64_t, double>;

Term term(const Operand& operand) {
  return std::visit([](const auto& held) { return Term(held); }, operand);
}

void bind_value(py::module_& module) {
  py::enum_<hlo::DType> dtypes(module, "DType");
  for (int i = 0; i <= static_cast<int>(hlo::kC128); ++i) {
    dtypes.value(str(static_cast<hlo::DType>(i)).c_str(), static_cast<hlo::DType>(i));
  }
  dtypes.def_property_readonly("bytes", hlo::byte_size)
      .def_property_readonly("is_float", [](hlo::DType dtype) { return hlo::is_float(dtype); });

  py::class_<Value> value(module, "Value");
  value.def_property_readonly("dtype", &Value::dtype)
      .def_property_readonly("dims", &Value::dims)
      .def("to", hlo::convert)
      .def("__neg__", [](const Value& x) { return -x; })
      .def("__invert__", [](const Value& x) { return ~x; })
      .def("__lshift__", [](const Value& a, const Operand& b) { return a << term(b); })
      .def("__rshift__", [](const Value& a, const Operand& b) { return a >> term(b); });
  using Operator = Value (*)(const Term&, const Term&);
  const std::initializer_list<std::pair<const char*, Operator>> operators{
      {"__add__", hlo::operator+},
      {"__sub__", hlo::operator-},
      {"__mul__", hlo::operator*},
      {"__truediv__", hlo::operator/},
      {"__mod__", hlo::operator%},
      {"__and__", hlo::operator&},
      {"__or__", hlo::operator|},
      {"__xor__", hlo::operator^},
      {"__lt__", hlo::operator<},
      {"__le__", hlo::operator<=},
      {"__gt__", hlo::operator>},
      {"__ge__", hlo::operator>=},
      {"eq", hlo::eq},
      {"ne", hlo::ne},
      {"maximum", hlo::maximum},
      {"minimum", hlo::minimum}};
  for (const auto& [name, function] : operators) {
    value.def(name, [f = function](const Value& a, const Operand& b) { return f(a, term(b)); });
  }
}

void bind_builders(py::module_& module) {
  module.def("constant", hlo::integer_constant).def("constant", hlo::real_constant);
  module.def("table", py::overload_cast<const hlo::Dims&, hlo::DType>(hlo::table));
  module.def("table", py::overload_cast<const std::vector<double>&, hlo::DType>(hlo::table));
  module.def("iota", py::overload_cast<hlo::DType, const hlo::Dims&, int64_t>(hlo::iota));
  module.def("lowest", hlo::lowest).def("highest", hlo::highest).def("erf", hlo::erf);
  module.def("unary", hlo::unary).def("bitcast", hlo::bitcast);
  module.def("binary", [](std::string_view op, const Value& a, const Value& b) {
    return hlo::binary(op, a, b);
  });
  module.def("select", [](const Value& condition, const Operand& a, const Operand& b) {
    return select(condition, term(a), term(b));
  });
  module.def("reshape", [](const Value& x, const hlo::Dims& dims) { return reshape(x, dims); });
  module.def("transpose", hlo::transpose).def("broadcast_to", hlo::broadcast_to);
  module.def("slice", hlo::slice_dim).def("concatenate", hlo::concatenate);
  module.def("reverse", hlo::reverse).def("dynamic_slice", hlo::dynamic_slice_dim);
  module.def("dynamic_update", hlo::dynamic_update_dim);
  module.def("gather", hlo::gather).def("scatter", hlo::scatter);
  module.def("take_along", hlo::take_along).def("matmul", ops::matmul);
  module.def("reduce",
             py::overload_cast<const Value&, const Value&, const hlo::Dims&, const hlo::Combine&>(
                 hlo::reduce));
  module.def("if_else", hlo::if_else).def("for_loop", hlo::for_loop);
  module.def("while_loop", [](const hlo::Values& state, const hlo::Condition& condition,
                              const hlo::Body& body, double expected_trips) {
    return while_loop(state, condition, body, {expected_trips});
  });
}

void bind_call(py::module_& module) {
  py::class_<ops::Arg>(module, "Arg")
      .def("value", &ops::Arg::value)
      .def("to", &ops::Arg::as)
      .def("integer", &ops::Arg::integer)
      .def("integers", &ops::Arg::integers)
      .def("string", &ops::Arg::string)
      .def("dtype", &ops::Arg::dtype)
      .def("example", [](const ops::Arg& arg) { return ops::traced_numbers()[arg.index].integer; });
  py::class_<ops::Call>(module, "Call")
      .def_readonly("args", &ops::Call::args)
      .def("write", &ops::Call::write);
  module.def("require",
             [](const Value& ok, bool is_index, std::string message, const Value& bad_value) {
               const ErrorKind kind = is_index ? ErrorKind::kIndex : ErrorKind::kRuntime;
               ops::require(ok, kind, std::move(message), bad_value);
             });
  // The function is never released: an op may outlive the interpreter.
  module.def("register_lowering",
             [](const std::string& name, const std::string& overload, py::function lowering) {
               backend::register_lowering({name, overload},
                                          [callable = lowering.release()](const ops::Call& call) {
                                            const py::gil_scoped_acquire gil;
                                            return ops::Results(callable(call).cast<hlo::Values>());
                                          });
             });
}

}  // namespace

void bind_lowerings(py::module_& module) {
  py::module_ builders = module.def_submodule("hlo");
  bind_value(builders);
  bind_builders(builders);
  bind_call(builders);
}

}  // namespace torch_pjrt
