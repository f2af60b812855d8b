// Losses on each element, and on the classes of each sample.
#include "ops/reduction/reduction.h"

namespace torch_pjrt::ops {
namespace {

enum class Reduction : uint8_t { kNone, kMean, kSum };

Reduction reduction_of(const Call& c) {
  const int64_t reduction = c["reduction"].integer();
  check(reduction >= 0 && reduction <= 2, "reduction must be 0, 1 or 2, got ", reduction);
  return static_cast<Reduction>(reduction);
}

Value reduced(const Call& c, const Value& losses) {
  const Reduction reduction = reduction_of(c);
  if (reduction == Reduction::kNone) return losses;
  return (reduction == Reduction::kMean ? reduce_mean : reduce_sum)(losses, range(losses.rank()));
}

// The gradient of each of `count` losses.
Value loss_gradient(const Call& c, DType dtype, int64_t count) {
  const Value grad = math(c["grad_output"], dtype);
  return reduction_of(c) == Reduction::kMean ? grad / count : grad;
}

// A loss on each element, or its derivative.
using Penalty = Value (*)(const Call& c, const Value& x, const Value& target);

Value weighted(const Call& c, Penalty penalty, DType dtype) {
  expect_dtype(is_float(dtype), dtype);
  const Value each = penalty(c, math(c["self"], dtype), math(c["target"], dtype));
  if (!c["weight"].defined()) return each;
  return each * broadcast_to(c["weight"].as(each.dtype()), each.dims());
}

template <Penalty kLoss>
Results forward(const Call& c) {
  const ArgRefs inputs{c["self"], c["target"]};
  const DType dtype = result_type(inputs);
  return elementwise_result(convert(reduced(c, weighted(c, kLoss, dtype)), dtype), inputs);
}

template <Penalty kDerivative>
Results backward(const Call& c) {
  const DType dtype = result_type({c["self"], c["target"]});
  const Value slope = weighted(c, kDerivative, dtype);
  const Value grad = slope * loss_gradient(c, dtype, slope.numel());
  return convert(grad, is_float(c["self"].dtype()) ? c["self"].dtype() : dtype);
}

Value squared(const Call&, const Value& x, const Value& target) {
  return (x - target) * (x - target);
}

Value squared_slope(const Call&, const Value& x, const Value& target) { return 2 * (x - target); }

Value smooth_l1(const Call& c, const Value& x, const Value& target) {
  check(c["beta"].scalar() >= 0, "beta must not be negative, got ", c["beta"].scalar());
  const Value distance = abs(x - target), beta = c["beta"].as(x.dtype());
  return select(distance < beta, 0.5 * distance * distance / beta, distance - (0.5 * beta));
}

Value smooth_l1_slope(const Call& c, const Value& x, const Value& target) {
  const Value error = x - target, beta = c["beta"].as(x.dtype());
  return select(abs(error) < beta, error / beta, unary("stablehlo.sign", error));
}

Value huber(const Call& c, const Value& x, const Value& target) {
  check(c["delta"].scalar() > 0, "delta must be positive, got ", c["delta"].scalar());
  const Value distance = abs(x - target), delta = c["delta"].as(x.dtype());
  return select(distance < delta, 0.5 * distance * distance, delta * (distance - (0.5 * delta)));
}

Value huber_slope(const Call& c, const Value& x, const Value& target) {
  const Value delta = c["delta"].as(x.dtype());
  return clamp(x - target, -delta, delta);
}

Value softplus(const Value& x) { return maximum(x, 0) + log1p(exp(-abs(x))); }

Value soft_margin(const Call&, const Value& x, const Value& target) {
  return softplus(-x * target);
}

Value soft_margin_slope(const Call&, const Value& x, const Value& target) {
  return -target * logistic(-x * target);
}

Value cross_entropy(const Call& c, const Value& x, const Value& target) {
  expect_same_dtype({c["self"], c["target"]});
  check(x.numel() == target.numel(), "expected a target of shape ", x.dims(), ", got ",
        target.dims());
  const Value y = reshape(target, x.dims());
  require((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1), ErrorKind::kRuntime,
          "all elements of input and target should be between 0 and 1");
  return ((y - 1) * maximum(log1p(-x), -100)) - (y * maximum(log(x), -100));
}

Value cross_entropy_slope(const Call&, const Value& x, const Value& target) {
  return (x - reshape(target, x.dims())) / maximum((1 - x) * x, 1e-12);
}

Value logit_cross_entropy(const Call& c, const Value& x, const Value& target) {
  Value miss = softplus(-x);
  if (c["pos_weight"].defined()) {
    miss = miss * broadcast_to(((c["pos_weight"].as(x.dtype()) - 1) * target) + 1, x.dims());
  }
  return ((1 - target) * x) + miss;
}

// The targets of a negative log likelihood. The classes are dimension `dim` of the input.
struct Labels {
  int64_t dim;
  Value index;  // -1 where the sample is ignored.
  Value weight;
};

Labels labels_of(const Call& c) {
  const Arg &x = c["self"], &target = c["target"], &weight = c["weight"];
  const bool spatial = c.name.starts_with("nll_loss2d");
  expect_rank(x, spatial ? 4 : 1, spatial ? 4 : 2);
  expect_float(x);
  expect_same_dtype({x, weight});
  check(target.dtype() == kI64 || target.dtype() == kU8,
        "expected target dtype to be int64 or uint8, got ", target.dtype());
  const int64_t dim = x.rank() == 1 ? 0 : 1, classes = x.size(dim);
  const Dims samples = pick(x.dims(), other_dims(x.rank(), {dim}));
  if (x.rank() == 1 && target.rank() == 1) {
    check_as(ErrorKind::kValue, target.numel() == 1,
             "For 1D input, 1D target must have size 1, but got target size: ", target.numel());
  } else {
    expect_dims(target, samples);
  }
  check(!weight.defined() || (weight.rank() <= 1 && weight.numel() == classes),
        "weight tensor should be defined either for all ", classes,
        " classes or no classes but got weight tensor of shape: ", weight.dims());

  const Value given = reshape(target.as(kI64), samples);
  const Value counts = ne(given, c["ignore_index"].as(kI64));
  if (c.name.ends_with("forward")) {
    require(~counts | ((given >= 0) & (given < classes)), ErrorKind::kIndex,
            str("Target {} is out of bounds for ", classes, " classes"), given);
  }
  const Value index = select(counts, convert(given, position_dtype(classes)), -1);
  return {dim, index,
          weight.defined() ? select(counts, take(flatten(math(weight)), 0, index), 0)
                           : convert(counts, op_math(x.dtype()))};
}

Results nll_loss(const Call& c) {
  const auto [dim, index, weight] = labels_of(c);
  const DType dtype = c["self"].dtype();
  const Value picked = squeeze(take_along(math(c["self"]), dim, unsqueeze(index, dim)), dim);
  const Value losses = select(index >= 0, -picked * weight, 0);
  const Reduction reduction = reduction_of(c);
  if (reduction == Reduction::kNone && index.rank() > 0) {
    return Values{convert(losses, dtype), constant(0, dtype)};
  }
  const Dims all = range(index.rank());
  const Value sum = sum_over(losses, all), total = sum_over(weight, all);
  return Values{convert(reduction == Reduction::kMean ? sum / total : sum, dtype),
                convert(total, dtype)};
}

// The call's gradient for losses of `shape`, or for their reduction.
Value sample_gradient(const Call& c, const Dims& shape) {
  const Arg& grad = c["grad_output"];
  const Dims expected = reduction_of(c) == Reduction::kNone ? shape : Dims{};
  check(expected.empty() ? grad.numel() == 1 : grad.dims() == expected,
        "expected grad_output to have shape ", expected, ", got ", grad.dims());
  return reshape(math(grad, c["self"].dtype()), expected);
}

// A select fuses into the softmax's gradient, where a scatter would not.
Results nll_loss_backward(const Call& c) {
  const auto [dim, index, weight] = labels_of(c);
  const Arg& x = c["self"];
  Value grad = sample_gradient(c, index.dims());
  if (reduction_of(c) == Reduction::kMean) {
    grad = grad / reshape(c["total_weight"].as(grad.dtype()), {});
  }
  const Value is_label = eq(iota(index.dtype(), x.dims(), dim), unsqueeze(index, dim));
  return select(is_label, unsqueeze(convert(-weight * grad, x.dtype()), dim), 0);
}

// The input of a margin loss, as [sample, class].
Value scores_of(const Call& c) {
  const Arg& x = c["self"];
  check(x.rank() <= 2 && (x.rank() == 0 || x.size(-1) > 0),
        "Expected non-empty vector or matrix with optional 0-dim batch size, but got: ", x.dims());
  expect_float(x);
  check(c["target"].dtype() == kI64, "expected target to be int64, got ", c["target"].dtype());
  return reshape(math(x), {-1, x.rank() == 0 ? 1 : x.size(-1)});
}

// Both directions of a margin loss end alike. `losses` has an entry for each sample.
Value margin_result(const Call& c, const Value& losses, bool batched) {
  return convert(reduced(c, batched ? losses : reshape(losses, {})), c["self"].dtype());
}

Value margin_gradient(const Call& c, const Value& slopes, bool batched) {
  const int64_t samples = slopes.size(0);
  const int64_t count = reduction_of(c) == Reduction::kMean ? slopes.numel() : slopes.size(1);
  const Value grad = sample_gradient(c, batched ? Dims{samples} : Dims{}) / count;
  return convert(reshape(slopes * unsqueeze(grad, -1), c["self"].dims()), c["self"].dtype());
}

Results multi_margin_loss(const Call& c) {
  const Arg &target = c["target"], &weight = c["weight"];
  const Scalar p = c["p"].scalar();
  check(p == 1 || p == 2, "only p == 1 and p == 2 supported, got ", p);
  const Value x = scores_of(c);
  const int64_t samples = x.size(0), classes = x.size(1);
  check(target.rank() <= 1 && target.numel() == samples, "inconsistent target size, expected ",
        samples, " but got ", target.dims());
  check(!weight.defined() || (weight.rank() <= 1 && weight.numel() == classes),
        "inconsistent weight size, expected ", classes, " but got ", weight.dims());
  const bool is_forward = !c.has("grad_output"), batched = target.rank() > 0;
  const Value label = reshape(target.value(), {samples, 1});
  if (is_forward) checked_index(label, classes, false, ErrorKind::kRuntime);
  const Value is_label = eq(iota(kI64, x.dims(), 1), label);
  const Value excess = c["margin"].as(x.dtype()) - take_along(x, 1, label) + x;
  Value terms = is_forward ? (p == 1 ? excess : excess * excess)
                           : (p == 1 ? full_like(excess, 1) : 2 * excess);
  if (weight.defined()) terms = terms * take(flatten(weight.as(x.dtype())), 0, label);
  terms = select(~is_label & (excess > 0), terms, 0);
  if (is_forward) return margin_result(c, reduce_mean(terms, {1}), batched);
  return margin_gradient(c, select(is_label, -unsqueeze(reduce_sum(terms, {1}), 1), terms),
                         batched);
}

// A sample's labels end at its first -1. The work is on [sample, label, class].
Results multilabel_margin_loss(const Call& c) {
  const Arg& target = c["target"];
  const Value x = scores_of(c);
  const bool is_forward = !c.has("grad_output"), batched = c["self"].rank() == 2;
  check(batched ? target.dims() == x.dims() : target.rank() <= 1 && target.numel() == x.numel(),
        "inconsistent target size: ", target.dims(), " for input of size: ", c["self"].dims());
  const int64_t classes = x.size(1);
  const Value label = reshape(target.value(), x.dims()), position = iota(kI64, x.dims(), 1);
  if (is_forward) {
    require((label >= -1) & (label < classes), ErrorKind::kRuntime,
            str("target {} is out of range for ", classes, " classes"), label);
  }
  const Value end = unsqueeze(reduce_min(select(label < 0, position, classes), {1}), 1);
  const Value listed = unsqueeze(position < end, 2);
  const Value names = listed & eq(unsqueeze(label, 2), unsqueeze(position, 1));
  const Value is_target = reduce_sum(names, {1});
  const Value excess = 1 - unsqueeze(take_along(x, 1, label), 2) + unsqueeze(x, 1);
  const Value violated = listed & ~unsqueeze(is_target, 1) & (excess > 0);
  if (is_forward) {
    return Values{
        margin_result(c, reduce_sum(select(violated, excess, 0), {1, 2}) / classes, batched),
        convert(reshape(is_target, target.dims()), c["self"].dtype())};
  }
  const Value pulls = select(names, unsqueeze(count_true(violated, {2}), 2), 0);
  const Value slopes = count_true(violated, {1}) - reduce_sum(pulls, {1});
  return margin_gradient(c, convert(slopes, x.dtype()), batched);
}

const Table kOps{
    {"mse_loss", forward<squared>},
    {"mse_loss_backward", backward<squared_slope>},
    {"smooth_l1_loss", forward<smooth_l1>},
    {"smooth_l1_loss_backward", backward<smooth_l1_slope>},
    {"huber_loss", forward<huber>},
    {"huber_loss_backward", backward<huber_slope>},
    {"soft_margin_loss", forward<soft_margin>},
    {"soft_margin_loss_backward", backward<soft_margin_slope>},
    {"binary_cross_entropy", forward<cross_entropy>},
    {"binary_cross_entropy_backward", backward<cross_entropy_slope>},
    {"binary_cross_entropy_with_logits", forward<logit_cross_entropy>},
    {"nll_loss_forward nll_loss2d_forward", nll_loss},
    {"nll_loss_backward nll_loss2d_backward", nll_loss_backward},
    {"multi_margin_loss multi_margin_loss_backward", multi_margin_loss},
    {"multilabel_margin_loss_forward multilabel_margin_loss_backward", multilabel_margin_loss},
};

}  // namespace
}  // namespace torch_pjrt::ops
