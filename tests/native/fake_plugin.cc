// A whole plugin, small enough to instrument. A buffer is one float32, every function that a
// program calls adds 1, and launches run on a thread of its own.
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <thread>
#include <vector>

#include "pjrt_c_api.h"

namespace {

struct Done {
  std::mutex mutex;
  std::condition_variable changed;
  bool is_ready = false;
  std::vector<std::function<void()>> callbacks;
};

// For each result, the argument that it comes from and what is added; and the donated arguments.
struct Code {
  std::string text;
  std::vector<std::pair<size_t, float>> results;
  std::vector<size_t> donated;
};

}  // namespace

struct PJRT_Event {
  std::shared_ptr<Done> done;
};
struct PJRT_Buffer {
  std::shared_ptr<float> number;  // Null once it is donated.
};
struct PJRT_LoadedExecutable : Code {};
struct PJRT_Executable : Code {};
struct PJRT_SerializedExecutable {
  std::string bytes;
};

namespace {

PJRT_Event* enqueue(std::function<void()> work) {
  static auto& mutex = *new std::mutex;
  static auto& changed = *new std::condition_variable;
  static auto& jobs = *new std::deque<std::function<void()>>;
  static std::once_flag started;
  std::call_once(started, [] {
    std::thread([] {
      while (true) {
        std::unique_lock lock(mutex);
        changed.wait(lock, [] { return !jobs.empty(); });
        const std::function<void()> job = std::move(jobs.front());
        jobs.pop_front();
        lock.unlock();
        job();
      }
    }).detach();
  });
  auto done = std::make_shared<Done>();
  const std::scoped_lock lock(mutex);
  jobs.emplace_back([done, work = std::move(work)] {
    work();
    std::unique_lock own(done->mutex);
    done->is_ready = true;
    own.unlock();
    done->changed.notify_all();
    for (const auto& callback : done->callbacks) callback();
  });
  changed.notify_one();
  return new PJRT_Event{done};
}

// The numbers of the values that a line names.
std::vector<int> values_in(const std::string& line) {
  std::vector<int> values;
  for (size_t at = 0; (at = line.find('%', at)) != std::string::npos;) {
    values.push_back(std::atoi(line.c_str() + ++at));
  }
  return values;
}

PJRT_LoadedExecutable* load(const std::string& text) {
  Code code{text, {}, {}};
  std::istringstream lines(text.substr(text.find("@main(")));
  std::map<int, std::pair<size_t, float>> known;
  std::string line;
  std::getline(lines, line);
  for (int parameter : values_in(line)) {
    const std::string declared = line.substr(line.find("%" + std::to_string(parameter) + ":"));
    if (declared.find("aliasing") < declared.find('%', 1)) code.donated.push_back(known.size());
    known[parameter] = {known.size(), 0};
  }
  while (std::getline(lines, line)) {
    const std::vector<int> values = values_in(line);
    if (line.find("func.call") != std::string::npos) {
      known[values[0]] = {known.at(values[1]).first, known.at(values[1]).second + 1};
    } else if (line.find("func.return") != std::string::npos) {
      for (int value : values) code.results.push_back(known.at(value));
    }
  }
  return new PJRT_LoadedExecutable{code};
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  const Code& code = *args->executable;
  std::vector<std::tuple<std::shared_ptr<float>, float, std::shared_ptr<float>>> sums;
  for (const auto& [argument, added] : code.results) {
    auto* result = new PJRT_Buffer{std::make_shared<float>()};
    args->output_lists[0][sums.size()] = result;
    sums.emplace_back(args->argument_lists[0][argument]->number, added, result->number);
  }
  for (size_t argument : code.donated) args->argument_lists[0][argument]->number = nullptr;
  args->device_complete_events[0] = enqueue([sums] {
    for (const auto& [from, added, to] : sums) *to = *from + added;
  });
  return nullptr;
}

// Defines an entry whose body sees its arguments as `a`, and that never fails.
#define ENTRY(name, ...)                                       \
  api.PJRT_##name = [](PJRT_##name##_Args* a) -> PJRT_Error* { \
    __VA_ARGS__;                                               \
    return nullptr;                                            \
  }

PJRT_Api make_table() {
  static int device;
  static auto* const handle = reinterpret_cast<PJRT_Device*>(&device);
  PJRT_Api api{};
  api.struct_size = sizeof api;
  api.pjrt_api_version.minor_version = PJRT_API_MINOR;
  ENTRY(Plugin_Initialize);
  ENTRY(Client_Create, a->client = reinterpret_cast<PJRT_Client*>(&device));
  ENTRY(Client_Destroy);
  ENTRY(Client_PlatformName, a->platform_name = "fake", a->platform_name_size = 4);
  ENTRY(Client_PlatformVersion, a->platform_version = "1", a->platform_version_size = 1);
  ENTRY(Client_AddressableDevices, a->addressable_devices = &handle,
        a->num_addressable_devices = 1);
  ENTRY(Device_GetDescription);
  ENTRY(DeviceDescription_Id);
  ENTRY(DeviceDescription_Kind, a->device_kind = "fake", a->device_kind_size = 4);
  ENTRY(Client_Compile, a->executable = load({a->program->code, a->program->code_size}));
  ENTRY(Executable_DeserializeAndLoad,
        a->loaded_executable = load({a->serialized_executable, a->serialized_executable_size}));
  ENTRY(LoadedExecutable_GetExecutable, a->executable = new PJRT_Executable{*a->loaded_executable});
  ENTRY(LoadedExecutable_Destroy, delete a->executable);
  ENTRY(Executable_Destroy, delete a->executable);
  ENTRY(Executable_Serialize, {
    a->serialized_executable = new PJRT_SerializedExecutable{a->executable->text};
    a->serialized_bytes = a->serialized_executable->bytes.data();
    a->serialized_bytes_size = a->serialized_executable->bytes.size();
    a->serialized_executable_deleter = [](PJRT_SerializedExecutable* made) { delete made; };
  });
  api.PJRT_LoadedExecutable_Execute = execute;
  ENTRY(Client_BufferFromHostBuffer, {
    a->buffer = new PJRT_Buffer{std::make_shared<float>(*static_cast<const float*>(a->data))};
    a->done_with_host_buffer = enqueue([] {});
  });
  ENTRY(Buffer_Dimensions);
  ENTRY(Buffer_ToHostBuffer, a->event = enqueue([number = a->src->number, to = a->dst] {
                               std::memcpy(to, number.get(), sizeof(float));
                             }));
  ENTRY(Buffer_Destroy, delete a->buffer);
  ENTRY(Event_Destroy, delete a->event);
  ENTRY(Event_IsReady, {
    const std::scoped_lock lock(a->event->done->mutex);
    a->is_ready = a->event->done->is_ready;
  });
  ENTRY(Event_Await, {
    Done& done = *a->event->done;
    std::unique_lock lock(done.mutex);
    done.changed.wait(lock, [&] { return done.is_ready; });
  });
  ENTRY(Event_OnReady, {
    const auto call = [callback = a->callback, given = a->user_arg] { callback(nullptr, given); };
    Done& done = *a->event->done;
    if (const std::scoped_lock lock(done.mutex); !done.is_ready) {
      done.callbacks.emplace_back(call);
      return nullptr;
    }
    call();
  });
  return api;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = make_table();
  return &api;
}
