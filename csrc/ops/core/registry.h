// Which lowering serves which ATen op, and where a platform departs from the general rule.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "ops/core/call.h"
#include "runtime/platform_kind.h"

namespace torch_pjrt::ops {

using Lowering = std::function<Results(const Call&)>;

struct Row {
  // Names separated by spaces. "add" serves each overload of `add`, `add_`, `_foreach_add` and
  // `_foreach_add_` that is not CompositeImplicitAutograd, `out=` forms included. A row for a
  // more exact name, such as "add_" or "add.Scalar" ("add.default" for no overload), wins.
  // Another library's op is named in full, as "torchvision::nms".
  // A null lowering leaves the name to PyTorch's composite kernel or to the fallback.
  const char* names;
  Lowering lowering;
  // Makes a call for each position of the tensor lists, as for a `_foreach_` op. An empty list
  // reads as None.
  bool per_tensor = false;
};

// A file registers its ops with one static `const Table kOps{{"name", lowering}, ...}`.
struct Table {
  Table(std::initializer_list<Row> rows, const char* file = __builtin_FILE());
};

const std::map<std::string, Row, std::less<>>& registered_rows();
// For the tests: names that have two rows, and how many lowerings each source file has run.
const std::vector<std::string>& repeated_rows();
std::map<std::string, int64_t> lowered_counts();

// The platform being lowered for. Asking marks the lowering as one that differs by platform.
runtime::PlatformKind target_platform();

// A step of a lowering that a platform may have to do another way. It takes values, never a
// Scalar or an Arg, so that every platform's program has the same operands.
template <class Signature>
class Rule;

template <class Out, class... In>
class Rule<Out(In...)> {
 public:
  using Special = std::function<std::optional<Out>(In...)>;

  explicit Rule(Out (*general)(In...)) : general_(general) {}

  Out operator()(In... in) const { return on(target_platform(), in...); }

  // For a composite's padding rule, which runs when no lowering does.
  Out on(runtime::PlatformKind platform, In... in) const {
    const auto [first, last] = quirks_.equal_range(platform);
    for (auto quirk = first; quirk != last; ++quirk) {
      if (std::optional<Out> out = quirk->second(in...)) return *std::move(out);
    }
    return general_(in...);
  }

  void add(runtime::PlatformKind platform, Special special) {
    quirks_.emplace(platform, std::move(special));
  }

 private:
  Out (*general_)(In...);
  std::multimap<runtime::PlatformKind, Special> quirks_;
};

// Put it after its rule in the same file, under a comment that gives the reason. It returns
// nullopt where the general rule holds.
struct Quirk {
  template <class Signature>
  Quirk(Rule<Signature>& rule, runtime::PlatformKind platform,
        typename Rule<Signature>::Special special) {
    rule.add(platform, std::move(special));
  }
};

}  // namespace torch_pjrt::ops
