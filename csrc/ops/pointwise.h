// Makes an elementwise op one table row: promotion, broadcasting, rounding and strides are here.
#pragma once

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {

// The dtypes that an op computes in, after promotion. Others raise NotImplementedError.
enum Takes : uint8_t {
  kTakesBool = 1,
  kTakesIntegers = 2,
  kTakesFloats = 4,
  kTakesComplex = 8,
  kPromotesToFloat = 16,  // Bool and integers become the default dtype.

  kAny = kTakesBool | kTakesIntegers | kTakesFloats | kTakesComplex,
  kNumbers = kTakesIntegers | kTakesFloats | kTakesComplex,
  kOrdered = kTakesBool | kTakesIntegers | kTakesFloats,
  kRealNumbers = kTakesIntegers | kTakesFloats,
  kBits = kTakesBool | kTakesIntegers,
  kFloats = kTakesFloats,
  kInexact = kTakesFloats | kTakesComplex,
  kAsFloat = kFloats | kPromotesToFloat,
  kAsInexact = kInexact | kPromotesToFloat,
};

// The first `arity` arguments are promoted together. `body` gets them in float32 where they are
// narrower, and its result is rounded once. A bool result stays bool, and a real one real.
Result pointwise(const Call& c, Takes takes, int arity,
                 const std::function<Value(const Values&)>& body);

// The same as a lowering. The body takes one to three values, optionally after the Call.
template <class Body>
Lowering pointwise(Takes takes, Body body) {
  return [=](const Call& c) -> Results {
    using V = const Value&;
    const auto run = [&]<size_t... I>(std::index_sequence<I...>, const auto&... call) {
      return pointwise(c, takes, sizeof...(I), [&](const Values& x) { return body(call..., x[I]...); });
    };
    if constexpr (std::is_invocable_v<Body, V>) {
      return run(std::make_index_sequence<1>());
    } else if constexpr (std::is_invocable_v<Body, V, V>) {
      return run(std::make_index_sequence<2>());
    } else if constexpr (std::is_invocable_v<Body, V, V, V>) {
      return run(std::make_index_sequence<3>());
    } else if constexpr (std::is_invocable_v<Body, const Call&, V>) {
      return run(std::make_index_sequence<1>(), c);
    } else if constexpr (std::is_invocable_v<Body, const Call&, V, V>) {
      return run(std::make_index_sequence<2>(), c);
    } else {
      return run(std::make_index_sequence<3>(), c);
    }
  };
}

}  // namespace torch_pjrt::ops
