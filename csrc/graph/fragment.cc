#include "graph/fragment.h"

#include "base/key.h"
#include "stablehlo/function.h"

namespace torch_pjrt::graph {

void Fragment::identify() {
  // Equal texts can differ in which parameters are operands, and which results are checks.
  id = KeyHash()({hash_bytes(text), hash_bytes(target_text), checks.size(), inputs.size(),
                  shared_operands.size()});
  for (int device : devices) id = hash_combine(id, device);
}

FragmentPtr collective_fragment(const hlo::Collective& collective, const hlo::Type& operand,
                                const std::vector<hlo::Dims>& groups, std::vector<int> devices) {
  hlo::Function function;
  const hlo::Value x = function.parameter(operand), y = collective.emit(x, groups);
  auto fragment = std::make_shared<Fragment>();
  fragment->op = "collective";
  fragment->text = function.text({x}, {y});
  fragment->tapes = {function.tape({x}, {y})};
  fragment->inputs = {operand};
  fragment->results = {y.type()};
  fragment->is_collective = true;
  fragment->devices = std::move(devices);
  fragment->identify();
  return fragment;
}

}  // namespace torch_pjrt::graph
