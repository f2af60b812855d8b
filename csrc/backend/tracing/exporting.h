// Records ops into one StableHLO module, for any platform, and runs none of them.
#pragma once

#include <ATen/core/Tensor.h>

#include "backend/dispatch/recording.h"

namespace torch_pjrt::backend {

// While it lives, it takes all that its thread records.
class Exporter final : public Recording::Observer {
 public:
  // `@main` takes the inputs, the constants, and if it draws an int64[2] to seed it. It gives the
  // outputs, the inputs that were written, and if it has checks their flags. Empty tensors are
  // left out.
  struct Module {
    std::string text;
    std::vector<at::Tensor> constants;
    std::vector<size_t> written;
    std::vector<graph::Check> checks;
    bool draws = false;
  };

  // The inputs are contiguous tensors that nothing has written.
  Exporter(runtime::PlatformKind platform_kind, std::vector<at::Tensor> inputs);
  ~Exporter() override;

  Module finish(const std::vector<at::Tensor>& outputs);

 private:
  graph::Recorder& recorder(Queue& /*queue*/) override { return recorder_; }
  ops::Signatures& signatures() override { return signatures_; }
  void begin_op(Queue& /*queue*/) override { recorder_.continue_phase({}); }
  void interrupted() override;

  graph::ValuePtr read(const at::Tensor& tensor);

  Queue& queue_;
  graph::Recorder recorder_;
  ops::Signatures signatures_;
  const std::vector<at::Tensor> inputs_;
  std::vector<graph::ValuePtr> starts_;  // The inputs' values; null for an empty one.
};

}  // namespace torch_pjrt::backend
