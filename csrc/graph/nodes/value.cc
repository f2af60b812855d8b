#include "graph/nodes/value.h"

#include <cstring>

namespace torch_pjrt::graph {

PaddingPtr Padding::between(const hlo::Type& logical, const hlo::Type& padded) {
  return logical == padded ? nullptr
                           : std::make_shared<Padding>(Padding{logical, padded, padded.hash()});
}

void Padding::add(const std::byte* from, std::byte* to) const {
  // All ones is NaN in the common floats, as on the device.
  std::memset(to, padded.dtype == hlo::kBool ? 1 : 0xff, padded.bytes());
  for_each_row([&](int64_t compact, int64_t spread, int64_t bytes) {
    std::memcpy(to + spread, from + compact, bytes);
  });
}

void Padding::remove(const std::byte* from, std::byte* to) const {
  for_each_row([&](int64_t compact, int64_t spread, int64_t bytes) {
    std::memcpy(to + compact, from + spread, bytes);
  });
}

void Padding::for_each_row(const std::function<void(int64_t, int64_t, int64_t)>& visit) const {
  size_t last = logical.dims.size() - 1;
  int64_t item = byte_size(logical.dtype);
  for (; logical.dims[last] == padded.dims[last]; --last) item *= logical.dims[last];
  const int64_t bytes = logical.dims[last] * item;
  for (int64_t row = 0, rows = logical.bytes() / bytes; row < rows; ++row) {
    int64_t spread = 0, stride = padded.dims[last] * item, rest = row;
    for (size_t dim = last; dim-- > 0; stride *= padded.dims[dim]) {
      spread += rest % logical.dims[dim] * stride;
      rest /= logical.dims[dim];
    }
    visit(row * bytes, spread, bytes);
  }
}

void note_overwrite(Value& old, Value& next) {
  static std::atomic<uint64_t> storage_ids;
  if (old.storage_id == 0) {
    old.storage_id = ++storage_ids;
    old.is_initial = true;
  }
  next.storage_id = old.storage_id;
}

}  // namespace torch_pjrt::graph
