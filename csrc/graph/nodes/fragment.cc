#include "graph/nodes/fragment.h"

#include <algorithm>

#include "base/key.h"
#include "stablehlo/ir/function.h"
#include "stablehlo/ir/printer.h"
#include "stablehlo/passes/neuron.h"

namespace torch_pjrt::graph {

namespace {

bool is_costly_step(const hlo::Step& step) {
  namespace attr = hlo::attr;
  return step.find<attr::Dot>() || step.find<attr::Convolution>() || step.find<attr::Loop>() ||
         step.find<attr::Sort>() || step.find<attr::Fft>() || step.find<attr::CustomCall>() ||
         step.find<attr::Call>() || step.find<attr::RaggedDot>();
}

}  // namespace

Code::Code(hlo::Tape built, runtime::PlatformKind platform_kind)
    : tape(std::move(built)), platform_kind(platform_kind) {
  const bool is_neuron = platform_kind == runtime::PlatformKind::kNeuron;
  if (!is_neuron) text = print_function(tape);
  remove_dead_steps(tape);
  if (is_neuron) text = print_function(legalize_for_neuron(tape));
  skeleton = hlo::Skeleton::of(tape);
}

void Fragment::identify() {
  // Equal texts can differ in which parameters are operands, and which results are checks.
  id = KeyHash()({checks.size(), inputs.size(), shared_operands.size()});
  for (const CodePtr& code : codes) id = hash_combine(id, hash_bytes(code->text));
  for (int device : devices) id = hash_combine(id, device);
  for_each_step(codes[0]->tape, [&](const hlo::Step& step) { is_costly |= is_costly_step(step); });
}

const Code& Fragment::code_for(runtime::PlatformKind platform_kind) const {
  const auto found = std::ranges::find(codes, platform_kind, &Code::platform_kind);
  return found == codes.end() ? *codes[0] : **found;
}

void Fragment::change_keys(std::span<uint64_t> operand_bits, const Rekey& rekey) const {
  for (const size_t seed : seed_operands) {
    const RandomKey key = rekey({operand_bits[seed], operand_bits[seed + 1]});
    operand_bits[seed] = key.seed;
    operand_bits[seed + 1] = key.offset;
  }
}

std::shared_ptr<Fragment> simple_fragment(
    std::string op, const std::vector<hlo::Type>& inputs,
    const std::function<hlo::Value(const hlo::Value&)>& body) {
  hlo::Function function;
  hlo::Values parameters, results;
  for (const hlo::Type& type : inputs) parameters.push_back(function.parameter(type));
  std::ranges::transform(parameters, std::back_inserter(results), body);
  auto fragment = std::make_shared<Fragment>();
  fragment->op = std::move(op);
  fragment->codes = {
      std::make_shared<Code>(function.tape(parameters, results), runtime::PlatformKind::kOther)};
  fragment->inputs = inputs;
  fragment->results = types_of(results);
  fragment->identify();
  return fragment;
}

FragmentPtr collective_fragment(const runtime::GroupCall& call) {
  const runtime::ReplicaGroups& replicas = call.group->replicas();
  const std::shared_ptr<Fragment> fragment = simple_fragment(
      "collective", call.operands,
      [&](const hlo::Value& x) { return call.collective.emit(x, replicas.groups); });
  fragment->is_collective = true;
  fragment->devices = replicas.devices;
  fragment->identify();
  return fragment;
}

}  // namespace torch_pjrt::graph
