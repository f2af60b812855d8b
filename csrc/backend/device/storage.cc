#include "backend/device/storage.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "backend/device/context.h"
#include "backend/device/errors.h"

namespace torch_pjrt::backend {
namespace {

constexpr int kOffsetBits = 40;
constexpr int64_t kMaxBytes = (int64_t{1} << kOffsetBits) - 1;
constexpr uint32_t kChunkSlots = 1 << 10;
constexpr uint32_t kChunks = 1 << 12;
// Puts every address outside the range of real ones.
constexpr uintptr_t kAddressTag = uintptr_t{1} << 62;

class Slots {
 public:
  Slot& at(uint32_t number) { return chunks_[number / kChunkSlots][number % kChunkSlots]; }

  Slot& take(c10::DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) {
      check_as(ErrorKind::kOutOfMemory, used_ < kChunks * kChunkSlots, "at most ",
               kChunks * kChunkSlots, " storages can be alive at once");
      if (used_ % kChunkSlots == 0) chunks_[used_ / kChunkSlots].resize(kChunkSlots);
      at(used_).number = used_;
      free_.push_back(used_++);
    }
    Slot& slot = at(free_.back());
    free_.pop_back();
    slot.device = device;
    slot.serial = next_serial++;
    return slot;
  }

  void release_slot(Slot& slot) {
    Slot contents;  // Its buffers are freed after the lock.
    const std::scoped_lock lock(mutex_);
    contents = std::exchange(slot, {.number = slot.number});
    free_.push_back(slot.number);
  }

  void for_each(c10::DeviceIndex device, const std::function<void(Slot&)>& visit) {
    const std::scoped_lock lock(mutex_);
    for (uint32_t number = 0; number < used_; ++number) {
      if (at(number).device == device) visit(at(number));
    }
  }

  std::atomic<uint64_t> next_serial;

 private:
  std::mutex mutex_;
  std::array<std::vector<Slot>, kChunks> chunks_;
  std::vector<uint32_t> free_;
  uint32_t used_ = 0;
};

Slots& slots() {
  static auto& all = *new Slots;
  return all;
}

void report_to_profiler(Slot& slot, int64_t bytes) {
  if (!runtime::tracer.is_on()) return;
  const int64_t total = queue_of(slot.device).device.memory().stats().bytes.current;
  c10::reportMemoryUsageToProfiler(&slot, bytes, total, total, {kDeviceType, slot.device});
}

void release(void* slot) {
  // After a fork, the plugin's locks may be held by threads that no longer exist.
  if (is_in_bad_fork()) return;
  Slot& own = *static_cast<Slot*>(slot);
  report_to_profiler(own, -own.bytes);
  slots().release_slot(own);
}

int64_t capacity(const runtime::Launcher& launcher) {
  return std::min(launcher.memory_limit().value_or(kMaxBytes), kMaxBytes);
}

void check_fits(int64_t bytes, c10::DeviceIndex device) {
  const int64_t limit = capacity(queue_of(device).launcher);
  check_as(ErrorKind::kOutOfMemory, bytes >= 0 && bytes <= limit,
           "out of memory: tried to allocate ", bytes, " bytes on tpu:", int{device},
           ", which has ", limit);
}

c10::DataPtr allocate_on(int64_t bytes, c10::DeviceIndex device) {
  check_fits(bytes, device);
  Slot& slot = slots().take(device);
  slot.bytes = bytes;
  report_to_profiler(slot, bytes);
  const uintptr_t address = kAddressTag | (uintptr_t{slot.number} << kOffsetBits);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never followed.
  return {reinterpret_cast<void*>(address), &slot, release, {kDeviceType, device}};
}

// Pending results have no memory yet, so a question about memory starts them.
runtime::MemoryMeter& memory_after_flush(c10::DeviceIndex device) {
  return guarded([&]() -> runtime::MemoryMeter& {
    Queue& queue = queue_of(device);
    queue.flush();
    queue.device.drain();
    return queue.device.memory();
  });
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return guarded([&] { return allocate_on(static_cast<int64_t>(bytes), current_device()); });
  }

  void copy_data(void* to, const void* from, size_t /*bytes*/) const override {
    const Slot& source = decode_address(from).slot;
    Slot& destination = decode_address(to).slot;
    const std::scoped_lock lock(queue_of(source.device).mutex);
    destination.value = source.value;
    destination.layout = source.layout;
  }

  bool initialized() override { return is_open(); }
  void recordStream(const c10::DataPtr& /*pointer*/, c10::Stream /*stream*/) override {}

  // Nothing is cached here, but pending work holds on to its inputs.
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (c10::DeviceIndex i = 0; is_open() && i < device_count(); ++i) memory_after_flush(i);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const runtime::MemoryStats counted = memory_after_flush(device).stats();
    const auto fill = [](c10::CachingAllocator::StatArray& pools, const runtime::Usage& usage) {
      c10::CachingAllocator::Stat& all = pools[0];
      all.current = usage.current;
      all.peak = usage.peak;
      all.allocated = usage.allocated;
      all.freed = usage.freed;
    };
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* pools : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                        &stats.requested_bytes}) {
      fill(*pools, counted.bytes);
    }
    for (auto* pools : {&stats.allocation, &stats.segment, &stats.active}) {
      fill(*pools, counted.buffers);
    }
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    memory_after_flush(device).reset_totals();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    memory_after_flush(device).reset_peaks();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const int64_t used = memory_after_flush(device).stats().bytes.current;
    const int64_t total = capacity(queue_of(device).device);
    return {std::max<int64_t>(total - used, 0), total};
  }
};

const c10::AllocatorRegisterer<kDeviceType> kRegistered(device_allocator());

}  // namespace

DecodedAddress decode_address(const void* address) {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  check((bits >> 62) == 1, "the pointer ", address, " does not belong to a \"tpu\" storage");
  return {slots().at((bits ^ kAddressTag) >> kOffsetBits), static_cast<int64_t>(bits & kMaxBytes)};
}

uint64_t next_slot_serial() { return slots().next_serial; }

c10::Allocator* device_allocator() {
  static auto* allocator = new Allocator;
  return allocator;
}

c10::Storage new_storage(int64_t bytes, c10::DeviceIndex device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), allocate_on(bytes, device),
          device_allocator(), true};
}

void resize_storage(const c10::Storage& storage, int64_t bytes) {
  check(storage.resizable(), "Trying to resize storage that is not resizable");
  Slot& slot = decode_address(storage.data_ptr().get()).slot;
  check_fits(bytes, slot.device);
  const std::scoped_lock lock(queue_of(slot.device).mutex);
  if (bytes == 0) slot.value = nullptr;
  slot.history = nullptr;
  slot.bytes = bytes;
  storage.set_nbytes(bytes);
}

void restore_old_values(c10::DeviceIndex device) {
  Queue& queue = queue_of(device);
  const std::scoped_lock lock(queue.mutex);
  slots().for_each(device, [&](Slot& slot) {
    if (!slot.history || !slot.value->cell) return;
    const runtime::FailurePtr failure = slot.value->cell->outcome->failure();
    if (!failure || !failure->is_raised) return;
    graph::Version old = slot.history->last_good(queue.device.memory());
    if (!old.value) return;
    slot.value = std::move(old.value);
    slot.layout = std::static_pointer_cast<const ops::Layout>(old.layout);
  });
}

}  // namespace torch_pjrt::backend
