// torch.accelerator.Graph. As on CUDA, capturing runs nothing, and a replay reads and writes the
// storages that the captured ops did.
#if __has_include(<ATen/core/GraphImplInterface.h>)  // torch 2.11 lacks it.
#include <ATen/core/GraphImplInterface.h>

#include <fstream>

#include "backend/device/errors.h"
#include "backend/tracing/dry_run.h"
#include "graph/replay.h"

namespace torch_pjrt::backend {
namespace {

class DeviceGraph final : public at::GraphImplInterface {
 public:
  explicit DeviceGraph(const at::GraphImplArgs& /*arguments*/) {}

  // A program's temporaries last only while it runs, so there is no pool to share.
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    TORCH_CHECK(!replay_ && !run_, "this graph already holds a capture; call reset() first");
    TORCH_CHECK(!is_thread_capturing, "a capture is already in progress on this thread");
    static std::atomic<c10::CaptureId_t> pools;
    pool_ = pool == c10::MempoolId_t() ? c10::MempoolId_t(++pools, 0) : pool;
    device_ = current_device();
    run_ = guarded([&] { return std::make_unique<DryRun>(device_, "a captured graph", true); });
  }

  void capture_end() override {
    TORCH_CHECK(run_ && run_->is_innermost(),
                "capture_end() must follow capture_begin() on the same thread");
    const std::unique_ptr<DryRun> run = std::move(run_);
    if (run->was_interrupted()) return;
    std::vector<const graph::Value*> starts;
    std::vector<graph::ValuePtr> ends;
    for (const DryRun::Touched* touched : run->live_storages()) {
      // The run holds each start twice, unless an op reads it or a storage has taken it.
      const bool is_written =
          touched->slot.value != touched->start || touched->slot.layout != touched->input.layout;
      const int64_t own_references = touched->slot.value == touched->start ? 2 : 1;
      if (touched->start && (touched->start.use_count() > own_references ||
                             (is_written && touched->slot.value == touched->start))) {
        inputs_.push_back(touched->input);
        starts.push_back(touched->start.get());
      }
      if (is_written) outputs_.push_back({touched->storage, touched->slot.layout});
      if (is_written) ends.push_back(touched->slot.value);
    }
    const graph::Sealing sealing{.mode = graph::Sealing::kOneProgram,
                                 .last_backward_op = run->last_backward_op()};
    replay_ = std::make_unique<graph::Replay>(run->recorder().seal(0, sealing), starts, ends);
    draws_ = run->draws();
    run->leave_layouts();
  }

  void instantiate() override { expect_capture("instantiate"); }

  void replay() override {
    expect_capture("replay");
    std::vector<c10::Storage> written;  // No storage may be freed under the recorder's lock.
    written.reserve(outputs_.size());
    for (const Output& output : outputs_) written.emplace_back(output.storage.lock());
    guarded([&] {
      if (replay_->has_collectives()) Recording::Observer::expect_collective();
      record(written, draws_.draw_again(device_));
      emit_compile_logs();
      if (context().settings.launch_blocking) queue_of(device_).synchronize();
    });
  }

  void reset() override {
    run_ = nullptr;
    replay_.reset();
    inputs_.clear();
    outputs_.clear();
  }

  c10::MempoolId_t pool() const override {
    expect_capture("pool");
    return pool_;
  }

  void enable_debug_mode() override {}

  // Writes the StableHLO of each program.
  void debug_dump(const std::string& path) override {
    expect_capture("debug_dump");
    std::ofstream file(path);
    for (const graph::FragmentPtr& fragment : replay_->fragments()) {
      file << graph::ProgramText::of(fragment).text(runtime::TextVariant::kPlatform);
    }
    TORCH_CHECK(file.flush().good(), "debug_dump: cannot write ", path);
  }

 private:
  struct Output {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    ops::LayoutPtr layout;
  };

  void expect_capture(const char* call) const {
    TORCH_CHECK(replay_, call, "() needs a capture that succeeded, and this graph holds none");
  }

  void record(const std::vector<c10::Storage>& written, const graph::Rekey& rekey) const {
    Recording recording(queue_of(device_), current_phase());
    std::vector<graph::ValuePtr> values;
    values.reserve(inputs_.size());
    for (const StorageInput& input : inputs_) values.push_back(input.read(recording));
    values = replay_->append_to(recording.recorder(), std::move(values), rekey);
    for (size_t i = 0; i < written.size(); ++i) {
      const graph::ValuePtr value = std::move(values[i]);
      // A storage that has been freed, or resized to nothing, has no reader.
      if (!written[i] || written[i].nbytes() == 0) continue;
      recording.write(TensorView(written[i], *outputs_[i].layout), value, outputs_[i].layout);
    }
    recording.start_sealed();
  }

  c10::DeviceIndex device_ = 0;
  c10::MempoolId_t pool_;
  std::unique_ptr<DryRun> run_;
  std::unique_ptr<graph::Replay> replay_;
  std::vector<StorageInput> inputs_;
  std::vector<Output> outputs_;
  Draws draws_;
};

}  // namespace
}  // namespace torch_pjrt::backend

namespace at {
REGISTER_GRAPH_IMPL(TPU, torch_pjrt::backend::DeviceGraph)
}  // namespace at
#endif
