// Stands in for libtpu, by wrapping the plugin REAL_PLUGIN. In a job, it first meets the other rank
// through the key-value callbacks. With AS_TPU set, it says that it is a TPU. It prints what it
// sees.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>

#include "pjrt_c_api.h"

namespace {

const PJRT_Api* real;
PJRT_Error_Code last_code;

PJRT_CallbackError note_error = [](PJRT_Error_Code code, const char*, size_t) -> PJRT_Error* {
  last_code = code;
  return nullptr;
};

template <class Args>
Args asking(const std::string& key, void* user_arg) {
  Args args{};
  args.struct_size = sizeof args;
  args.key = key.data();
  args.key_size = key.size();
  args.callback_error = &note_error;
  args.user_arg = user_arg;
  return args;
}

PJRT_Error* create(PJRT_Client_Create_Args* args) {
  const std::string task = std::getenv("CLOUD_TPU_TASK_ID"), other = task == "0" ? "1" : "0";
  const std::string port = std::getenv("TPU_PROCESS_PORT"), absent = "absent";
  auto put = asking<PJRT_KeyValuePutCallback_Args>(task, args->kv_put_user_arg);
  put.value = port.data();
  put.value_size = port.size();
  args->kv_put_callback(&put);

  auto get = asking<PJRT_KeyValueGetCallback_Args>(other, args->kv_get_user_arg);
  get.timeout_in_ms = 60000;
  args->kv_get_callback(&get);
  std::cout << "heard " << std::string(get.value, get.value_size) << std::endl;
  get.value_deleter_callback(get.value);

  auto look = asking<PJRT_KeyValueTryGetCallback_Args>(absent, args->kv_try_get_user_arg);
  args->kv_try_get_callback(&look);
  if (last_code == PJRT_Error_Code_NOT_FOUND) std::cout << "not found" << std::endl;
  return real->PJRT_Client_Create(args);
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  void* library = dlopen(std::getenv("REAL_PLUGIN"), RTLD_NOW);
  real = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  // A newer plugin's table is longer than the header's.
  auto* api =
      static_cast<PJRT_Api*>(std::memcpy(std::malloc(real->struct_size), real, real->struct_size));
  if (std::getenv("CLOUD_TPU_TASK_ID")) api->PJRT_Client_Create = create;
  if (!std::getenv("AS_TPU")) return api;
  api->PJRT_Client_PlatformName = [](PJRT_Client_PlatformName_Args* args) -> PJRT_Error* {
    args->platform_name = "tpu";
    args->platform_name_size = 3;
    return nullptr;
  };
  api->PJRT_Executable_DeserializeAndLoad = [](PJRT_Executable_DeserializeAndLoad_Args* args) {
    std::cout << "asked to load" << std::endl;
    args->struct_size = 0;  // The CPU plugin then refuses, without reading a TPU's executable.
    return real->PJRT_Executable_DeserializeAndLoad(args);
  };
  return api;
}
