// The fused optimizers, one parameter at a time, and the ops of GradScaler.
#include <cmath>

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {
namespace {

// A number that may also come as a tensor of one element.
Value single(const Arg& arg, DType dtype) {
  check(arg.numel() == 1, arg.name, " must be a 1-element tensor, got shape ", arg.dims());
  return reshape(arg.as(dtype), {});
}

// What the optimizers share: unscaling the gradient, and changing nothing after an overflow.
class Step {
 public:
  explicit Step(const Call& c) : c_(c), dtype_(op_math(c[0].dtype())) { expect_float(c[0]); }

  DType dtype() const { return dtype_; }
  Value number(const char* name) const { return single(c_[name], dtype_); }
  Value complement(const char* name) const { return (1 - c_[name].scalar()).as(dtype_); }
  bool decays() const { return c_["weight_decay"].scalar() != 0; }

  Value read(const char* name) const {
    check(c_[name].defined(), "expected ", name, " to hold a tensor for each parameter");
    expect_dims(c_[name], c_[0].dims());
    return c_[name].as(dtype_);
  }

  Value write(const char* name, const Value& value) const {
    c_.write(c_[name], unless_skipped(c_[name], value));
    return value;
  }

  // `penalised` adds the weight decay, which AdamW applies to the parameter instead.
  Value gradient(bool penalised = true) const {
    Value grad = read("grads");
    if (c_["grad_scale"].defined()) grad = write("grads", grad / number("grad_scale"));
    if (c_["maximize"].boolean()) grad = -grad;
    return penalised && decays() ? grad + read("self") * number("weight_decay") : grad;
  }

  Results finish(const Value& parameter) const { return unless_skipped(c_[0], parameter); }

 private:
  Value unless_skipped(const Arg& tensor, const Value& value) const {
    Value rounded = convert(value, tensor.dtype());
    if (!c_["found_inf"].defined()) return rounded;
    return select(eq(number("found_inf"), 1), tensor.value(), rounded);
  }

  const Call& c_;
  DType dtype_;
};

Results adam(const Call& c, bool decoupled) {
  const Step step(c);
  const Value grad = step.gradient(!decoupled), lr = step.number("lr");
  const Value old_mean = step.read("exp_avgs");
  const Value mean =
      step.write("exp_avgs", old_mean + step.complement("beta1") * (grad - old_mean));
  Value square = step.write("exp_avg_sqs", step.read("exp_avg_sqs") * step.number("beta2") +
                                               step.complement("beta2") * grad * grad);
  if (c["amsgrad"].boolean()) {
    square = step.write("max_exp_avg_sqs", maximum(step.read("max_exp_avg_sqs"), square));
  }
  // 1 - beta^t. The logarithm is taken on the host, since float32 keeps few digits of 1 - beta.
  const auto correction = [&](const char* beta) {
    const Scalar rate = c[beta].scalar().map([](double x) { return std::log(x); });
    return -expm1(step.number("state_steps") * rate.as(step.dtype()));
  };
  Value parameter = step.read("self");
  if (decoupled && step.decays()) parameter = parameter * (1 - lr * step.number("weight_decay"));
  const Value spread = sqrt(square) / sqrt(correction("beta2")) + step.number("eps");
  return step.finish(parameter - lr / correction("beta1") * mean / spread);
}

Results sgd(const Call& c) {
  const Step step(c);
  Value grad = step.gradient();
  if (c["momentum"].scalar() != 0) {
    const char* buffer = "momentum_buffer_list";
    const Value momentum = step.number("momentum");
    const Value velocity = step.write(
        buffer, c["is_first_step"].boolean()
                    ? grad
                    : step.read(buffer) * momentum + grad * step.complement("dampening"));
    grad = c["nesterov"].boolean() ? grad + velocity * momentum : velocity;
  }
  return step.finish(step.read("self") - step.number("lr") * grad);
}

Results adagrad(const Call& c) {
  const Step step(c);
  const Value grad = step.gradient();
  const Value sum = step.write("state_sums", step.read("state_sums") + grad * grad);
  const Value lr =
      step.number("lr") / (1 + (step.number("state_steps") - 1) * step.number("lr_decay"));
  return step.finish(step.read("self") - lr * grad / (sqrt(sum) + step.number("eps")));
}

// A number that GradScaler keeps on the device.
Value scaler_state(const Arg& arg, DType dtype) {
  check(arg.dtype() == dtype, arg.name, " must be a ", dtype, " tensor, got ", arg.dtype());
  return single(arg, dtype);
}

Results check_and_unscale(const Call& c) {
  const Arg &grad = c[0], &found = c["found_inf"];
  expect_float(grad);
  const Value x = math(grad), factor = convert(scaler_state(c["inv_scale"], kF32), x.dtype());
  const Value overflowed = reduce_sum(~is_finite(x), range(x.rank()));
  c.write(found, reshape(select(overflowed, 1, scaler_state(found, kF32)), found.dims()));
  return convert(x * factor, grad.dtype());
}

Results update_scale(const Call& c) {
  const Arg& tracker = c["growth_tracker"];
  const Value scale = scaler_state(c[0], kF32), streak = scaler_state(tracker, kI32) + 1;
  const Value overflowed = ne(scaler_state(c["found_inf"], kF32), 0);
  const Value due = eq(streak, c["growth_interval"].as(kI32));
  c.write(tracker, reshape(select(overflowed | due, 0, streak), tracker.dims()));
  const Value grown = scale * c["scale_growth_factor"].as(kF32);
  const Value shrunk = scale * c["scale_backoff_factor"].as(kF32);
  return reshape(select(overflowed, shrunk, select(due & is_finite(grown), grown, scale)),
                 c[0].dims());
}

// The ops of PyTorch's foreach Adam, each rounded as if it ran alone.
Results adam_step(const Call& c) {
  const Step step(c);
  expect_same_dtype({c[0], c["grads"], c["exp_avgs"], c["exp_avg_sqs"]});
  const auto rounded = [&](const Value& x) {
    return convert(opaque(convert(x, c[0].dtype())), step.dtype());
  };
  Value parameter = step.read("self"), grad = step.read("grads");
  if (c["shrink"].scalar() != 1) parameter = rounded(parameter * step.number("shrink"));
  if (step.decays()) grad = rounded(grad + (parameter * step.number("weight_decay")));
  const Value old = step.read("exp_avgs"), weight = step.complement("beta1");
  const Value mean =
      rounded(c["beta1"].scalar() > 0.5 ? multiply_add(weight, grad - old, old)
                                        : multiply_add(weight - 1, grad - old, grad));
  const Value square = rounded(rounded(step.read("exp_avg_sqs") * step.number("beta2")) +
                               (step.complement("beta2") * grad * grad));
  const Value spread =
      rounded(rounded(rounded(sqrt(square)) / step.number("corrections")) + step.number("eps"));
  step.write("exp_avgs", mean);
  step.write("exp_avg_sqs", square);
  return step.finish(parameter + (step.number("step_sizes") * mean / spread));
}

const Table kOps{
    {"_adam_step_", adam_step, true},
    {"_fused_adam_", [](const Call& c) { return adam(c, /*decoupled=*/false); }, true},
    {"_fused_adamw_", [](const Call& c) { return adam(c, /*decoupled=*/true); }, true},
    {"_fused_sgd_", sgd, true},
    {"_fused_adagrad_", adagrad, true},
    {"_amp_foreach_non_finite_check_and_unscale_", check_and_unscale, true},
    {"_amp_update_scale_", update_scale},
};

}  // namespace
}  // namespace torch_pjrt::ops
