// `torch-pjrt run` preloads this, so that "cuda" names our device wherever PyTorch parses one. That
// costs an op nothing, holds on every thread, and leaves torch.compile one kind of device to see.
// Every child process gets it too, so it uses neither PyTorch's libraries nor the C++ runtime.
#include <c10/core/Device.h>
#include <dlfcn.h>

// Python sets it once the device is registered.
C10_EXPORT bool torch_pjrt_translates = false;

namespace {

constexpr const char* kOriginal =
    "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

}  // namespace

c10::Device::Device(const std::string& device_string) : type_(DeviceType::CPU) {
  using Parse = void (*)(Device*, const std::string&);
  static const auto parse =
      reinterpret_cast<Parse>(dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), kOriginal));
  parse(this, device_string);
  if (type_ == DeviceType::CUDA && torch_pjrt_translates) type_ = DeviceType::PrivateUse1;
}
