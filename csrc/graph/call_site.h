// Lines of the user's code, as small numbers that stay out of every key.
#pragma once

#include <cstdint>
#include <string>

namespace torch_pjrt::graph {

using CallSite = uint32_t;
constexpr CallSite kUnknownSite = 0;

CallSite intern_site(const std::string& file_and_line);
std::string site_name(CallSite site);

}  // namespace torch_pjrt::graph
