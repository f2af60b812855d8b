// Ordinary memory that is known as pinned. A copy into it may still be running when its call
// returns, so such a copy shares the block with the tensor.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "runtime/launch/download.h"

namespace torch_pjrt::backend {

struct PinnedBlock {
  struct Copy {
    runtime::DownloadPtr download;
    c10::DeviceIndex device;
    int64_t begin;  // These two are the bytes that it writes.
    int64_t end;
  };

  explicit PinnedBlock(size_t bytes);
  ~PinnedBlock();
  PinnedBlock(const PinnedBlock&) = delete;
  PinnedBlock& operator=(const PinnedBlock&) = delete;

  char* const data;
  const size_t bytes;
  std::mutex mutex;
  std::vector<Copy> copies;  // Into it. Some may have finished.
};

at::HostAllocator* pinned_allocator();
// Null if the address is in no block.
std::shared_ptr<PinnedBlock> pinned_block_at(const void* pointer);

}  // namespace torch_pjrt::backend
