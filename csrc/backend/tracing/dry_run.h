// Records a thread's ops without running them or changing any storage, so that they can become a
// captured graph or the body of a loop.
#pragma once

#include <ATen/core/Tensor.h>

#include "backend/dispatch/recording.h"

namespace torch_pjrt::backend {

using Tensors = std::vector<at::Tensor>;

// The value that a storage holds when recorded work is appended, in the layout that the work
// expects.
struct StorageInput {
  graph::ValuePtr read(Recording& recording) const;

  c10::Storage storage;
  ops::LayoutPtr layout;
};

// The draws of recorded work. A recorded key has a generator's position in this list as its seed,
// and counts its offset from where the generator stood.
class Draws {
 public:
  // The generator moves on as usual, so that saving and restoring its state repeats a draw.
  graph::RandomKey note(const at::Generator& generator, uint64_t offsets);
  void restore_generators() const;
  // Moves each generator past all its draws, and gives the keys for them.
  graph::Rekey draw_again(c10::DeviceIndex device) const;

 private:
  struct Range {
    at::Generator generator;
    graph::RandomKey first;
    uint64_t offsets;
  };

  std::vector<Range> ranges_;
};

// While it lives, this thread's ops see a private copy of each storage's slot. An op that needs
// values raises NotImplementedError.
class DryRun final : public Recording::Observer {
 public:
  struct Touched {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    Slot slot;
    StorageInput input = {};          // Empty for a storage that was made during the run.
    graph::ValuePtr start = nullptr;  // What stands for the input's value.
  };

  // `what` names the run in errors.
  DryRun(c10::DeviceIndex device, std::string what, bool holds_collectives = false);
  ~DryRun() override;

  // Forgets the storages that have been freed, and returns the others in the order of first use.
  std::vector<Touched*> live_storages();
  // Gives each live storage that is still empty the layout that the run left in it. A later run
  // that reads the storage then expects that one.
  void leave_layouts();
  graph::Recorder& recorder() { return recorder_; }
  const Draws& draws() const { return draws_; }
  uint64_t last_backward_op() const { return last_backward_op_; }
  bool was_interrupted() const { return was_interrupted_; }

 private:
  graph::Recorder& recorder(Queue& queue) override;
  Slot& slot_for(Slot& slot, const c10::Storage& storage, const TensorView& view) override;
  graph::RandomKey draw(const at::Generator& generator, uint64_t offsets) override {
    return draws_.note(generator, offsets);
  }
  void begin_op(Queue& queue) override;
  void interrupted() override;
  bool holds_collectives() const override { return holds_collectives_; }

  Queue& queue_;
  const std::string what_;
  const bool holds_collectives_;
  const uint64_t first_serial_ = next_slot_serial();
  const bool was_multithreaded_;
  const bool was_capturing_ = std::exchange(is_thread_capturing, true);
  graph::Recorder recorder_;
  std::deque<Touched> touched_;
  std::unordered_map<uint64_t, Touched*> by_serial_;
  Draws draws_;
  uint64_t last_backward_op_ = 0;
  bool was_interrupted_ = false;
};

}  // namespace torch_pjrt::backend
