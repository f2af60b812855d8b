#include "backend/tracing/dry_run.h"

#include <c10/core/AutogradState.h>

#include "backend/device/generator.h"

namespace torch_pjrt::backend {
namespace {

// The layout in which the run expects the values of a storage that has none yet.
ops::LayoutPtr expected_layout(const Slot& slot, const TensorView& view) {
  if (slot.layout && slot.layout->type.bytes() == slot.bytes) return slot.layout;
  ops::Layout layout{{view.dtype, view.sizes.vec()}, view.strides.vec()};
  if (!view.dense || layout.type.bytes() != slot.bytes) {
    const hlo::DType dtype = slot.bytes % byte_size(view.dtype) == 0 ? view.dtype : hlo::kU8;
    layout = {{dtype, {slot.bytes / byte_size(dtype)}}, {1}};
  }
  return std::make_shared<ops::Layout>(std::move(layout));
}

}  // namespace

graph::ValuePtr StorageInput::read(Recording& recording) const {
  return recording.read(TensorView(storage, *layout));
}

graph::RandomKey Draws::note(const at::Generator& generator, uint64_t offsets) {
  const graph::RandomKey key = next_key(generator, offsets);
  auto range = std::ranges::find(ranges_, generator, &Range::generator);
  if (range == ranges_.end()) range = ranges_.insert(range, {generator, key, 0});
  check_as(ErrorKind::kNotImplemented,
           key.seed == range->first.seed && key.offset >= range->first.offset,
           "a generator cannot be seeded between the draws of a captured graph");
  const uint64_t offset = key.offset - range->first.offset;
  range->offsets = std::max(range->offsets, offset + offsets);
  return {static_cast<uint64_t>(range - ranges_.begin()), offset};
}

void Draws::restore_generators() const {
  for (const Range& range : ranges_) {
    at::Generator generator = range.generator;
    const std::scoped_lock lock(generator.mutex());
    // Another thread may have drawn too, and its offsets must not be given out again.
    if (generator.get_offset() == range.first.offset + range.offsets) {
      generator.set_offset(range.first.offset);
    }
  }
}

graph::Rekey Draws::draw_again(c10::DeviceIndex device) const {
  std::vector<graph::RandomKey> firsts;
  firsts.reserve(ranges_.size());
  for (const Range& range : ranges_) firsts.push_back(draw(range.generator, device, range.offsets));
  return [firsts = std::move(firsts)](graph::RandomKey key) {
    return graph::RandomKey{firsts[key.seed].seed, firsts[key.seed].offset + key.offset};
  };
}

// A backward pass must stay on this thread to be seen.
DryRun::DryRun(c10::DeviceIndex device, std::string what, bool holds_collectives)
    : queue_(queue_of(device)),
      what_(std::move(what)),
      holds_collectives_(holds_collectives),
      was_multithreaded_(c10::AutogradState::get_tls_state().get_multithreading_enabled()),
      recorder_(queue_.null_launcher, false) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

DryRun::~DryRun() {
  draws_.restore_generators();
  if (!is_innermost()) return;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
  is_thread_capturing = was_capturing_;
}

std::vector<DryRun::Touched*> DryRun::live_storages() {
  std::vector<Touched*> live;
  for (Touched& touched : touched_) {
    if (touched.storage.expired()) {
      touched.slot = {};
    } else {
      live.push_back(&touched);
    }
  }
  return live;
}

void DryRun::leave_layouts() {
  for (const Touched* touched : live_storages()) {
    const c10::Storage storage(touched->storage.lock());
    if (!storage) continue;
    Slot& slot = decode_address(storage.data_ptr().get()).slot;
    const std::scoped_lock lock(queue_.mutex);
    if (!slot.value) slot.layout = touched->slot.layout;
  }
}

graph::Recorder& DryRun::recorder(Queue& queue) {
  if (&queue != &queue_) interrupted();
  return recorder_;
}

Slot& DryRun::slot_for(Slot& slot, const c10::Storage& storage, const TensorView& view) {
  Touched*& touched = by_serial_[slot.serial];
  if (touched == nullptr) {
    touched = &touched_.emplace_back(storage.getWeakStorageImpl(),
                                     Slot{.device = slot.device, .serial = slot.serial});
    const bool is_old = slot.serial < first_serial_;
    // An enclosing run need not know of what this one makes.
    const Slot& outer = is_old ? Observer::slot_for(slot, storage, view) : slot;
    if (outer.value || (is_old && slot.bytes > 0)) {
      touched->input = {storage, outer.value ? outer.layout : expected_layout(outer, view)};
      touched->slot.layout = touched->input.layout;
      touched->slot.value = touched->start =
          std::make_shared<graph::Value>(touched->input.layout->type);
    }
  }
  touched->slot.bytes = slot.bytes;
  return touched->slot;
}

void DryRun::begin_op(Queue& /*queue*/) {
  recorder_.next_op();
  if (current_phase().kind == graph::Phase::kBackward) last_backward_op_ = recorder_.op_number();
}

void DryRun::interrupted() {
  was_interrupted_ = true;
  fail_as(ErrorKind::kNotImplemented, what_,
          " cannot hold an op that reads values on the host or from pinned memory, runs on the "
          "CPU, or involves another device",
          holds_collectives_ ? " or another rank's host" : " or rank");
}

}  // namespace torch_pjrt::backend
