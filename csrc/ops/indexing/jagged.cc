// Between sequences that lie end to end and a batch that is padded to one length.
#include "ops/indexing/selection.h"

namespace torch_pjrt::ops {
namespace {

Value offsets_of(const Call& c, int64_t total) {
  if (c["offsets"].list().size() != 1) unsupported("it has several jagged dimensions");
  const Arg& given = c["offsets"].list()[0];
  expect_index(given);
  expect_rank(given, 1, 1);
  check(given.numel() > 0, "expected at least one offset");
  const Value offsets = given.as(kI64);
  require((offsets >= pad_dim(offsets, constant(0, kI64), 0, 1, -1)) & (offsets <= total),
          ErrorKind::kRuntime, str("offsets must rise to at most ", total, ", got {}"), offsets);
  return offsets;
}

Value where_rows(const Value& is_kept, const Value& rows, const Term& otherwise) {
  return select(keep_dims(is_kept, range(is_kept.rank(), rows.rank())), rows, otherwise);
}

Results to_padded(const Call& c) {
  const Value values = c["values"].value(), offsets = offsets_of(c, values.size(0));
  const Dims lengths = c["max_lengths"].integers();
  check(lengths.size() == 1 && lengths[0] >= 0, "expected one length, got ", lengths);
  const auto bounds = [&](int64_t first) {
    return unsqueeze(slice_dim(offsets, 0, first, first + offsets.numel() - 1), 1);
  };
  const Value places = bounds(0) + iota(kI64, lengths[0]);
  // PyTorch passes the limits of an integer dtype as floats, which may lie just outside it.
  const Value fill = c["padding_value"].as(is_integer(values.dtype()) ? kF64 : values.dtype());
  return where_rows(places < bounds(1), take(values, 0, places), convert(fill, values.dtype()));
}

Results to_jagged(const Call& c) {
  const Value dense = c["dense"].value();
  check(dense.rank() >= 2, "expected a batch of sequences, got shape ", dense.dims());
  const Value offsets = offsets_of(c, INT64_MAX);
  expect_dims(c["offsets"].list()[0], {dense.size(0) + 1});
  const int64_t total =
      c["total_L"].defined() ? c["total_L"].integer() : read_back(index_dim(offsets, 0, -1));
  const Value sequences = segment_ids(offsets, total);
  const Value places = iota(kI64, total) - take(offsets, 0, sequences);
  const Value is_given = (sequences >= 0) & (sequences < dense.size(0)) & (places < dense.size(1));
  return where_rows(is_given, gather(dense, {0, 1}, {sequences, places}), 0);
}

const Table kOps{
    {"_jagged_to_padded_dense_forward", to_padded},
    {"_padded_dense_to_jagged_forward", to_jagged},
};

}  // namespace
}  // namespace torch_pjrt::ops
