#include "cost/computation.h"

#include <algorithm>
#include <map>

namespace torch_pjrt::cost {
namespace {

namespace attr = hlo::attr;

template <class... Kinds>
bool is_any(const hlo::Step& step) {
  return (... || (step.find<Kinds>() != nullptr));
}

Instruction::Kind kind_of(const hlo::Step& step, const graph::Fragment& op) {
  using enum Instruction::Kind;
  if (is_any<attr::Constant, attr::Iota>(step) || step.op == "stablehlo.replica_id")
    return kGenerator;
  if (is_any<attr::Transpose, attr::Broadcast, attr::Reverse, attr::Concatenate, attr::Pad>(step) ||
      step.op == "stablehlo.bitcast_convert") {
    return kMovement;
  }
  if (is_any<attr::Slice, attr::DynamicSlice, attr::Gather>(step)) return kSlice;
  if (step.is_elementwise() || is_any<attr::ReducePrecision>(step)) return kElementwise;
  if (is_any<attr::Reduce, attr::ReduceWindow>(step)) return kReduction;
  if (is_any<attr::Dot, attr::Convolution>(step)) return kProduct;
  if (is_any<attr::Scatter>(step) || step.op == "stablehlo.dynamic_update_slice") return kUpdate;
  if (is_any<attr::Replicas>(step)) return kCollective;
  if (step.is_control_flow()) return kControlFlow;
  return is_any<attr::Call, attr::RaggedDot>(step) && op.fused_kernel ? kFusedKernel : kLibrary;
}

// Visits the values that the steps of open regions read, whether they come from inside or not.
void for_each_use(const hlo::Step& step, const std::function<void(const hlo::Value&)>& visit) {
  if (!step.has_open_regions()) return;
  for (const hlo::Tape& region : step.regions) {
    std::ranges::for_each(region.results, visit);
    for (const hlo::Step& inner : region.steps) {
      std::ranges::for_each(inner.operands, visit);
      for_each_use(inner, visit);
    }
  }
}

}  // namespace

Computation::Computation(const hlo::Tape& region, const graph::Fragment* op,
                         runtime::PlatformKind platform_kind)
    : ops{op}, platform_kind_(platform_kind) {
  Ids state;
  for (const hlo::Value& value : region.parameters)
    state.push_back(add_parameter(value.type(), true));
  Scope scope;
  for (const int32_t result : add_tape(region, state, scope)) {
    if (!arrays[result].is_parameter) add_output(result, true);
  }
}

int32_t Computation::add_parameter(const hlo::Type& type, bool is_donated) {
  arrays.push_back({.type = &type, .is_parameter = true, .is_donated = is_donated});
  return static_cast<int32_t>(arrays.size() - 1);
}

Ids Computation::add_program(const graph::ProgramText& program, bool uses_kernels,
                             const std::function<int32_t(int32_t, const hlo::Type&)>& parameter) {
  Ids parameters, results;
  std::map<std::pair<uint64_t, Ids>, Ids> earlier;
  auto source = program.inputs.begin();
  for (const graph::FragmentPtr& op : program.fragments) {
    Ids inputs;
    for (const hlo::Type& type : op->inputs) {
      if (~*source == std::ssize(parameters)) parameters.push_back(parameter(~*source, type));
      inputs.push_back(*source < 0 ? parameters[~*source] : results[*source]);
      ++source;
    }
    ops.push_back(op.get());
    // XLA computes equal ops once. It cannot know that numbers given at run time are equal.
    Ids own;
    const bool may_repeat = op->operands.empty() && !op->is_collective;
    Ids& made = may_repeat ? earlier[{op->id, inputs}] : own;
    if (made.empty() && uses_kernels && op->fused_kernel) {
      std::vector<const hlo::Type*> types;
      for (const hlo::Type& type : op->results) types.push_back(&type);
      made = add_instruction(Instruction::kFusedKernel, nullptr, inputs, types);
    } else if (made.empty()) {
      made = add_op(*op, inputs);
    }
    results.insert(results.end(), made.begin(), made.end());
  }
  Ids outputs;
  for (const int32_t output : program.outputs) outputs.push_back(results[output]);
  return outputs;
}

// Each output has a buffer of its own.
void Computation::add_output(int32_t array, bool is_donated) {
  if (arrays[array].is_parameter && arrays[array].is_donated && is_donated) return;
  if (arrays[array].is_parameter || arrays[array].is_output) {
    array = add_instruction(Instruction::kCopy, nullptr, {array}, {arrays[array].type})[0];
  }
  arrays[array].is_output = true;
  arrays[array].is_donated = is_donated;
}

Ids Computation::add_op(const graph::Fragment& op, Ids inputs) {
  const hlo::Tape& tape = op.code_for(platform_kind_).tape;
  for (size_t i = inputs.size(); i < tape.parameters.size(); ++i) {
    inputs.push_back(add_parameter(tape.parameters[i].type(), false));
  }
  Scope scope;
  Ids made = add_tape(tape, inputs, scope);
  // The rest are the flags of its checks.
  for (size_t i = op.results.size(); i < made.size(); ++i) add_output(made[i], false);
  made.resize(op.results.size());
  return made;
}

Ids Computation::add_tape(const hlo::Tape& tape, const Ids& arguments, Scope& scope) {
  for (size_t i = 0; i < tape.parameters.size(); ++i) scope[tape.parameters[i].id()] = arguments[i];
  const auto arrays_of = [&](const hlo::Values& values) {
    Ids found;
    for (const hlo::Value& value : values) found.push_back(array_of(value, scope));
    return found;
  };
  for (const hlo::Step& step : tape.steps) {
    const Ids made = add_step(step, arrays_of(step.operands), scope);
    for (size_t i = 0; i < made.size(); ++i) scope[step.results[i].id()] = made[i];
  }
  return arrays_of(tape.results);
}

Ids Computation::add_step(const hlo::Step& step, Ids operands, Scope& scope) {
  if (step.op == "stablehlo.reshape") return operands;
  if (step.op == "stablehlo.optimization_barrier") {
    for (const int32_t operand : operands) arrays[operand].is_stored = true;
    return operands;
  }
  if (step.find<attr::Composite>() != nullptr) return add_tape(step.regions[0], operands, scope);
  for (size_t i = 0; i < operands.size() && !step.is_elementwise(); ++i) {
    operands[i] = laid_out_as(step.operands[i].type(), operands[i]);
  }
  for_each_use(step, [&](const hlo::Value& value) {
    if (const auto outer = scope.find(value.id()); outer != scope.end())
      operands.push_back(laid_out_as(value.type(), outer->second));
  });
  std::vector<const hlo::Type*> types;
  for (const hlo::Value& result : step.results) types.push_back(&result.type());
  return add_instruction(kind_of(step, *ops.back()), &step, std::move(operands), types);
}

Ids Computation::add_instruction(Instruction::Kind kind, const hlo::Step* step, Ids operands,
                                 const std::vector<const hlo::Type*>& results) {
  Ids made;
  for (const hlo::Type* type : results) {
    made.push_back(static_cast<int32_t>(arrays.size()));
    arrays.push_back({type});
  }
  instructions.push_back(
      {kind, step, std::move(operands), made, static_cast<int32_t>(ops.size() - 1)});
  return made;
}

// Most reshapes are free. But a TPU tiles a flat array in another way than a matrix, so it copies
// to turn one into the other.
int32_t Computation::laid_out_as(const hlo::Type& type, int32_t array) {
  constexpr int64_t kFitsOnChip = 1 << 20;
  const auto is_flat = [](const hlo::Type& t) {
    return std::ranges::count(t.dims, t.numel()) == 1;
  };
  if (platform_kind_ != runtime::PlatformKind::kTpu || type.bytes() <= kFitsOnChip ||
      is_flat(type) == is_flat(*arrays[array].type)) {
    return array;
  }
  const auto [copy, is_new] = other_layouts_.try_emplace(array);
  if (is_new) copy->second = add_instruction(Instruction::kCopy, nullptr, {array}, {&type})[0];
  return copy->second;
}

int32_t Computation::array_of(const hlo::Value& value, Scope& scope) {
  const auto known = scope.find(value.id());
  return known != scope.end() ? known->second
                              : scope[value.id()] = add_parameter(value.type(), false);
}

}  // namespace torch_pjrt::cost
