#pragma once

#include <cstdint>

namespace torch_pjrt::runtime {

// Which compiler a program is written for. Quirks and compile options hang on it.
enum class Family : uint8_t { kCpu, kTpu, kOther };

}  // namespace torch_pjrt::runtime
