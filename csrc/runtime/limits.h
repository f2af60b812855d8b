// How much is remembered. Each table's limit is a multiple of the number of programs.
#pragma once

#include <atomic>
#include <cstddef>

namespace torch_pjrt::runtime {

inline std::atomic<size_t> most_programs{2048};

}  // namespace torch_pjrt::runtime
