// Max pooling of every kind, and unpooling. An index counts positions within one channel's image.
#include <algorithm>
#include <cmath>

#include "ops/spatial/pooling.h"

namespace torch_pjrt::ops {
namespace {

// Bounds the forms that write an op for each element of a window.
constexpr int64_t kMaxTerms = 32;

// Of two (value, index) pairs, the one that the CPU's scan keeps: the first maximum or the last
// NaN.
Values larger(const Values& a, const Values& b) {
  const Value by_value = (b[0] > a[0]) | (eq(b[0], a[0]) & (b[1] < a[1]));
  const Value wins = by_value | (is_nan(b[0]) & (eq(a[0], a[0]) | (b[1] > a[1])));
  return {select(wins, b[0], a[0]), select(wins, b[1], a[1])};
}

Values no_maximum(const Values& pair) {
  return {lowest(pair[0].dtype()), highest(pair[1].dtype())};
}

Values largest_pair(const Values& pair, const Dims& dims) {
  return reduce(pair, no_maximum(pair), dims, larger);
}

Rule<Values(const Values&, const Dims&)> largest_rule(largest_pair);

// Neuron's compiler has no reduction of pairs.
Values largest_then_index(const Values& pair, const Dims& dims) {
  const Value &x = pair[0], &index = pair[1], best = reduce_max(x, dims);
  const Value first =
      reduce_min(select(eq(x, keep_dims(best, dims)), index, highest(index.dtype())), dims);
  const Value last_nan = reduce_max(select(is_nan(x), index, -1), dims);
  return {select(last_nan < 0, best, NAN), select(last_nan < 0, first, last_nan)};
}
const Quirk kNeuronLargest(largest_rule, PlatformKind::kNeuron, largest_then_index);

DType index_dtype(const Dims& image) { return product(image) < INT32_MAX ? kI32 : kI64; }

Value positions(const Dims& dims, int64_t spatial) {
  const Dims image = last_sizes(dims, spatial);
  return broadcast_to(reshape(iota(index_dtype(image), product(image)), image), dims);
}

// [planes, positions].
Value planes(const Value& x, int64_t spatial) {
  return reshape(x, {product(first_sizes(x.dims(), x.rank() - spatial)),
                     product(last_sizes(x.dims(), spatial))});
}

// Puts each of `values` at its index in images of size `image`.
Value place(const Value& values, const Value& indices, const Dims& image, const Combine& combine) {
  const int64_t spatial = std::ssize(image);
  const Value updates = planes(values, spatial);
  const Value index = planes(indices, spatial);
  const Value empty = zeros({values.dtype(), {updates.size(0), product(image)}});
  return reshape(put_along(empty, 1, index, updates, combine), with_last(values.dims(), image));
}

Values general_window_maximum(const Value& x, const Window& window) {
  const Values pair{x, positions(x.dims(), std::ssize(window.sizes))};
  return reduce_window(pair, no_maximum(pair), over_rank(window, x.rank()), larger);
}

Rule<Values(const Value&, const Window&)> window_maximum(general_window_maximum);

std::optional<Values> maximum_then_index(const Value& x, const Window& w) {
  if (product(w.sizes) > kMaxTerms) return std::nullopt;
  const int64_t spatial = std::ssize(w.sizes);
  const Value best = reduce_window(x, lowest(x.dtype()), over_rank(w, x.rank()), maximum);
  const Value here = positions(last_sizes(x.dims(), spatial), spatial);
  Value index = constant(-1, here.dtype());
  const Values values = window_elements(x, w, lowest(x.dtype()));
  const Values places = window_elements(here, w, index);
  // Each step reads the last once. Reading it twice can double the compile time with each step.
  for (size_t i = values.size(); i-- > 0;) {
    index = select(eq(values[i], best) & (places[i] >= 0), places[i], index);
  }
  for (size_t i = 0; i < values.size(); ++i) index = select(is_nan(values[i]), places[i], index);
  return Values{best, index};
}

// XLA:CPU does not vectorise a reduction of pairs. Finding the index afterwards is 4 times faster.
const Quirk kCpuWindowMaximum(window_maximum, PlatformKind::kCpu, maximum_then_index);
// Neuron's compiler has none.
const Quirk kNeuronWindowMaximum(window_maximum, PlatformKind::kNeuron, maximum_then_index);

// Each input compares its position with the index of each window that covers it, which needs no
// scatter. Inputs are taken in blocks of one stride, since a block shares its windows.
Value general_window_gradient(const Value& grad, const Value& indices, const Window& w,
                              const Dims& image) {
  const int64_t spatial = std::ssize(image), lead = grad.rank() - spatial;
  Dims overlaps, blocks, split = first_sizes(grad.dims(), lead), block_dims = range(lead);
  Dims covered = split, crop_low(grad.rank(), 0), crop_high = crop_low;
  for (int64_t i = 0; i < spatial; ++i) {
    overlaps.push_back((extent(w, i) + w.strides[i] - 1) / w.strides[i]);
    blocks.push_back((w.low[i] + image[i] + w.strides[i] - 1) / w.strides[i]);
    block_dims.push_back(std::ssize(split));
    split = join(split, {blocks[i], w.strides[i]});
    covered.push_back(blocks[i] * w.strides[i]);
    crop_low[lead + i] = -w.low[i];
    crop_high[lead + i] = w.low[i] + image[i] - covered.back();
  }
  if (product(overlaps) > kMaxTerms) return place(grad, indices, image, std::plus());
  const Value here = positions(with_last(grad.dims(), image), spatial);
  const Value index = convert(indices, here.dtype());
  Value sum;
  for (int64_t overlap = 0; overlap < product(overlaps); ++overlap) {
    Dims low(grad.rank(), 0), high = low;
    for (int64_t i = 0, rest = overlap; i < spatial; rest /= overlaps[i++]) {
      low[lead + i] = rest % overlaps[i];
      high[lead + i] = blocks[i] - grad.size(lead + i) - low[lead + i];
    }
    const auto per_input = [&](const Value& x) {
      const Value zero = constant(0, x.dtype());
      const Value spread = broadcast_in_dim(pad(x, zero, low, high), split, block_dims);
      return pad(reshape(spread, covered), zero, crop_low, crop_high);
    };
    const Value term = select(eq(per_input(index), here), per_input(grad), 0);
    sum = overlap == 0 ? term : sum + term;
  }
  return sum;
}

Rule<Value(const Value&, const Value&, const Window&, const Dims&)> window_gradient(
    general_window_gradient);

// XLA:CPU scatters in one tight loop, 6 times faster than it compares overlapping windows.
const Quirk kCpuWindowGradient(window_gradient, PlatformKind::kCpu,
                               [](const Value& grad, const Value& indices, const Window&,
                                  const Dims& image) {
                                 return place(grad, indices, image, std::plus());
                               });

Value checked_indices(const Call& c, const Dims& image) {
  return checked_index(c["indices"].value(), product(image), false, ErrorKind::kRuntime);
}

void expect_indices(const Call& c, const Arg& values) {
  check(c["indices"].dtype() == kI64, "expected int64 indices, got ", c["indices"].dtype());
  expect_dims(c["indices"], values.dims());
}

void expect_gradient(const Call& c, int64_t spatial) {
  const Arg &grad = c["grad_output"], &x = c["self"];
  expect_images(x.dims(), spatial);
  expect_float(x);
  expect_same_dtype({x, grad});
  expect_rank(grad, x.rank(), x.rank());
  expect_dims(grad, with_last(x.dims(), last_sizes(grad.dims(), spatial)));
  expect_indices(c, grad);
}

Results max_pool(const Call& c, int64_t spatial) {
  const Arg& x = c["self"];
  const Window window = pooling_window(c, spatial);
  expect_dtype(is_float(x.dtype()) || is_integer(x.dtype()), x.dtype());
  const Values pair = window_maximum(x.value(), window);
  // max_pool1d arrives with a height of 1, and is contiguous on the CPU.
  if (x.size(-2) == 1) return Values{pair[0], convert(pair[1], kI64)};
  return {pooled_like(pair[0], x, spatial), pooled_like(convert(pair[1], kI64), x, spatial)};
}

Results max_pool_backward(const Call& c, int64_t spatial) {
  const Arg &grad = c["grad_output"], &x = c["self"];
  const Window window = pooling_window(c, spatial);
  const Dims image = last_sizes(x.dims(), spatial);
  expect_gradient(c, spatial);
  expect_dims(grad, with_last(x.dims(), window.count(image)));
  const Value sum = window_gradient(math(grad), c["indices"].value(), window, image);
  return pooled_like(convert(sum, x.dtype()), x, spatial);
}

Results indexed_backward(const Call& c, int64_t spatial) {
  const Arg& x = c["self"];
  expect_gradient(c, spatial);
  const Dims image = last_sizes(x.dims(), spatial);
  const Value sum = place(math(c["grad_output"]), checked_indices(c, image), image, std::plus());
  return pooled_like_in_2d(convert(sum, x.dtype()), x, spatial);
}

Results adaptive_max_pool(const Call& c, int64_t spatial) {
  const Arg& x = c["self"];
  const Dims counts = adaptive_counts(c, spatial);
  Values pair{x.value(), positions(x.dims(), spatial)};
  for (int64_t dim = x.rank() - spatial, i = 0; i < spatial; ++dim, ++i) {
    const Bins bins = adaptive_bins(x.size(dim), counts[i]);
    for (Value& part : pair) {
      // A short bin repeats its last element.
      part = bins.even ? split_dim(part, dim, counts[i])
                       : take(part, dim, minimum(bins.index, bins.end - 1));
    }
    pair = largest_rule(pair, {dim + 1});
  }
  return {pooled_like_in_2d(pair[0], x, spatial),
          pooled_like_in_2d(convert(pair[1], kI64), x, spatial)};
}

Value round_as(const Value& x, DType dtype) {
  return emit("stablehlo.reduce_precision", {x}, x.type(),
              dtype == kF16 ? attr::ReducePrecision{5, 10} : attr::ReducePrecision{8, 7});
}

Rule<Value(const Value&, DType)> rounding_rule(round_as);

// Neuron's compiler has no `reduce_precision`.
const Quirk kNeuronRounding(rounding_rule, PlatformKind::kNeuron, [](const Value& x, DType dtype) {
  return convert(barrier({convert(x, dtype)})[0], x.dtype());
});

// Where the windows start along one dimension: [planes, count]. Each step is rounded to the
// samples' dtype, since a different rounding would move a window.
Value fractional_starts(const Value& samples, int64_t room, int64_t count) {
  const DType dtype = samples.dtype(), wide = op_math(dtype);
  const auto rounded = [&](const Value& x) { return dtype == wide ? x : rounding_rule(x, dtype); };
  const Value step = rounded(rounded(constant(room, wide)) /
                             rounded(constant(std::max<int64_t>(count - 1, 1), wide)));
  const auto start = [&](const Value& at) { return convert(rounded(at * step), kI64); };
  const Value sample = unsqueeze(convert(samples, wide), 1);
  const Value starts = start(rounded(rounded(iota(wide, count)) + sample)) - start(sample);
  return select(iota(kI32, count) < count - 1, minimum(starts, room), room);
}

Results fractional_max_pool(const Call& c, int64_t spatial) {
  const Arg &x = c["self"], &random = c["random_samples"];
  expect_images(x.dims(), spatial);
  expect_float(x);
  expect_same_dtype({x, random});
  const Dims image = last_sizes(x.dims(), spatial), taps = per_dim(c["kernel_size"], spatial, 1);
  const Dims counts = per_dim(c["output_size"], spatial, 0);
  const int64_t batch = x.rank() == spatial + 2 ? x.size(0) : 1, channels = x.size(-spatial - 1);
  check(random.rank() == 3 && random.size(0) >= batch && random.size(1) == channels &&
            random.size(2) == spatial,
        "expected random samples of shape ", Dims{batch, channels, spatial}, ", got ",
        random.dims());
  const Value samples =
      reshape(slice_dim(random.value(), 0, 0, batch), {batch * channels, spatial});
  const Dims dims = join(join({batch * channels}, counts), taps);
  Value index = zeros({kI64, dims});
  for (int64_t i = 0; i < spatial; ++i) {
    check(counts[i] + taps[i] - (spatial == 2 ? 1 : 0) <= image[i], "a kernel of size ", taps,
          " is too large for an input of size ", image, " and an output of size ", counts);
    // In two dimensions the width's sample comes first.
    const Value sample = index_dim(samples, 1, spatial == 2 ? 1 - i : i);
    const Value starts = fractional_starts(sample, image[i] - taps[i], counts[i]);
    index = (index * image[i]) + broadcast_in_dim(starts, dims, {0, 1 + i}) +
            iota(kI64, dims, 1 + spatial + i);
  }
  Values pair{gather(planes(x.value(), spatial), {0, 1}, {iota(kI32, dims, 0), index}), index};
  pair = largest_rule(pair, range(1 + spatial, std::ssize(dims)));
  const Dims output = with_last(x.dims(), counts);
  return {reshape(pair[0], output), reshape(pair[1], output)};
}

Results fractional_backward(const Call& c, int64_t spatial) {
  return indexed_backward(c, spatial)[0].value;
}

Results max_unpool(const Call& c, int64_t spatial) {
  const Arg& x = c["self"];
  expect_images(x.dims(), spatial);
  expect_indices(c, x);
  expect_float(x);
  if (c.has("stride")) per_dim(c["stride"], spatial, 1);
  const Dims image = output_size(c, spatial);
  const Value y = place(x.value(), checked_indices(c, image), image, nullptr);
  return pooled_like_in_2d(y, x, spatial);
}

const Table kOps{
    {"max_pool2d_with_indices", in_dims(2, max_pool)},
    {"max_pool3d_with_indices", in_dims(3, max_pool)},
    {"max_pool2d_with_indices_backward", in_dims(2, max_pool_backward)},
    {"max_pool3d_with_indices_backward", in_dims(3, max_pool_backward)},
    {"adaptive_max_pool2d", in_dims(2, adaptive_max_pool)},
    {"adaptive_max_pool3d", in_dims(3, adaptive_max_pool)},
    {"adaptive_max_pool2d_backward", in_dims(2, indexed_backward)},
    {"adaptive_max_pool3d_backward", in_dims(3, indexed_backward)},
    {"fractional_max_pool2d", in_dims(2, fractional_max_pool)},
    {"fractional_max_pool3d", in_dims(3, fractional_max_pool)},
    {"fractional_max_pool2d_backward", in_dims(2, fractional_backward)},
    {"fractional_max_pool3d_backward", in_dims(3, fractional_backward)},
    {"max_unpool2d", in_dims(2, max_unpool)},
    {"max_unpool3d", in_dims(3, max_unpool)},
};

}  // namespace
}  // namespace torch_pjrt::ops
