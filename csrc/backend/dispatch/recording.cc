#include "backend/dispatch/recording.h"

#include <torch/csrc/autograd/graph_task.h>

#include "backend/device/dtypes.h"
#include "ops/core/view.h"
#include "runtime/waiting.h"

namespace torch_pjrt::backend {
namespace {

// The first word of a key. An op's is the address of its kernel.
enum ViewKey : uint8_t { kReadKey = 1, kWriteKey = 2 };

thread_local Recording::Observer* observer = nullptr;

void attend_to_peers(Queue& queue, graph::Phase phase) {
  std::unique_lock lock(queue.mutex);
  const runtime::SizeExchange::Outcome awaited = queue.recorder.awaited_by_op(phase);
  lock.unlock();
  // DTensor calls ops with Python's lock held.
  if (awaited.valid()) python_hooks.run_without_lock([&] { runtime::wait_for(awaited); });
  // A loop that never reads would otherwise go on without the other ranks.
  if (phase.kind == graph::Phase::kForward && observer == nullptr &&
      queue.device.take_lost_group()) {
    queue.synchronize();
  }
}

// A backward pass may be on a thread of autograd's that others share, so it never waits here.
Queue& after_queue_limit(Queue& queue, graph::Phase phase) {
  if (phase.kind != graph::Phase::kBackward) queue.device.limit_queue_depth();
  if (queue.device.has_peers()) attend_to_peers(queue, phase);
  return queue;
}

bool matches(const TensorView& view, const ops::Layout& layout) {
  if (view.dtype != layout.type.dtype || view.sizes != layout.type.dims) return false;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.sizes[i] != 1 && view.strides[i] != layout.strides[i]) return false;
  }
  return true;
}

ops::Layout layout_of(const TensorView& view) {
  return {{view.dtype, view.sizes.vec()}, view.strides.vec()};
}

bool is_plain_prefix(const TensorView& view) {
  return view.dense && view.offset == 0 && !view.conjugated && !view.negated;
}

void check_in_storage(const TensorView& view) {
  if (view.end_byte() <= view.slot->bytes) return;
  fail("a tensor of sizes ", view.sizes, ", strides ", view.strides, " and offset ", view.offset,
       " needs ", view.end_byte(), " bytes, but its storage has ", view.slot->bytes);
}

ops::Call view_call(const TensorView& view, int64_t capacity, bool is_write) {
  ops::Call call;
  call.name = is_write ? "as_strided_scatter" : "as_strided";
  call.args.resize(ops::kViewSigns + 1);
  const auto describe = [&](ops::ViewArg position, const ops::Layout& layout) {
    ops::Arg& arg = call.args[position];
    arg.kind = ops::Arg::kTensor;
    arg.type = layout.type;
    arg.strides = layout.strides;
    arg.index = position;
  };
  if (view.slot->value) describe(ops::kViewBase, *view.slot->layout);
  describe(ops::kViewTensor, layout_of(view));
  ops::Arg& offset = call.args[ops::kViewOffset];
  offset.kind = ops::Arg::kScalar;
  offset.type.dtype = hlo::kI64;
  offset.index = 0;
  call.args[ops::kViewCapacity].fixed_integers = {capacity};
  call.args[ops::kViewSigns].fixed_integers = {view.conjugated ? 1 : 0, view.negated ? 1 : 0};
  return call;
}

}  // namespace

TensorView::TensorView(const at::TensorBase& tensor)
    : dtype(stored_dtype(tensor.scalar_type())),
      sizes(tensor.sizes()),
      strides(tensor.strides()),
      offset(tensor.storage_offset()),
      conjugated(tensor.is_conj()),
      negated(tensor.is_neg()),
      dense(tensor.is_non_overlapping_and_dense()) {
  const DecodedAddress place = decode_address(tensor.storage().data_ptr().get());
  slot =
      observer != nullptr ? &observer->slot_for(place.slot, tensor.storage(), *this) : &place.slot;
  if (place.byte_offset == 0) return;
  check(place.byte_offset % byte_size(dtype) == 0, "a slice of a storage that starts at byte ",
        place.byte_offset, " cannot hold ", dtype);
  offset += place.byte_offset / byte_size(dtype);
}

TensorView::TensorView(const c10::Storage& storage, const ops::Layout& layout)
    : slot(&decode_address(storage.data_ptr().get()).slot),
      dtype(layout.type.dtype),
      sizes(layout.type.dims),
      strides(layout.strides),
      offset(0),
      conjugated(false),
      negated(false),
      dense(true) {
  if (observer != nullptr) slot = &observer->slot_for(*slot, storage, *this);
}

int64_t TensorView::end_byte() const {
  int64_t last = offset;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return (last + 1) * byte_size(dtype);
}

bool TensorView::is_whole_value() const {
  return slot->value && is_plain_prefix(*this) && matches(*this, *slot->layout);
}

graph::Phase current_phase(bool per_tensor) {
  const int task = torch::autograd::get_current_graph_task_id();
  if (task >= 0) return {graph::Phase::kBackward, task};
  return {per_tensor ? graph::Phase::kOptimizer : graph::Phase::kForward};
}

void append_layout(Key& key, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  key.push_back(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    key.push_back(sizes[i]);
    key.push_back(strides[i]);
  }
}

Recording::Observer::Observer() : outer_(std::exchange(observer, this)) {}

// A capture that was never ended may be destroyed on any thread.
Recording::Observer::~Observer() {
  if (is_innermost()) observer = outer_;
}

bool Recording::Observer::is_active() { return observer != nullptr; }

void Recording::Observer::interrupt() {
  if (observer != nullptr) observer->interrupted();
}

void Recording::Observer::expect_collective() {
  for (Observer* each = observer; each != nullptr; each = each->outer_) {
    if (!each->holds_collectives()) each->interrupted();
  }
}

bool Recording::Observer::is_innermost() const { return observer == this; }

graph::Recorder& Recording::Observer::recorder(Queue& queue) {
  return outer_ != nullptr ? outer_->recorder(queue) : queue.recorder;
}

ops::Signatures& Recording::Observer::signatures() {
  return outer_ != nullptr ? outer_->signatures() : context().signatures;
}

Slot& Recording::Observer::slot_for(Slot& slot, const c10::Storage& storage,
                                    const TensorView& view) {
  return outer_ != nullptr ? outer_->slot_for(slot, storage, view) : slot;
}

graph::RandomKey Recording::Observer::draw(const at::Generator& generator, uint64_t offsets) {
  return outer_ != nullptr ? outer_->draw(generator, offsets) : next_key(generator, offsets);
}

Recording::Recording(Queue& queue, graph::Phase phase)
    : recorder_(observer != nullptr ? observer->recorder(queue) : queue.recorder),
      lock_(after_queue_limit(queue, phase).mutex) {
  if (observer != nullptr) {
    observer->begin_op(queue);
  } else {
    queue.recorder.begin_op(phase);
  }
}

graph::ValuePtr Recording::read(const TensorView& view) {
  if (view.is_whole_value()) return view.slot->value;
  type_raw_bytes(view);
  return view.is_whole_value() ? view.slot->value : through_view(view, nullptr).value;
}

void Recording::write(const TensorView& view, graph::ValuePtr value, const ops::LayoutPtr& layout) {
  Slot& slot = *view.slot;
  // The first piece of an empty storage is written as any other, so that ranks record alike.
  const int64_t written = slot.value ? std::min(slot.value->bytes, slot.bytes) : slot.bytes;
  if (!is_plain_prefix(view) || value->bytes < written || value->bytes > slot.bytes) {
    return assign(slot, through_view(view, value));
  }
  for (const ops::LayoutPtr* known : {&layout, &std::as_const(slot.layout)}) {
    if (*known && matches(view, **known)) return assign(slot, {std::move(value), *known});
  }
  assign(slot, {std::move(value), std::make_shared<ops::Layout>(layout_of(view))});
}

std::span<const graph::ValuePtr> Recording::append(graph::FragmentPtr fragment,
                                                   std::vector<graph::ValuePtr> inputs,
                                                   std::vector<uint64_t> operands,
                                                   graph::CallSite site) {
  const graph::Node& node =
      recorder().append(std::move(fragment), std::move(inputs), std::move(operands), site);
  if (observer != nullptr) observer->appended(node);
  return node.outputs();
}

void Recording::start_sealed() {
  if (observer == nullptr) recorder().start_sealed();
}

std::span<const graph::ValuePtr> Recording::append_collective(graph::FragmentPtr fragment,
                                                              std::vector<graph::ValuePtr> inputs,
                                                              runtime::GroupCallPtr call) {
  const graph::Node& node =
      recorder().append_collective(std::move(fragment), std::move(inputs), std::move(call));
  if (observer != nullptr) observer->appended(node);
  return node.outputs();
}

Recording::ValueWithLayout Recording::through_view(const TensorView& view,
                                                   const graph::ValuePtr& update) {
  check_in_storage(view);
  const Slot& slot = *view.slot;
  const int64_t item = byte_size(view.dtype), capacity = (slot.bytes + item - 1) / item;

  thread_local Key scratch;
  Key& key = scratch;
  key.assign({update ? kWriteKey : kReadKey, static_cast<uint64_t>(view.dtype),
              static_cast<uint64_t>(capacity), view.conjugated, view.negated});
  append_layout(key, view.sizes, view.strides);
  if (slot.value) {
    key.push_back(static_cast<uint64_t>(slot.layout->type.dtype));
    append_layout(key, slot.layout->type.dims, slot.layout->strides);
  }

  const std::array numbers{ops::Number::of(view.offset)};
  ops::Signatures& signatures = current_signatures();
  ops::LoweredPtr lowered = signatures.find(key, numbers);
  if (!lowered) {
    lowered = signatures.lower(key, update ? ops::write_view : ops::read_view,
                               view_call(view, capacity, update != nullptr), numbers);
  }
  std::vector<graph::ValuePtr> inputs;
  inputs.reserve(lowered->inputs.size() + 1);
  for (int input : lowered->inputs) inputs.push_back(input == ops::kViewBase ? slot.value : update);
  return {append(lowered->fragment, std::move(inputs), lowered->operand_bits(numbers))[0],
          lowered->results[0].layout};
}

// torch.load fills a storage as bytes. Giving it the type of its first reader saves converting it
// at every read. Only dtypes in which every bit pattern survives are adopted, so a narrow float is
// stored as an integer.
void Recording::type_raw_bytes(const TensorView& view) {
  Slot& slot = *view.slot;
  if (!slot.value || slot.layout->type.dtype != hlo::kU8) return;
  const int64_t item = byte_size(view.dtype);
  if (view.dtype == hlo::kU8 || view.dtype == hlo::kBool || hlo::real_of(view.dtype) == hlo::kF64 ||
      slot.bytes % item != 0) {
    return;
  }
  const int64_t size = slot.bytes / item, stride = 1;
  TensorView whole = view;
  if (hlo::is_float(view.dtype) && item < 4) whole.dtype = item == 1 ? hlo::kI8 : hlo::kI16;
  if (!is_plain_prefix(view) || view.end_byte() != slot.bytes) {
    whole.sizes = c10::IntArrayRef(&size, 1);
    whole.strides = c10::IntArrayRef(&stride, 1);
    whole.offset = 0;
    whole.conjugated = whole.negated = false;
    whole.dense = true;
  }
  write(whole, through_view(whole, nullptr).value);
}

void Recording::assign(Slot& slot, ValueWithLayout stored) {
  if (slot.value) graph::note_overwrite(*slot.value, *stored.value);
  store(slot, std::move(stored.value), std::move(stored.layout));
}

void Recording::store(Slot& slot, graph::ValuePtr value, ops::LayoutPtr layout) {
  if (slot.value && value) {
    recorder().back_up(slot.history, {std::move(slot.value), std::move(slot.layout)},
                       {value, layout});
  } else {
    slot.history = nullptr;
  }
  slot.value = std::move(value);
  slot.layout = std::move(layout);
}

graph::RandomKey draw(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                      uint64_t offsets) {
  const at::Generator& chosen =
      generator && generator->defined() ? *generator : default_generator(device);
  TORCH_CHECK(chosen.device().type() == kDeviceType,
              "Expected a 'tpu' device type for generator but found '", chosen.device().type(),
              "'");
  return observer != nullptr ? observer->draw(chosen, offsets) : next_key(chosen, offsets);
}

graph::CallSite site_of(const graph::Fragment& fragment) {
  const bool is_wanted = !fragment.checks.empty() || graph::wants_lines() ||
                         runtime::tracer.is_on() || context().settings.journal;
  return is_wanted ? python_hooks.call_site() : graph::kUnknownSite;
}

ops::Signatures& current_signatures() {
  return observer != nullptr ? observer->signatures() : context().signatures;
}

void download_later(Queue& queue, const at::TensorBase& source, runtime::DownloadPtr download) {
  Recording::Observer::interrupt();
  Recording recording(queue, current_phase());
  recording.recorder().download_later(recording.read(TensorView(source)), std::move(download));
}

void download(Queue& queue, const graph::ValuePtr& value, void* destination) {
  using Entry = graph::Journal::Entry;
  Recording::Observer::interrupt();
  constexpr const char* kWaits = "called a synchronizing operation, which reads from the device";
  TORCH_CHECK(sync_debug_mode != SyncDebugMode::kError, kWaits);
  if (sync_debug_mode == SyncDebugMode::kWarn) {
    TORCH_WARN(kWaits);
  }
  const graph::CallSite site = queue.journal ? python_hooks.call_site() : graph::kUnknownSite;
  std::unique_lock lock(queue.mutex);
  queue.recorder.flush();
  if (queue.journal) {
    const Entry::Kind kind =
        queue.reader.is_placeholder(*value) ? Entry::kPlaceholderRead : Entry::kRead;
    queue.journal->note(kind, queue.recorder.op_number(), site);
  }
  queue.reader.download(*value, destination, [&] {
    lock.unlock();
    emit_compile_logs();
  });
}

}  // namespace torch_pjrt::backend
