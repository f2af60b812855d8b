// Runs the graphs that torch.compile hands over, and the bodies of control flow.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/device/errors.h"
#include "backend/tracing/capture.h"
#include "backend/tracing/control_flow.h"
#include "backend/tracing/flex_attention.h"
#include "backend/tracing/stride_probe.h"
#include "base/lru_cache.h"
#include "python/bindings.h"

namespace torch_pjrt {
namespace {

namespace py = pybind11;

constexpr size_t kMaxCaptures = 64;

struct Sample {
  graph::Fragments programs;
};

void declare_bucket(c10::DeviceIndex device, const std::vector<Sample>& samples) {
  std::vector<graph::Fragments> programs;
  std::ranges::transform(samples, std::back_inserter(programs), &Sample::programs);
  backend::Queue& queue = backend::queue_of(device);
  const std::scoped_lock lock(queue.mutex);
  queue.recorder.declare_bucket(programs);
}

void use_exact_sizes(c10::DeviceIndex device) {
  backend::Queue& queue = backend::queue_of(device);
  const std::scoped_lock lock(queue.mutex);
  queue.recorder.use_exact_sizes();
}

// Its methods run under Python's lock, which is what guards `captures_`.
class Graph {
 public:
  Graph(py::function interpret, backend::GraphTraits traits, bool is_repeatable)
      : interpret_(std::move(interpret)), traits_(traits), is_repeatable_(is_repeatable) {}

  py::list call(const py::list& arguments) {
    // Whatever records this graph's ops also chooses how they are cut.
    if (backend::Recording::Observer::is_active()) return interpret_(*arguments);
    backend::Tensors tensors;
    const std::optional<Key> key = key_of(arguments, tensors);
    if (!key) return interpret(arguments, {}).first;
    if (const Known* found = captures_.find(*key)) return replay(Known(*found), tensors);
    auto [results, capture] = interpret(arguments, std::move(tensors));
    if (!capture) return results;
    py::list others;
    for (const py::handle result : results) {
      others.append(THPVariable_Check(result.ptr()) ? py::ellipsis() : result);
    }
    captures_.insert(*key, kMaxCaptures) = {std::move(capture), std::move(others)};
    return results;
  }

  // What a call would record, and its results, which have no values since nothing runs.
  std::pair<Sample, py::list> sample(const py::list& arguments) const {
    backend::Tensors tensors;
    check_as(ErrorKind::kNotImplemented, key_of(arguments, tensors).has_value(),
             "the graph cannot be replayed");
    backend::DryRun dry(tensors[0].device().index(), "a graph with declared sizes");
    const auto [results, capture] = interpret(arguments, std::move(tensors), &dry);
    dry.leave_layouts();
    return {{capture ? capture->replay.fragments() : graph::Fragments()}, results};
  }

 private:
  using CapturePtr = std::shared_ptr<const backend::Capture>;
  struct Known {
    CapturePtr capture;
    py::list results = py::list();  // An ellipsis stands for each tensor.
  };

  std::optional<Key> key_of(const py::list& arguments, backend::Tensors& tensors) const {
    if (!is_repeatable_) return std::nullopt;
    Key sizes;
    for (const py::handle argument : arguments) {
      if (THPVariable_Check(argument.ptr())) {
        tensors.push_back(THPVariable_Unpack(argument.ptr()));
      } else if (PyLong_Check(argument.ptr())) {
        sizes.push_back(argument.cast<int64_t>());
      } else if (!argument.is_none()) {
        return std::nullopt;
      }
    }
    const py::gil_scoped_release unlocked;
    std::optional<Key> key = backend::Capture::key_of(tensors);
    if (key) key->insert(key->end(), sizes.begin(), sizes.end());
    return key;
  }

  std::pair<py::list, CapturePtr> interpret(const py::list& arguments, backend::Tensors inputs,
                                            backend::DryRun* dry = nullptr) const {
    backend::GraphRun run(traits_, std::move(inputs));
    const py::list results = interpret_(*arguments);
    backend::Tensors tensors;
    for (const py::handle result : results) {
      if (THPVariable_Check(result.ptr())) tensors.push_back(THPVariable_Unpack(result.ptr()));
    }
    // A temporary that a storage still held would count as a result.
    if (dry != nullptr) dry->live_storages();
    return {results, run.finish(tensors)};
  }

  static py::list replay(const Known& known, const backend::Tensors& inputs) {
    backend::Tensors tensors;
    {
      const py::gil_scoped_release unlocked;
      tensors = known.capture->run(inputs);
    }
    py::list results;
    auto next = tensors.begin();
    for (const py::handle result : known.results) {
      results.append(result.ptr() == Py_Ellipsis
                         ? py::reinterpret_steal<py::object>(THPVariable_Wrap(*next++))
                         : py::reinterpret_borrow<py::object>(result));
    }
    return results;
  }

  py::function interpret_;
  backend::GraphTraits traits_;
  bool is_repeatable_;
  LruCache<Known> captures_;
};

template <class... Arguments>
auto translating_errors(backend::Tensors (*function)(Arguments...)) {
  return torch::wrap_pybind_function([function](Arguments... arguments) -> backend::Tensors {
    return backend::guarded([&] { return function(arguments...); });
  });
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<backend::GraphTraits>(module, "GraphTraits")
      .def(py::init<bool, bool, bool, bool>(), py::kw_only(), py::arg("is_optimizer"),
           py::arg("is_inference"), py::arg("wants_one_launch"), py::arg("has_declared_sizes"));
  py::class_<Graph>(module, "Graph")
      .def(py::init<py::function, backend::GraphTraits, bool>())
      .def("__call__",
           [](Graph& graph, const py::list& arguments) {
             return backend::guarded([&] { return graph.call(arguments); });
           })
      .def("sample", [](const Graph& graph, const py::list& arguments) {
        return backend::guarded([&] { return graph.sample(arguments); });
      });
  py::class_<Sample>(module, "Sample").def_property_readonly("skeleton", [](const Sample& sample) {
    return graph::skeleton_of(graph::leaves_of(sample.programs));
  });
  module.def("declare_bucket", declare_bucket, Unlocked());
  module.def("use_exact_sizes", use_exact_sizes, Unlocked());
  module.def("bucket_of", [](int64_t size) { return graph::bucket_of(size); });
  module.def("is_capturing", [] { return backend::is_thread_capturing; });
  module.def("record_cond", translating_errors(backend::record_cond));
  module.def("record_while_loop", translating_errors(backend::record_while_loop));
  module.def("record_scan", translating_errors(backend::record_scan));
  module.def("record_flex_attention", translating_errors(backend::record_flex_attention));
  module.def("probe_strides", [](const py::function& run) {
    return backend::guarded([&] {
      const backend::StrideProbe probe;
      return run();
    });
  });
}

}  // namespace torch_pjrt
