#pragma once

#include "pjrt/plugin.h"

namespace torch_pjrt::pjrt {

// A serialised CompileOptionsProto, with a replica on each device. `overrides` change single XLA
// flags by name: sending DebugOptions would replace all their defaults, and XLA_FLAGS with them.
std::string compile_options(const std::vector<int>& device_ids,
                            const std::vector<Option>& overrides);

// To append to options. It replaces an earlier override of the same name.
std::string overriding(const Option& option);

// To append to those: the program takes its arguments as one tuple.
std::string tupled_arguments();

}  // namespace torch_pjrt::pjrt
