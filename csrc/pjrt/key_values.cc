#include "pjrt/key_values.h"

#include <algorithm>

namespace torch_pjrt::pjrt {
namespace {

template <class CallArgs>
PJRT_Error* error_of(const CallArgs& args, PJRT_Error_Code code, const std::string& message) {
  return (*args.callback_error)(code, message.data(), message.size());
}

// No exception may cross into the plugin.
template <class CallArgs, class Work>
PJRT_Error* answer(const CallArgs& args, Work work) {
  try {
    return work(*static_cast<KeyValues*>(args.user_arg), std::string(args.key, args.key_size));
  } catch (const std::exception& failure) {
    return error_of(args, PJRT_Error_Code_UNAVAILABLE, failure.what());
  }
}

template <class CallArgs>
PJRT_Error* give(CallArgs& args, const std::string& value) {
  args.value = new char[value.size()];
  args.value_size = value.size();
  args.value_deleter_callback = [](char* bytes) { delete[] bytes; };
  std::ranges::copy(value, args.value);
  return nullptr;
}

}  // namespace

void KeyValues::offer(PJRT_Client_Create_Args& args) {
  args.kv_get_user_arg = args.kv_try_get_user_arg = args.kv_put_user_arg = this;
  args.kv_get_callback = [](PJRT_KeyValueGetCallback_Args* call) {
    return answer(*call, [&](KeyValues& store, const std::string& key) {
      return give(*call, store.get(key, std::chrono::milliseconds(call->timeout_in_ms)));
    });
  };
  args.kv_try_get_callback = [](PJRT_KeyValueTryGetCallback_Args* call) {
    return answer(*call, [&](KeyValues& store, const std::string& key) {
      const std::optional<std::string> value = store.try_get(key);
      return value ? give(*call, *value) : error_of(*call, PJRT_Error_Code_NOT_FOUND, key);
    });
  };
  args.kv_put_callback = [](PJRT_KeyValuePutCallback_Args* call) {
    return answer(*call, [&](KeyValues& store, const std::string& key) -> PJRT_Error* {
      store.put(key, {call->value, call->value_size});
      return nullptr;
    });
  };
}

}  // namespace torch_pjrt::pjrt
