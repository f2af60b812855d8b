// Lowerings whose StableHLO is written elsewhere: by the user, or by JAX.
#pragma once

#include <complex>
#include <variant>

#include "ops/core/registry.h"

namespace torch_pjrt::ops {

struct Module {
  std::string entry;        // The name of the function to call, which no other text uses.
  std::string definitions;  // It, and the functions that it calls.
  std::vector<Type> results;
  // If there are any, the last result is an int64[2] for each, as a fragment gives them.
  std::vector<std::pair<ErrorKind, std::string>> checks = {};
};

// A tensor is known by its type, and anything else by its value.
struct Specification {
  std::variant<std::monostate, Type, DType, bool, int64_t, double, std::complex<double>,
               std::string, std::vector<Specification>>
      value;
};
// What a schema says of an argument and an `Arg` does not: to an `Arg`, a bool looks like a list of
// one, and an empty string like an empty list.
struct Declared {
  enum Element : uint8_t { kTensor, kNumber, kBool, kString, kDType };

  Element element;
  bool is_list;
  bool is_written = false;
};
// Null where it has nothing to offer.
using Provider =
    std::function<std::optional<Module>(runtime::PlatformKind, const std::vector<Specification>&)>;

Values call_module(const Module& module, const Values& operands);
// Passes an op's tensors to the module, with lists of them spread out. After the op's results, the
// module gives the new value of each written argument.
Lowering external_lowering(Provider provider, std::vector<Declared> declared);

// Offers a hand-written kernel for "attention" or "paged_attention". It may be empty.
Provider& kernel_provider(const std::string& name);

}  // namespace torch_pjrt::ops
