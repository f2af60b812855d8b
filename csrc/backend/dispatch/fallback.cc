#include "backend/dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include "backend/device/context.h"
#include "backend/device/errors.h"
#include "backend/dispatch/recording.h"
#include "runtime/counters.h"

namespace torch_pjrt::backend {
namespace {

struct Counts {
  std::mutex mutex;
  std::map<std::string, int64_t> by_op;
};

Counts& counts() {
  static auto& all = *new Counts;
  return all;
}

// The CPU's kernel draws from a generator of its own, seeded by the device's.
void swap_generators(const c10::FunctionSchema& schema, c10::Stack& stack) {
  const std::optional<int> position = schema.argumentIndexWithName("generator");
  if (!position) return;
  c10::IValue& value = stack[stack.size() - schema.arguments().size() + *position];
  const auto [seed, offset] = draw(value.toOptional<at::Generator>(), current_device());
  value = at::detail::createCPUGenerator(hash_combine(hash_combine(1, seed), offset));
}

void missing_op(const c10::OperatorHandle& op, c10::Stack* stack) {
  guarded([&] { fall_back(op, stack, "it has no lowering"); });
}

}  // namespace

void note_fallback(const std::string& op, const std::string& why) {
  check_as(ErrorKind::kNotImplemented, !is_probing_strides, op,
           " runs on the CPU, so its result's strides are not known without its values");
  Recording::Observer::interrupt();
  check_as(ErrorKind::kNotImplemented, !context().settings.fallback_is_error, op,
           " would run on the CPU, because ", why, ", and TORCH_PJRT_FALLBACK is \"error\"");
  ++runtime::counters.fallbacks;
  if (Queue& queue = queue_of(-1); queue.journal) {
    const graph::CallSite site = python_hooks.call_site();
    const std::scoped_lock held(queue.mutex);
    queue.journal->note(graph::Journal::Entry::kFallback, queue.recorder.op_number(), site,
                        str(op, " runs on the CPU, because ", why));
  }
  std::unique_lock lock(counts().mutex);
  const bool is_first = counts().by_op[op]++ == 0;
  lock.unlock();
  python_hooks.log(str(op, " runs on the CPU, because ", why));
  if (is_first) {
    TORCH_WARN(op, " runs on the CPU, because ", why,
               ". Each call waits for the device and copies its tensors both ways. "
               "TORCH_PJRT_FALLBACK=error makes this an error.");
  }
}

void fall_back(const c10::OperatorHandle& op, c10::Stack* stack, const std::string& why) {
  const std::string name = c10::toString(op.operator_name());
  check_as(ErrorKind::kNotImplemented, op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
           name, " cannot run on \"tpu\", because ", why,
           ", and the CPU has no kernel for it either");
  note_fallback(name, why);
  swap_generators(op.schema(), *stack);
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

std::map<std::string, int64_t> fallback_counts() {
  const std::scoped_lock lock(counts().mutex);
  return counts().by_op;
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&missing_op>());
}

}  // namespace torch_pjrt::backend
