#include "pjrt/handles.h"

#include <iomanip>
#include <map>
#include <numeric>

namespace torch_pjrt::pjrt {
namespace {

Args<PJRT_Program> mlir_program(std::string_view text) {
  constexpr std::string_view kFormat = "mlir";
  Args<PJRT_Program> program;
  program.code = const_cast<char*>(text.data());  // Only an output of other calls.
  program.code_size = text.size();
  program.format = kFormat.data();
  program.format_size = kFormat.size();
  return program;
}

std::optional<int64_t> memory_limit(const Plugin& plugin, PJRT_Device* device) {
  Args<PJRT_Device_MemoryStats_Args> args;
  args.device = device;
  try {
    plugin.call(&PJRT_Api::PJRT_Device_MemoryStats, args);
  } catch (const Error&) {
    return std::nullopt;  // The call is optional, and the CPU plugin lacks it.
  }
  return args.bytes_limit_is_set ? std::optional(args.bytes_limit) : std::nullopt;
}

}  // namespace

void Event::wait() const {
  if (!*this) return;
  Args<PJRT_Event_Await_Args> args;
  args.event = get();
  plugin().call(&PJRT_Api::PJRT_Event_Await, args);
}

bool Event::is_ready() const {
  if (!*this) return true;
  Args<PJRT_Event_IsReady_Args> args;
  args.event = get();
  plugin().call(&PJRT_Api::PJRT_Event_IsReady, args);
  return args.is_ready;
}

void Event::on_ready(std::function<void()> then) const {
  if (!*this) return then();
  struct Waiter {
    const Plugin& plugin;
    std::function<void()> then;
  };
  auto waiter = std::make_unique<Waiter>(plugin(), std::move(then));
  Args<PJRT_Event_OnReady_Args> args;
  args.event = get();
  args.user_arg = waiter.get();
  args.callback = [](PJRT_Error* error, void* given) {
    const std::unique_ptr<Waiter> owned(static_cast<Waiter*>(given));
    owned->plugin.discard(error);
    owned->then();
  };
  plugin().call(&PJRT_Api::PJRT_Event_OnReady, args);
  std::ignore = waiter.release();  // It is the callback's now.
}

std::future<void> Event::readiness() const {
  const auto ready = std::make_shared<std::promise<void>>();
  std::future<void> future = ready->get_future();
  on_ready([ready] { ready->set_value(); });
  return future;
}

bool Buffer::is_deleted() const {
  Args<PJRT_Buffer_IsDeleted_Args> args;
  args.buffer = get();
  plugin().call(&PJRT_Api::PJRT_Buffer_IsDeleted, args);
  return args.is_deleted;
}

Buffer Buffer::copy_to(PJRT_Device* device) const {
  Args<PJRT_Buffer_CopyToDevice_Args> args;
  args.buffer = get();
  args.dst_device = device;
  plugin().call(&PJRT_Api::PJRT_Buffer_CopyToDevice, args);
  return {plugin(), args.dst_buffer};
}

Event Buffer::start_download(void* destination, size_t bytes) const {
  if (bytes == 0) return {};  // A null destination would ask for the size instead.
  Args<PJRT_Buffer_Dimensions_Args> shape;
  shape.buffer = get();
  plugin().call(&PJRT_Api::PJRT_Buffer_Dimensions, shape);

  // Without a host layout the device's is used, which on a TPU is not row-major.
  std::vector<int64_t> minor_to_major(shape.num_dims);
  std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
  Args<PJRT_Buffer_MemoryLayout> layout;
  layout.type = PJRT_Buffer_MemoryLayout_Type_Tiled;
  layout.tiled.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE;
  layout.tiled.minor_to_major = minor_to_major.data();
  layout.tiled.minor_to_major_size = minor_to_major.size();

  Args<PJRT_Buffer_ToHostBuffer_Args> args;
  args.src = get();
  args.host_layout = &layout;
  args.dst = destination;
  args.dst_size = bytes;
  plugin().call(&PJRT_Api::PJRT_Buffer_ToHostBuffer, args);
  return {plugin(), args.event};
}

std::string Executable::serialize() const {
  Args<PJRT_Executable_Serialize_Args> args;
  args.executable = get();
  plugin().call(&PJRT_Api::PJRT_Executable_Serialize, args);
  std::string bytes(args.serialized_bytes, args.serialized_bytes_size);
  args.serialized_executable_deleter(args.serialized_executable);
  return bytes;
}

std::string Executable::figures() const {
  Args<PJRT_Executable_GetCompiledMemoryStats_Args> memory;
  memory.executable = get();
  plugin().call(&PJRT_Api::PJRT_Executable_GetCompiledMemoryStats, memory);
  std::string lines = str("argument_bytes=", memory.argument_size_in_bytes,
                          "\noutput_bytes=", memory.output_size_in_bytes,
                          "\nalias_bytes=", memory.alias_size_in_bytes,
                          "\ntemporary_bytes=", memory.temp_size_in_bytes, "\n");

  Args<PJRT_Executable_GetCostAnalysis_Args> costs;
  costs.executable = get();
  plugin().call(&PJRT_Api::PJRT_Executable_GetCostAnalysis, costs);
  for (const PJRT_NamedValue& cost : std::span(costs.properties, costs.num_properties)) {
    if (cost.type != PJRT_NamedValue_kFloat) continue;
    lines += str(std::string_view(cost.name, cost.name_size), "=", std::setprecision(9),
                 cost.float_value, "\n");
  }

  // The first call gives the size.
  Args<PJRT_Program> program;
  Args<PJRT_Executable_OptimizedProgram_Args> optimized;
  optimized.executable = get();
  optimized.program = &program;
  plugin().call(&PJRT_Api::PJRT_Executable_OptimizedProgram, optimized);
  std::string code(program.code_size, '\0');
  program.code = code.data();
  plugin().call(&PJRT_Api::PJRT_Executable_OptimizedProgram, optimized);
  return lines + "\n" + code;
}

Executable LoadedExecutable::executable() const {
  Args<PJRT_LoadedExecutable_GetExecutable_Args> args;
  args.loaded_executable = get();
  plugin().call(&PJRT_Api::PJRT_LoadedExecutable_GetExecutable, args);
  return {plugin(), args.executable};
}

int64_t LoadedExecutable::temporary_bytes() const {
  Args<PJRT_Executable_GetCompiledMemoryStats_Args> args;
  try {
    const Executable unloaded = executable();
    args.executable = unloaded.get();
    plugin().call(&PJRT_Api::PJRT_Executable_GetCompiledMemoryStats, args);
  } catch (const Error&) {
    return 0;
  }
  return args.temp_size_in_bytes;
}

Event LoadedExecutable::execute(std::span<PJRT_Buffer* const> arguments, std::span<Buffer> results,
                                PJRT_Device* replica, int launch_id) const {
  std::vector<PJRT_Buffer*> made(results.size());
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** result_list = made.data();
  PJRT_Event* done = nullptr;

  Args<PJRT_ExecuteOptions> options;
  options.launch_id = launch_id;
  Args<PJRT_LoadedExecutable_Execute_Args> args;
  args.executable = get();
  args.options = &options;
  args.argument_lists = &argument_list;
  args.num_devices = 1;
  args.num_args = arguments.size();
  args.output_lists = &result_list;
  args.device_complete_events = &done;
  args.execute_device = replica;
  plugin().call(&PJRT_Api::PJRT_LoadedExecutable_Execute, args);
  for (size_t i = 0; i < made.size(); ++i) results[i] = Buffer(plugin(), made[i]);
  return {plugin(), done};
}

Client Client::create(const Plugin& plugin, const std::vector<Option>& options, KeyValues* store) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  Args<PJRT_Client_Create_Args> args;
  args.create_options = values.data();
  args.num_options = values.size();
  if (store != nullptr) store->offer(args);
  plugin.call(&PJRT_Api::PJRT_Client_Create, args);
  return {plugin, args.client};
}

std::string Client::platform_name() const {
  Args<PJRT_Client_PlatformName_Args> args;
  args.client = get();
  plugin().call(&PJRT_Api::PJRT_Client_PlatformName, args);
  return {args.platform_name, args.platform_name_size};
}

std::string Client::platform_version() const {
  Args<PJRT_Client_PlatformVersion_Args> args;
  args.client = get();
  plugin().call(&PJRT_Api::PJRT_Client_PlatformVersion, args);
  return {args.platform_version, args.platform_version_size};
}

std::vector<DeviceInfo> Client::devices() const {
  Args<PJRT_Client_AddressableDevices_Args> all;
  all.client = get();
  plugin().call(&PJRT_Api::PJRT_Client_AddressableDevices, all);

  std::vector<DeviceInfo> infos;
  for (PJRT_Device* device : std::span(all.addressable_devices, all.num_addressable_devices)) {
    Args<PJRT_Device_GetDescription_Args> described;
    described.device = device;
    plugin().call(&PJRT_Api::PJRT_Device_GetDescription, described);
    Args<PJRT_DeviceDescription_Id_Args> id;
    id.device_description = described.device_description;
    plugin().call(&PJRT_Api::PJRT_DeviceDescription_Id, id);
    Args<PJRT_DeviceDescription_Kind_Args> kind;
    kind.device_description = described.device_description;
    plugin().call(&PJRT_Api::PJRT_DeviceDescription_Kind, kind);
    infos.push_back(
        {device, id.id, {kind.device_kind, kind.device_kind_size}, memory_limit(plugin(), device)});
  }
  return infos;
}

Buffer Client::upload(PJRT_Device* device, const void* data, PJRT_Buffer_Type type,
                      std::span<const int64_t> dims) const {
  Args<PJRT_Client_BufferFromHostBuffer_Args> args;
  args.client = get();
  args.data = data;
  args.type = type;
  args.dims = dims.data();
  args.num_dims = dims.size();
  args.host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  args.device = device;
  plugin().call(&PJRT_Api::PJRT_Client_BufferFromHostBuffer, args);
  const Event already_done(plugin(), args.done_with_host_buffer);
  return {plugin(), args.buffer};
}

LoadedExecutable Client::compile(std::string_view mlir, std::string_view options) const {
  const Args<PJRT_Program> program = mlir_program(mlir);
  Args<PJRT_Client_Compile_Args> args;
  args.client = get();
  args.program = &program;
  args.compile_options = options.data();
  args.compile_options_size = options.size();
  plugin().call(&PJRT_Api::PJRT_Client_Compile, args);
  return {plugin(), args.executable};
}

LoadedExecutable Client::load(std::string_view serialized) const {
  Args<PJRT_Executable_DeserializeAndLoad_Args> args;
  args.client = get();
  args.serialized_executable = serialized.data();
  args.serialized_executable_size = serialized.size();
  plugin().call(&PJRT_Api::PJRT_Executable_DeserializeAndLoad, args);
  return {plugin(), args.loaded_executable};
}

Topology Topology::create(const Plugin& plugin, std::string_view name,
                          const std::vector<Option>& options) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  Args<PJRT_TopologyDescription_Create_Args> args;
  args.topology_name = name.data();
  args.topology_name_size = name.size();
  args.create_options = values.data();
  args.num_options = values.size();
  plugin.call(&PJRT_Api::PJRT_TopologyDescription_Create, args);
  return {plugin, args.topology};
}

std::vector<DeviceInfo> Topology::devices() const {
  Args<PJRT_TopologyDescription_GetDeviceDescriptions_Args> all;
  all.topology = get();
  plugin().call(&PJRT_Api::PJRT_TopologyDescription_GetDeviceDescriptions, all);
  std::map<std::pair<int, int>, DeviceInfo> sorted;
  for (PJRT_DeviceDescription* description : std::span(all.descriptions, all.num_descriptions)) {
    Args<PJRT_DeviceDescription_Id_Args> id;
    Args<PJRT_DeviceDescription_ProcessIndex_Args> host;
    Args<PJRT_DeviceDescription_Attributes_Args> facts;
    id.device_description = host.device_description = facts.device_description = description;
    plugin().call(&PJRT_Api::PJRT_DeviceDescription_Id, id);
    plugin().call(&PJRT_Api::PJRT_DeviceDescription_ProcessIndex, host);
    plugin().call(&PJRT_Api::PJRT_DeviceDescription_Attributes, facts);
    DeviceInfo& device = sorted[{host.process_index, id.id}];
    device.id = id.id;
    for (const PJRT_NamedValue& fact : std::span(facts.attributes, facts.num_attributes)) {
      if (std::string_view(fact.name, fact.name_size) == "device_memory_bytes_limit") {
        device.memory_bytes = fact.int64_value;
      }
    }
  }
  std::vector<DeviceInfo> devices;
  devices.reserve(sorted.size());
  for (const auto& [place, device] : sorted) devices.push_back(device);
  return devices;
}

Executable Topology::compile(std::string_view mlir, std::string_view options) const {
  const Args<PJRT_Program> program = mlir_program(mlir);
  Args<PJRT_Compile_Args> args;
  args.topology = get();
  args.program = &program;
  args.compile_options = options.data();
  args.compile_options_size = options.size();
  plugin().call(&PJRT_Api::PJRT_Compile, args);
  return {plugin(), args.executable};
}

}  // namespace torch_pjrt::pjrt
