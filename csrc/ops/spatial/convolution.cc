// Convolutions. The forward pass and its two gradients also make up a transposed convolution.
#include <algorithm>

#include "ops/reduction/reduction.h"
#include "ops/spatial/convolution_by_dot.h"

namespace torch_pjrt::ops {
namespace {

Dims swapped_features(int64_t rank) { return join({1, 0}, range(2, rank)); }

Value contract(const Value& input, const Value& kernel, const Window& window,
               const ConvDims& dims) {
  return convolution(input, kernel, window, dims, op_math(input.dtype()),
                     matmul_precision(input.dtype()));
}

Value general_output(const Convolution& conv, const Value& x, const Value& weight) {
  const Dims plain = range(x.rank());
  return contract(x, weight, conv.window, {plain, plain, plain, conv.groups});
}

Value general_input_grad(const Convolution& conv, const Value& grad, const Value& weight) {
  const Dims plain = range(grad.rank()), taps = conv.window.sizes;
  const int64_t outputs = weight.size(0) / conv.groups;
  const Value grouped = reshape(weight, join({conv.groups, outputs, weight.size(1)}, taps));
  const Value kernel = reshape(swap_dims(grouped, 0, 1), join({outputs, conv.input[1]}, taps));
  return contract(grad, reverse(kernel, range(2, grad.rank())), adjoint(conv.window, conv.image()),
                  {plain, swapped_features(grad.rank()), plain, conv.groups});
}

// The output's gradient slides over the input as a kernel would, and the batch is contracted.
Value general_weight_grad(const Convolution& conv, const Value& x, const Value& grad) {
  const Window& w = conv.window;
  Window slide{.sizes = {}, .strides = w.dilations, .low = w.low, .dilations = w.strides};
  for (int64_t i = 0; i < x.rank() - 2; ++i) {
    const int64_t span = ((grad.size(i + 2) - 1) * w.strides[i]) + extent(w, i);
    slide.high.push_back(span - w.low[i] - x.size(i + 2));
  }
  const Dims swapped = swapped_features(x.rank());
  return contract(x, grad, slide, {swapped, swapped, swapped, 1, conv.groups});
}

using Pass = Rule<Value(const Convolution&, const Value&, const Value&)>;
Pass output_rule(general_output);
Pass input_grad_rule(general_input_grad);
Pass weight_grad_rule(general_weight_grad);

using Special = std::optional<Value>;

// Patches repeat the input once for each tap.
bool patches_fit(const Convolution& conv) {
  const int64_t taps = product(conv.window.sizes) * product(conv.window.count(conv.image()));
  return conv.input[0] * conv.input[1] * taps <= (1 << 28);
}

// XLA:CPU's convolution is fast only ungrouped, in float32 or narrower, and with a kernel no larger
// than the image. On tiny images its time goes to transposing the weights.
bool cpu_prefers_dot(const Convolution& conv, DType dtype) {
  const Dims image = conv.image(), counts = conv.window.count(image);
  bool slow = conv.groups > 1 || op_math(dtype) != kF32 || product(counts) <= 16;
  for (size_t i = 0; i < image.size(); ++i) {
    slow = slow || conv.window.sizes[i] > std::min(image[i], counts[i]) || counts[i] > image[i];
  }
  return slow && patches_fit(conv);
}

bool is_short_depthwise(const Convolution& conv, const Value& weight) {
  return weight.size(0) == conv.groups && weight.size(1) == 1 && product(conv.window.sizes) <= 64;
}

Special cpu_output(const Convolution& conv, const Value& x, const Value& weight) {
  if (is_short_depthwise(conv, weight)) return depthwise_by_shifts(x, weight, conv.window);
  if (cpu_prefers_dot(conv, x.dtype())) return output_by_dot(conv, x, weight);
  return std::nullopt;
}

Special cpu_input_grad(const Convolution& conv, const Value& grad, const Value& weight) {
  if (is_short_depthwise(conv, weight)) {
    const Value flipped = reverse(weight, range(2, weight.rank()));
    return depthwise_by_shifts(grad, flipped, adjoint(conv.window, conv.image()));
  }
  // With long strides the general form mostly multiplies the zeros between the gradients.
  const bool sparse = product(conv.window.strides) > 4 && patches_fit(conv);
  if (sparse || cpu_prefers_dot(conv, grad.dtype())) return input_grad_by_dot(conv, grad, weight);
  return std::nullopt;
}

Special cpu_weight_grad(const Convolution& conv, const Value& x, const Value& grad) {
  if (cpu_prefers_dot(conv, x.dtype())) return weight_grad_by_dot(conv, x, grad);
  return std::nullopt;
}

// Up to 100 times faster than XLA:CPU's convolution in the cases above.
const Quirk kCpuOutput(output_rule, PlatformKind::kCpu, cpu_output);
const Quirk kCpuInputGrad(input_grad_rule, PlatformKind::kCpu, cpu_input_grad);
const Quirk kCpuWeightGrad(weight_grad_rule, PlatformKind::kCpu, cpu_weight_grad);

// The TPU compiler refuses a convolution of 64-bit numbers.
Pass::Special if_wide(Value (*by_dot)(const Convolution&, const Value&, const Value&)) {
  return [=](const Convolution& conv, const Value& a, const Value& b) {
    return byte_size(a.dtype()) == 8 ? Special(by_dot(conv, a, b)) : std::nullopt;
  };
}

const Quirk kTpuWideOutput(output_rule, PlatformKind::kTpu, if_wide(output_by_dot));
const Quirk kTpuWideInputGrad(input_grad_rule, PlatformKind::kTpu, if_wide(input_grad_by_dot));
const Quirk kTpuWideWeightGrad(weight_grad_rule, PlatformKind::kTpu, if_wide(weight_grad_by_dot));

// A call's arguments, checked. For a transposed call, `conv` is the convolution that it undoes.
struct Problem {
  Convolution conv;
  bool transposed;
  Dims output;
  bool channels_last;
};

Dims transposed_image(const Call& c, const Window& w) {
  const int64_t spatial = std::ssize(w.sizes);
  const Dims extra = per_dim(c["output_padding"], spatial, 0);
  Dims image = last_sizes(c["input"].dims(), spatial);
  for (int64_t i = 0; i < spatial; ++i) {
    check(extra[i] < std::max(w.strides[i], w.dilations[i]), "output padding ", extra,
          " must be smaller than either stride ", w.strides, " or dilation ", w.dilations);
    image[i] = ((image[i] - 1) * w.strides[i]) - (2 * w.low[i]) + extent(w, i) + extra[i];
  }
  return image;
}

Problem problem_of(const Call& c) {
  const Arg &x = c["input"], &weight = c["weight"];
  const int64_t spatial = weight.rank() - 2, groups = c["groups"].integer();
  const bool transposed = c["transposed"].boolean();
  check(spatial >= 1 && spatial <= 3 && x.rank() == weight.rank(),
        "expected an input and a weight of equal rank from 3 to 5, got shapes ", x.dims(), " and ",
        weight.dims());
  check(groups > 0 && weight.size(0) >= groups && weight.size(0) % groups == 0,
        "expected groups to be positive and to divide the weight's first dimension, got ", groups,
        " groups and shape ", weight.dims());
  const int64_t inner = weight.size(1) * groups, channels = transposed ? weight.size(0) : inner;
  check(x.size(1) == channels, "Given groups=", groups, ", weight of size ", weight.dims(),
        ", expected input", x.dims(), " to have ", channels, " channels, but got ", x.size(1));
  expect_same_dtype({x, weight, c["bias"], c["grad_output"]});
  expect_dtype(x.numel() == 0 || (x.dtype() != kBool && !is_complex(x.dtype())), x.dtype());

  const Dims padding = per_dim(c["padding"], spatial, 0);
  Window w{last_sizes(weight.dims(), spatial), per_dim(c["stride"], spatial, 1), padding, padding,
           per_dim(c["dilation"], spatial, 1)};
  const Dims given = last_sizes(x.dims(), spatial);
  const Dims made = transposed ? transposed_image(c, w) : w.count(given);
  check(std::ranges::min(made) > 0 && product(w.sizes) > 0, "an input of size ", given,
        " with padding ", padding, " is too small for a kernel of size ", w.sizes, " and dilation ",
        w.dilations);
  check(product(given) > 0 || x.size(0) * x.size(1) == 0,
        "only the batch or the channels may be empty, got shape ", x.dims());
  const int64_t features = transposed ? inner : weight.size(0);
  expect_dims(c["bias"], {features});
  const Dims output = join({x.size(0), x.size(1) == 0 ? 0 : features}, made);
  // Output padding as large as the stride must not make room for another window.
  for (int64_t i = 0; transposed && i < spatial; ++i) {
    w.high[i] = ((given[i] - 1) * w.strides[i]) + extent(w, i) - w.low[i] - made[i];
  }
  // As the CPU's kernels.
  const bool has_format = spatial == 2 || (op_math(x.dtype()) == kF32 && x.size(0) > 1);
  return {{w.completed(), groups, transposed ? output : x.dims()},
          transposed,
          output,
          has_format && (is_channels_last(x) || is_channels_last(weight))};
}

Results forward(const Call& c) {
  const Problem p = problem_of(c);
  const Arg &x = c["input"], &bias = c["bias"];
  if (product(p.output) == 0) return zeros({x.dtype(), p.output});
  Value y = (p.transposed ? input_grad_rule : output_rule)(p.conv, x.value(), c["weight"].value());
  if (bias.defined()) y = y + broadcast_in_dim(math(bias), p.output, {1});
  return in_format(convert(y, x.dtype()), p.channels_last);
}

Results backward(const Call& c) {
  const Problem p = problem_of(c);
  const Arg &grad = c["grad_output"], &x = c["input"], &weight = c["weight"];
  expect_dims(grad, p.output);
  const Dims wanted = c["output_mask"].integers();
  const auto gradient = [&](const Arg& of, const Pass& pass, const Arg& a, const Arg& b) {
    const Value sum = grad.numel() == 0 ? zeros(of.type) : pass(p.conv, a.value(), b.value());
    return in_format(convert(sum, of.dtype()), p.channels_last);
  };
  Results grads{Result(), Result(), Result()};
  if (wanted[0]) grads[0] = gradient(x, p.transposed ? output_rule : input_grad_rule, grad, weight);
  if (wanted[1]) {
    grads[1] = gradient(weight, weight_grad_rule, p.transposed ? grad : x, p.transposed ? x : grad);
  }
  if (wanted[2]) {
    grads[2] = x.size(1) == 0
                   ? zeros({x.dtype(), {weight.size(0)}})
                   : convert(sum_over(math(grad), other_dims(grad.rank(), {1})), x.dtype());
  }
  return grads;
}

const Table kOps{
    {"convolution _convolution convolution_overrideable", forward},
    {"convolution_backward convolution_backward_overrideable", backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
