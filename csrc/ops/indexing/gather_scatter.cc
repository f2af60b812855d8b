// Reads and writes by one index tensor: gather and scatter, the index_ ops, take and put.
#include "ops/indexing/selection.h"
#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

int64_t dim_of(const Call& c) { return wrap_dim(c["dim"].integer(), c[0].rank()); }

// These ops treat a scalar as a vector of one element.
Value self_of(const Call& c) {
  expect_out_dtypes(c, {c[0].dtype()});
  return at_least_1d(c[0].value());
}

// Raises unless `index` has the rank of x and fits inside it, apart from dimension `free`.
void expect_inside(const Value& index, const Value& x, const char* name, int64_t free = -1) {
  check(index.rank() == x.rank(), "Index tensor must have the same number of dimensions as ", name,
        " tensor, got shapes ", index.dims(), " and ", x.dims());
  for (int64_t i = 0; i < x.rank(); ++i) {
    check(i == free || index.size(i) <= x.size(i), "Size does not match at dimension ", i,
          ": expected index ", index.dims(), " to be no larger than ", name, " ", x.dims());
  }
}

// The elements that torch.gather reads. Along a dimension where the index is expanded they form
// whole slices, which move much faster than single elements do.
Selection elements(const Value& x, int64_t dim, const Arg& index) {
  expect_index(index);
  Value picks = at_least_1d(index.value());
  expect_inside(picks, x, "self", dim);
  Dims whole;
  for (int64_t i = index.rank() - 1; i >= 0; --i) {
    if (i == dim || index.size(i) != x.size(i)) continue;
    if (index.size(i) != 1 && index.strides[i] != 0) continue;
    whole.insert(whole.begin(), i);
    picks = index_dim(picks, i, 0);
  }
  picks = checked_index(picks, x.size(dim), false, ErrorKind::kRuntime);
  const Dims dims = other_dims(x.rank(), whole);
  Values indices;
  for (int64_t i = 0; i < picks.rank(); ++i) {
    indices.push_back(dims[i] == dim ? picks : positions(picks, i));
  }
  return {dims, indices, inverse_permutation(join(dims, whole))};
}

Results gather_elements(const Call& c) {
  const Arg& index = c["index"];
  const int64_t dim = dim_of(c);
  const Value x = self_of(c);
  if (index.numel() == 0) return zeros({x.dtype(), index.dims()});
  return reshape(elements(x, dim, index).read(x), index.dims());
}

// scatter_reduce's name for the call's reduction; empty for a plain write.
std::string reduction_of(const Call& c) {
  if (c.name.starts_with("scatter_add")) return "sum";
  if (!c.has("reduce")) return "";
  const std::string& name = c["reduce"].string();
  if (!c.has("include_self")) {
    check(name == "add" || name == "multiply", "reduce must be add or multiply, got ", name);
    return name == "add" ? "sum" : "prod";
  }
  const bool scatters = c.name.starts_with("scatter");
  check(name == "prod" || name == "mean" || name == "amax" || name == "amin" ||
            (scatters && (name == "sum" || name == "max" || name == "min")),
        "reduce must be ", scatters ? "sum, " : "", "prod, mean, amax or amin, got ", name);
  return name;
}

Results scatter_elements(const Call& c) {
  const Arg &index = c["index"], &source = c[3];
  const int64_t dim = dim_of(c);
  const std::string reduction = reduction_of(c);
  const Value x = self_of(c);
  if (c.has("src")) expect_same_dtype({c[0], source});
  if (index.numel() == 0) return c[0].value();
  const Selection selection = elements(x, dim, index);
  Value updates = checked_scalar(source, x.dtype());
  if (c.has("src")) {
    const Value extent = at_least_1d(index.value());
    expect_inside(extent, at_least_1d(updates), "src");
    updates = slice(at_least_1d(updates), Dims(x.rank(), 0), extent.dims());
  }
  const bool include_self = !c.has("include_self") || c["include_self"].boolean();
  return reshape(reduction.empty() ? selection.write(x, updates)
                                   : selection.reduce_into(x, updates, reduction, include_self),
                 c[0].dims());
}

// The slices of x that the call's vector of indices names.
Selection slices(const Call& c, const Value& x, bool wrap = false) {
  const Arg& index = c["index"];
  const int64_t dim = dim_of(c);
  check_as(ErrorKind::kIndex, index.rank() <= 1, "expected index to be a vector, got shape ",
           index.dims());
  expect_index(index);
  return Selection::slices(x.rank(), dim, checked_index(flatten(index.value()), x.size(dim), wrap));
}

// The call's source, which has a slice for each index.
Value source_slices(const Call& c, const Value& x, ErrorKind count_error) {
  expect_same_dtype({c[0], c["source"]});
  const Value source = at_least_1d(c["source"].value());
  const int64_t dim = dim_of(c);
  const Dims others = other_dims(x.rank(), {dim});
  check(source.rank() == x.rank() && pick(source.dims(), others) == pick(x.dims(), others),
        "source tensor shape must match self tensor shape, excluding the specified dimension. Got ",
        "self.shape = ", c[0].dims(), " source.shape = ", c["source"].dims());
  check_as(count_error, source.size(dim) == c["index"].numel(), "Number of indices (",
           c["index"].numel(), ") should be equal to source.size(dim) (", source.size(dim), ")");
  return source;
}

Results index_select(const Call& c) {
  const Value x = self_of(c);
  check(c[0].rank() > 0 || c["index"].numel() == 1, "Index to scalar can have only 1 value, got ",
        c["index"].numel());
  check(x.size(dim_of(c)) > 0 || c["index"].numel() == 0, "cannot select from dimension ",
        dim_of(c), " of shape ", x.dims());
  const Value selected = slices(c, x).read(x);
  return c[0].rank() == 0 ? reshape(selected, {}) : selected;
}

Results index_add(const Call& c) {
  const Value x = self_of(c);
  const Selection selection = slices(c, x);
  const Value source = convert(source_slices(c, x, ErrorKind::kRuntime), op_math(x.dtype()));
  return reshape(selection.add(x, scaled(source, c["alpha"])), c[0].dims());
}

Results index_reduce(const Call& c) {
  expect_real(c[0]);
  const std::string reduction = reduction_of(c);
  const Value x = self_of(c);
  const Selection selection = slices(c, x);
  const Value source = source_slices(c, x, ErrorKind::kRuntime);
  return reshape(selection.reduce_into(x, source, reduction, c["include_self"].boolean()),
                 c[0].dims());
}

Results index_copy(const Call& c) {
  const Value x = self_of(c);
  const Selection selection = slices(c, x);
  return reshape(selection.write(x, source_slices(c, x, ErrorKind::kIndex)), c[0].dims());
}

Results index_fill(const Call& c) {
  expect_index(c["index"], ErrorKind::kIndex);
  expect_rank(c["index"], 0, 1);
  expect_rank(c["value"], 0, 0);
  check(is_complex(c[0].dtype()) || !is_complex(c["value"].dtype()), "cannot fill a tensor of ",
        c[0].dtype(), " with a complex value");
  const Value x = self_of(c);
  const Value filled = slices(c, x, true).write(x, checked_scalar(c["value"], x.dtype()));
  return strided_like(reshape(filled, c[0].dims()), c[0]);
}

// The elements of the flattened self that the call's index names.
Selection flat_elements(const Call& c) {
  const Arg& index = c["index"];
  check(index.dtype() == kI64, "Expected a long tensor for index, got ", index.dtype());
  check_as(ErrorKind::kIndex, c[0].numel() > 0 || index.numel() == 0,
           "cannot index the elements of an empty tensor");
  return Selection::slices(1, 0, checked_index(index.value(), c[0].numel(), true));
}

Results put(const Call& c) {
  const Arg &index = c["index"], &source = c["source"];
  expect_same_dtype({c[0], source});
  check_as(ErrorKind::kIndex, source.numel() == index.numel(), "expected as many elements in ",
           "source as in index, got ", source.numel(), " and ", index.numel());
  const Selection selection = flat_elements(c);
  const Value x = flatten(self_of(c)), updates = reshape(source.value(), index.dims());
  const Value written =
      c["accumulate"].boolean() ? selection.add(x, updates) : selection.write(x, updates);
  return strided_like(reshape(written, c[0].dims()), c[0]);
}

const Table kOps{
    {"gather", gather_elements},
    {"scatter scatter_add scatter_reduce", scatter_elements},
    {"index_select _take_rows", index_select},
    {"index_add _add_rows", index_add},
    {"index_reduce", index_reduce},
    {"index_copy", index_copy},
    {"index_fill", index_fill},
    {"take", [](const Call& c) { return flat_elements(c).read(flatten(self_of(c))); }},
    {"put", put},
};

}  // namespace
}  // namespace torch_pjrt::ops
