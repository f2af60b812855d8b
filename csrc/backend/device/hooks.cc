// The accelerator hooks.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "backend/device/context.h"
#include "backend/device/errors.h"
#include "backend/device/generator.h"
#include "backend/device/pinned_memory.h"
#include "backend/device/storage.h"

namespace torch_pjrt::backend {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return is_open(); }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return std::exchange(current_device(), checked_index(device));
  }

  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }

  c10::Device getDeviceFromPtr(void* address) const override {
    return {kDeviceType, guarded([&] { return decode_address(address).slot.device; })};
  }

  bool isPinnedPtr(const void* pointer) const override {
    return pinned_block_at(pointer) != nullptr;
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    guarded([&] { resize_storage(storage, static_cast<int64_t>(bytes)); });
  }
};

const bool kHooksRegistered = [] {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::setHostAllocator(kDeviceType, pinned_allocator());
  return true;
}();

}  // namespace
}  // namespace torch_pjrt::backend
