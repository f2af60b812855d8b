// Devices, streams and events. A device runs its work in the order of recording, which satisfies
// every ordering that streams can ask for, so a stream is only a name.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "backend/device/context.h"
#include "backend/device/dtypes.h"
#include "backend/device/errors.h"
#include "backend/device/event.h"

namespace torch_pjrt::backend {
namespace {

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {kDeviceType, current_device()}; }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }

  c10::Device exchangeDevice(c10::Device device) const override {
    return {kDeviceType, std::exchange(current_device(), checked_index(device.index()))};
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device() = device.index();
  }

  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    uint64_t& bits = capability.capability_data.capability_bits;
    bits = 0;
    for (c10::ScalarType type : kScalarTypes) bits |= uint64_t{1} << static_cast<int>(type);
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_stream(device.index()));
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> made;
    return stream(device, ++made);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_stream(next.device_index()), next.id()));
  }

  bool queryStream(const c10::Stream& stream) const override {
    return !is_open() || guarded([&] {
      const StreamPosition now(stream.device_index());
      Queue& queue = queue_of(stream.device_index());
      queue.flush();
      if (queue.device.is_idle()) now.note_finished();
      return now.is_finished();
    });
  }

#if __has_include(<ATen/core/GraphImplInterface.h>)  // torch 2.11 has no graphs.
  bool isStreamCapturing(const c10::Stream& /*stream*/) const override {
    return is_thread_capturing;
  }
#endif

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }

  void synchronizeDevice(const c10::DeviceIndex device) const override {
    const StreamPosition now(device);
    guarded([&] { queue_of(device).synchronize(); });
    now.note_finished();
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*device*/,
              const c10::EventFlag flag) const override {
    const bool is_timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    auto fresh = std::make_unique<Event>(stream.device_index(), is_timed);
    destroyEvent(std::exchange(*event, fresh.release()), 0);
  }

  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  // Work on another device reaches this one only through a copy, which waits for its source.
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<Event*>(event)->is_finished();
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) static_cast<Event*>(event)->synchronize();
  }

  double elapsedTime(void* start, void* end, const c10::DeviceIndex /*device*/) const override {
    const auto time = [](void* event) { return static_cast<Event*>(event)->time(); };
    return std::chrono::duration<double, std::milli>(time(end) - time(start)).count();
  }

 private:
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kDeviceType, checked_index(device.index())}, id);
  }

  static c10::StreamId& current_stream(c10::DeviceIndex device) {
    thread_local std::array<c10::StreamId, INT8_MAX> ids{};
    return ids[checked_index(device)];
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace
}  // namespace torch_pjrt::backend
