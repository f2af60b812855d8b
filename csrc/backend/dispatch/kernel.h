// The one boxed kernel: records an op's lowering, whatever the op and its form.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "backend/dispatch/arguments.h"
#include "ops/core/signature.h"

namespace torch_pjrt::backend {

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const c10::FunctionSchema& schema, ops::Lowering lowering, bool per_tensor);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const;

 private:
  using Values = c10::ArrayRef<const c10::IValue*>;
  using Returns = c10::SmallVector<c10::IValue, 3>;
  // Why the lowering declined, if it did.
  using Refusal = std::optional<std::string>;

  Refusal call_once(c10::ArrayRef<c10::IValue> stack, Returns& returns) const;
  Refusal call_for_each(c10::ArrayRef<c10::IValue> stack, Returns& returns) const;
  Refusal record(Values values, Returns& results) const;
  void describe(Values values, Arguments& arguments, ops::Call* call) const;
  ops::LoweredPtr find_or_lower(Values values, const Arguments& arguments, const Key& key,
                                std::span<const int64_t> reads) const;
  at::Tensor destination(Values values, const Arguments& arguments, size_t result,
                         const ops::Layout& layout) const;
  void check_overlap(const at::Tensor& written, const Arguments& arguments) const;

  ops::Lowering lowering_;
  std::string library_;
  std::string name_;
  std::string overload_;
  std::vector<Parameter> parameters_;
  size_t first_out_;
  size_t return_count_;
  std::vector<bool> returns_bool_;
  // The arguments that a custom op writes. PyTorch counts such writes only for its own ops.
  std::vector<size_t> versioned_;
  bool returns_list_;
  bool in_place_;
  bool per_tensor_;
  // A factory's `out=` form has no dtype argument, and takes the tensor's.
  bool dtype_from_out_;
};

}  // namespace torch_pjrt::backend
