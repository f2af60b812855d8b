// A storage points at one immutable value, or at nothing.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "graph/nodes/history.h"
#include "ops/core/signature.h"

namespace torch_pjrt::backend {

struct Slot {
  graph::ValuePtr value;
  // The tensor that last wrote the whole value. Its sizes are the logical ones.
  ops::LayoutPtr layout;
  std::shared_ptr<graph::History> history;  // Null unless it has been overwritten.
  int64_t bytes = 0;
  c10::DeviceIndex device = 0;
  uint32_t number = 0;
  uint64_t serial = 0;  // Grows with each allocation, whereas numbers are used again.
};

uint64_t next_slot_serial();

struct DecodedAddress {
  Slot& slot;
  int64_t byte_offset;
};

// A storage's address is distinct and stable, and leaves room for its bytes, so that pointer
// arithmetic works. It is not memory: it encodes the slot.
DecodedAddress decode_address(const void* address);

c10::Allocator* device_allocator();
c10::Storage new_storage(int64_t bytes, c10::DeviceIndex device);
// Keeps the storage's identity, and as much of its contents as fits.
void resize_storage(const c10::Storage& storage, int64_t bytes);
// Returns each storage whose value has failed, with an error that has been raised, to its old one.
void restore_old_values(c10::DeviceIndex device);

}  // namespace torch_pjrt::backend
