#include "stablehlo/collective.h"

#include "base/error.h"
#include "stablehlo/elementwise.h"
#include "stablehlo/regions.h"
#include "stablehlo/shape.h"

namespace torch_pjrt::hlo {
namespace {

constexpr int64_t kTile = 1024;
constexpr int64_t kLongPiece = 1 << 15;

std::string combiner(Collective::Reduction reduction, DType dtype) {
  return Function::current().closed_region({{dtype, {}}, {dtype, {}}}, [&](const Values& x) {
    if (reduction == Collective::kSum) return Values{x[0] + x[1]};
    return Values{reduction == Collective::kMin ? minimum(x[0], x[1]) : maximum(x[0], x[1])};
  });
}

// Neither a TPU nor XLA:CPU has `collective_broadcast`, so the others add what changes no bit.
Value broadcast_from(int64_t root, const Value& x, const std::vector<Dims>& groups) {
  const Collective sum{Collective::kAllReduce};
  Dims roots;
  for (const Dims& group : groups) roots.push_back(group[root]);
  const Value own = emit("stablehlo.replica_id", {}, {kU32, {}});
  const Value is_root = reduce_sum(eq(table(roots, kU32), own), {0});
  // A TPU's float64 is a pair of floats, whose bits cannot be taken.
  if (x.dtype() == kF64) return sum.emit(select(is_root, x, -0.0), groups);
  if (x.dtype() == kBool) return ne(broadcast_from(root, convert(x, kU8), groups), 0);
  const Value bits = bitcast(x, unsigned_of_size(byte_size(x.dtype())));
  return bitcast(sum.emit(select(is_root, bits, 0), groups), x.dtype());
}

// libtpu takes minutes and gigabytes to compile a gather of long pieces that end inside a tile.
Value gather_in_whole_tiles(const Value& x, const std::vector<Dims>& groups) {
  const int64_t ranks = std::ssize(groups[0]), size = x.numel();
  const int64_t padded = (size + kTile - 1) / kTile * kTile;
  const Value all = Collective{Collective::kAllGather}.emit(
      pad_dim(x, constant(0, x.dtype()), 0, 0, padded - size), groups);
  const DType index = all.numel() <= INT32_MAX ? kI32 : kI64;
  const auto move = [&](const Value& counter, const Values& state) {
    const Value rank = convert(counter, index);
    const Value piece = dynamic_slice_dim(all, 0, rank * padded, size);
    return Values{dynamic_update_dim(state[0], piece, 0, rank * size)};
  };
  return for_loop(ranks, {zeros({x.dtype(), {ranks * size}})}, move)[0];
}

}  // namespace

Type Collective::result(Type operand, int64_t replicas) const {
  if (kind == kAllGather) operand.dims.at(0) *= replicas;
  if (kind == kReduceScatter) operand.dims.at(0) /= replicas;
  return operand;
}

Value Collective::emit(const Value& x, const std::vector<Dims>& groups) const {
  const int64_t replicas = std::ssize(groups.at(0));
  Function::current().forbid_replay();  // Another rank might pad otherwise.
  std::vector<std::string> lists;
  for (const Dims& group : groups) lists.push_back(str(group));
  const auto across = [&](std::string_view op, const std::string& attributes, bool reduces) {
    return hlo::emit(
        op, {x}, result(x.type(), replicas),
        str(attributes, "replica_groups = dense<", lists, "> : tensor<", groups.size(), "x",
            replicas, "xi64>"),
        reduces ? std::vector{combiner(reduction, x.dtype())} : std::vector<std::string>());
  };
  switch (kind) {
    case kAllReduce:
      return across("stablehlo.all_reduce", "", true);
    case kAllGather:
      if (x.rank() == 1 && x.numel() >= kLongPiece && x.numel() % kTile != 0) {
        return gather_in_whole_tiles(x, groups);
      }
      return across("stablehlo.all_gather", "all_gather_dim = 0 : i64, ", false);
    case kReduceScatter:
      return across("stablehlo.reduce_scatter", "scatter_dimension = 0 : i64, ", true);
    case kAllToAll:
      return across("stablehlo.all_to_all",
                    str("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = ",
                        replicas, " : i64, "),
                    false);
    default:
      return broadcast_from(root, x, groups);
  }
}

}  // namespace torch_pjrt::hlo
