// Lets tracing ask which strides an op returns, from the lowering that will later run.
#pragma once

#include "backend/dispatch/recording.h"

namespace torch_pjrt::backend {

// While it lives, this thread's ops make their result tensors, and no work is done. An op that
// needs values or the CPU fallback raises. The tensors must not be read afterwards.
class StrideProbe final : public Recording::Observer {
 public:
  StrideProbe();
  ~StrideProbe() override;

 private:
  graph::Recorder& recorder(Queue& /*queue*/) override { return recorder_; }
  void begin_op(Queue& /*queue*/) override { recorder_.continue_phase({}); }
  Slot& slot_for(Slot& slot, const c10::Storage& /*storage*/, const TensorView& /*view*/) override {
    return slot;
  }
  graph::RandomKey draw(const at::Generator& /*generator*/, uint64_t /*offsets*/) override {
    return {};
  }
  void interrupted() override;

  graph::Recorder recorder_;
  const bool was_active_;
};

}  // namespace torch_pjrt::backend
