#pragma once

#include <array>
#include <cstdint>

namespace torch_pjrt::runtime {

// Which compiler a program is written for. Quirks and compile options hang on it.
enum class Family : uint8_t { kCpu, kTpu, kNeuron, kOther };

inline constexpr std::array kFamilyNames{"cpu", "tpu", "neuron", "other"};

}  // namespace torch_pjrt::runtime
