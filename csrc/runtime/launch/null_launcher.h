// A launcher that compiles and runs nothing. It serves `plan`, export and the tracing of strides.
#pragma once

#include "runtime/launch/device.h"

namespace torch_pjrt::runtime {

class NullLauncher final : public Launcher {
 public:
  // Uploads of up to `max_upload_bytes` do reach the device. Larger ones have no buffer.
  NullLauncher(Device& device, int64_t max_upload_bytes)
      : device_(device), max_upload_bytes_(max_upload_bytes) {}

  Program compile(std::shared_ptr<const Source> /*source*/) override { return {}; }
  void launch(Launch launch) override {
    for (const CellPtr& output : launch.outputs) output->release_backups();
  }
  void release_unless_failed(CellPtr /*result*/, std::weak_ptr<Backup> backup) override {
    Backup::release(backup);
  }
  CellPtr upload(const hlo::Type& type, const HostData& data) const override {
    if (type.bytes() > max_upload_bytes_) return std::make_shared<Cell>();
    return device_.upload(type, data);
  }
  CellPtr repack_on_host(const CellPtr& cell, const hlo::Type& /*from*/, const hlo::Type& /*to*/,
                         const Repack& /*repack*/) override {
    return cell;
  }
  void start_download(CellPtr cell, DownloadPtr download) override {
    download->outcome = cell->outcome;
    download->finish();
  }
  MemoryMeter& memory() override { return device_.memory(); }
  std::optional<int64_t> memory_limit() const override { return std::nullopt; }

 private:
  Device& device_;
  const int64_t max_upload_bytes_;
};

}  // namespace torch_pjrt::runtime
