// Where cut work goes. A device runs it; another launcher may keep it or only compile it.
#pragma once

#include "runtime/compiler.h"
#include "runtime/group.h"
#include "runtime/memory.h"
#include "runtime/tracer.h"
#include "stablehlo/type.h"

namespace torch_pjrt::runtime {

// A buffer, or the error that prevented it. Filled when its launch is handed to the plugin.
struct Cell {
  pjrt::Buffer buffer;
  std::exception_ptr error;
};
using CellPtr = std::shared_ptr<Cell>;

// Makes the error for a failed run-time check from the offending value.
using CheckFailure = std::function<Error(int64_t)>;

// The program takes `inputs`, then `words` and `doubles` where they are not empty. It gives
// `outputs`, then, if it has checks, int64[2 * checks]: whether each failed, and on what value.
struct Launch {
  Program program;  // None for a collective that goes through the host.
  std::vector<CellPtr> inputs;
  std::vector<uint32_t> words;
  std::vector<double> doubles;
  std::vector<CellPtr> outputs;
  std::vector<CheckFailure> checks;
  int64_t live_bytes = 0;  // While it runs, its temporaries aside.
  int64_t new_bytes = 0;   // Of the outputs that take no input's buffer.
  SpanPtr span;            // Its ops and lines, while the tracer is on.

  std::vector<GroupCallPtr> collectives;  // All of one group.
  uint64_t fingerprint = 0;               // Equal on ranks whose programs are.
  // Gives the same work with each collective in a launch of its own. Null if it is one already.
  std::function<std::vector<Launch>(Launch)> take_apart;
};

class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual Program compile(std::shared_ptr<const Source> source) = 0;
  virtual void launch(Launch launch) = 0;
  // `data` is row-major, and may be reused once this returns.
  virtual CellPtr upload(const void* data, const hlo::Type& type) const = 0;
  virtual MemoryMeter& memory() = 0;
};

}  // namespace torch_pjrt::runtime
