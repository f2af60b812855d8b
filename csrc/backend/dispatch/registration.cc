// Registers the kernel by name for each overload that has a lowering. PyTorch's composite kernels
// would take precedence over a fallback, and `add` would arrive as `empty` and `add.out`.
#include "backend/dispatch/registration.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "backend/dispatch/kernel.h"
#include "backend/dispatch/long_lists.h"
#include "backend/dispatch/partial_writes.h"

namespace torch_pjrt::backend {
namespace {

constexpr std::string_view kForeach = "_foreach_";

const ops::Row* find_row(const std::string& name, const std::string& overload) {
  const auto& rows = ops::registered_rows();
  const std::string base = name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
  const std::string suffix = "." + (overload.empty() ? "default" : overload);
  std::vector candidates{name + suffix, name, base + suffix, base};
  if (base.starts_with(kForeach)) candidates.push_back(base.substr(kForeach.size()));
  for (const std::string& candidate : candidates) {
    if (const auto row = rows.find(candidate); row != rows.end()) return &row->second;
  }
  return nullptr;
}

bool can_serve(const c10::OperatorHandle& op, bool per_tensor) {
  // Such an op has no derivative of its own: autograd must see the ops that it is made of.
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::Autograd)) {
    return false;
  }
  const c10::FunctionSchema& schema = op.schema();
  const auto outs = std::ranges::count_if(schema.arguments(), &c10::Argument::is_out);
  if (per_tensor) return outs == 0 && schema.returns().size() <= 1;
  return outs == 0 || outs == std::ssize(schema.returns());
}

torch::CppFunction kernel_for(const c10::OperatorHandle& op, const std::string& name,
                              const ops::Lowering& lowering, bool per_tensor) {
  using torch::CppFunction;
  const c10::FunctionSchema& schema = op.schema();
  if (writes_some_elements(name)) {
    return CppFunction::makeFromBoxedFunctor(std::make_unique<PartialWriter>(schema, lowering));
  }
  if (joins_list(op.operator_name())) {
    return CppFunction::makeFromBoxedFunctor(std::make_unique<ListJoiner>(schema, lowering));
  }
  return CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(schema, lowering, per_tensor));
}

ops::Declared declaration_of(const c10::Argument& argument) {
  c10::TypePtr type = argument.real_type();
  bool is_list = false;
  while (type->kind() == c10::TypeKind::OptionalType || type->kind() == c10::TypeKind::ListType) {
    is_list = is_list || type->kind() == c10::TypeKind::ListType;
    type = type->containedType(0);
  }
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
      return {ops::Declared::kTensor, is_list};
    case c10::TypeKind::BoolType:
      return {ops::Declared::kBool, is_list};
    case c10::TypeKind::StringType:
      return {ops::Declared::kString, is_list};
    case c10::TypeKind::ScalarTypeType:
      return {ops::Declared::kDType, is_list};
    default:
      return {ops::Declared::kNumber, is_list};
  }
}

// Never destroyed, since a kernel's address keys its signatures.
torch::Library& new_library(const std::string& space,
                            c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  static auto& libraries = *new std::deque<torch::Library>;
  return libraries.emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

class BorrowedKernel final : public c10::OperatorKernel {
 public:
  explicit BorrowedKernel(c10::DispatchKey key) : key_(key) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  c10::Stack* stack) const {
    op.callBoxedForDispatchKey(key_, *stack);
  }

 private:
  c10::DispatchKey key_;
};

// A backward pass through the op then raises.
void declare_no_gradient(const std::string& name) {
  new_library(name.substr(0, name.find(':')), c10::DispatchKey::Autograd)
      .impl(name.c_str(), torch::autograd::autogradNotImplementedFallback());
}

}  // namespace

void register_lowerings_in(const std::string& space) {
  torch::Library& library = new_library(space);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    if (!full.name.starts_with(space + "::")) continue;
    const std::string name = full.name.substr(space.size() + 2);
    const bool is_foreign = space != "aten" && space != "torch_pjrt";
    const ops::Row* row = find_row(is_foreign ? full.name : name, full.overload_name);
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(full);
    if (row == nullptr || !row->lowering || !op) continue;
    const bool per_tensor = row->per_tensor || name.starts_with(kForeach);
    if (!can_serve(*op, per_tensor) || op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      continue;
    }
    library.impl(c10::toString(full).c_str(), kernel_for(*op, name, row->lowering, per_tensor));
  }
}

TORCH_LIBRARY_FRAGMENT(torch_pjrt, m) {
  m.def(
      "_adam_step_(Tensor(a!)[] self, Tensor[] grads, Tensor(b!)[] exp_avgs, "
      "Tensor(c!)[] exp_avg_sqs, Scalar[] step_sizes, Scalar[] corrections, float beta1, "
      "float beta2, float eps, float weight_decay, float shrink) -> ()");
  m.def(
      "paged_attention(Tensor query, Tensor? key, Tensor? value, Tensor(a!) cache, "
      "Tensor page_table, Tensor lengths, Tensor query_starts, float? scale, int? window, "
      "float? soft_cap, float key_scale, float value_scale, Tensor? alibi_slopes, Tensor? sinks) "
      "-> Tensor");
  const std::string packed =
      "Tensor query, Tensor key, Tensor value, Tensor? cum_seq_q, Tensor? cum_seq_k, "
      "Tensor? seqused_k, Tensor? block_table, Tensor? alibi_slopes, float dropout_p, "
      "float? scale, bool is_causal, int window_size_left, int window_size_right, float soft_cap) "
      "-> (Tensor, Tensor, Tensor)";
  m.def(str("_packed_attention(", packed).c_str());
  m.def(str("_packed_attention_backward(Tensor grad_out, Tensor out, Tensor logsumexp, "
            "Tensor rng_state, ",
            packed)
            .c_str());
  m.def(
      "_move_rows(Tensor self, Tensor sources, Tensor targets, Tensor counts, SymInt rows) -> "
      "Tensor");
  // These are index_select and index_add_ for an embedding table, whose size is never padded.
  m.def("_take_rows(Tensor self, int dim, Tensor index) -> Tensor");
  m.def(
      "_add_rows_(Tensor(a!) self, int dim, Tensor index, Tensor source, Scalar alpha) -> "
      "Tensor(a!)");
  m.def("_checked_indices(Tensor indices, int[] sizes) -> Tensor");
  m.def(
      "_coalesce_entries(Tensor indices, Tensor values, int[] sizes) -> (Tensor, Tensor, Tensor)");
  m.def("_embedding_entries(Tensor grad, Tensor indices, int padding_idx) -> (Tensor, Tensor)");
  m.def(
      "_embedding_bag_entries(Tensor grad, Tensor indices, Tensor offset2bag, Tensor bag_size, "
      "int mode, Tensor? per_sample_weights, int padding_idx) -> (Tensor, Tensor)");
  m.def("_expert_counts(Tensor self, SymInt rows, SymInt capacity) -> Tensor");
}

void register_lowerings() {
  for (const char* space : {"aten", "torch_pjrt"}) register_lowerings_in(space);
  declare_no_gradient("torch_pjrt::paged_attention");
}

void register_kernel(const std::string& name, ops::Provider provider) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  std::vector<ops::Declared> declared;
  for (const c10::Argument& argument : op.schema().arguments()) {
    declared.push_back(declaration_of(argument));
    declared.back().is_written = argument.alias_info() != nullptr;
  }
  if (op.schema().is_mutable()) declare_no_gradient(name);
  register_lowering({name, ""}, ops::external_lowering(std::move(provider), std::move(declared)));
}

void borrow_kernel(const std::string& name, c10::DispatchKey from, c10::DispatchKey to) {
  new_library("aten", to)
      .impl(name.c_str(),
            torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BorrowedKernel>(from)));
}

void register_lowering(const c10::OperatorName& name, ops::Lowering lowering) {
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
  new_library(name.name.substr(0, name.name.find(':')))
      .impl(c10::toString(name).c_str(),
            torch::CppFunction::makeFromBoxedFunctor(
                std::make_unique<Kernel>(op.schema(), std::move(lowering), false)));
}

}  // namespace torch_pjrt::backend
