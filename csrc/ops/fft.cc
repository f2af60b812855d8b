// Discrete Fourier transforms.
#include <algorithm>
#include <cmath>

#include "ops/core/lowering.h"
#include "stablehlo/linalg.h"

namespace torch_pjrt::ops {
namespace {

using C = const Call&;

// The order of dimensions in which a transform is computed and stored, as on the CPU: the batch
// by stride, then the signal by stride. A real transform's halved dimension is the last.
struct Layout {
  Dims order;
  int64_t count;  // Of signal dimensions.

  Layout(C c, bool is_real) {
    const Arg& x = c["self"];
    Dims signal = c["dim"].integers();
    count = std::ssize(signal);
    check(count > 0 || !is_real, "at least one dimension must be transformed");
    order = other_dims(x.rank(), wrap_dims(signal, x.rank()));
    for (int64_t& dim : signal) {
      dim = wrap_dim(dim, x.rank());
      check(x.size(dim) > 0, "Invalid number of data points (0) specified");
    }
    const auto slower = [&](int64_t a, int64_t b) { return x.strides[a] > x.strides[b]; };
    std::ranges::stable_sort(order, slower);
    std::stable_sort(signal.begin(), signal.end() - (is_real ? 1 : 0), slower);
    order = join(order, signal);
  }

  double points(const Value& signal) const {
    return static_cast<double>(
        product(pick(signal.dims(), range(signal.rank() - count, signal.rank()))));
  }

  // Applies the call's normalisation, and undoes the one of XLA's inverse transforms.
  Result finish(C c, const Value& x, double points, bool inverse) const {
    const int64_t mode = c["normalization"].integer();
    check(mode >= 0 && mode <= 2, "Unsupported normalization type ", mode);
    const double factor = std::pow(points, (inverse ? 1 : 0) - (0.5 * static_cast<double>(mode)));
    const Value y = factor == 1             ? x
                    : is_complex(x.dtype()) ? make_complex(real(x) * factor, imag(x) * factor)
                                            : x * factor;
    return {transpose(y, inverse_permutation(order)), order};
  }
};

Rule<Value(const Value&, int64_t, bool)> fft_rule(fft);
Rule<Value(const Value&)> real_fft_rule(real_fft);
Rule<Value(const Value&, int64_t)> inverse_real_fft_rule(inverse_real_fft);

// Transforms the `count` dimensions before the last `skipped`, three at a time.
Value transform(const Value& x, int64_t count, int64_t skipped, bool inverse) {
  if (count == 0) return x;
  const int64_t now = std::min<int64_t>(count, 3), end = x.rank() - skipped;
  const Dims order = join(other_dims(x.rank(), range(end - now, end)), range(end - now, end));
  const Value y =
      transpose(fft_rule(transpose(x, order), now, inverse), inverse_permutation(order));
  return transform(y, count - now, skipped + now, inverse);
}

Results complex_to_complex(C c) {
  expect_dtype(is_complex(c["self"].dtype()), c["self"].dtype());
  const Layout layout(c, false);
  const bool inverse = !c["forward"].boolean();
  const Value x = transpose(c["self"].value(), layout.order);
  return layout.finish(c, transform(x, layout.count, 0, inverse), layout.points(x), inverse);
}

Results real_to_complex(C c) {
  const DType dtype = c["self"].dtype();
  expect_dtype(dtype == kF32 || dtype == kF64, dtype);
  const Layout layout(c, true);
  const Value x = transpose(c["self"].value(), layout.order);
  const Value y = c["onesided"].boolean()
                      ? transform(real_fft_rule(x), layout.count - 1, 1, false)
                      : transform(convert(x, complex_of(dtype)), layout.count, 0, false);
  return layout.finish(c, y, layout.points(x), false);
}

Results complex_to_real(C c) {
  expect_dtype(is_complex(c["self"].dtype()), c["self"].dtype());
  const Layout layout(c, true);
  const int64_t length = c["last_dim_size"].integer(), kept = (length / 2) + 1;
  Value x = transpose(c["self"].value(), layout.order);
  check(length > 0 && kept <= x.size(-1), "Invalid number of data points (", length,
        ") specified for ", x.size(-1), " frequencies");
  x = transform(slice_dim(x, -1, 0, kept), layout.count - 1, 1, true);
  // The imaginary parts at frequency zero and at the Nyquist frequency must not count.
  const Value is_real = eq(iota(kI64, kept) * 2 % length, 0);
  x = inverse_real_fft_rule(make_complex(real(x), select(is_real, 0, imag(x))), length);
  return layout.finish(c, x, layout.points(x), true);
}

const Table kOps{
    {"_fft_c2c", complex_to_complex},
    {"_fft_r2c", real_to_complex},
    {"_fft_c2r", complex_to_real},
};

}  // namespace
}  // namespace torch_pjrt::ops
