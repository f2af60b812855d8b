// The process's one open platform, and which device a thread is on.
#pragma once

#include <c10/core/Device.h>

#include "graph/dry_run/small_values.h"
#include "ops/core/signature.h"
#include "runtime/launch/null_launcher.h"

namespace torch_pjrt::backend {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

// One for each device, not for each thread: backward runs on another thread.
struct Queue {
  Queue(const runtime::Settings& settings, const runtime::Platform& platform,
        runtime::Compiler& compiler, int index);

  void flush();
  // Call before waiting for another rank, which may first need a collective that is still pending.
  void flush_if_collective_pending();
  void synchronize();

  runtime::Device device;
  runtime::NullLauncher null_launcher;
  graph::DeviceReader device_reader{device};
  const std::unique_ptr<graph::Journal> journal;           // Null unless the settings ask for it.
  const std::unique_ptr<graph::SmallValues> small_values;  // Null unless it is a dry run.
  // A dry run differs from a real one in these two.
  runtime::Launcher& launcher;
  graph::Reader& reader;
  // Guards the recorder and the device's storages. Never take Python's lock while holding it.
  std::mutex mutex;
  graph::Recorder recorder;
};

ops::Environment environment_for(runtime::PlatformKind platform_kind,
                                 std::vector<runtime::PlatformKind> targets);

// Never destroyed: tensors and the plugin's threads outlive static destructors.
struct Context {
  explicit Context(runtime::Settings chosen);

  const runtime::Settings settings;
  const runtime::Platform platform;
  runtime::Compiler compiler;
  ops::Signatures signatures;
  std::deque<Queue> queues;
};

// What only Python can do. Each takes its lock.
struct PythonHooks {
  void (*open)();
  graph::CallSite (*call_site)();
  void (*log)(const std::string&);
  void (*run_without_lock)(const std::function<void()>&);  // This one releases it, if it is held.
};
inline PythonHooks python_hooks;

// Logs the programs that are new, and warns of a loop that keeps compiling. No lock may be held.
void emit_compile_logs();

// The autograd engine asks for the count before any plugin is open.
void set_devices(int count, c10::DeviceIndex first_current);
c10::DeviceIndex device_count();

void open(runtime::Settings settings);
bool is_open();
// In a child of a process that had opened the plugin, whose threads a fork does not copy.
bool is_in_bad_fork();
// Waits for started work, and returns the errors that were never raised.
std::vector<std::string> shut_down();
// Makes the process exit without waiting for work in flight, and without running destructors.
void abandon_work();

// These open the platform on first use.
Context& context();
Queue& queue_of(c10::DeviceIndex index);

// True while this thread's ops only work out their results' strides, and so must run nothing on the
// CPU.
inline thread_local bool is_probing_strides = false;

// True while this thread's ops are captured, and so do not run.
inline thread_local bool is_thread_capturing = false;

// What a read on the host does, as set by `torch.tpu.set_sync_debug_mode`.
enum class SyncDebugMode : uint8_t { kDefault, kWarn, kError };
inline std::atomic<SyncDebugMode> sync_debug_mode = SyncDebugMode::kDefault;

c10::DeviceIndex& current_device();
// -1 becomes the current device. Raises for one that does not exist.
c10::DeviceIndex checked_index(c10::DeviceIndex index);

}  // namespace torch_pjrt::backend
