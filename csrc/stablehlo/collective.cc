#include "stablehlo/collective.h"

#include "base/error.h"
#include "stablehlo/elementwise.h"

namespace torch_pjrt::hlo {
namespace {

std::string combiner(Collective::Reduction reduction, DType dtype) {
  return Function::current().closed_region({{dtype, {}}, {dtype, {}}}, [&](const Values& x) {
    if (reduction == Collective::kSum) return Values{x[0] + x[1]};
    return Values{reduction == Collective::kMin ? minimum(x[0], x[1]) : maximum(x[0], x[1])};
  });
}

// Neither a TPU nor XLA:CPU has `collective_broadcast`, so the others add what changes no bit.
Value broadcast_from(int64_t root, const Value& x, int64_t replicas) {
  const Collective sum{Collective::kAllReduce};
  const Value is_root = eq(emit("stablehlo.replica_id", {}, {kU32, {}}), root);
  // A TPU's float64 is a pair of floats, whose bits cannot be taken.
  if (x.dtype() == kF64) return sum.emit(select(is_root, x, -0.0), replicas);
  if (x.dtype() == kBool) return ne(broadcast_from(root, convert(x, kU8), replicas), 0);
  const Value bits = bitcast(x, unsigned_of_size(byte_size(x.dtype())));
  return bitcast(sum.emit(select(is_root, bits, 0), replicas), x.dtype());
}

}  // namespace

Type Collective::result(Type operand, int64_t replicas) const {
  if (kind == kAllGather) operand.dims.at(0) *= replicas;
  if (kind == kReduceScatter) operand.dims.at(0) /= replicas;
  return operand;
}

Value Collective::emit(const Value& x, int64_t replicas) const {
  Function::current().forbid_replay();  // Another rank might pad otherwise.
  const auto across = [&](std::string_view op, const std::string& attributes, bool reduces) {
    return hlo::emit(
        op, {x}, result(x.type(), replicas),
        str(attributes, "replica_groups = dense<[", range(replicas), "]> : tensor<1x", replicas,
            "xi64>"),
        reduces ? std::vector{combiner(reduction, x.dtype())} : std::vector<std::string>());
  };
  switch (kind) {
    case kAllReduce:
      return across("stablehlo.all_reduce", "", true);
    case kAllGather:
      return across("stablehlo.all_gather", "all_gather_dim = 0 : i64, ", false);
    case kReduceScatter:
      return across("stablehlo.reduce_scatter", "scatter_dimension = 0 : i64, ", true);
    case kAllToAll:
      return across("stablehlo.all_to_all",
                    str("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = ",
                        replicas, " : i64, "),
                    false);
    default:
      return broadcast_from(root, x, replicas);
  }
}

}  // namespace torch_pjrt::hlo
