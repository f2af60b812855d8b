// Turns consecutive nodes into a launch: which results it keeps, what it donates, and its key.
#pragma once

#include "graph/padding/group_sizes.h"
#include "graph/padding/size_history.h"
#include "graph/programs/journal.h"
#include "graph/programs/program_cache.h"

namespace torch_pjrt::graph {

// Is told where each value comes from.
class ValueListener {
 public:
  virtual ~ValueListener() = default;
  virtual void uploaded(Value& value, const hlo::Type& type) = 0;
  // `kept` are the results that outlive these nodes.
  virtual void launching(std::span<const Node> nodes, std::span<const ValuePtr* const> kept) = 0;
};

// Either may be null.
struct Listeners {
  Journal* journal = nullptr;
  ValueListener* values = nullptr;
};

class LaunchBuilder {
 public:
  // The launches that are made while it lives may form a series.
  class Flush {
   public:
    explicit Flush(LaunchBuilder& builder) : builder_(builder) {}
    ~Flush() { builder_.end_series(); }
    Flush(const Flush&) = delete;
    Flush& operator=(const Flush&) = delete;

   private:
    LaunchBuilder& builder_;
  };

  LaunchBuilder(runtime::Launcher& launcher, bool pads, Listeners listeners)
      : launcher_(launcher), pads_(pads), listeners_(listeners), cache_(launcher) {}

  // Empties the nodes. Those before them must have been emptied, and those after must not.
  void launch(std::span<Node> nodes, uint64_t flush_number, runtime::Phase::Kind phase);
  void declare_bucket(const std::vector<Fragments>& samples) { history_.declare(samples); }
  void use_exact_sizes() { pads_ = false; }
  GroupSizes& group_sizes() { return group_sizes_; }
  ProgramCache& cache() { return cache_; }

 private:
  void start(std::span<const Node> nodes, const Wiring& wiring, uint64_t flush_number,
             runtime::Launch launch);
  void submit(runtime::Launch launch);
  void end_series();
  void note_forced_copies(std::span<const Node> nodes, const ProgramText& source);
  runtime::CellPtr input_buffer(Value& value, const hlo::Type& logical, const hlo::Type& wanted);
  runtime::CellPtr change_padding(runtime::CellPtr cell, const hlo::Type& from,
                                  const hlo::Type& to);

  runtime::Launcher& launcher_;
  bool pads_;
  const Listeners listeners_;
  SizeHistory history_;
  GroupSizes group_sizes_;
  std::shared_ptr<runtime::LaunchSeries> series_;
  ProgramCache cache_;
  CallSite last_site_ = kUnknownSite;
};

}  // namespace torch_pjrt::graph
