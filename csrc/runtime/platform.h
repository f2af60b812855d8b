// An open plugin, and what differs between compilers.
#pragma once

#include "pjrt/handles.h"
#include "runtime/family.h"
#include "runtime/settings.h"

namespace torch_pjrt::runtime {

struct Platform {
  explicit Platform(const Settings& settings);

  pjrt::Client client;
  Family family;
  std::vector<pjrt::DeviceInfo> devices;
  // All that an executable depends on, apart from its text and options.
  std::string identity;
};

std::string compile_options(Family family, const std::vector<int>& device_ids);

// Tells one build of a plugin from another, and covers the flags that it reads.
std::string compiler_identity(const std::string& plugin_path);

}  // namespace torch_pjrt::runtime
