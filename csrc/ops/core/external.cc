#include "ops/core/external.h"

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {
namespace {

Specification specify(const Arg& arg, bool is_bool) {
  if (!arg.defined()) return {};
  if (arg.is_tensor()) return arg.type;
  if (is_bool) return arg.boolean();
  if (arg.is_scalar()) return is_float(arg.dtype()) ? Specification(arg.real()) : arg.integer();
  if (!arg.string().empty()) return arg.string();
  return arg.reals().empty() ? Specification(arg.integers()) : arg.reals();
}

}  // namespace

Values call_module(const Module& module, const Values& operands) {
  Function& function = Function::current();
  function.define(module.entry, module.definitions);
  Values results =
      function.emit("func.call", operands, module.results, "callee = @" + module.entry);
  for (int64_t i = 0; i < std::ssize(module.checks); ++i) {
    const auto& [kind, message] = module.checks[i];
    require(eq(index_dim(results.back(), 0, 2 * i), 0), kind, message,
            index_dim(results.back(), 0, (2 * i) + 1));
  }
  if (!module.checks.empty()) results.pop_back();
  return results;
}

Lowering external_lowering(Provider provider, std::vector<bool> is_bool) {
  return [provider = std::move(provider), is_bool = std::move(is_bool)](const Call& c) -> Results {
    std::vector<Specification> specifications;
    Values operands;
    for (size_t i = 0; i < c.args.size(); ++i) {
      const Arg& given = c.args[i];
      for (const Arg& arg : given.kind == Arg::kList ? given.list() : std::vector{given}) {
        specifications.push_back(specify(arg, is_bool.at(i)));
        if (arg.is_tensor()) operands.push_back(arg.value());
      }
    }
    const std::optional<Module> module = provider(target_family(), specifications);
    if (!module) fail("the kernel gave no StableHLO");
    return call_module(*module, operands);
  };
}

Provider& attention_provider() {
  static auto& provider = *new Provider;
  return provider;
}

}  // namespace torch_pjrt::ops
