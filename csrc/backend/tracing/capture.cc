#include "backend/tracing/capture.h"

#include <algorithm>
#include <utility>

#include "backend/device/generator.h"

namespace torch_pjrt::backend {
namespace {

Slot& slot_of(const at::Tensor& tensor) { return *TensorView(tensor).slot; }

bool is_plain(const at::Tensor& tensor, c10::Device device) {
  return tensor.device() == device && tensor.has_storage() && !tensor._is_zerotensor() &&
         !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.storage().data_ptr().get() != nullptr;
}

// For each pointer, the position of the first that equals it.
void append_sharing(Key& key, std::vector<std::pair<const void*, size_t>>& pointers) {
  std::ranges::sort(pointers);
  const size_t start = key.size();
  key.resize(start + pointers.size());
  for (size_t i = 0, first = 0; i < pointers.size(); ++i) {
    if (pointers[i].first != pointers[first].first) first = i;
    key[start + pointers[i].second] = pointers[first].second;
  }
}

}  // namespace

std::optional<Key> Capture::key_of(const Tensors& inputs) {
  if (inputs.empty() || !inputs[0].is_privateuseone() || context().settings.launch_blocking) {
    return std::nullopt;
  }
  Key key{static_cast<uint64_t>(inputs[0].device().index()), context().signatures.global_state()};
  key.reserve(16 * inputs.size());
  std::vector<std::pair<const void*, size_t>> slots, values;
  const std::scoped_lock lock(queue_of(inputs[0].device().index()).mutex);
  for (const at::Tensor& input : inputs) {
    if (!is_plain(input, inputs[0].device())) return std::nullopt;
    const TensorView view(input);
    const Slot& slot = *view.slot;
    key.insert(key.end(), {static_cast<uint64_t>(input.scalar_type()),
                           static_cast<uint64_t>(view.offset), static_cast<uint64_t>(slot.bytes),
                           (view.conjugated ? 2U : 0U) | (view.negated ? 1U : 0U),
                           slot.value ? 1 + static_cast<uint64_t>(slot.layout->type.dtype) : 0});
    append_layout(key, view.sizes, view.strides);
    if (slot.value) append_layout(key, slot.layout->type.dims, slot.layout->strides);
    slots.emplace_back(&slot, slots.size());
    values.emplace_back(slot.value.get(), values.size());
  }
  append_sharing(key, slots);
  append_sharing(key, values);
  return key;
}

Tensors Capture::run(const Tensors& given) const {
  const c10::DeviceIndex device = given[0].device().index();
  if (replay.has_collectives()) Recording::Observer::expect_collective();
  std::vector<c10::Storage> fresh;
  for (const Contents& each : contents) {
    if (each.storage >= given.size()) fresh.push_back(new_storage(each.bytes, device));
  }
  const graph::RandomKey first = offsets > 0 ? draw({}, device, offsets) : graph::RandomKey();
  {
    Recording recording(queue_of(device), current_phase(is_optimizer));
    std::vector<graph::ValuePtr> values;
    values.reserve(given.size());
    for (const at::Tensor& input : given) values.push_back(slot_of(input).value);
    values = replay.append_to(recording.recorder(), std::move(values), [&](graph::RandomKey key) {
      return graph::RandomKey{first.seed, first.offset + (key.offset - first_offset)};
    });
    for (size_t i = 0; i < contents.size(); ++i) {
      const size_t storage = contents[i].storage;
      Slot& slot = storage < given.size()
                       ? slot_of(given[storage])
                       : decode_address(fresh[storage - given.size()].data_ptr().get()).slot;
      if (slot.value && values[i]) graph::note_overwrite(*slot.value, *values[i]);
      recording.store(slot, std::move(values[i]), contents[i].layout);
    }
    recording.start_sealed();
  }
  emit_compile_logs();

  Tensors results;
  results.reserve(outputs.size());
  for (const Output& output : outputs) {
    if (output.is_input) {
      results.push_back(given[output.storage]);
      continue;
    }
    const bool is_new = output.storage >= given.size();
    c10::Storage storage =
        is_new ? fresh[output.storage - given.size()] : given[output.storage].storage();
    results.emplace_back(at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), output.dtype));
    results.back().unsafeGetTensorImpl()->set_sizes_and_strides(output.sizes, output.strides,
                                                                output.offset);
  }
  return results;
}

GraphRun::GraphRun(const GraphTraits& traits, Tensors inputs)
    : traits_(traits),
      phase_(current_phase(traits.is_optimizer)),
      inputs_(std::move(inputs)),
      is_repeatable_(!inputs_.empty()) {
  if (inputs_.empty()) return;
  const std::scoped_lock lock(queue_of(inputs_[0].device().index()).mutex);
  for (const at::Tensor& input : inputs_) {
    const Slot& slot = slot_of(input);
    starts_.push_back({slot.value, slot.value.get(), slot.layout, slot.bytes});
  }
}

graph::RandomKey GraphRun::draw(const at::Generator& generator, uint64_t offsets) {
  const graph::RandomKey key = Observer::draw(generator, offsets);
  is_repeatable_ = is_repeatable_ && generator == default_generator(inputs_[0].device().index());
  first_offset_ = std::min(first_offset_, key.offset);
  end_offset_ = key.offset + offsets;
  return key;
}

void GraphRun::begin_op(Queue& queue) {
  graph::Recorder& own = recorder(queue);
  if (is_thread_capturing) {
    own.next_op();
  } else if (start_number_) {
    own.continue_phase(phase_);
  } else {
    own.begin_op(phase_);
  }
  if (!start_number_) {
    start_number_ = own.start_number();
    first_node_ = own.pending().size();
  }
  is_repeatable_ = is_repeatable_ && &queue == &queue_of(inputs_[0].device().index());
}

void GraphRun::interrupted() {
  is_repeatable_ = false;
  check_as(ErrorKind::kNotImplemented, !is_thread_capturing, "the graph needs a tensor's values");
}

std::shared_ptr<const Capture> GraphRun::finish(const Tensors& outputs) {
  if (!is_repeatable_) return nullptr;
  Queue& queue = queue_of(inputs_[0].device().index());
  const std::scoped_lock lock(queue.mutex);
  graph::Recorder& own = recorder(queue);
  if (!start_number_) first_node_ = own.pending().size();
  // Another thread may have started the nodes, or put its own among them.
  if (start_number_.value_or(own.start_number()) != own.start_number() ||
      first_node_ + node_count_ != own.pending().size()) {
    return nullptr;
  }
  const std::shared_ptr<const Capture> capture = seal(own, outputs);
  if (!is_thread_capturing) own.start_sealed();
  return capture;
}

std::shared_ptr<const Capture> GraphRun::seal(graph::Recorder& recorder,
                                              const Tensors& outputs) const {
  std::vector<Capture::Contents> contents;
  std::vector<graph::ValuePtr> results;
  std::vector<const graph::Value*> starts;
  std::map<const c10::StorageImpl*, size_t> storages;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Slot& slot = slot_of(inputs_[i]);
    if (slot.bytes != starts_[i].bytes) return nullptr;
    starts.push_back(starts_[i].address);
    const bool is_first =
        storages.try_emplace(inputs_[i].storage().unsafeGetStorageImpl(), i).second;
    // A write can keep the value and change only its layout, as a transposed copy does.
    if (is_first && (slot.value.get() != starts[i] || slot.layout != starts_[i].layout)) {
      contents.push_back({i, slot.layout, slot.bytes});
      results.push_back(slot.value);
    }
  }
  const size_t written = contents.size();
  std::vector<Capture::Output> views;
  for (const at::Tensor& output : outputs) {
    if (!is_plain(output, inputs_[0].device()) || output.is_conj() || output.is_neg())
      return nullptr;
    const auto [entry, is_new] = storages.try_emplace(output.storage().unsafeGetStorageImpl(),
                                                      inputs_.size() + contents.size() - written);
    const size_t storage = entry->second;
    if (is_new) {
      const Slot& slot = slot_of(output);
      contents.push_back({storage, slot.layout, slot.bytes});
      results.push_back(slot.value);
    }
    views.push_back({storage, storage < inputs_.size() && output.is_same(inputs_[storage]),
                     output.dtype(), output.sizes().vec(), output.strides().vec(),
                     output.storage_offset()});
  }

  // A decoder's token writes to its cache, and is worth compiling whole since it is run so often.
  const bool decodes = traits_.is_inference && !traits_.is_optimizer && written > 0 &&
                       graph::is_bound_by_launches(recorder.pending().subspan(first_node_));
  using graph::Sealing;
  const Sealing::Mode mode = traits_.wants_one_launch || decodes ? Sealing::kOneProgram
                             : traits_.has_declared_sizes        ? Sealing::kAllPrograms
                                                                 : Sealing::kLongPrograms;
  return std::make_shared<Capture>(
      graph::Replay(recorder.seal(first_node_, {mode, phase_.kind}), starts, results),
      std::move(contents), std::move(views), traits_.is_optimizer, first_offset_,
      end_offset_ > first_offset_ ? end_offset_ - first_offset_ : 0);
}

}  // namespace torch_pjrt::backend
