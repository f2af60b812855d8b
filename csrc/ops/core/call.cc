#include "ops/core/call.h"

#include <algorithm>

#include "ops/core/lowering.h"
#include "ops/core/trace.h"

namespace torch_pjrt::ops {
namespace {

const Arg& none() {
  static const Arg& arg = *new Arg;
  return arg;
}

}  // namespace

DType Arg::dtype() const {
  check(defined() && kind != kList, "expected a tensor for argument '", name, "', got None");
  return type.dtype;
}

Value Arg::as(DType wanted) const {
  if (is_scalar()) return scalar().as(wanted);
  check(kind == kTensor, "expected a tensor for argument '", name, "'");
  return cast(traced_input(*this), wanted);
}

Scalar Arg::scalar() const {
  check(is_scalar(), "expected a number for argument '", name, "'");
  const DType t = type.dtype;
  return {is_complex(t) ? Number::kComplex
          : is_float(t) ? Number::kReal
          : t == kBool  ? Number::kBoolean
                        : Number::kInteger,
          [position = index](Numbers numbers) { return numbers[position]; }};
}

Result Result::number(int64_t number) {
  Result result;
  result.integer = number;
  return result;
}

const Arg& Call::operator[](int position) const {
  return position >= 0 && position < std::ssize(args) ? args[position] : none();
}

const Arg& Call::operator[](const char* wanted) const {
  const auto found = std::ranges::find(args, wanted, &Arg::name);
  return found != args.end() ? *found : none();
}

bool Call::has(std::string_view wanted) const {
  return std::ranges::find(args, wanted, &Arg::name) != args.end();
}

}  // namespace torch_pjrt::ops
