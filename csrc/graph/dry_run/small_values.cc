#include "graph/dry_run/small_values.h"

#include <set>

#include <cstring>
#include "stablehlo/builders/elementwise.h"
#include "stablehlo/builders/shape.h"

namespace torch_pjrt::graph {
namespace {

// What rank 0 gets if every rank gives the same.
hlo::Value collective_of_equal_ranks(const runtime::GroupCall& call, const hlo::Value& x) {
  using hlo::Collective;
  const int64_t ranks = call.group->size();
  const Collective::Kind kind = call.collective.kind;
  const bool scatters = kind == Collective::kReduceScatter || kind == Collective::kAllToAll;
  const hlo::Value own = scatters ? slice_dim(x, 0, 0, x.dims()[0] / ranks) : x;
  if (kind == Collective::kAllGather || kind == Collective::kAllToAll) {
    return concatenate(hlo::Values(ranks, own), 0);
  }
  const bool sums = kind != Collective::kBroadcast && call.collective.reduction == Collective::kSum;
  return sums ? own * ranks : own;
}

// With an operand, because XLA would spend seconds folding what follows from a constant.
FragmentPtr filled(const hlo::Type& type) {
  const auto fragment = simple_fragment("placeholder", {{hlo::kI32, {}}}, [&](const hlo::Value& x) {
    return broadcast_to(convert(x, type.dtype), type.dims);
  });
  fragment->inputs.clear();
  fragment->operands = {hlo::kI32};
  fragment->identify();
  return fragment;
}

}  // namespace

void SmallValues::uploaded(Value& value, const hlo::Type& type) {
  if (!is_small(value.bytes)) return;
  value.small_value_index = std::ssize(results_);
  results_.push_back({0, false, true, recorder_.adopt(value.cell, type)});
}

void SmallValues::launching(std::span<const Node> nodes, std::span<const ValuePtr* const> kept) {
  const Journal::Pause pause;
  for (const Node& node : nodes) {
    Indices inputs;
    for (const ValuePtr& input : node.inputs()) inputs.push_back(input->small_value_index);
    const Indices made = node.fragment->is_sealed()
                             ? add_subgraph(*node.fragment->subgraph, inputs, node.operands)
                             : add_op(node.fragment, inputs, node.operands, node.collective.get());
    for (size_t i = 0; i < made.size(); ++i) node.outputs()[i]->small_value_index = made[i];
  }
  for (const ValuePtr* value : kept) {
    if ((*value)->small_value_index >= 0) results_[(*value)->small_value_index].is_kept = true;
  }
}

SmallValues::Indices SmallValues::add_subgraph(const Subgraph& subgraph, const Indices& parameters,
                                               std::span<const uint64_t> operands) {
  Indices made, outputs;
  auto source = subgraph.inputs.begin();
  for (const FragmentPtr& fragment : subgraph.fragments) {
    Indices inputs;
    for (size_t i = 0; i < fragment->inputs.size(); ++i, ++source) {
      inputs.push_back(*source < 0 ? parameters[~*source] : made[*source]);
    }
    const size_t count = fragment->operands.size();
    std::ranges::copy(add_op(fragment, inputs, operands.first(count), nullptr),
                      std::back_inserter(made));
    operands = operands.subspan(count);
  }
  for (const int32_t output : subgraph.outputs) outputs.push_back(made[output]);
  return outputs;
}

SmallValues::Indices SmallValues::add_op(const FragmentPtr& fragment, const Indices& inputs,
                                         std::span<const uint64_t> operands,
                                         const runtime::GroupCall* collective) {
  const auto fits = [&](const hlo::Type& type) { return is_small(type.bytes()); };
  if (std::ranges::all_of(fragment->inputs, fits) && std::ranges::all_of(fragment->results, fits) &&
      std::ranges::count(inputs, -1) == 0) {
    Step step{fragment, inputs, {operands.begin(), operands.end()}, 0};
    if (collective != nullptr) {
      FragmentPtr& equal = fragments_[fragment->id];
      const auto body = [&](auto& x) { return collective_of_equal_ranks(*collective, x); };
      if (!equal) equal = simple_fragment("placeholder", fragment->inputs, body);
      step.fragment = equal;
    }
    return add(std::move(step),
               std::ranges::any_of(inputs, [&](int64_t i) { return results_[i].is_placeholder; }));
  }
  // GradScaler skips the step unless its flag reads 0.
  const bool is_flag = fragment->op.starts_with("aten::_amp");
  Indices made;
  for (const hlo::Type& type : fragment->results) {
    made.push_back(-1);
    if (!fits(type)) continue;
    FragmentPtr& fill = fragments_[type.hash()];
    if (!fill) fill = filled(type);
    const uint64_t number = hlo::is_float(type.dtype) && !is_flag ? 1 : 0;
    made.back() = add({fill, {}, {number}, 0}, true)[0];
  }
  return made;
}

SmallValues::Indices SmallValues::add(Step step, bool is_placeholder) {
  step.first_result = results_.size();
  results_.resize(results_.size() + step.fragment->results.size(), {steps_.size(), is_placeholder});
  steps_.push_back(std::move(step));
  return hlo::range(static_cast<int64_t>(steps_.back().first_result), std::ssize(results_));
}

void SmallValues::download(const Value& value, void* destination,
                           const std::function<void()>& unlock) {
  // Larger blocks come from the system as zeros, and take no memory until they are written.
  constexpr int64_t kMaxZeroed = int64_t{32} << 20;
  const Journal::Pause pause;
  if (value.small_value_index >= 0)
    return DeviceReader(device_).download(*compute(value), destination, unlock);
  if (value.bytes <= kMaxZeroed) std::memset(destination, 0, value.bytes);
}

ValuePtr SmallValues::compute(const Value& value) {
  std::set<size_t> needed;
  for (std::vector wanted{value.small_value_index}; !wanted.empty();) {
    const Result& result = results_[wanted.back()];
    wanted.pop_back();
    if (result.real || !needed.insert(result.step).second) continue;
    std::ranges::copy(steps_[result.step].inputs, std::back_inserter(wanted));
  }

  std::vector<Result*> temporary;
  for (size_t number : needed) {
    const Step& step = steps_[number];
    recorder_.continue_phase({});
    std::vector<ValuePtr> inputs;
    inputs.reserve(step.inputs.size());
    for (int64_t input : step.inputs) inputs.push_back(results_[input].real);
    const Node& node = recorder_.append(step.fragment, std::move(inputs), step.operands, {});
    for (size_t i = 0; i < node.outputs().size(); ++i) {
      Result& result = results_[step.first_result + i];
      result.real = node.outputs()[i];
      if (!result.is_kept) temporary.push_back(&result);
    }
  }
  ValuePtr real = results_[value.small_value_index].real;
  for (Result* result : temporary) result->real = nullptr;
  recorder_.flush();
  try {
    device_.synchronize();
  } catch (const Error&) {
    if (!is_placeholder(value)) throw;  // A placeholder may well be out of some op's range.
  }
  return real;
}

}  // namespace torch_pjrt::graph
