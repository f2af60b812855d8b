// The one exception type of the layers that do not know PyTorch.
#pragma once

#include <array>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace torch_pjrt {

// Picks the Python exception that the user sees.
enum class ErrorKind : uint8_t {
  kRuntime,
  kValue,
  kIndex,
  kType,
  kNotImplemented,
  kLinAlg,
  kOutOfMemory,
  kDistributed,
};

// Exported programs store these, so they never change.
inline constexpr std::array kErrorNames{"runtime",       "value",           "index",
                                        "type",          "not implemented", "linalg",
                                        "out of memory", "distributed"};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

namespace detail {

template <class T>
void print(std::ostream& out, const T& item) {
  out << item;
}

template <class T>
void print(std::ostream& out, const std::vector<T>& items) {
  out << '[';
  for (size_t i = 0; i < items.size(); ++i) out << (i ? ", " : "") << items[i];
  out << ']';
}

}  // namespace detail

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (detail::print(out, parts), ...);
  return std::move(out).str();
}

template <class... Parts>
[[noreturn]] void fail_as(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, torch_pjrt::str(parts...));
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  fail_as(ErrorKind::kRuntime, parts...);
}

// The parts are printed only on failure.
template <class... Parts>
void check(bool ok, const Parts&... parts) {
  if (!ok) fail(parts...);
}

template <class... Parts>
void check_as(ErrorKind kind, bool ok, const Parts&... parts) {
  if (!ok) fail_as(kind, parts...);
}

}  // namespace torch_pjrt
