// Products of dense matrices and vectors.
#include <algorithm>
#include <numbers>

#include "ops/products/dot.h"

namespace torch_pjrt::ops {
namespace {

using C = const Call&;

// The dtype of a product of `left` and `right`: theirs, or the `out_dtype` overloads' float32.
DType product_dtype(C c, const Arg& left, const Arg& right) {
  expect_same_dtype({left, right});
  const DType given = left.dtype(), dtype = c["out_dtype"].dtype_or(given);
  expect_dtype(given != kBool, given);
  check(dtype == given || dtype == op_math(given), "out_dtype must be the inputs' dtype, or ",
        "float32 for 16-bit inputs, got ", dtype, " for ", given);
  expect_out_dtypes(c, {dtype});
  return dtype;
}

Value matrix_product(const Arg& left, const Arg& right) {
  check(left.rank() == 2, left.name, " must be a matrix, got shape ", left.dims());
  check(right.rank() == 2, right.name, " must be a matrix, got shape ", right.dims());
  check(left.size(1) == right.size(0), "mat1 and mat2 shapes cannot be multiplied (", left.size(0),
        "x", left.size(1), " and ", right.size(0), "x", right.size(1), ")");
  // A linear layer's weight arrives as a transposed view.
  const bool is_transposed = right.strides[0] < right.strides[1];
  return matrix_by_matrix(left.value(), is_transposed ? transposed_value(right) : right.value(),
                          is_transposed);
}

void expect_batches(const Arg& left, const Arg& right) {
  check(left.rank() == 3, "batch1 must be a 3D tensor, got shape ", left.dims());
  check(right.rank() == 3, "batch2 must be a 3D tensor, got shape ", right.dims());
  expect_dims(right, {left.size(0), left.size(2), right.size(2)});
}

Value batched_product(const Arg& left, const Arg& right) {
  expect_batches(left, right);
  return matmul(left.value(), right.value());
}

Value summed_product(const Arg& left, const Arg& right) {
  expect_batches(left, right);
  return dot(left.value(), right.value(), {{0, 2}, {0, 1}});
}

Value matrix_vector_product(const Arg& matrix, const Arg& vector) {
  check(matrix.rank() == 2 && vector.rank() == 1 && matrix.size(1) == vector.size(0),
        "size mismatch: expected a matrix and a vector as long as its rows, got shapes ",
        matrix.dims(), " and ", vector.dims());
  return dot(matrix.value(), vector.value(), {{1}, {0}});
}

Value inner_product(const Value& left, const Value& right) {
  check(left.rank() == 1 && right.rank() == 1, "1D tensors expected, but got ", left.rank(),
        "D and ", right.rank(), "D tensors");
  check(left.dims() == right.dims(), "inconsistent tensor size: ", left.dims(), " and ",
        right.dims());
  return dot(left, right, {{0}, {0}});
}

using Product = Value (*)(const Arg&, const Arg&);

Lowering plain(Product multiply) {
  return [=](C c) -> Results {
    const DType dtype = product_dtype(c, c[0], c[1]);
    return convert(multiply(c[0], c[1]), dtype);
  };
}

// beta * self + alpha * term. With a beta of zero, NaN in `self` does not come through.
Value add_to_self(C c, const Value& term, DType dtype) {
  const Arg& self = c["self"];
  check(c.in_place ? self.dims() == term.dims()
                   : broadcast_dims(self.dims(), term.dims()) == term.dims(),
        "self of shape ", self.dims(), " cannot be expanded to the product's shape ", term.dims());
  const Value sum = scaled(term, c["alpha"]);
  return c["beta"].scalar() == 0 ? sum : sum + scaled(math(self, dtype), c["beta"]);
}

Value relu_or_gelu(const Value& x, bool gelu) {
  return gelu ? x * 0.5 * (1 + erf(x * (1 / std::numbers::sqrt2))) : maximum(x, 0);
}

Lowering added(Product multiply) {
  return [=](C c) -> Results {
    const DType dtype = product_dtype(c, c[1], c[2]);
    if (c[0].dtype() != dtype) expect_same_dtype({c[0], c[1]});
    Value sum = add_to_self(c, multiply(c[1], c[2]), dtype);
    if (c.has("use_gelu")) sum = relu_or_gelu(sum, c["use_gelu"].boolean());
    return convert(sum, dtype);
  };
}

Results addr(C c) {
  expect_rank(c["vec1"], 1, 1);
  expect_rank(c["vec2"], 1, 1);
  // Even a `self` of rank 0 takes full part in type promotion, since it is expanded first.
  const DType vectors = promote(c["vec1"].dtype(), c["vec2"].dtype());
  const DType dtype = promote(c["self"].dtype(), vectors);
  for (const char* name : {"beta", "alpha"}) {
    const DType given = c[name].dtype();
    check(given != kBool || dtype == kBool, "Boolean ", name,
          " only supported for Boolean results");
    check(is_inexact(dtype) || !is_inexact(given), "For integral input tensors, argument ", name,
          " must not be a floating point number");
  }
  const Value outer = unsqueeze(math(c["vec1"], dtype), 1) * math(c["vec2"], dtype);
  return elementwise_result(convert(add_to_self(c, outer, dtype), dtype), {c["self"]});
}

Results cross(C c) {
  const Arg &a = c["self"], &b = c["other"];
  const DType dtype = product_dtype(c, a, b);
  check(a.rank() == b.rank(), "inputs must have the same number of dimensions, got shapes ",
        a.dims(), " and ", b.dims());
  const int64_t dim = c["dim"].integer();
  check(a.size(dim) == 3 && b.size(dim) == 3, "inputs dimension ", dim, " must have length 3. Got ",
        a.size(dim), " and ", b.size(dim));
  const auto rolled = [&](const Arg& x, int64_t by) {
    return concatenate({slice_dim(math(x), dim, by, 3), slice_dim(math(x), dim, 0, by)}, dim);
  };
  return convert((rolled(a, 1) * rolled(b, 2)) - (rolled(a, 2) * rolled(b, 1)), dtype);
}

Results linear_combination(C c) {
  const Arg &input = c["input"], &coefficients = c["coefficients"];
  check(input.rank() > 0 && input.numel() > 0, "Empty tensor not supported");
  expect_rank(coefficients, 2, 2);
  const Value sum = dot(coefficients.as(input.dtype()), input.value(), {{1}, {0}});
  // The `out=` form adds to what is there, which a lowering cannot see.
  if (!c.outs.empty()) unsupported("it accumulates into `out`");
  return convert(sum, input.dtype());
}

// The sum of a * b over `summed`, as one dot. Both have one rank, which the result keeps.
Value sum_of_products(const Value& a, const Value& b, const Dims& summed) {
  const Dims whole = broadcast_dims(a.dims(), b.dims());
  Dims batch, contracted, left, right;
  for (int64_t dim = 0; dim < a.rank(); ++dim) {
    (std::ranges::count(summed, dim) > 0 ? contracted
     : a.size(dim) == b.size(dim)        ? batch
     : b.size(dim) == 1                  ? left
                                         : right)
        .push_back(dim);
  }
  const Dims shared = join(batch, contracted);
  const auto operand = [&](const Value& x, const Dims& own, const Dims& absent) {
    const Dims used = join(shared, own);
    return broadcast_to(reshape(transpose(x, join(used, absent)), pick(x.dims(), used)),
                        pick(whole, used));
  };
  const Dims front = range(std::ssize(batch)),
             middle = range(std::ssize(batch), std::ssize(shared));
  const Value sum =
      dot(operand(a, left, right), operand(b, right, left), {middle, middle, front, front});
  const Dims order = join(join(join(batch, left), right), contracted);
  return transpose(keep_dims(sum, range(sum.rank(), a.rank())), inverse_permutation(order));
}

// nn.Bilinear and its gradients.
Results trilinear(C c) {
  expect_same_dtype({c["i1"], c["i2"], c["i3"]});
  const int64_t rank = c["i1"].rank() + std::ssize(c["expand1"].integers());
  const auto expanded = [&](const char* name, const char* dims) {
    Value x = keep_dims(math(c[name]), wrap_dims(c[dims].integers(), rank));
    check(x.rank() == rank, "expected ", name, " to expand to ", rank, " dimensions, got ",
          x.dims());
    return x;
  };
  const Value last = expanded("i3", "expand3");
  const Dims summed = wrap_dims(c["sumdim"].integers(), rank);
  Dims early = summed;
  std::erase_if(early, [&](int64_t dim) { return last.size(dim) != 1; });
  const Value pair = sum_of_products(expanded("i1", "expand1"), expanded("i2", "expand2"), early);
  const Value sum = sum_of_products(pair, last, summed);
  return convert(reshape(sum, pick(sum.dims(), other_dims(rank, summed))), c["i1"].dtype());
}

const Table kOps{
    {"mm", plain(matrix_product)},
    {"bmm", plain(batched_product)},
    {"mv", plain(matrix_vector_product)},
    {"dot", plain([](const Arg& a, const Arg& b) { return inner_product(a.value(), b.value()); })},
    {"vdot",
     plain([](const Arg& a, const Arg& b) { return inner_product(conj(a.value()), b.value()); })},
    {"addmm _addmm_activation", added(matrix_product)},
    {"baddbmm", added(batched_product)},
    {"addbmm", added(summed_product)},
    {"addmv", added(matrix_vector_product)},
    {"addr", addr},
    {"_trilinear", trilinear},
    {"linalg_cross", cross},
    {"_compute_linear_combination", linear_combination},
};

}  // namespace
}  // namespace torch_pjrt::ops
