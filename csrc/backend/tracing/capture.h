// A graph from torch.compile runs once through the dispatcher, and what it records is sealed. A
// later call with the same layouts appends the sealed nodes again, and runs no op.
#pragma once

#include "backend/tracing/dry_run.h"
#include "graph/replay.h"

namespace torch_pjrt::backend {

// What the backend knows of a graph before it runs.
struct GraphTraits {
  bool is_optimizer = false;
  bool is_inference = false;
  bool wants_one_launch = false;  // mode="reduce-overhead".
  bool has_declared_sizes = false;
};

struct Capture {
  // What a storage holds at the end. The replay's results are the values of these, in order.
  struct Contents {
    size_t storage;  // Among the inputs, and then the new storages.
    ops::LayoutPtr layout;
    int64_t bytes;
  };
  struct Output {
    size_t storage;
    bool is_input;
    caffe2::TypeMeta dtype;
    hlo::Dims sizes;
    hlo::Dims strides;
    int64_t offset;
  };

  // Equal for inputs that one capture serves. Null if none can.
  static std::optional<Key> key_of(const Tensors& inputs);

  Tensors run(const Tensors& inputs) const;

  graph::Replay replay;
  std::vector<Contents> contents;
  std::vector<Output> outputs;
  bool is_optimizer;
  // Its draws took this many offsets of the default generator, from the first.
  uint64_t first_offset;
  uint64_t offsets;
};

// While it lives, this thread's ops stay in one phase and start no work, so that the graph's last
// ops can still donate the buffers that its first ones read.
class GraphRun final : public Recording::Observer {
 public:
  // With no inputs, nothing is captured.
  GraphRun(const GraphTraits& traits, Tensors inputs);

  // Null if the run cannot be repeated, as when it read a value.
  std::shared_ptr<const Capture> finish(const Tensors& outputs);

 private:
  struct Start {
    // Weak, since a reference counts as a use. It still keeps the address from being reused.
    std::weak_ptr<graph::Value> value;
    const graph::Value* address;
    ops::LayoutPtr layout;
    int64_t bytes;
  };

  graph::RandomKey draw(const at::Generator& generator, uint64_t offsets) override;
  void begin_op(Queue& queue) override;
  void appended(const graph::Node& /*node*/) override { ++node_count_; }
  void interrupted() override;
  bool holds_collectives() const override { return true; }
  std::shared_ptr<const Capture> seal(graph::Recorder& recorder, const Tensors& outputs) const;

  const GraphTraits traits_;
  const graph::Phase phase_;
  const Tensors inputs_;
  std::vector<Start> starts_;  // What each input's storage held.
  bool is_repeatable_;
  // Where its nodes are among the pending ones, unless work has been started since.
  std::optional<uint64_t> start_number_;
  size_t first_node_ = 0;
  size_t node_count_ = 0;
  uint64_t first_offset_ = UINT64_MAX;
  uint64_t end_offset_ = 0;
};

}  // namespace torch_pjrt::backend
