// Pending work, and when it is started. What happens depends only on the ops and on which values
// are alive: never on time, on work in flight or on what is cached.
#pragma once

#include "graph/cutting/cutter.h"
#include "graph/nodes/history.h"
#include "graph/programs/launch_builder.h"
#include "graph/subgraphs/sealing.h"

namespace torch_pjrt::graph {

// Pending work is flushed whenever the phase changes.
using runtime::Phase;

// The caller keeps other threads out.
class Recorder {
 public:
  Recorder(runtime::Launcher& launcher, bool pads, Listeners listeners = {})
      : launcher_(launcher),
        value_listener_(listeners.values),
        launches_(launcher, pads, listeners) {}

  // Call before taking the op's inputs: a reference held here would count as a use.
  void begin_op(Phase phase);
  // What `begin_op` would wait for with the caller's locks held. It is mostly invalid.
  runtime::SizeExchange::Outcome awaited_by_op(Phase phase);
  // Like `begin_op`, but however much is pending, it starts work only if the phase changes.
  void continue_phase(Phase phase);
  // The same, in the phase of the last op.
  void next_op() { ++op_number_; }
  // The node lasts until the next call, and its outputs until work is started.
  const Node& append(FragmentPtr fragment, std::vector<ValuePtr> inputs,
                     std::vector<uint64_t> operands, CallSite site);
  const Node& append_collective(FragmentPtr fragment, std::vector<ValuePtr> inputs,
                                runtime::GroupCallPtr call);
  // The first that is pending, of `group` or if that is null of any.
  const runtime::GroupCall* first_collective(const runtime::Group* group = nullptr) const;
  // Grows with each op.
  uint64_t op_number() const { return op_number_; }
  // Grows with each flush.
  uint64_t flush_number() const { return flush_number_; }
  // Grows whenever work is started.
  uint64_t start_number() const { return start_number_; }
  std::span<const Node> pending() const { return nodes_; }
  // Makes a value of a buffer that was uploaded.
  ValuePtr adopt(runtime::CellPtr cell, const hlo::Type& type);
  // Starts the copy as soon as the value has been launched, and so cuts no program for it.
  void download_later(ValuePtr value, runtime::DownloadPtr download);
  // Keeps the storage's old values until the inputs of its new ones are known to be good.
  void back_up(std::shared_ptr<History>& history, const Version& old, const Version& next) {
    History::note_write(history, old, next, caller(), launcher_);
  }

  // Seals the pending nodes from `first` on, and returns what they have become.
  std::span<const Node> seal(size_t first, const Sealing& sealing);
  // The sealed fragments of one graph at several sizes of a bucket. See SizeHistory::declare.
  void declare_bucket(const std::vector<Fragments>& samples) { launches_.declare_bucket(samples); }
  // For an engine that pads to buckets of its own: from now on, no size is guessed to vary.
  void use_exact_sizes() { launches_.use_exact_sizes(); }
  // Starts the work up to the last sealed node, since only collectives can join its program. Where
  // one is pending, more are expected, and it starts nothing.
  void start_sealed();
  // Starts all pending work.
  void flush() { start(false); }
  // Any thread may call this.
  void drop_programs() { launches_.cache().clear(); }

 private:
  static constexpr int kEarlyStartOps = 384;

  void start_early();
  void start(bool more_follow);
  void launch_until(const std::vector<size_t>& ends);
  void start_downloads();
  const runtime::Thread& caller() const;

  runtime::Launcher& launcher_;
  ValueListener* const value_listener_;
  LaunchBuilder launches_;
  Cutter cutter_;
  std::vector<Node> nodes_;
  std::vector<std::pair<ValuePtr, runtime::DownloadPtr>> downloads_;
  Phase phase_;
  uint64_t op_number_ = 0;
  uint64_t flush_number_ = 1;
  uint64_t start_number_ = 0;
  int pending_ops_ = 0;
  int next_early_start_ = kEarlyStartOps;
  bool has_sealed_ = false;
  bool has_launched_ = false;  // Since the last flush.
  int64_t uploaded_bytes_ = 0;
};

}  // namespace torch_pjrt::graph
