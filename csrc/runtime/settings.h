// What the user chose. Python reads it from the environment when the device is first used.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pjrt/key_values.h"
#include "runtime/platform_kind.h"

namespace torch_pjrt::runtime {

// A TPU that programs are also compiled for.
struct Target {
  std::string name;      // As the user wrote it: "v6e-1".
  std::string topology;  // As libtpu has it: "v6e:1x1".
  std::vector<int64_t> chips_per_host;
};

struct Settings {
  std::string platform;
  std::string plugin_path;
  std::vector<pjrt::Option> client_options;
  // What else a compiler's output depends on, such as its flags.
  std::string compiler_settings;
  // Set where the client joins those of the job's other processes.
  std::shared_ptr<pjrt::KeyValues> job_store;
  int device_count = 1;
  std::string slice_name;  // Of the TPUs that the process has, or in a dry run pretends to.
  int slice_number = 0;    // In a job of several slices.
  int slice_size = 0;      // The devices that a program with collectives spans; 0 for its group's.
  bool has_one_chip = false;  // Every device index then means that chip.
  std::string cache_folder;   // Empty for no disk cache.
  int64_t cache_bytes = 0;
  bool cache_is_shared = false;  // Other users' files are trusted.
  int64_t max_programs = 2048;
  std::vector<PlatformKind> target_kinds;  // Each op is lowered for these too.
  std::vector<Target> targets;
  std::string libtpu_path;
  std::string target_compiler_path;
  bool dry_run = false;
  int64_t small_bytes = 0;  // A dry run can compute values up to this size.
  // Launches and reads are noted. Programs are then compiled for the targets only on request.
  bool journal = false;
  bool padding = true;
  bool launch_blocking = false;
  bool fallback_is_error = false;
};

}  // namespace torch_pjrt::runtime
