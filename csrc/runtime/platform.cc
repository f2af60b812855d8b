#include "runtime/platform.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/key.h"
#include "pjrt/compile_options.h"
#include "runtime/switches.h"

namespace torch_pjrt::runtime {
namespace {

// It would remove barriers before fusion, which is what they are there to stop.
constexpr const char* kBarrierRemovalPass = "cse_barrier_expander";

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return str(name, "=", value != nullptr ? value : "", "\n");
}

// XLA:CPU compiles for the instruction sets of the machine that it runs on.
std::string cpu_features() {
  std::ifstream info("/proc/cpuinfo");
  std::string features;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* field : {"model name", "flags", "Features", "CPU part"}) {
      if (line.starts_with(field)) features += line + "\n";
    }
  }
  return features;
}

// A chip's plugin keeps its memory in a pool. XLA:CPU allocates for each launch, and by default
// glibc returns large blocks to the system at once, so that each launch faults its pages in again.
void keep_freed_memory() {
  if (std::getenv("GLIBC_TUNABLES") != nullptr || std::getenv("MALLOC_TRIM_THRESHOLD_") != nullptr)
    return;
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

pjrt::Client create_client(const Settings& settings) {
  std::vector<pjrt::Option> options = settings.client_options;
  // The plugin starts a thread for each of its devices, which by default may be more than the
  // cores.
  if (settings.platform == "cpu" &&
      std::ranges::count(options, "cpu_device_count", &pjrt::Option::name) == 0) {
    options.push_back(
        {"cpu_device_count", int64_t{settings.has_one_chip ? 1 : settings.device_count}});
  }
  return pjrt::Client::create(pjrt::Plugin::load(settings.plugin_path), options,
                              settings.job_store.get());
}

}  // namespace

PlatformKind platform_kind_named(const std::string& name) {
  const auto* found = std::ranges::find(kPlatformKindNames, name);
  return found == kPlatformKindNames.end()
             ? PlatformKind::kOther
             : static_cast<PlatformKind>(found - kPlatformKindNames.begin());
}

Platform::Platform(const Settings& settings)
    : client(create_client(settings)),
      kind(platform_kind_named(settings.platform == "neuron" ? "neuron" : client.platform_name())),
      devices(client.devices()),
      is_gpu_job(settings.platform == "cuda" && settings.job_store) {
  const int needed = settings.has_one_chip ? 1 : settings.device_count;
  check(std::ssize(devices) >= needed, "expected ", needed, " devices, but the plugin has ",
        devices.size(), "; set TORCH_PJRT_DEVICE_COUNT");
  identity = kind == PlatformKind::kTpu && !settings.slice_name.empty()
                 ? slice_identity(settings.plugin_path, settings.slice_name)
                 : str(compiler_identity(settings.plugin_path), client.platform_name(), "\n",
                       client.platform_version(), "\n", devices.size(), " x ", devices.at(0).kind,
                       "\n", settings.compiler_settings);
  devices.resize(needed);
  devices.resize(settings.device_count, pjrt::DeviceInfo(devices[0]));
  if (kind != PlatformKind::kCpu) return;
  keep_freed_memory();
  identity += cpu_features();
  for (pjrt::DeviceInfo& device : devices) {
    if (!device.memory_bytes) device.memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  }
}

std::string Platform::compile_options(const std::vector<int>& device_ids,
                                      std::vector<pjrt::Option> overrides) const {
  // Else a compile waits for the other ranks to compile the same program, which they may never do.
  if (is_gpu_job) overrides.push_back({"xla_gpu_shard_autotuning", false});
  return runtime::compile_options(kind, device_ids, std::move(overrides));
}

pjrt::LoadedExecutable Platform::compile(const std::string& text,
                                         const std::string& options) const {
  if (kind == PlatformKind::kTpu) return client.compile(text, options + tpu_calling_options(text));
  try {
    return client.compile(text, options);
  } catch (const Error& error) {
    const bool is_of_barrier = std::string_view(error.what()).ends_with("emission: opt-barrier");
    if (kind != PlatformKind::kCpu || !is_of_barrier) throw;
  }
  // XLA:CPU makes one kernel of a loop that it finds small, and cannot emit a barrier there. Other
  // programs keep that pass, which makes their loops much faster.
  const std::string passes = str(kBarrierRemovalPass, ",small-while-loop-hoisting");
  return client.compile(text, options + pjrt::overriding({"xla_disable_hlo_passes", passes}));
}

std::string tpu_calling_options(const std::string& text) {
  // A TPU's runtime bounds the number of arguments, and JAX packs them from here on.
  constexpr int kMaxArguments = 2000;
  const size_t start = std::min(text.rfind("@main("), text.size());
  const std::string_view head =
      std::string_view(text).substr(start, text.find('\n', start) - start);
  return std::ranges::count(head, '%') > kMaxArguments ? pjrt::tupled_arguments() : "";
}

std::string compile_options(PlatformKind kind, const std::vector<int>& device_ids,
                            std::vector<pjrt::Option> overrides) {
  // It is off by default, because it makes rounding depend on where work is cut.
  overrides.push_back({"xla_allow_excess_precision", switches.allows_excess_precision});
  // The fast form drops NaN.
  if (kind == PlatformKind::kCpu) overrides.push_back({"xla_cpu_enable_fast_min_max", false});
  if (kind == PlatformKind::kCpu) {
    overrides.push_back({"xla_disable_hlo_passes", std::string(kBarrierRemovalPass)});
    // That scheduler starts all the iterations of an unrolled loop, and holds all their
    // temporaries.
    overrides.push_back({"xla_cpu_enable_concurrency_optimized_scheduler", false});
  }
  return pjrt::compile_options(device_ids, overrides);
}

std::string slice_identity(const std::string& libtpu_path, const std::string& slice_name) {
  return str(compiler_identity(libtpu_path), slice_name, "\n");
}

std::string compiler_identity(const std::string& plugin_path) {
  // The head of a library holds its build id and the extent of each segment.
  std::string head(size_t{1} << 16, '\0');
  std::ifstream(plugin_path, std::ios::binary).read(head.data(), std::ssize(head));
  std::error_code ignored;
  return str(std::filesystem::file_size(plugin_path, ignored), " ", hash_bytes(head), "\n",
             variable("XLA_FLAGS"), variable("LIBTPU_INIT_ARGS"));
}

}  // namespace torch_pjrt::runtime
