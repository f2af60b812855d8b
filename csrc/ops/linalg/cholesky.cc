// Triangular systems, and Cholesky's factorisation with what is solved by it.
#include "ops/linalg/matrices.h"

namespace torch_pjrt::ops::linalg {
namespace {

using C = const Call&;

Results solve_triangular(C c) {
  const bool left = c["left"].boolean();
  expect_system(c["self"], c["B"], left);
  return column_major(solve_triangle(
      c["self"].value(), c["B"].value(),
      {.upper = c["upper"].boolean(), .unit = c["unitriangular"].boolean(), .left = left}));
}

Results old_triangular_solve(C c) {
  expect_system(c["A"], c["self"]);
  const Value a = c["A"].value(), b = c["self"].value();
  const bool transpose = c["transpose"].boolean();
  const Value x = solve_triangle(
      transpose ? transposed(a) : a, b,
      {.upper = c["upper"].boolean() != transpose, .unit = c["unitriangular"].boolean()});
  return {column_major(x), column_major(batched_like(a, b))};
}

// Column by column, stopping as LAPACK does at the first pivot that is not positive. That pivot
// stays on the diagonal.
Value cholesky_until_failure(const Value& a) {
  const Value rows = row_numbers(a), columns = column_numbers(a);
  const auto step = [&](const Value& j, const Values& state) -> Values {
    const Value &l = state[0], &running = state[1];
    const Value done = select(columns < j, l, 0);
    const Value column = dynamic_slice_dim(l, -1, j, 1) - times(done, adjoint(row_at(done, j)));
    const Value pivot = real(row_at(column, j)), positive = pivot > 0;
    const Value changes = running & eq(columns, j) & (positive | eq(rows, j));
    return {select(changes, times_real(column, select(positive, 1 / sqrt(pivot), 1)), l),
            running & positive};
  };
  return for_loop(a.size(-1), {a, constant(true, kBool, join(batch_dims(a), {1, 1}))}, step)[0];
}

Results cholesky_factor(C c) {
  expect_square(c["self"]);
  const bool upper = c["upper"].boolean();
  const Value a = hermitian_from(c["self"].value(), upper);
  const auto failures = [](const Value& l) { return ~(real(diagonal(l)) > 0); };
  // XLA's factorisation is faster, but does not say where it failed.
  Value l = cholesky(a);
  if (a.numel() > 0) {
    l = if_else(
        any_true(failures(l)), [&] { return Values{cholesky_until_failure(a)}; },
        [&] { return Values{l}; })[0];
  }
  const Value info = first_true(failures(l));
  const bool gives_info = c.has("check_errors");
  if (!gives_info || c["check_errors"].boolean()) {
    raise_on_info(info,
                  "The factorization could not be completed because the input is not "
                  "positive-definite (the leading minor of order ",
                  " is not positive-definite).");
  }
  const Result factor = column_major(upper ? adjoint(lower_triangle(l)) : lower_triangle(l));
  return gives_info ? Results{factor, info} : Results{factor};
}

Value solve_factored(const Value& factor, const Value& b, bool upper) {
  const Value half = solve_triangle(factor, b, {.upper = upper, .adjoint = upper});
  return solve_triangle(factor, half, {.upper = upper, .adjoint = !upper});
}

Results cholesky_solve(C c) {
  expect_system(c[1], c[0]);
  return column_major(solve_factored(c[1].value(), c[0].value(), c["upper"].boolean()));
}

Results cholesky_inverse(C c) {
  expect_square(c["self"]);
  const Value factor = c["self"].value();
  const bool upper = c["upper"].boolean();
  raise_on_info(first_true(eq(diagonal(factor), 0)), "The diagonal element ",
                " is zero, the inversion could not be completed because the input matrix is "
                "singular.");
  const Value ones = identity(factor.dtype(), {}, factor.size(-1), factor.size(-1));
  return column_major(hermitian_from(solve_factored(factor, ones, upper), upper));
}

const Table kOps{
    {"linalg_solve_triangular", solve_triangular},
    {"triangular_solve", old_triangular_solve},
    {"linalg_cholesky_ex cholesky", cholesky_factor},
    {"cholesky_solve _cholesky_solve_helper", cholesky_solve},
    {"cholesky_inverse", cholesky_inverse},
};

}  // namespace
}  // namespace torch_pjrt::ops::linalg
