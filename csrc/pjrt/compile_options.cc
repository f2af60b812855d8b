#include "pjrt/compile_options.h"

namespace torch_pjrt::pjrt {
namespace {

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(uint64_t tag, int64_t number) { return varint(tag << 3) + varint(number); }

std::string field(uint64_t tag, const std::string& bytes) {
  return varint((tag << 3) | 2) + varint(bytes.size()) + bytes;
}

std::string override_value(const Option& option) {
  if (const auto* text = std::get_if<std::string>(&option.value)) return field(1, *text);
  if (const auto* flag = std::get_if<bool>(&option.value)) return field(2, *flag ? 1 : 0);
  return field(3, std::get<int64_t>(option.value));
}

}  // namespace

// Field numbers are those of xla/pjrt/proto/compile_options.proto and xla/xla_data.proto.
std::string compile_options(const std::vector<int>& device_ids,
                            const std::vector<Option>& overrides) {
  const int64_t replicas = std::ssize(device_ids);
  std::string ids;
  for (int id : device_ids) ids += field(1, id);
  const std::string assignment = field(1, replicas) + field(2, 1) + field(3, ids);
  const std::string build = field(1, -1) + field(4, replicas) + field(5, 1) + field(9, assignment);
  std::string options = field(3, build);
  for (const Option& option : overrides) options += overriding(option);
  return options;
}

std::string overriding(const Option& option) {
  return field(7, field(1, option.name) + field(2, override_value(option)));
}

std::string tupled_arguments() { return field(2, 1); }

}  // namespace torch_pjrt::pjrt
