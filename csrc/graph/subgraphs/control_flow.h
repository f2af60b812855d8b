// Fragments that run subgraphs in a branch or a loop on the device. Their tapes hold the bodies'
// steps, so padding and the cost model treat them as any other op.
#pragma once

#include "graph/nodes/subgraph.h"

namespace torch_pjrt::graph {

// A function whose parameters are its arguments, and then the values that it reads from outside.
// Its subgraph is flat, and an output may be a parameter.
struct Body {
  Subgraph subgraph;
  std::vector<hlo::Type> arguments;
  std::vector<hlo::Type> captured;
  std::vector<hlo::Type> results;
};

struct ControlFlow {
  enum Kind : uint8_t {
    // Takes a bool scalar, and runs the first body if it is true and else the second.
    kCond,
    // Takes the state. The first body gives a bool scalar from it, and the second the next state.
    kWhile,
    // Takes the state, and arrays of `length` rows. The body takes the state and a row of each, and
    // gives the next state and rows, which are stacked.
    kScan,
    // `loop` says what it takes, and when it calls the bodies.
    kLoop,
  };

  // Emits a body's steps, and updates the flags of the checks.
  using CallBody =
      std::function<hlo::Values(size_t body, const hlo::Values& arguments, hlo::Values& flags)>;
  struct Loop {
    std::string op;
    Key options;  // With the op and the types, these decide what is emitted.
    std::vector<hlo::Type> inputs;
    std::vector<hlo::Type> results = {};
    // Gives the results, and then the flags.
    std::function<hlo::Values(runtime::PlatformKind, const hlo::Values& inputs,
                              const hlo::Values& flags, const CallBody&)>
        emit = nullptr;
  };

  Key key() const;
  // After the inputs above it takes what each body captures, and it has each body's operands.
  // `kinds` are the platform's and then the targets'. Throws UnsupportedOnNeuron if the platform
  // cannot run it.
  FragmentPtr fragment(const std::vector<runtime::PlatformKind>& kinds) const;

  Kind kind;
  std::vector<Body> bodies;
  size_t state_count = 0;
  int64_t length = 0;
  Loop loop = {};
};

}  // namespace torch_pjrt::graph
