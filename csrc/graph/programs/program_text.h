// Prints a program: a function for each distinct fragment, and a `main` that calls them.
#pragma once

#include <map>

#include "graph/nodes/subgraph.h"
#include "runtime/compile/compiler.h"

namespace torch_pjrt::graph {

// Parameters are numbered in the order of first use. It must be flat to be printed.
struct ProgramText final : runtime::Source, Subgraph {
  // A flat program that gives all the results of one fragment.
  static ProgramText of(const FragmentPtr& fragment);

  std::string text(runtime::TextVariant variant) const override { return print(variant, false); }
  std::string annotated_text(runtime::TextVariant variant) const override {
    return print(variant, true);
  }
  std::vector<Part> parts(runtime::TextVariant variant) const override;
  int64_t op_count() const override { return std::ssize(fragments); }
  std::vector<int> devices() const override;

  // Equal keys mean equal texts.
  Key key() const;

  std::vector<int32_t> donors;  // For each output, the parameter whose buffer it takes, or 0.
  // Parameters whose buffers are padded otherwise than their first use expects.
  std::map<int32_t, hlo::Type> inputs_with_other_padding;
  std::vector<hlo::DType> shared_operands;  // They come before the fragments' own.
  std::vector<int32_t> shared_uses;         // Of each fragment in turn.

  // These are outside the key.
  uint64_t flush_number = 0;  // The flush that it comes from.
  bool is_padded = false;

 private:
  std::string print(runtime::TextVariant variant, bool annotates) const;
};

// Operands travel in one transfer of 32-bit words. float64 ones need a second: a TPU stores them
// in a form of its own, which only a transfer makes.
void pack_operand(hlo::DType dtype, uint64_t bits, std::vector<uint32_t>& words,
                  std::vector<double>& doubles);

}  // namespace torch_pjrt::graph
