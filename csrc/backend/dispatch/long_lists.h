// `cat` and `stack` of a list that is long, or whose length keeps changing. As one op, it would
// take superlinear time to compile, and compile again for each length.
#pragma once

#include <set>

#include "backend/dispatch/kernel.h"

namespace torch_pjrt::backend {

bool joins_list(const c10::OperatorName& op);

// It copies such a list into the result part by part, and leaves other lists to the lowering.
class ListJoiner final : public c10::OperatorKernel {
 public:
  ListJoiner(const c10::FunctionSchema& schema, ops::Lowering lowering)
      : kernel_(schema, std::move(lowering), false), is_stack_(schema.name() == "aten::stack") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

 private:
  // Of the lists with one dtype, rank and dimension.
  struct Lengths {
    std::set<size_t> lengths;
    std::set<uint64_t> whole;  // The lists that were met before the length was seen to vary.
    uint64_t last_flush = 0;
    int flushes = 0;  // That brought a new length.
  };

  bool length_varies(const std::vector<at::Tensor>& pieces, int64_t dim);
  at::Tensor join_in_parts(const std::vector<at::Tensor>& pieces, int64_t dim, bool varies) const;

  Kernel kernel_;
  const bool is_stack_;
  std::mutex mutex_;
  std::map<Key, Lengths> lengths_;
};

}  // namespace torch_pjrt::backend
