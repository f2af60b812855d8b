// One owning type for each PJRT handle.
#pragma once

#include <functional>
#include <future>
#include <optional>
#include <span>
#include <string_view>

#include "pjrt/key_values.h"
#include "pjrt/plugin.h"

namespace torch_pjrt::pjrt {

#define TORCH_PJRT_OWNED(Name, field)                                              \
  Owned<PJRT_##Name, PJRT_##Name##_Destroy_Args, &PJRT_Api::PJRT_##Name##_Destroy, \
        &PJRT_##Name##_Destroy_Args::field>

class Event : public TORCH_PJRT_OWNED(Event, event) {
 public:
  using Owned::Owned;
  // Raises the error of the work that it stands for. An empty event is done.
  void wait() const;
  bool is_ready() const;
  // `then` runs on any thread once it is ready, with an error or without.
  void on_ready(std::function<void()> then) const;
  std::future<void> readiness() const;
};

class Buffer : public TORCH_PJRT_OWNED(Buffer, buffer) {
 public:
  using Owned::Owned;
  // Waits for the contents, and writes them in row-major order.
  void download(void* destination, size_t bytes) const {
    start_download(destination, bytes).wait();
  }
  // The same without waiting. The plugin lets it finish before a launch reuses the buffer.
  Event start_download(void* destination, size_t bytes) const;
  // As by a launch that it was donated to.
  bool is_deleted() const;
  // To another device of the same client. It does not wait.
  Buffer copy_to(PJRT_Device* device) const;
};

class Executable : public TORCH_PJRT_OWNED(Executable, executable) {
 public:
  using Owned::Owned;
  std::string serialize() const;
  // A line of "name=number" for each cost and size, an empty line, then the optimised HLO's bytes.
  std::string figures() const;
};

class LoadedExecutable : public TORCH_PJRT_OWNED(LoadedExecutable, executable) {
 public:
  using Owned::Owned;
  Executable executable() const;
  // Zero where the plugin does not tell.
  int64_t temporary_bytes() const;
  // Starts the program on the device that it was compiled for, and fills `results`. Of a program
  // for several devices it starts one `replica`; the others must be given the same `launch_id`.
  Event execute(std::span<PJRT_Buffer* const> arguments, std::span<Buffer> results,
                PJRT_Device* replica = nullptr, int launch_id = 0) const;
};

struct DeviceInfo {
  PJRT_Device* handle = nullptr;
  int id = 0;
  std::string kind;
  std::optional<int64_t> memory_bytes;
};

class Client : public TORCH_PJRT_OWNED(Client, client) {
 public:
  using Owned::Owned;
  static Client create(const Plugin& plugin, const std::vector<Option>& options, KeyValues* store);

  std::string platform_name() const;
  std::string platform_version() const;
  std::vector<DeviceInfo> devices() const;

  // `data` is row-major, and may be reused once this returns.
  Buffer upload(PJRT_Device* device, const void* data, PJRT_Buffer_Type type,
                std::span<const int64_t> dims) const;
  LoadedExecutable compile(std::string_view mlir, std::string_view options) const;
  LoadedExecutable load(std::string_view serialized) const;
};

// Describes chips that need not be present.
class Topology : public TORCH_PJRT_OWNED(TopologyDescription, topology) {
 public:
  using Owned::Owned;
  static Topology create(const Plugin& plugin, std::string_view name,
                         const std::vector<Option>& options);
  // Host by host. They have no handles.
  std::vector<DeviceInfo> devices() const;
  Executable compile(std::string_view mlir, std::string_view options) const;
};

#undef TORCH_PJRT_OWNED

}  // namespace torch_pjrt::pjrt
