#include "ops/core/narrow_int64.h"

#include "ops/core/lowering.h"
#include "ops/core/trace.h"
#include "runtime/switches.h"

namespace torch_pjrt::ops {
namespace {

// Whether `names`, which are separated by spaces, has the op or its in-place or `_foreach_` form.
bool is_among(const Call& call, std::string_view names) {
  std::string_view name = call.name;
  if (name.starts_with("_foreach_")) name.remove_prefix(sizeof "_foreach_" - 1);
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return str(" ", names, " ").find(str(" ", name, " ")) != std::string::npos;
}

// Whether the op can make a larger value than it is given, and means the same on floats.
bool can_grow(const Call& call) {
  if (is_among(call, "scatter")) return call["reduce"].defined();
  if (is_among(call, "put index_put _index_put_impl")) return call["accumulate"].boolean();
  return is_among(call,
                  "add _add_relu sub rsub mul div floor_divide neg abs pow addcmul copy _to_copy "
                  "sum nansum trace prod cumsum cumprod mm bmm mv dot vdot addmm baddbmm addbmm "
                  "addmv addr linalg_cross index_add _add_rows index_reduce scatter_add "
                  "scatter_reduce");
}

// The same call on float32 values, which cannot wrap round. Indices stay as they are.
Call in_float32(Call call) {
  const bool overwrites_self = is_among(call, "copy");
  for (Arg& arg : call.args) {
    if (arg.name == "dtype") {
      arg.kind = Arg::kFixed;
      arg.type.dtype = kF32;
    } else if (arg.kind == Arg::kTensor && arg.name != "index") {
      // The program's parameter must have the tensor's true dtype.
      if (!overwrites_self || arg.name != "self") traced_input(arg);
      arg.type.dtype = kF32;
    }
  }
  call.outs.clear();
  return call;
}

// A result that wrapped round is a multiple of 2^32 away from the estimate.
Value agrees(const Value& result, const Value& estimate) {
  return (abs(estimate) <= 0x1p31) & (abs(estimate - convert(result, kF32)) < 0x1p30);
}

// The least common multiple fits if any common multiple other than 0 does.
Value is_common_multiple(const Value& result, const Value& a, const Value& b) {
  return eq(a, 0) | eq(b, 0) | ((result > 0) & eq(result % a, 0) & eq(result % b, 0));
}

}  // namespace

bool narrows_int64() {
  return runtime::switches.narrows_int64 && target_platform() == PlatformKind::kNeuron;
}

void require_narrow_results(const Lowering& lowering, const Call& call, const Results& results) {
  // Whole bounds are counted in int64 for every dtype of the result.
  if (is_among(call, "arange range") && call["end"].dtype() == kI64) {
    const Scalar end = call["end"].scalar();
    check((end - 1).fits(kI32) || end.fits(kI32), "the end ", end, kNarrowInt64);
  }
  if (results.empty() || !results[0].value.defined()) return;
  const Value& wide = results[0].value;
  if (wide.dtype() != kI64 || wide.numel() == 0) return;
  Value fits;
  if (is_among(call, "bitwise_left_shift __lshift__ __ilshift__")) {
    const Value factor = pow(constant(2, kF32), minimum(call[1].as(kF32), 64));
    fits = agrees(convert(wide, kI32), call[0].as(kF32) * factor);
  } else if (is_among(call, "lcm")) {
    fits = is_common_multiple(convert(wide, kI32), call[0].as(kI32), call[1].as(kI32));
  } else if (can_grow(call)) {
    fits = agrees(convert(wide, kI32), lowering(in_float32(call))[0].value);
  }
  if (fits.defined()) require(fits, ErrorKind::kRuntime, str("a result", kNarrowInt64));
}

}  // namespace torch_pjrt::ops
