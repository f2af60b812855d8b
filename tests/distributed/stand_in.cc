// Stands in for libtpu: the CPU plugin, which first meets the other ranks through the key-value
// callbacks and prints what it hears.
#include <dlfcn.h>

#include <cstdlib>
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
  static PJRT_Api api = *real;
  api.PJRT_Client_Create = create;
  return &api;
}
