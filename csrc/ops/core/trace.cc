#include "ops/core/trace.h"

#include <algorithm>
#include <utility>

#include "ops/core/lowering.h"
#include "ops/core/narrow_int64.h"
#include "runtime/switches.h"
#include "stablehlo/passes/neuron.h"

namespace torch_pjrt::ops {
namespace {

// Thrown to leave a lowering early.
struct Stop : std::exception {
  explicit Stop(LoweredPtr result) : lowered(std::move(result)) {}
  LoweredPtr lowered;
};

LayoutPtr layout_of(const Type& type, Dims order) {
  if (order.empty()) order = range(std::ssize(type.dims));
  check(std::ranges::is_permutation(order, range(std::ssize(type.dims))), order,
        " does not order the dimensions of ", type);
  Dims strides(type.dims.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(type.dims[*dim], 1);
  }
  return std::make_shared<Layout>(Layout{type, std::move(strides)});
}

class Tracer {
 public:
  Tracer(const Environment& environment, PlatformKind platform, const Call& call, Numbers numbers,
         std::span<const int64_t> reads)
      : environment(environment), platform(platform), call(call), numbers(numbers), reads(reads) {}
  ~Tracer() { current_ = outer_; }
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  static Tracer& current() {
    if (current_ == nullptr) fail("no lowering is running");
    return *current_;
  }

  LoweredPtr run(const Lowering& lowering) {
    asked_platform = platform == PlatformKind::kNeuron;
    try {
      Results results = lowering(call);
      if (narrows_int64()) require_narrow_results(lowering, call, results);
      fit_destinations(results);
      hide_large_constants(results);
      return finish(results, false);
    } catch (const Stop& stop) {
      return stop.lowered;
    } catch (const UnsupportedOnNeuron& refusal) {
      auto lowered = std::make_shared<Lowered>();
      lowered->unsupported = refusal.what();
      return lowered;
    }
  }

  LoweredPtr finish(const Results& results, bool is_probe) const {
    auto lowered = std::make_shared<Lowered>();
    Values returned;
    const auto output = [&](const Result& result) {
      Lowered::Output out{.layout = nullptr, .integer = result.integer};
      if (!result.value.defined()) return out;
      out.layout = layout_of(result.value.type(), result.order);
      if (result.value.numel() == 0) return out;
      out.result = static_cast<int>(returned.size());
      returned.push_back(opaque(result.value));
      return out;
    };
    for (const Result& result : results) lowered->results.push_back(output(result));
    for (const auto& [tensor, value] : writes) {
      if (!is_probe) lowered->writes.emplace_back(output(value)).tensor = tensor;
    }
    lowered->is_probe = is_probe;
    lowered->transposed_input = transposed_input;
    if (returned.empty() && flags.empty()) return lowered;

    auto fragment = std::make_shared<graph::Fragment>();
    fragment->op =
        str(call.library, "::", call.name, call.overload.empty() ? "" : ".", call.overload);
    fragment->fused_kernel = fused_kernel;
    fragment->results = types_of(returned);
    fragment->checks = checks;
    fragment->seed_operands = seed_operands;
    Values parameters;
    for (const auto& [tensor, value] : inputs) {
      lowered->inputs.push_back(tensor);
      parameters.push_back(value);
    }
    fragment->inputs = types_of(parameters);
    const auto place = [&](const std::vector<Type>& types) {
      const auto found = std::ranges::find(types, partly_updated_bytes, &Type::bytes);
      return static_cast<int32_t>(found - types.begin());
    };
    if (const graph::PartialUpdate update{place(fragment->inputs), place(fragment->results)};
        update.input < std::ssize(parameters) && update.result < std::ssize(fragment->results)) {
      fragment->updates = {update};
    }
    for (const auto& [formula, value] : operands) {
      lowered->operands.push_back(formula);
      fragment->operands.push_back(value.dtype());
      parameters.push_back(value);
    }
    returned.insert(returned.end(), flags.begin(), flags.end());
    fragment->definitions = function.definitions();
    fragment->codes = {
        std::make_shared<graph::Code>(function.tape(parameters, returned), platform)};
    fragment->identify();
    lowered->fragment = std::move(fragment);
    return lowered;
  }

  const Environment& environment;
  const PlatformKind platform;
  const Call& call;
  const Numbers numbers;
  std::span<const int64_t> reads;

  Function function;
  std::vector<Signatures::Step> steps;
  std::map<int, Value> inputs;
  std::vector<std::pair<Formula, Value>> operands;
  std::map<int, Value> writes;
  std::vector<graph::Check> checks;
  Values flags;
  std::optional<graph::FusedKernel> fused_kernel;
  std::vector<size_t> seed_operands;
  int transposed_input = -1;
  std::optional<int64_t> partly_updated_bytes;
  bool asked_platform = false;

 private:
  // XLA evaluates the ops that read a constant while it compiles, at microseconds for each element.
  // Selecting on an operand stops that, and still fuses.
  void hide_large_constants(Results& results) const {
    constexpr int64_t kLargeConstant = 1 << 14;
    for (Result& result : results) {
      const Value& x = result.value;
      if (!x.defined() || x.numel() <= kLargeConstant || !inputs.empty() || !operands.empty())
        continue;
      const Value one = traced_operand(kI32, [](Numbers) { return Number::of(true); });
      result.value = select(one > 0, x, constant(1, x.dtype()));
    }
  }

  void fit_destinations(Results& results) const {
    const auto fit = [](Result& result, const Arg& destination) {
      if (!result.value.defined() || !destination.defined()) return;
      check(can_cast(result.value.dtype(), destination.dtype()), "result type ",
            result.value.dtype(), " can't be cast to the desired output type ",
            destination.dtype());
      result.value = cast(result.value, destination.dtype());
    };
    for (size_t i = 0; i < std::min(results.size(), call.outs.size()); ++i) {
      fit(results[i], call.outs[i]);
    }
    if (!call.in_place || results.empty()) return;
    check(results[0].value.dims() == call[0].dims(), "output with shape ", call[0].dims(),
          " doesn't match the broadcast shape ", results[0].value.dims());
    fit(results[0], call[0]);
  }

  static inline thread_local Tracer* current_ = nullptr;
  Tracer* outer_ = std::exchange(current_, this);
};

// `lowered` with the text that a target would get, where that differs.
LoweredPtr with_target_text(const LoweredPtr& lowered, const LoweredPtr& for_target,
                            PlatformKind target) {
  if (!lowered->fragment) return lowered;
  auto fragment = std::make_shared<graph::Fragment>(*lowered->fragment);
  if (for_target->unsupported) {
    fragment->fallback_reasons[target] = *for_target->unsupported;
  } else if (const graph::FragmentPtr& other = for_target->fragment;
             other && other->codes[0]->text != fragment->codes[0]->text) {
    check(fragment->inputs == other->inputs && fragment->operands == other->operands &&
              fragment->results == other->results,
          "a quirk changed the operands or results of its lowering");
    fragment->definitions.insert(other->definitions.begin(), other->definitions.end());
    fragment->codes.push_back(other->codes[0]);
    fragment->identify();
  } else {
    return lowered;
  }
  auto both = std::make_shared<Lowered>(*lowered);
  both->fragment = std::move(fragment);
  return both;
}

}  // namespace

Traced trace(const Environment& environment, const Lowering& lowering, const Call& call,
             Numbers numbers, std::span<const int64_t> reads) {
  try {
    Tracer tracer(environment, environment.platform, call, numbers, reads);
    LoweredPtr lowered = tracer.run(lowering);
    for (const PlatformKind target : environment.targets) {
      const bool may_differ = tracer.asked_platform || target == PlatformKind::kNeuron;
      // The checks of narrowed int64 have operands and results that another text would lack.
      if (!may_differ || target == environment.platform || runtime::switches.narrows_int64)
        continue;
      Tracer second(environment, target, call, numbers, reads);
      lowered = with_target_text(lowered, second.run(lowering), target);
    }
    return {std::move(tracer.steps), std::move(lowered)};
  } catch (const Error& error) {
    fail_as(error.kind(), call.name, ": ", error.what());
  }
}

Value traced_input(const Arg& tensor) {
  if (tensor.numel() == 0) return zeros(tensor.type);
  Tracer& tracer = Tracer::current();
  Value& value = tracer.inputs[tensor.index];
  if (!value.defined()) value = tracer.function.parameter(tensor.type);
  return value;
}

Value transposed_value(const Arg& matrix) {
  Arg transposed = matrix;
  std::ranges::reverse(transposed.type.dims);
  Tracer::current().transposed_input = matrix.index;
  return traced_input(transposed);
}

Value traced_operand(DType dtype, Formula formula) {
  Tracer& tracer = Tracer::current();
  return tracer.operands.emplace_back(std::move(formula), tracer.function.parameter({dtype, {}}))
      .second;
}

uint64_t ask(Signatures::Question question) {
  Tracer& tracer = Tracer::current();
  const uint64_t answer = question(tracer.numbers);
  tracer.steps.push_back({std::move(question), nullptr, answer});
  return answer;
}

void note_partial_update(int64_t bytes) { Tracer::current().partly_updated_bytes = bytes; }

Numbers traced_numbers() { return Tracer::current().numbers; }

PlatformKind target_platform() {
  Tracer& tracer = Tracer::current();
  tracer.asked_platform = true;
  return tracer.platform;
}

DType default_dtype() {
  const auto current = Tracer::current().environment.default_dtype;
  return static_cast<DType>(ask([=](Numbers) { return static_cast<uint64_t>(current()); }));
}

Precision precision_for(DType dtype, const std::function<Precision()>& float32_precision) {
  // One bfloat16 pass is exact for bfloat16 and float8.
  if (!is_inexact(dtype) || dtype == kBF16 || byte_size(dtype) == 1) return Precision::kDefault;
  if (real_of(dtype) == kF64) return Precision::kHighest;
  const Precision asked = float32_precision();
  // Three passes keep 16 bits of each factor, and float16 has only 11.
  return dtype == kF16 && asked == Precision::kHighest ? Precision::kHigh : asked;
}

Precision matmul_precision(DType dtype) {
  return precision_for(dtype, [] {
    const auto current = Tracer::current().environment.float32_precision;
    return static_cast<Precision>(ask([=](Numbers) { return static_cast<uint64_t>(current()); }));
  });
}

void Call::write(const Arg& tensor, const Value& value) const {
  check(tensor.kind == Arg::kTensor, "expected ", tensor.name, " to be a tensor on the device");
  check(value.dims() == tensor.dims(), "cannot write ", value.type(), " into ", tensor.name,
        " of shape ", tensor.dims());
  Tracer::current().writes[tensor.index] = cast(value, tensor.dtype());
}

void require(const Value& ok, ErrorKind kind, std::string message, const Value& bad_value) {
  if (ok.numel() == 0) return;
  const Dims all = range(ok.rank());
  const Value failed = convert(reduce_sum(~ok, all), kI64);
  const Value shown =
      bad_value.defined()
          ? convert(reduce_max(select(ok, lowest(bad_value.dtype()), bad_value), all), kI64)
          : failed;
  Tracer& tracer = Tracer::current();
  tracer.flags.push_back(stack({failed, shown}, 0));
  tracer.checks.push_back({kind, std::move(message)});
}

int64_t read_back(const Value& count) {
  Tracer& tracer = Tracer::current();
  LoweredPtr probe = tracer.finish(convert(reshape(count, {}), kI64), true);
  if (tracer.reads.empty()) throw Stop{std::move(probe)};
  const int64_t answer = tracer.reads[0];
  tracer.reads = tracer.reads.subspan(1);
  tracer.steps.push_back({nullptr, std::move(probe), static_cast<uint64_t>(answer)});
  return answer;
}

Value random_key() {
  Tracer& tracer = Tracer::current();
  tracer.seed_operands.push_back(tracer.operands.size());
  Values parts;
  for (int index : {kSeedNumber, kOffsetNumber}) {
    parts.push_back(traced_operand(kU64, [=](Numbers numbers) { return numbers[index]; }));
  }
  return stack(parts, 0);
}

void describe_kernel(graph::FusedKernel kernel) {
  Tracer::current().fused_kernel = std::move(kernel);
}

void unsupported(const std::string& why) {
  auto lowered = std::make_shared<Lowered>();
  lowered->unsupported = why;
  throw Stop{std::move(lowered)};
}

}  // namespace torch_pjrt::ops
