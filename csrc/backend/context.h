// The process's one open platform, and which device a thread is on.
#pragma once

#include <c10/core/Device.h>

#include "graph/small_values.h"
#include "ops/core/signature.h"
#include "runtime/dry_run.h"

namespace torch_pjrt::backend {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

// One for each device, not for each thread: backward runs on another thread.
struct Queue {
  Queue(const runtime::Settings& settings, const runtime::Platform& platform,
        runtime::Compiler& compiler, int index);

  void flush();
  void synchronize();

  runtime::Device device;
  runtime::DryRun dry_run;
  const std::unique_ptr<graph::Journal> journal;           // Null unless the settings ask for it.
  const std::unique_ptr<graph::SmallValues> small_values;  // Null unless it is a dry run.
  // Guards the recorder and the device's storages. Never take Python's lock while holding it.
  std::mutex mutex;
  graph::Recorder recorder;
};

ops::Environment environment_for(runtime::Family family, bool checks_tpu);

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
};
inline PythonHooks python_hooks;

// Logs the programs that are new, and warns of a loop that keeps compiling. No lock may be held.
void tell_news();

// The autograd engine asks for the count before any plugin is open.
void set_devices(int count, c10::DeviceIndex first_current);
c10::DeviceIndex device_count();

void open(runtime::Settings settings);
bool is_open();
// In a child of a process that had opened the plugin, whose threads a fork does not copy.
bool is_in_bad_fork();
// Waits for started work, and returns the errors that nobody was told of.
std::vector<std::string> shut_down();
// Has the process end without waiting for it, or running destructors under it.
void abandon_work();

// These open the platform on first use.
Context& context();
Queue& queue_of(c10::DeviceIndex index);

c10::DeviceIndex& current_device();
// -1 becomes the current device. Raises for one that does not exist.
c10::DeviceIndex checked_index(c10::DeviceIndex index);

}  // namespace torch_pjrt::backend
