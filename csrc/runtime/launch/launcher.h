// Takes the programs that the recorder has cut. A Device runs them, and a NullLauncher does not.
#pragma once

#include "runtime/cell.h"
#include "runtime/compile/compiler.h"
#include "runtime/group.h"
#include "runtime/launch/download.h"
#include "runtime/memory.h"
#include "runtime/phase.h"
#include "runtime/tracer.h"
#include "stablehlo/ir/type.h"

namespace torch_pjrt::runtime {

// A run-time check, such as that indices are in range.
struct PendingCheck {
  std::function<Error(int64_t)> error;  // From the offending value.
  Thread thread;                        // That called the op.
};

struct Launch;
class LaunchSeries;
class SizeExchange;

// Which of a program's results depend on which of its inputs and checks.
class Dataflow {
 public:
  // Returns the failure of the check at this position, or null if it passed.
  using CheckResult = std::function<FailurePtr(size_t)>;

  virtual ~Dataflow() = default;
  // From each input's failure or null, the failure that reaches each output. `check` may be null,
  // and is not asked about an op that a failure has reached already.
  virtual std::vector<FailurePtr> propagate(const std::vector<FailurePtr>& inputs,
                                            const CheckResult& check) const = 0;
  // The work that no failure of the inputs reaches. It has no program if there is none.
  virtual Launch unaffected_part(const Launch& whole,
                                 const std::vector<FailurePtr>& inputs) const = 0;
  // The same work, with each collective in a launch of its own.
  virtual std::vector<Launch> around_collectives(const Launch& whole) const = 0;
};

// The program takes `inputs`, then `words` and `doubles` where they are not empty. It gives
// `outputs`, then, if it has checks, int64[2 * checks]: whether each failed, and on what value.
struct Launch {
  Program program;  // None for a collective that goes through the host.
  std::vector<CellPtr> inputs;
  std::vector<uint32_t> words;
  std::vector<double> doubles;
  std::vector<CellPtr> outputs;
  std::vector<PendingCheck> checks;
  std::shared_ptr<const Dataflow> dataflow;
  Phase::Kind phase = Phase::kForward;
  int64_t live_bytes = 0;  // While it runs, its temporaries aside.
  int64_t new_bytes = 0;   // Of the outputs that take no input's buffer.
  SpanPtr span;            // Its ops and lines, while the tracer is on.

  std::vector<GroupCallPtr> collectives;  // Their groups form a mesh.
  uint64_t fingerprint = 0;               // Equal on ranks whose programs are.
  bool is_fused = false;                  // It can be split around its collectives.
  std::shared_ptr<LaunchSeries> series;   // This and the next may be null.
  std::shared_ptr<SizeExchange> sizes;
  int id = 0;  // For the plugin, once the ranks have agreed on it.
};

class Launcher {
 public:
  // Returns an array's bytes, in row-major order.
  using HostData = std::function<const void*()>;
  using Repack = std::function<void(const std::byte* from, std::byte* to)>;

  virtual ~Launcher() = default;
  virtual Program compile(std::shared_ptr<const Source> source) = 0;
  virtual void launch(Launch launch) = 0;
  // For a storage that is overwritten with a result that has been launched already.
  virtual void release_unless_failed(CellPtr result, std::weak_ptr<Backup> backup) = 0;
  // `data` is called only if the launcher needs the bytes, and they may be reused once this
  // returns.
  virtual CellPtr upload(const hlo::Type& type, const HostData& data) const = 0;
  // Once the cell is filled, downloads it, changes it and uploads the result. That compiles
  // nothing.
  virtual CellPtr repack_on_host(const CellPtr& cell, const hlo::Type& from, const hlo::Type& to,
                                 const Repack& repack) = 0;
  // The copy starts once the cell is filled. Any later read or wait also waits for it.
  virtual void start_download(CellPtr cell, DownloadPtr download) = 0;
  virtual MemoryMeter& memory() = 0;
  // The size of the largest storage, if there is a known limit.
  virtual std::optional<int64_t> memory_limit() const = 0;
};

}  // namespace torch_pjrt::runtime
