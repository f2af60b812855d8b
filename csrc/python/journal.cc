// What `check` and `plan` need: the journal, the TPU compiler's answers, and placeholder weights.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <set>

#include "backend/aten/placeholder_weights.h"
#include "backend/device/context.h"
#include "python/bindings.h"

namespace torch_pjrt {
namespace {

namespace py = pybind11;
using graph::Journal;

// An op's two lines, its name, the types of its inputs and results, the bytes of its results, and
// a hash of its code.
auto ops_of(const Journal::Use& use) {
  using Names = std::vector<std::string>;
  std::vector<std::tuple<std::string, std::string, std::string, Names, Names, int64_t, uint64_t>>
      ops;
  for (size_t i = 0; i < use.source.sites.size(); ++i) {
    const graph::Fragment& fragment = *use.source.fragments[i];
    Names inputs, results;
    int64_t written = 0;
    for (const hlo::Type& type : fragment.inputs) inputs.push_back(str(type));
    for (const hlo::Type& type : fragment.results) {
      results.push_back(str(type));
      written += type.bytes();
    }
    const graph::CallSite site = use.source.sites[i];
    ops.emplace_back(graph::site_name(site), graph::library_line(site), fragment.op, inputs,
                     results, written, fragment.id);
  }
  return ops;
}

// What is special about a step, beyond its name and dtypes.
std::string trait_of(const hlo::Step& step) {
  namespace attr = hlo::attr;
  const auto dilates = [](int64_t factor) { return factor > 1; };
  if (const auto* reduce = step.find<attr::ReduceWindow>()) {
    return std::ranges::any_of(reduce->window.dilations, dilates) ? "dilated" : "";
  }
  const auto* loop = step.find<attr::Loop>();
  const bool stops_early = loop != nullptr && loop->trips.bound &&
                           static_cast<double>(*loop->trips.bound) > 1.25 * loop->trips.expected;
  return stops_early ? "stops early" : "";
}

// The distinct steps of one op as a platform gets it, each as a name, its dtypes and a trait; the
// text of the kernels that it calls; and why the platform would leave it to the CPU, if it would.
auto steps_of(const Journal::Use& use, size_t op, const std::string& platform) {
  const graph::Fragment& fragment = *use.source.fragments.at(op);
  std::set<std::tuple<std::string, std::set<std::string>, std::string>> steps;
  std::string called;
  const runtime::PlatformKind kind = runtime::platform_kind_named(platform);
  for_each_step(fragment.code_for(kind).tape, [&](const hlo::Step& step) {
    std::set<std::string> dtypes;
    for (const hlo::Value& x : concat(step.operands, step.results)) dtypes.insert(str(x.dtype()));
    steps.emplace(step.op, std::move(dtypes), trait_of(step));
    if (const auto* call = step.find<hlo::attr::Call>())
      called += fragment.definitions.at(call->callee);
  });
  const auto reason = fragment.fallback_reasons.find(kind);
  return std::tuple(std::vector(steps.begin(), steps.end()), called,
                    reason == fragment.fallback_reasons.end() ? "" : reason->second);
}

std::optional<std::string> refusal_of(const Journal::Use& use) {
  try {
    backend::context().compiler.check_targets(use.source);
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

std::vector<Journal::Entry> take_journal(c10::DeviceIndex device, bool flushes) {
  backend::Queue& queue = backend::queue_of(device);
  const std::scoped_lock lock(queue.mutex);
  if (flushes) queue.recorder.flush();
  return queue.journal ? queue.journal->take() : std::vector<Journal::Entry>();
}

void bind_entries(py::module_& module) {
  using Use = Journal::Use;
  using Entry = Journal::Entry;
  py::class_<Use, std::shared_ptr<Use>>(module, "Program")
      .def_readonly("id", &Use::id)
      .def("text", [](const Use& use) { return use.source.text(runtime::TextVariant::kTarget); })
      .def("devices", [](const Use& use) { return use.source.devices(); })
      .def("ops", ops_of)
      .def("steps", steps_of)
      .def("refusal", refusal_of, Unlocked());
  py::class_<Entry>(module, "Entry")
      .def_property_readonly("kind",
                             [](const Entry& entry) {
                               constexpr std::array kNames{"launch",   "read", "placeholder",
                                                           "fallback", "send", "receive",
                                                           "copy"};
                               return kNames.at(entry.kind);
                             })
      .def_property_readonly("site",
                             [](const Entry& entry) { return graph::site_name(entry.site); })
      .def_property_readonly("library_line",
                             [](const Entry& entry) { return graph::library_line(entry.site); })
      .def_readonly("peer", &Entry::peer)
      .def_readonly("bytes", &Entry::bytes)
      .def_readonly("op_number", &Entry::op_number)
      .def_readonly("time", &Entry::time)
      .def_readonly("what", &Entry::what)
      .def_readonly("program", &Entry::use)
      .def_readonly("live_bytes", &Entry::live_bytes)
      .def_readonly("flush_number", &Entry::flush_number);
}

}  // namespace

void bind_journal(py::module_& module) {
  bind_entries(module);
  module.def("take_journal", take_journal, Unlocked());
  module.def("journal_time", Journal::now);
  module.def("call_untimed", [](const py::function& work) {
    const Journal::Pause pause;
    return work();
  });
  module.def(
      "op_number",
      [] {
        backend::Queue& queue = backend::queue_of(-1);
        const std::scoped_lock lock(queue.mutex);
        return queue.recorder.op_number();
      },
      Unlocked());
  module.def("is_user_file", is_user_file);
  module.def("user_line", [] { return graph::site_name(user_line()); });
  module.def("target_figures", [](const std::string& text, const std::vector<int>& devices,
                                  const std::string& folder) {
    std::string figures;
    {
      const py::gil_scoped_release unlocked;
      figures = backend::context().compiler.target_figures(text, devices, folder);
    }
    return py::bytes(figures);
  });
  module.def("make_placeholder", [](py::handle tensor, int64_t small_bytes) {
    backend::make_placeholder(THPVariable_Unpack(tensor.ptr()), small_bytes);
  });
}

}  // namespace torch_pjrt
