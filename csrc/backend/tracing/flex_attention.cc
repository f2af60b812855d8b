#include "backend/tracing/flex_attention.h"

#include "ops/attention/flex.h"

namespace torch_pjrt::backend {

Tensors record_flex_attention(const Tensors& inputs, int64_t query_block, int64_t key_block,
                              double scale, const std::vector<BodyFunction>& bodies,
                              const Tensors& read) {
  const c10::Device device = inputs.at(0).device();
  const std::vector<hlo::Type> types = checked_types(inputs, device);
  const ops::FlexAttention flex{
      types,
      query_block,
      key_block,
      scale,
      ops::precision_for(types[0].dtype, current_signatures().environment().float32_precision),
      checked_types(read, device)};
  std::vector<LoopBody> traced;
  std::vector<hlo::Type> arguments = flex.body_arguments(), results{arguments[0]};
  traced.push_back({arguments, results, bodies.at(0)});
  if (bodies.size() > 1) {
    arguments.push_back(results[0]);
    results.insert(results.end(), flex.read_gradients.begin(), flex.read_gradients.end());
    traced.push_back({arguments, results, bodies[1]});
  }
  return record_loop(flex.loop(), inputs, traced);
}

}  // namespace torch_pjrt::backend
