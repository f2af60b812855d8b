#include "ops/core/external.h"

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {
namespace {

Specification specify_number(const Scalar& number) {
  switch (number.kind()) {
    case Number::kBoolean:
      return {number.integer() != 0};
    case Number::kInteger:
      return {number.integer()};
    case Number::kReal:
      return {number.real()};
    default:
      return {std::complex(number.real_part().real(), number.imag_part().real())};
  }
}

Specification specify_element(const Arg& arg, Declared::Element element) {
  if (!arg.defined()) return {};
  switch (element) {
    case Declared::kTensor:
      return {arg.type};
    case Declared::kBool:
      return {arg.boolean()};
    case Declared::kString:
      return {arg.string()};
    case Declared::kDType:
      return {arg.dtype()};
    default:
      return specify_number(arg.scalar());
  }
}

Specification specify(const Arg& arg, Declared declared) {
  if (!declared.is_list || !arg.defined()) return specify_element(arg, declared.element);
  // At most one of these three has items.
  std::vector<Specification> items;
  for (const Arg& item : arg.list()) items.push_back(specify_element(item, declared.element));
  for (const double item : arg.reals()) items.push_back({item});
  for (const int64_t item : arg.integers()) {
    items.push_back(declared.element == Declared::kBool ? Specification{item != 0}
                                                        : Specification{item});
  }
  return {std::move(items)};
}

}  // namespace

Values call_module(const Module& module, const Values& operands) {
  Function& function = Function::current();
  function.define(module.entry, module.definitions);
  Values results = function.emit("func.call", operands, module.results, attr::Call{module.entry});
  for (int64_t i = 0; i < std::ssize(module.checks); ++i) {
    const auto& [kind, message] = module.checks[i];
    require(eq(index_dim(results.back(), 0, 2 * i), 0), kind, message,
            index_dim(results.back(), 0, (2 * i) + 1));
  }
  if (!module.checks.empty()) results.pop_back();
  return results;
}

Lowering external_lowering(Provider provider, std::vector<Declared> declared) {
  return
      [provider = std::move(provider), declared = std::move(declared)](const Call& c) -> Results {
        std::vector<Specification> specifications;
        Values operands;
        for (size_t i = 0; i < c.args.size(); ++i) {
          const Arg& given = c.args[i];
          if (declared.at(i).element != Declared::kTensor) {
            specifications.push_back(specify(given, declared[i]));
            continue;
          }
          for (const Arg& arg : given.kind == Arg::kList ? given.list() : std::vector{given}) {
            specifications.push_back(specify_element(arg, Declared::kTensor));
            if (arg.is_tensor()) operands.push_back(arg.value());
          }
        }
        const std::optional<Module> module = provider(target_platform(), specifications);
        if (!module) fail("the kernel gave no StableHLO");
        Values made = call_module(*module, operands);
        // An op that is named as in place gives its first argument's new value as a result.
        for (size_t i = declared.size(); i-- > (c.in_place ? 1 : 0);) {
          if (!declared[i].is_written) continue;
          c.write(c.args[i], made.back());
          made.pop_back();
        }
        return made;
      };
}

Provider& kernel_provider(const std::string& name) {
  static auto& providers =
      *new std::map<std::string, Provider>{{"attention", {}}, {"paged_attention", {}}};
  return providers.at(name);
}

}  // namespace torch_pjrt::ops
