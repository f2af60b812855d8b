#include "ops/core/registry.h"

#include <atomic>
#include <filesystem>
#include <sstream>

namespace torch_pjrt::ops {
namespace {

struct Registry {
  std::map<std::string, Row, std::less<>> rows;
  std::map<std::string, std::atomic<int64_t>> runs;
  std::vector<std::string> repeated;
};

Registry& registry() {
  static auto& all = *new Registry;
  return all;
}

}  // namespace

Table::Table(std::initializer_list<Row> rows, const char* file) {
  std::atomic<int64_t>& runs = registry().runs[std::filesystem::path(file).filename()];
  for (Row row : rows) {
    if (row.lowering) {
      row.lowering = [&runs, lowering = std::move(row.lowering)](const Call& call) {
        ++runs;
        return lowering(call);
      };
    }
    std::istringstream names(row.names);
    for (std::string name; names >> name;) {
      if (!registry().rows.emplace(name, row).second) registry().repeated.push_back(name);
    }
  }
}

const std::map<std::string, Row, std::less<>>& registered_rows() { return registry().rows; }

const std::vector<std::string>& repeated_rows() { return registry().repeated; }

std::map<std::string, int64_t> lowered_counts() {
  return {registry().runs.begin(), registry().runs.end()};
}

}  // namespace torch_pjrt::ops
