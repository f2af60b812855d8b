// The process group, and c10d's store as the plugin's.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <thread>

#include "distributed/dry_messages.h"
#include "distributed/process_group.h"
#include "python/bindings.h"

namespace torch_pjrt {
namespace {

namespace py = pybind11;
using std::chrono::milliseconds;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

class JobStore final : public pjrt::KeyValues {
 public:
  explicit JobStore(StorePtr store) : store_(std::move(store)) {}

  // The store's own wait would keep out the plugin's other threads.
  std::string get(const std::string& key, milliseconds timeout) override {
    const auto start = std::chrono::steady_clock::now();
    while (true) {
      if (std::optional<std::string> value = try_get(key)) return *value;
      check(timeout.count() < 0 || std::chrono::steady_clock::now() - start < timeout,
            "no rank set ", key, " within ", timeout.count(), " ms");
      std::this_thread::sleep_for(milliseconds(10));
    }
  }
  std::optional<std::string> try_get(const std::string& key) override {
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }
  void put(const std::string& key, const std::string& value) override { store_->set(key, value); }

 private:
  StorePtr store_;
};

// `split_group` copies a backend's options, which those of the base class do not allow.
struct GroupOptions final : c10d::Backend::Options {
  explicit GroupOptions(const Options& other) : Options(other.backend, other.timeout) {}
};

// PyTorch's wheel has no headers for gloo.
c10::intrusive_ptr<c10d::Backend> connect(const distributed::Membership& members,
                                          milliseconds timeout) {
  const py::gil_scoped_acquire gil;
  const py::object gloo =
      py::module_::import("torch_pjrt._distributed.group")
          .attr("connect")(members.store, members.rank, members.global_ranks.size(), timeout);
  return gloo.is_none() ? nullptr : gloo.cast<c10::intrusive_ptr<c10d::Backend>>();
}

}  // namespace

void bind_distributed(py::module_& module) {
  using distributed::ProcessGroup;
  // The function is never released: a message may outlive the interpreter.
  module.def("set_dry_transfer", [](py::function transfer) {
    distributed::dry_transfer = [callable = transfer.release()](const at::Tensor& tensor, int peer,
                                                                bool is_send) {
      const py::gil_scoped_acquire gil;
      callable(tensor, peer, is_send);
    };
  });
  module.def("set_job_store", [](runtime::Settings& settings, StorePtr store) {
    settings.job_store = std::make_shared<JobStore>(std::move(store));
  });
  py::class_<GroupOptions, c10d::Backend::Options, c10::intrusive_ptr<GroupOptions>>(module,
                                                                                     "GroupOptions")
      .def("__deepcopy__", [](const GroupOptions& options, const py::object&) {
        return c10::make_intrusive<GroupOptions>(options);
      });
  py::class_<ProcessGroup, c10d::Backend, c10::intrusive_ptr<ProcessGroup>>(module, "ProcessGroup")
      .def(py::init(
          [](StorePtr store, int rank, std::vector<int> global_ranks, milliseconds timeout) {
            return c10::make_intrusive<ProcessGroup>(
                distributed::Membership{std::move(store), nullptr, rank, std::move(global_ranks)},
                timeout, connect);
          }))
      .def_property_readonly("options",
                             [](ProcessGroup& group) {
                               return c10::make_intrusive<GroupOptions>(*group.getBackendOptions());
                             })
      .def("_set_default_timeout", &ProcessGroup::setTimeout)
      .def("even_all_to_all", &ProcessGroup::even_all_to_all,
           py::call_guard<py::gil_scoped_release>())
      .def("largest", &ProcessGroup::largest, py::call_guard<py::gil_scoped_release>())
      // `new_group` calls this on the ranks that it leaves out, which have nothing to do.
      .def("perform_nocolor_split", [](const ProcessGroup&, const py::object&) {});
}

}  // namespace torch_pjrt
