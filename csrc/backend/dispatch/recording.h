// Holds the device's lock for one op, and converts between tensors and values.
#pragma once

#include <ATen/core/TensorBase.h>

#include "backend/device/context.h"
#include "backend/device/generator.h"
#include "backend/device/storage.h"

namespace torch_pjrt::backend {

// How a tensor addresses its storage. It borrows from the tensor.
struct TensorView {
  explicit TensorView(const at::TensorBase& tensor);
  // A dense tensor at the start of the storage.
  TensorView(const c10::Storage& storage, const ops::Layout& layout);

  // One past its last byte.
  int64_t end_byte() const;
  // Whether the storage's value is exactly this tensor.
  bool is_whole_value() const;

  Slot* slot;
  hlo::DType dtype;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  int64_t offset;
  bool conjugated;
  bool negated;
  bool dense;
};

// Which phase an op belongs to, given whether it acts on lists of tensors as optimizers' ops do.
graph::Phase current_phase(bool per_tensor = false);

void append_layout(Key& key, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// No tensor may be destroyed while one of these lives: that can take Python's lock.
class Recording {
 public:
  // For its lifetime, it is told of all that its thread records, and chooses the phase.
  class Observer {
   public:
    Observer();
    virtual ~Observer();
    Observer(const Observer&) = delete;
    Observer& operator=(const Observer&) = delete;

    static bool is_active();
    // Tells the thread's observer, if it has one, that it is interrupted.
    static void interrupt();
    // Call before a collective is recorded or replayed.
    static void expect_collective();
    bool is_innermost() const;

    // By default, these give what they would without this observer.
    virtual graph::Recorder& recorder(Queue& queue);
    virtual ops::Signatures& signatures();
    virtual Slot& slot_for(Slot& slot, const c10::Storage& storage, const TensorView& view);
    virtual graph::RandomKey draw(const at::Generator& generator, uint64_t offsets);

    virtual void begin_op(Queue& queue) = 0;
    virtual void appended(const graph::Node& /*node*/) {}
    // For what cannot be done again by appending the same fragments.
    virtual void interrupted() = 0;
    // If not, a collective interrupts it.
    virtual bool holds_collectives() const { return false; }

   private:
    Observer* outer_;
  };

  Recording(Queue& queue, graph::Phase phase);

  // The tensors must not be empty.
  graph::ValuePtr read(const TensorView& view);
  // `layout` saves making one, if it happens to be the view's.
  void write(const TensorView& view, graph::ValuePtr value, const ops::LayoutPtr& layout = nullptr);

  // The same, but the storage keeps the shape that it has, or if it is empty becomes flat.
  void write_into(const TensorView& view, const graph::ValuePtr& value) {
    assign(*view.slot, through_view(view, value));
  }

  // Makes a value, which may be null, the whole of a storage.
  void store(Slot& slot, graph::ValuePtr value, ops::LayoutPtr layout);

  std::span<const graph::ValuePtr> append(graph::FragmentPtr fragment,
                                          std::vector<graph::ValuePtr> inputs,
                                          std::vector<uint64_t> operands,
                                          graph::CallSite site = graph::kUnknownSite);
  std::span<const graph::ValuePtr> append_collective(graph::FragmentPtr fragment,
                                                     std::vector<graph::ValuePtr> inputs,
                                                     runtime::GroupCallPtr call);

  // Call at the end of a replay, when no other reference to its values is held.
  void start_sealed();
  graph::Recorder& recorder() { return recorder_; }

 private:
  struct ValueWithLayout {
    graph::ValuePtr value;
    ops::LayoutPtr layout;
  };

  // Reads the view, or with `update` gives the storage's value after writing to it.
  ValueWithLayout through_view(const TensorView& view, const graph::ValuePtr& update);
  void type_raw_bytes(const TensorView& view);
  void assign(Slot& slot, ValueWithLayout stored);

  graph::Recorder& recorder_;
  std::scoped_lock<std::mutex> lock_;
};

// The key for an op that draws from the generator, or if there is none from the device's default.
graph::RandomKey draw(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                      uint64_t offsets = kOffsetsPerDraw);

// The user's line, if anything will need it.
graph::CallSite site_of(const graph::Fragment& fragment);

// Those of the process, unless an observer has its own.
ops::Signatures& current_signatures();

// Copies a tensor to the host in row-major order, once pending work has made it.
void download_later(Queue& queue, const at::TensorBase& source, runtime::DownloadPtr download);

// Starts pending work, and copies a value of the queue's to the host in row-major order.
void download(Queue& queue, const graph::ValuePtr& value, void* destination);

}  // namespace torch_pjrt::backend
