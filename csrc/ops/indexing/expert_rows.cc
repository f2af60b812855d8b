// The two ops with which ExpertRouting lays tokens out for an all-to-all of fixed size.
#include "ops/core/lowering.h"

namespace torch_pjrt::ops {
namespace {

// Copies run i, of counts[i] rows, from row sources[i] to row targets[i]. All else is zero. It
// checks nothing, since a check would end the program before each collective.
Results move_rows(const Call& c) {
  const Value x = c["self"].value();
  const int64_t rows = c["rows"].integer();
  if (x.numel() == 0 || rows == 0)
    return zeros({x.dtype(), join({rows}, pick(x.dims(), range(1, x.rank())))});
  const Value place = iota(kI32, {rows, 1}, 0) - c["targets"].as(kI32);
  const Value is_inside = (place >= 0) & (place < c["counts"].as(kI32));
  const Value source = reduce_max(select(is_inside, c["sources"].as(kI32) + place, -1), {1});
  const Value moved = take(x, 0, maximum(source, 0));
  return select(keep_dims(source >= 0, range(1, x.rank())), moved, 0);
}

// `self` counts the rows for each rank's experts. It is returned, so that what is sent depends on
// the checks.
Results checked_counts(const Call& c) {
  expect_rank(c["self"], 2, 2);
  Value counts = c["self"].as(kI32);
  const int64_t rows = c["rows"].integer(), capacity = c["capacity"].integer();
  const Value for_rank = reduce_sum(counts, {1}), total = reduce_sum(counts, {0, 1});
  require(counts >= 0, ErrorKind::kValue, "a count must not be negative, got {}", counts);
  require(total <= rows, ErrorKind::kValue,
          str("the counts add up to {}, but there are ", rows, " rows"), total);
  require(for_rank <= capacity, ErrorKind::kRuntime,
          str("{} rows are routed to one rank, but the capacity is ", capacity,
              "; raise it, or balance the experts"),
          for_rank);
  return counts;
}

const Table kOps{{"_move_rows", move_rows}, {"_expert_counts", checked_counts}};

}  // namespace
}  // namespace torch_pjrt::ops
