// An open plugin, and what differs between compilers.
#pragma once

#include "pjrt/handles.h"
#include "runtime/platform_kind.h"
#include "runtime/settings.h"

namespace torch_pjrt::runtime {

struct Platform {
  explicit Platform(const Settings& settings);

  std::string compile_options(const std::vector<int>& device_ids,
                              std::vector<pjrt::Option> overrides = {}) const;
  pjrt::LoadedExecutable compile(const std::string& text, const std::string& options) const;

  pjrt::Client client;
  PlatformKind kind;
  std::vector<pjrt::DeviceInfo> devices;
  bool is_gpu_job;
  // All that an executable depends on, apart from its text and options.
  std::string identity;
};

PlatformKind platform_kind_named(const std::string& name);

std::string compile_options(PlatformKind kind, const std::vector<int>& device_ids,
                            std::vector<pjrt::Option> overrides = {});

// To append to the options of this text, when it is for a TPU.
std::string tpu_calling_options(const std::string& text);

// For a program of `devices`, or with none of a slice's first.
inline std::string tpu_options(const std::vector<int>& devices,
                               std::vector<pjrt::Option> overrides = {}) {
  return compile_options(PlatformKind::kTpu, devices.empty() ? std::vector{0} : devices,
                         std::move(overrides));
}

// A TPU platform's identity, which a machine with no chip can work out too.
std::string slice_identity(const std::string& libtpu_path, const std::string& slice_name);

// Tells one build of a plugin from another, and covers the flags that it reads.
std::string compiler_identity(const std::string& plugin_path);

}  // namespace torch_pjrt::runtime
