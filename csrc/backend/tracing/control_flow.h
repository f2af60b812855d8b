// Branches and loops on the device. Each body is called once, and its ops are only recorded.
#pragma once

#include "backend/tracing/dry_run.h"
#include "graph/subgraphs/control_flow.h"

namespace torch_pjrt::backend {

using BodyFunction = std::function<Tensors(const Tensors&)>;

// These raise NotImplementedError, and do nothing, for what only the host can run: a body that
// reads values, writes to a tensor that it did not make, or has an empty argument or result.
Tensors record_cond(const at::Tensor& predicate, const BodyFunction& if_true,
                    const BodyFunction& if_false);
Tensors record_while_loop(const Tensors& state, const BodyFunction& condition,
                          const BodyFunction& body);
// The body takes the state and a row of each of `rows`. It gives the next state, and then rows
// that are stacked.
Tensors record_scan(const Tensors& state, const Tensors& rows, const BodyFunction& body);

struct LoopBody {
  std::vector<hlo::Type> arguments;
  std::vector<hlo::Type> results;
  BodyFunction function;
};

// For an op that has a loop of its own around the user's functions.
Tensors record_loop(graph::ControlFlow::Loop loop, const Tensors& inputs,
                    const std::vector<LoopBody>& bodies);
std::vector<hlo::Type> checked_types(const Tensors& tensors, c10::Device device);

}  // namespace torch_pjrt::backend
