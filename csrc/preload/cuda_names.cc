// `torch-pjrt run` preloads this, so that "cuda" and "neuron" name our device wherever PyTorch
// parses one. That costs an op nothing, holds on every thread, and leaves torch.compile one kind of
// device to see.
// Every child process gets it too, so it uses neither PyTorch's libraries nor the C++ runtime.
#include <c10/core/Device.h>
#include <dlfcn.h>

#include <cstring>

// Python sets it once the device is registered.
C10_EXPORT bool torch_pjrt_translates = false;

namespace {

constexpr const char* kOriginal =
    "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

// -1 for "neuron", and the index for "neuron:3". Anything else is left to PyTorch.
constexpr int kNotNeuron = -2;

int neuron_index(const char* name) {
  if (std::strcmp(name, "neuron") == 0) return -1;
  if (std::strncmp(name, "neuron:", 7) != 0 || name[7] == '\0') return kNotNeuron;
  int index = 0;
  for (const char* digit = name + 7; *digit != '\0'; ++digit) {
    index = (index * 10) + (*digit - '0');
    if (*digit < '0' || *digit > '9' || index > INT8_MAX) return kNotNeuron;
  }
  return index;
}

}  // namespace

c10::Device::Device(const std::string& device_string) : type_(DeviceType::CPU) {
  if (const int index = neuron_index(device_string.c_str());
      index != kNotNeuron && torch_pjrt_translates) {
    type_ = DeviceType::PrivateUse1;
    index_ = static_cast<DeviceIndex>(index);
    return;
  }
  using Parse = void (*)(Device*, const std::string&);
  static const auto parse =
      reinterpret_cast<Parse>(dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), kOriginal));
  parse(this, device_string);
  if (type_ == DeviceType::CUDA && torch_pjrt_translates) type_ = DeviceType::PrivateUse1;
}
