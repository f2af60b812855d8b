// Elementwise arithmetic.
#include "ops/pointwise.h"

namespace torch_pjrt::ops {
namespace {

using V = const Value&;
using C = const Call&;

const Table kOps{
    {"add", pointwise(kAny, [](C c, V a, V b) { return a + scaled(b, c["alpha"]); })},
    {"sub", pointwise(kNumbers, [](C c, V a, V b) { return a - scaled(b, c["alpha"]); })},
    {"mul", pointwise(kAny, [](V a, V b) { return a * b; })},
    {"neg", pointwise(kNumbers, [](V x) { return -x; })},
    {"exp", pointwise(kAsInexact, [](V x) { return exp(x); })},
};

}  // namespace
}  // namespace torch_pjrt::ops
