// Copies to, from and within the device.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TracerMode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "backend/device/dtypes.h"
#include "backend/device/errors.h"
#include "backend/device/event.h"
#include "backend/device/pinned_memory.h"
#include "backend/dispatch/fallback.h"
#include "backend/dispatch/kernel.h"
#include "backend/dispatch/recording.h"
#include "ops/core/narrow_int64.h"
#include "ops/core/view.h"
#include "runtime/switches.h"

namespace torch_pjrt::backend {
namespace {

using at::Tensor;

// Up to this size, fetching a whole storage is cheaper than compiling a program to slice it.
constexpr int64_t kSmallBytes = 1 << 16;

bool is_row_major(const Tensor& host, c10::ScalarType dtype, c10::IntArrayRef sizes) {
  return host.is_cpu() && host.scalar_type() == dtype && host.sizes() == sizes &&
         host.is_contiguous() && !host.is_conj() && !host.is_neg() && !host._is_zerotensor();
}

Tensor host_empty(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  return at::empty(sizes, at::TensorOptions(dtype).device(c10::kCPU));
}

// Pending work, launches in flight and loaded programs all hold memory that can be freed.
template <class Allocate>
runtime::CellPtr retry_after_freeing_memory(Queue& queue, Allocate allocate) {
  try {
    return allocate();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kOutOfMemory) throw;
  }
  queue.flush();
  queue.device.free_memory();
  return allocate();
}

void check_fits_in_32_bits(const Tensor& host) {
  const bool is_signed = host.scalar_type() == at::kLong;
  if (!is_signed && host.scalar_type() != at::kUInt64) return;
  for (int64_t value :
       std::span(static_cast<const int64_t*>(host.const_data_ptr()), host.numel())) {
    check(is_signed ? std::in_range<int32_t>(value) : std::in_range<uint32_t>(value),
          "copy_: the value ", value, ops::kNarrowInt64);
  }
}

// From the start of its storage.
std::pair<int64_t, int64_t> bytes_spanned_by(const Tensor& host) {
  const int64_t item = host.element_size(), offset = host.storage_offset();
  return {offset * item,
          at::detail::computeStorageNbytes(host.sizes(), host.strides(), item, offset)};
}

std::shared_ptr<PinnedBlock> pinned_block_of(const Tensor& host) {
  return host.is_cpu() && host.has_storage() ? pinned_block_at(host.storage().data()) : nullptr;
}

// As on a stream, a copy comes after an earlier one into the same memory.
void await_copies_into(const Tensor& host) {
  const std::shared_ptr<PinnedBlock> block = pinned_block_of(host);
  if (!block) return;
  std::unique_lock lock(block->mutex);
  const std::vector<PinnedBlock::Copy> copies = block->copies;
  lock.unlock();
  const auto [begin, end] = bytes_spanned_by(host);
  for (const PinnedBlock::Copy& copy : copies) {
    if (copy.end <= begin || end <= copy.begin) continue;
    Queue& queue = queue_of(copy.device);
    {
      const std::scoped_lock recording(queue.mutex);
      if (!copy.download->outcome) queue.recorder.flush();
    }
    if (const runtime::FailurePtr failure = queue.device.await(*copy.download)) {
      queue.synchronize();
      std::rethrow_exception(failure->on_read());
    }
  }
}

// Scripts often read a small copy without waiting, which a GPU mostly lets pass. Hooks of a
// backward pass do not, and copy small gradients too.
bool starts_fetch(const Tensor& self, const Tensor& source) {
  const bool is_large = std::cmp_greater_equal(source.nbytes(), kSmallBytes);
  const std::shared_ptr<PinnedBlock> block = pinned_block_of(self);
  if (!block || self.scalar_type() != source.scalar_type() || self.sizes() != source.sizes() ||
      !self.is_non_overlapping_and_dense() || self.is_conj() || self.is_neg() ||
      !(is_large || current_phase().kind == graph::Phase::kBackward)) {
    return false;
  }
  std::vector<int64_t> order = hlo::range(self.dim());
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return self.stride(dim); });
  const auto download =
      std::make_shared<runtime::Download>(self.mutable_data_ptr(), self.nbytes(), block);
  const c10::DeviceIndex device = source.device().index();
  download_later(queue_of(device), source.permute(order), download);
  const auto [begin, end] = bytes_spanned_by(self);
  const std::scoped_lock lock(block->mutex);
  std::erase_if(block->copies,
                [](const PinnedBlock::Copy& copy) { return copy.download->is_done(); });
  block->copies.push_back({download, device, begin, end});
  return true;
}

void upload(const Tensor& self, const Tensor& source) {
  const TensorView view(self);
  const hlo::Type type{view.dtype, self.sizes().vec()};
  Queue& queue = queue_of(self.device().index());
  // A replay on CUDA would read pinned memory again.
  if (is_thread_capturing && source.is_pinned()) Recording::Observer::interrupt();
  Tensor host;
  const auto data = [&] {
    host = is_row_major(source, self.scalar_type(), self.sizes())
               ? source
               : host_empty(self.sizes(), self.scalar_type()).copy_(source);
    if (runtime::switches.narrows_int64) check_fits_in_32_bits(host);
    return host.const_data_ptr();
  };
  runtime::CellPtr cell =
      retry_after_freeing_memory(queue, [&] { return queue.launcher.upload(type, data); });
  host.reset();
  Recording recording(queue, current_phase());
  recording.write(view, recording.recorder().adopt(std::move(cell), type));
}

// The tensor as a view of a host copy of its whole storage.
Tensor view_on_host(const Tensor& source, const TensorView& view, const graph::ValuePtr& value,
                    const ops::Layout& layout) {
  Tensor base = host_empty(layout.type.dims, to_torch(layout.type.dtype));
  download(queue_of(source.device().index()), value, base.mutable_data_ptr());
  if (base.strides() != layout.strides) {
    base = at::empty_strided(layout.type.dims, layout.strides, base.options()).copy_(base);
  }
  Tensor tensor = host_empty({0}, source.scalar_type());
  tensor.set_(base.storage(), view.offset, view.sizes, view.strides);
  tensor._set_conj(view.conjugated);
  tensor._set_neg(view.negated);
  return tensor;
}

void fetch(const Tensor& self, const Tensor& source) {
  Queue& queue = queue_of(source.device().index());
  const TensorView view(source);
  const auto wanted = static_cast<int64_t>(source.nbytes());
  graph::ValuePtr value;
  ops::LayoutPtr whole;
  {
    Recording recording(queue, current_phase());
    const Slot& slot = *view.slot;
    if (slot.value && !view.is_whole_value() && view.end_byte() <= slot.value->bytes &&
        slot.value->bytes <= std::max(2 * wanted, kSmallBytes)) {
      whole = slot.layout;
    }
    value = whole ? slot.value : recording.read(view);
  }
  const StreamPosition now(source.device().index());
  if (whole) {
    self.copy_(view_on_host(source, view, value, *whole));
  } else if (is_row_major(self, source.scalar_type(), source.sizes())) {
    download(queue, value, self.mutable_data_ptr());
  } else {
    const Tensor host = host_empty(source.sizes(), source.scalar_type());
    download(queue, value, host.mutable_data_ptr());
    self.copy_(host);
  }
  if (queue.device.is_idle()) now.note_finished();
}

void copy_through_host(const Tensor& self, const Tensor& source) {
  const Tensor host = host_empty(source.sizes(), source.scalar_type());
  fetch(host, source);
  upload(self, host);
}

// Chip to chip, without waiting for either. False for a value that the host must trim, or a
// plugin that cannot.
bool copy_across(const Tensor& self, const Tensor& source) {
  Recording::Observer::interrupt();
  Queue &from = queue_of(source.device().index()), &to = queue_of(self.device().index());
  if (from.device.info().id == to.device.info().id || context().settings.dry_run) return false;
  if (self.scalar_type() != source.scalar_type() || self.sizes() != source.sizes()) {
    self.copy_(source.to(self.device()));
    return true;
  }
  graph::ValuePtr value;  // Holding it keeps its buffer from being donated.
  runtime::CellPtr cell;
  {
    Recording recording(from, current_phase());
    value = recording.read(TensorView(source));
    recording.recorder().flush();
    if (value->padding) return false;
    cell = value->cell;
  }
  from.device.prepare_copy(*cell);
  try {
    cell = retry_after_freeing_memory(to, [&] { return to.device.copy(*cell); });
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kNotImplemented) return false;
    throw;
  }
  const TensorView view(self);
  Recording recording(to, current_phase());
  recording.write(view,
                  recording.recorder().adopt(std::move(cell), {view.dtype, self.sizes().vec()}));
  return true;
}

void copy_within(const Tensor& self, const Tensor& source) {
  at::assert_no_partial_overlap(self, source);
  if (self.scalar_type() == source.scalar_type()) {
    // Values are immutable, so both storages can hold the same one.
    const Tensor expanded = self.sizes() == source.sizes() ? source : source.expand(self.sizes());
    Recording recording(queue_of(self.device().index()), current_phase());
    return recording.write(TensorView(self), recording.read(TensorView(expanded)));
  }
  if (!to_hlo(self.scalar_type()) || !to_hlo(source.scalar_type())) {
    note_fallback("aten::copy_", c10::str("StableHLO cannot convert ", source.scalar_type(), " to ",
                                          self.scalar_type()));
    return copy_through_host(self, source);
  }
  if (source.is_complex() && !self.is_complex() && self.scalar_type() != c10::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  static const auto& kernel = *new Kernel(op.schema(), ops::converting_copy, false);
  c10::Stack stack{self, source, false};
  kernel(op, {}, &stack);
}

// An upload waits for no program, and is done with its host memory when it returns.
Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  TORCH_CHECK(!self._is_zerotensor(),
              "ZeroTensors are immutable. Use clone() to get a mutable one.");
  if (source._is_zerotensor()) return self.zero_();
  if (self.is_same(source)) return self;
  TORCH_CHECK(at::is_expandable_to(source.sizes(), self.sizes()), "copy_: shape ", source.sizes(),
              " cannot be broadcast to ", self.sizes());
  at::assert_no_internal_overlap(self);
  if (self.numel() == 0) return self;
  guarded([&] {
    await_copies_into(source.is_privateuseone() ? self : source);
    if (!source.is_privateuseone()) return upload(self, source);
    if (non_blocking && starts_fetch(self, source)) return;
    if (!self.is_privateuseone()) return fetch(self, source);
    if (self.device() == source.device()) return copy_within(self, source);
    if (!copy_across(self, source)) copy_through_host(self, source);
  });
  return self;
}

Tensor copy_from(const Tensor& source, const Tensor& destination, bool non_blocking) {
  Tensor self = destination;
  return copy(self, source, non_blocking);
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& destination) {
  return copy_from(source, destination.resize_(source.sizes()), false);
}

c10::Scalar item(const Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "item: the tensor is empty");
  const at::tracer::impl::NoTracerDispatchMode untraced;
  const Tensor host = host_empty(self.sizes(), self.scalar_type());
  guarded([&] { fetch(host, self); });
  return host.item();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("copy_", copy);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_local_scalar_dense", item);
}

// A copy applies these bits itself. Their fallbacks would call it again, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace torch_pjrt::backend
