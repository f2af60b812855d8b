#include "backend/tracing/control_flow.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <deque>

#include "backend/device/dtypes.h"
#include "runtime/limits.h"
#include "stablehlo/passes/neuron.h"

namespace torch_pjrt::backend {
namespace {

using graph::ControlFlow;

void expect_supported(bool ok, const char* what) {
  check_as(ErrorKind::kNotImplemented, ok, "control flow on the device cannot ", what);
}

hlo::Type checked_type(const at::Tensor& tensor, c10::Device device) {
  expect_supported(tensor.device() == device && tensor.layout() == c10::kStrided &&
                       !tensor.key_set().has(c10::DispatchKey::Python) && tensor.numel() > 0 &&
                       !tensor._is_zerotensor() && to_hlo(tensor.scalar_type()),
                   "take or give a tensor that is empty, elsewhere, or not a plain one");
  return {stored_dtype(tensor.scalar_type()), tensor.sizes().vec()};
}

// One call of a body, on tensors like `examples`.
class TracedBody {
 public:
  TracedBody(c10::Device device, const Tensors& examples, const BodyFunction& function) {
    DryRun run(device.index(), "the body of a loop or a branch");
    Queue& queue = queue_of(device.index());
    Tensors arguments;
    std::vector<graph::ValuePtr> parameters, outputs;
    for (const at::Tensor& example : examples) {
      body.arguments.push_back(checked_type(example, device));
      parameters.push_back(std::make_shared<graph::Value>(body.arguments.back()));
      arguments.push_back(at::empty_like(example));
      Recording(queue, {}).write(TensorView(arguments.back()), parameters.back());
    }
    results = function(arguments);
    for (const at::Tensor& result : results) {
      body.results.push_back(checked_type(result, device));
      outputs.push_back(Recording(queue, {}).read(TensorView(result)));
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      expect_supported(TensorView(arguments[i]).slot->value == parameters[i],
                       "write to an argument of its body");
    }
    for (const DryRun::Touched* touched : run.live_storages()) {
      if (!touched->start) continue;
      expect_supported(touched->slot.value == touched->start, "write to a tensor from outside");
      inputs_by_start_[touched->start.get()] = touched->input;
    }
    draws_ = run.draws();
    wire(run.recorder().pending(), parameters, outputs);
  }

  void add_captured(Recording& recording, std::vector<graph::ValuePtr>& inputs) const {
    for (const Captured& each : captured_) {
      inputs.push_back(each.upload ? each.upload : each.input.read(recording));
    }
  }

  void add_operands(c10::DeviceIndex device, std::vector<uint64_t>& operands) const {
    const graph::Rekey rekey = draws_.draw_again(device);
    size_t next = operands.size();
    operands.insert(operands.end(), operands_.begin(), operands_.end());
    for (const graph::FragmentPtr& fragment : body.subgraph.fragments) {
      fragment->change_keys(std::span(operands).subspan(next), rekey);
      next += fragment->operands.size();
    }
  }

  graph::Body body;
  Tensors results;  // They have no values.

 private:
  struct Captured {
    graph::ValuePtr upload;
    StorageInput input;
  };

  void wire(std::span<const graph::Node> nodes, const std::vector<graph::ValuePtr>& parameters,
            const std::vector<graph::ValuePtr>& outputs) {
    std::unordered_map<const graph::Value*, int32_t> numbers;
    int32_t parameter_count = 0, result_count = 0;
    for (const graph::ValuePtr& value : parameters) numbers[value.get()] = ~parameter_count++;
    const auto number = [&](const graph::ValuePtr& value, const hlo::Type& type) {
      const auto [known, is_new] = numbers.try_emplace(value.get(), ~parameter_count);
      if (!is_new) return known->second;
      body.captured.push_back(type);
      captured_.push_back(value->is_upload ? Captured{value, {}}
                                           : Captured{nullptr, inputs_by_start_.at(value.get())});
      return ~parameter_count++;
    };
    graph::Subgraph& subgraph = body.subgraph;
    for (const graph::Node& node : nodes) {
      subgraph.fragments.push_back(node.fragment);
      subgraph.sites.push_back(node.site);
      for (size_t i = 0; i < node.inputs().size(); ++i) {
        subgraph.inputs.push_back(number(node.inputs()[i], node.fragment->inputs[i]));
      }
      for (const graph::ValuePtr& output : node.outputs()) numbers[output.get()] = result_count++;
      operands_.insert(operands_.end(), node.operands.begin(), node.operands.end());
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      subgraph.outputs.push_back(number(outputs[i], body.results[i]));
    }
    subgraph.flatten();
  }

  std::unordered_map<const graph::Value*, StorageInput> inputs_by_start_;
  std::vector<Captured> captured_;
  std::vector<uint64_t> operands_;
  Draws draws_;
};

graph::FragmentPtr find_or_build(const ControlFlow& flow) {
  static auto& mutex = *new std::mutex;
  static auto& known = *new LruCache<graph::FragmentPtr>;
  const ops::Environment& environment = current_signatures().environment();
  std::vector kinds{environment.platform};
  std::ranges::copy(environment.targets, std::back_inserter(kinds));
  Key key = flow.key();
  for (const runtime::PlatformKind kind : kinds) key.push_back(static_cast<uint64_t>(kind));
  const std::scoped_lock lock(mutex);
  if (const graph::FragmentPtr* fragment = known.find(key)) return *fragment;
  graph::want_lines(1);
  try {
    const graph::FragmentPtr fragment = flow.fragment(kinds);
    return known.insert(std::move(key), runtime::max_programs) = fragment;
  } catch (const hlo::UnsupportedOnNeuron& refusal) {
    fail_as(ErrorKind::kNotImplemented, refusal.what());
  }
}

// Fills `results`, which are new tensors.
Tensors record_flow(ControlFlow flow, const std::vector<const TracedBody*>& bodies,
                    const Tensors& inputs, Tensors results) {
  const c10::DeviceIndex device = inputs[0].device().index();
  std::vector<uint64_t> operands;
  for (const TracedBody* traced : bodies) flow.bodies.push_back(traced->body);
  const graph::FragmentPtr fragment = find_or_build(flow);
  for (const TracedBody* traced : bodies) traced->add_operands(device, operands);
  const graph::CallSite site = site_of(*fragment);
  {
    Recording recording(queue_of(device), current_phase());
    std::vector<graph::ValuePtr> values;
    for (const at::Tensor& input : inputs) values.push_back(recording.read(TensorView(input)));
    for (const TracedBody* traced : bodies) traced->add_captured(recording, values);
    const auto made = recording.append(fragment, std::move(values), std::move(operands), site);
    for (size_t i = 0; i < results.size(); ++i) recording.write(TensorView(results[i]), made[i]);
  }
  if (context().settings.launch_blocking) queue_of(device).synchronize();
  return results;
}

Tensors empty_tensors_like(const Tensors& examples) {
  Tensors tensors;
  for (const at::Tensor& example : examples) tensors.push_back(at::empty_like(example));
  return tensors;
}

Tensors empty_tensors(const std::vector<hlo::Type>& types, c10::Device device) {
  Tensors tensors;
  for (const hlo::Type& type : types) {
    tensors.push_back(at::empty(type.dims, at::device(device).dtype(to_torch(type.dtype))));
  }
  return tensors;
}

void expect_state(const graph::Body& body, size_t count) {
  expect_supported(
      body.results.size() >= count &&
          std::equal(body.arguments.begin(), body.arguments.begin() + std::ptrdiff_t(count),
                     body.results.begin()),
      "carry a tensor whose sizes or dtype change");
}

}  // namespace

Tensors record_cond(const at::Tensor& predicate, const BodyFunction& if_true,
                    const BodyFunction& if_false) {
  const c10::Device device = predicate.device();
  expect_supported(checked_type(predicate, device) == hlo::Type{hlo::kBool, {}},
                   "branch on anything but a bool scalar");
  const TracedBody first(device, {}, if_true), second(device, {}, if_false);
  expect_supported(first.body.results == second.body.results && !first.results.empty(),
                   "have branches whose results differ in sizes or dtypes");
  return record_flow({ControlFlow::kCond, {}}, {&first, &second}, {predicate},
                     empty_tensors_like(first.results));
}

Tensors record_while_loop(const Tensors& state, const BodyFunction& condition,
                          const BodyFunction& body) {
  expect_supported(!state.empty() && state[0].is_privateuseone(), "carry a tensor from elsewhere");
  const c10::Device device = state[0].device();
  const TracedBody test(device, state, condition), step(device, state, body);
  expect_supported(test.body.results == std::vector{hlo::Type{hlo::kBool, {}}} &&
                       step.results.size() == state.size(),
                   "have a condition that is not a bool scalar, or a body that adds to the state");
  expect_state(step.body, state.size());
  return record_flow({ControlFlow::kWhile, {}}, {&test, &step}, state, empty_tensors_like(state));
}

Tensors record_scan(const Tensors& state, const Tensors& rows, const BodyFunction& body) {
  expect_supported(!rows.empty() && rows[0].is_privateuseone(), "scan a tensor from elsewhere");
  const c10::Device device = rows[0].device();
  const int64_t length = rows[0].size(0);
  Tensors inputs = state, examples = state;
  for (const at::Tensor& each : rows) {
    expect_supported(checked_type(each, device).dims.at(0) == length, "scan unequal lengths");
    inputs.push_back(each);
    examples.push_back(at::empty_like(each.select(0, 0)));
  }
  const TracedBody step(device, examples, body);
  expect_state(step.body, state.size());
  expect_supported(!step.results.empty(), "have no results");
  Tensors results = empty_tensors_like(state);
  for (const at::Tensor& row : std::span(step.results).subspan(state.size())) {
    results.push_back(at::empty(hlo::join({length}, row.sizes().vec()), row.options()));
  }
  return record_flow({ControlFlow::kScan, {}, state.size(), length}, {&step}, inputs,
                     std::move(results));
}

Tensors record_loop(ControlFlow::Loop loop, const Tensors& inputs,
                    const std::vector<LoopBody>& bodies) {
  const c10::Device device = inputs[0].device();
  std::deque<TracedBody> traced;
  std::vector<const TracedBody*> all;
  for (const LoopBody& each : bodies) {
    all.push_back(
        &traced.emplace_back(device, empty_tensors(each.arguments, device), each.function));
    expect_supported(traced.back().body.results == each.results,
                     "have a body whose results are not of the sizes and dtypes that its op needs");
  }
  Tensors results = empty_tensors(loop.results, device);
  return record_flow({.kind = ControlFlow::kLoop, .bodies = {}, .loop = std::move(loop)}, all,
                     inputs, std::move(results));
}

std::vector<hlo::Type> checked_types(const Tensors& tensors, c10::Device device) {
  std::vector<hlo::Type> types;
  for (const at::Tensor& tensor : tensors) types.push_back(checked_type(tensor, device));
  return types;
}

}  // namespace torch_pjrt::backend
