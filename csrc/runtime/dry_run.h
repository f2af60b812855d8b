// A launcher that runs nothing and keeps each program's text, so that a job too large for this
// machine can be costed. Its results cannot be read.
#pragma once

#include <utility>

#include "runtime/device.h"

namespace torch_pjrt::runtime {

class DryRun final : public Launcher {
 public:
  struct Entry {
    std::shared_ptr<const Source> source;
    int64_t live_bytes;
  };

  explicit DryRun(Device& device) : device_(device) {}

  Program compile(std::shared_ptr<const Source> source) override {
    std::promise<Compiled> done;
    Compiled nothing;
    nothing.source = std::move(source);
    done.set_value(std::move(nothing));
    return done.get_future();
  }

  void launch(Launch launch) override {
    for (const CellPtr& output : launch.outputs) output->error = unknown_;
    launches_.push_back({launch.program.get().source, launch.live_bytes});
  }

  CellPtr upload(const void* data, const hlo::Type& type) const override {
    return device_.upload(data, type);
  }
  MemoryMeter& memory() override { return device_.memory(); }

  std::vector<Entry> take_launches() { return std::exchange(launches_, {}); }

 private:
  Device& device_;
  std::vector<Entry> launches_;
  std::exception_ptr unknown_ = std::make_exception_ptr(
      Error(ErrorKind::kRuntime, "a dry run computes no values, so none can be read"));
};

}  // namespace torch_pjrt::runtime
