#include "backend/device/pinned_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "backend/device/context.h"

namespace torch_pjrt::backend {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto& allocator = *new PinnedAllocator;
    return allocator;
  }

  // After a fork the lock may be held for ever, so a child's memory is not pinned.
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0 || is_in_bad_fork()) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    const auto block = std::make_shared<PinnedBlock>(bytes);
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(block->data, block);
    return {block->data, block->data, release, c10::kCPU};
  }

  std::shared_ptr<PinnedBlock> find(const void* pointer) {
    if (is_in_bad_fork()) return nullptr;
    const auto* byte = static_cast<const char*>(pointer);
    const std::scoped_lock lock(mutex_);
    auto block = blocks_.upper_bound(byte);
    if (block == blocks_.begin()) return nullptr;
    --block;
    return byte < block->first + block->second->bytes ? block->second : nullptr;
  }

  at::HostStats get_stats() override {
    at::HostStats stats;
    const std::scoped_lock lock(mutex_);
    for (const auto& [data, block] : blocks_) {
      for (auto* count : {&stats.allocations, &stats.active_requests}) count->increase(1);
      for (auto* sum : {&stats.allocated_bytes, &stats.active_bytes}) sum->increase(block->bytes);
    }
    return stats;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool record_event(void* pointer, void* /*context*/, c10::Stream /*stream*/) override {
    return find(pointer) != nullptr;
  }

  // No block is cached, and the statistics describe only the present.
  void empty_cache() override {}
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* data) {
    if (is_in_bad_fork()) return;
    const std::scoped_lock lock(instance().mutex_);
    instance().blocks_.erase(static_cast<const char*>(data));
  }

  std::mutex mutex_;
  std::map<const char*, std::shared_ptr<PinnedBlock>> blocks_;
};

}  // namespace

PinnedBlock::PinnedBlock(size_t bytes)
    : data(static_cast<char*>(c10::alloc_cpu(bytes))), bytes(bytes) {}

PinnedBlock::~PinnedBlock() { c10::free_cpu(data); }

at::HostAllocator* pinned_allocator() { return &PinnedAllocator::instance(); }

std::shared_ptr<PinnedBlock> pinned_block_at(const void* pointer) {
  return PinnedAllocator::instance().find(pointer);
}

}  // namespace torch_pjrt::backend
