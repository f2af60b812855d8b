// Transfers and launches: layouts, delays, the memory limit, and errors that results inherit.
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "state.h"

namespace stand_in {
namespace {

using namespace std::chrono_literals;

struct Facts {
  int64_t bytes = 0;
  bool is_poisoned = false;
};

std::mutex mutex;
auto& buffers = *new std::map<PJRT_Buffer*, Facts>;
std::atomic<int64_t> used;
// For each launch in flight, the bytes that are free once it is done.
auto& awaited = *new std::deque<int64_t>;

std::chrono::milliseconds delay() {
  static const std::chrono::milliseconds chosen(number("delay"));
  return chosen;
}

PJRT_Error* refusal(int64_t bytes) {
  static const int64_t limit = number("memory");
  if (limit == 0 || used + bytes <= limit) return nullptr;
  return error(PJRT_Error_Code_RESOURCE_EXHAUSTED,
               "no room for " + std::to_string(bytes) + " bytes");
}

int64_t size_of(PJRT_Buffer* buffer) {
  auto args = make<PJRT_Buffer_OnDeviceSizeInBytes_Args>();
  args.buffer = buffer;
  real->PJRT_Buffer_OnDeviceSizeInBytes(&args);
  return static_cast<int64_t>(args.on_device_size_in_bytes);
}

void keep(PJRT_Buffer* buffer, bool is_poisoned) {
  const int64_t bytes = size_of(buffer);
  used += bytes;
  const std::scoped_lock lock(mutex);
  buffers[buffer] = {bytes, is_poisoned};
}

Facts facts_of(PJRT_Buffer* buffer) {
  const std::scoped_lock lock(mutex);
  return buffers.at(buffer);
}

PJRT_Error* destroy(PJRT_Buffer_Destroy_Args* args) {
  std::unique_lock lock(mutex);
  const int64_t bytes = buffers.extract(args->buffer).mapped().bytes;
  if (awaited.empty()) {
    used -= bytes;
  } else {
    awaited.back() += bytes;
  }
  lock.unlock();
  return real->PJRT_Buffer_Destroy(args);
}

PJRT_Error* upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  if (strikes("upload")) return error(PJRT_Error_Code_INTERNAL, "injected: the upload failed");
  if (PJRT_Error* failure = real->PJRT_Client_BufferFromHostBuffer(args)) return failure;
  args->done_with_host_buffer = later(args->done_with_host_buffer, 0ms, false);
  PJRT_Error* full = refusal(size_of(args->buffer));
  keep(args->buffer, false);
  if (full == nullptr) return nullptr;
  auto undo = make<PJRT_Buffer_Destroy_Args>();
  undo.buffer = args->buffer;
  destroy(&undo);
  return full;
}

PJRT_Error* download(PJRT_Buffer_ToHostBuffer_Args* args) {
  auto shape = make<PJRT_Buffer_Dimensions_Args>();
  shape.buffer = args->src;
  real->PJRT_Buffer_Dimensions(&shape);
  std::vector<int64_t> column_major(shape.num_dims);
  std::iota(column_major.begin(), column_major.end(), 0);
  auto own = make<PJRT_Buffer_MemoryLayout>();
  own.type = PJRT_Buffer_MemoryLayout_Type_Tiled;
  own.tiled.minor_to_major = column_major.data();
  own.tiled.minor_to_major_size = column_major.size();

  const auto staged = std::make_shared<std::vector<char>>(args->dst_size);
  auto inner = make<PJRT_Buffer_ToHostBuffer_Args>();
  inner.src = args->src;
  inner.host_layout = args->host_layout != nullptr ? args->host_layout : &own;
  inner.dst = staged->data();
  inner.dst_size = staged->size();
  if (PJRT_Error* failure = real->PJRT_Buffer_ToHostBuffer(&inner)) return failure;
  std::memset(args->dst, 0xcd, args->dst_size);
  args->event =
      later(inner.event, delay(), facts_of(args->src).is_poisoned || strikes("download"),
            [staged, to = args->dst] { std::memcpy(to, staged->data(), staged->size()); });
  return nullptr;
}

PJRT_Error* copy(PJRT_Buffer_CopyToDevice_Args* args) {
  if (PJRT_Error* failure = real->PJRT_Buffer_CopyToDevice(args)) return failure;
  keep(args->dst_buffer, facts_of(args->buffer).is_poisoned);
  return nullptr;
}

// The number of its results, and the bytes that it needs beyond its arguments.
std::pair<size_t, int64_t> needs_of(PJRT_LoadedExecutable* loaded) {
  auto get = make<PJRT_LoadedExecutable_GetExecutable_Args>();
  get.loaded_executable = loaded;
  real->PJRT_LoadedExecutable_GetExecutable(&get);
  auto count = make<PJRT_Executable_NumOutputs_Args>();
  auto memory = make<PJRT_Executable_GetCompiledMemoryStats_Args>();
  auto discard = make<PJRT_Executable_Destroy_Args>();
  count.executable = memory.executable = discard.executable = get.executable;
  real->PJRT_Executable_NumOutputs(&count);
  if (setting("memory")) real->PJRT_Executable_GetCompiledMemoryStats(&memory);
  real->PJRT_Executable_Destroy(&discard);
  return {count.num_outputs,
          memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes};
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  if (strikes("launch")) return error(PJRT_Error_Code_INTERNAL, "injected: the launch failed");
  const auto [results, bytes] = needs_of(args->executable);
  if (PJRT_Error* full = refusal(bytes)) return full;
  if (PJRT_Error* failure = real->PJRT_LoadedExecutable_Execute(args)) return failure;

  bool fails = strikes("late");
  for (PJRT_Buffer* argument : std::span(args->argument_lists[0], args->num_args)) {
    auto donated = make<PJRT_Buffer_IsDeleted_Args>();
    donated.buffer = argument;
    real->PJRT_Buffer_IsDeleted(&donated);
    const std::scoped_lock lock(mutex);
    Facts& facts = buffers.at(argument);
    fails = fails || facts.is_poisoned;
    if (donated.is_deleted) used -= std::exchange(facts.bytes, 0);
  }
  for (PJRT_Buffer* result : std::span(args->output_lists[0], results)) keep(result, fails);
  std::unique_lock lock(mutex);
  awaited.push_back(0);
  lock.unlock();
  PJRT_Event*& done = args->device_complete_events[0];
  done = later(done, strikes("slow launch") ? 10min : delay(), fails, [] {
    const std::scoped_lock held(mutex);
    used -= awaited.front();
    awaited.pop_front();
  });
  return nullptr;
}

}  // namespace

void wrap_buffers(PJRT_Api& api) {
  api.PJRT_Client_BufferFromHostBuffer = upload;
  api.PJRT_Buffer_ToHostBuffer = download;
  api.PJRT_Buffer_CopyToDevice = copy;
  api.PJRT_Buffer_Destroy = destroy;
  api.PJRT_LoadedExecutable_Execute = execute;
  if (setting("memory")) {
    api.PJRT_Device_MemoryStats = [](PJRT_Device_MemoryStats_Args* args) -> PJRT_Error* {
      args->bytes_in_use = used;
      args->bytes_limit = number("memory");
      args->bytes_limit_is_set = true;
      return nullptr;
    };
  }
  // A chip's memory is not the host's to read.
  api.PJRT_Buffer_UnsafePointer = nullptr;
  api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer = nullptr;
  api.PJRT_Buffer_CopyRawToHost = nullptr;
}

}  // namespace stand_in
