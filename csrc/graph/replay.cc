#include "graph/replay.h"

#include <algorithm>

namespace torch_pjrt::graph {

Replay::Replay(std::span<const Node> nodes, std::span<const Value* const> inputs,
               std::span<const ValuePtr> results) {
  std::unordered_map<const Value*, int32_t> numbers;
  std::unordered_map<uint64_t, int32_t> first_of_storage;
  for (const Value* input : inputs) numbers.try_emplace(input, value_count_++);
  const auto read = [&](const ValuePtr& value) {
    const auto [known, is_new] = numbers.try_emplace(value.get(), value_count_);
    if (is_new) constants_.emplace_back(value_count_++, value);
    if (value->storage_id != 0) first_of_storage.try_emplace(value->storage_id, known->second);
    return known->second;
  };

  for (size_t n = 0; n < nodes.size(); ++n) {
    const Node& node = nodes[n];
    std::vector<int32_t> arguments;
    std::ranges::transform(node.inputs(), std::back_inserter(arguments), read);
    steps_.push_back({node.fragment, std::move(arguments), value_count_, node.operands, node.site,
                      n == 0 || node.op_number != nodes[n - 1].op_number, node.collective});
    has_collectives_ = has_collectives_ || node.collective;
    for (const ValuePtr& output : node.outputs()) numbers[output.get()] = value_count_++;
  }
  // An earlier op may have made the value that a storage takes only after its old one is read.
  for (const Node& node : nodes) {
    for (const ValuePtr& output : node.outputs()) {
      if (output->storage_id == 0) continue;
      const int32_t number = numbers[output.get()];
      const int32_t first = first_of_storage.try_emplace(output->storage_id, number).first->second;
      if (first != number) overwrites_.emplace_back(first, number);
    }
  }
  for (const ValuePtr& result : results) results_.push_back(result ? read(result) : -1);
}

std::vector<ValuePtr> Replay::append_to(Recorder& recorder, std::vector<ValuePtr> inputs,
                                        const Rekey& rekey) const {
  std::vector<ValuePtr> values = std::move(inputs);
  values.resize(value_count_);
  for (const auto& [number, value] : constants_) values[number] = value;
  for (const Step& step : steps_) {
    if (step.starts_op) recorder.next_op();
    std::vector<ValuePtr> arguments;
    arguments.reserve(step.inputs.size() + step.fragment->results.size());
    for (const int32_t input : step.inputs) arguments.push_back(values[input]);
    std::vector<uint64_t> operands = step.operands;
    step.fragment->change_keys(operands, rekey);
    const Node& node =
        step.collective
            ? recorder.append_collective(step.fragment, std::move(arguments),
                                         step.collective->group->repeat(*step.collective))
            : recorder.append(step.fragment, std::move(arguments), std::move(operands), step.site);
    std::ranges::copy(node.outputs(), values.begin() + step.first_result);
  }
  for (const auto& [old, next] : overwrites_) note_overwrite(*values[old], *values[next]);

  std::vector<ValuePtr> results;
  results.reserve(results_.size());
  for (const int32_t result : results_) results.push_back(result < 0 ? nullptr : values[result]);
  return results;
}

Fragments Replay::fragments() const {
  Fragments all;
  for (const Step& step : steps_) all.push_back(step.fragment);
  return all;
}

}  // namespace torch_pjrt::graph
