#include "backend/dispatch/long_lists.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "backend/device/errors.h"
#include "backend/dispatch/jit_tracing.h"
#include "backend/dispatch/recording.h"

namespace torch_pjrt::backend {
namespace {

// One op joins this many pieces of a long list.
constexpr size_t kPartLength = 32;
constexpr size_t kLongList = 512;
// A length varies once this many flushes have each brought a new one.
constexpr int kFlushesToVary = 3;
constexpr size_t kMaxWholeLists = 1024;

// The lowering knows the rules for any other list: promotion, memory formats and the errors.
bool is_uniform_list(const std::vector<at::Tensor>& pieces, int64_t dim, bool is_stack) {
  const at::Tensor& first = pieces[0];
  return std::ranges::all_of(pieces, [&](const at::Tensor& piece) {
    bool fits = piece.dim() == first.dim() && piece.dtype() == first.dtype() &&
                piece.device() == first.device() && !piece.is_conj() &&
                piece.suggest_memory_format() == c10::MemoryFormat::Contiguous;
    for (int64_t i = 0; fits && i < piece.dim(); ++i) {
      fits = (i == dim && !is_stack) || piece.size(i) == first.size(i);
    }
    return fits;
  });
}

// Names a list by its length, and if it is ragged by its sizes too: those change when it does.
uint64_t list_hash(const std::vector<at::Tensor>& pieces) {
  std::set<int64_t> sizes;
  uint64_t hash = pieces.size();
  for (const at::Tensor& piece : pieces) {
    sizes.insert(piece.numel());
    hash = hash_combine(hash, piece.numel());
  }
  return sizes.size() > 2 ? hash : pieces.size();
}

}  // namespace

bool joins_list(const c10::OperatorName& op) {
  return op.overload_name.empty() && (op.name == "aten::cat" || op.name == "aten::stack");
}

void ListJoiner::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            c10::Stack* stack) {
  thread_local bool is_joining = false;
  const c10::IValue& list = stack->end()[-2];
  if (list.toListRef().size() <= 2 || is_joining || is_probing_strides ||
      tracer_expects_inner_ops()) {
    return kernel_(op, keys, stack);
  }
  const std::vector<at::Tensor> pieces = list.toTensorVector();
  const int64_t rank = pieces[0].dim() + (is_stack_ ? 1 : 0), given = stack->back().toInt();
  const int64_t dim = given < 0 ? given + rank : given;
  if (dim < 0 || dim >= rank || !is_uniform_list(pieces, dim, is_stack_)) {
    return kernel_(op, keys, stack);
  }
  const bool varies = guarded([&] { return length_varies(pieces, dim); });
  if (!varies && pieces.size() <= kLongList) return kernel_(op, keys, stack);

  is_joining = true;
  const auto done = c10::make_scope_exit([] { is_joining = false; });
  const at::Tensor joined = join_in_parts(pieces, dim, varies);
  torch::jit::drop(*stack, 2);
  stack->emplace_back(joined);
}

// A list that was joined whole stays so, since a model's own lists must not compile again.
bool ListJoiner::length_varies(const std::vector<at::Tensor>& pieces, int64_t dim) {
  if (Recording::Observer::is_active()) return false;
  const at::Tensor& first = pieces[0];
  Queue& queue = queue_of(first.device().index());
  const std::scoped_lock lock(mutex_, queue.mutex);
  Lengths& seen = lengths_[{static_cast<uint64_t>(first.device().index()),
                            static_cast<uint64_t>(first.scalar_type()),
                            static_cast<uint64_t>(first.dim()), static_cast<uint64_t>(dim)}];
  const uint64_t flush = queue.recorder.flush_number(), hash = list_hash(pieces);
  if (seen.flushes < kFlushesToVary && seen.lengths.insert(pieces.size()).second &&
      std::exchange(seen.last_flush, flush) != flush) {
    ++seen.flushes;
  }
  if (seen.flushes < kFlushesToVary && seen.whole.size() < kMaxWholeLists) seen.whole.insert(hash);
  return seen.flushes == kFlushesToVary && !seen.whole.contains(hash);
}

// Where the length varies, the last pieces are copied one by one, so that no op's count varies.
at::Tensor ListJoiner::join_in_parts(const std::vector<at::Tensor>& pieces, int64_t dim,
                                     bool varies) const {
  std::vector<int64_t> sizes = pieces[0].sizes().vec();
  if (is_stack_) sizes.insert(sizes.begin() + dim, 0);
  sizes[dim] = 0;
  for (const at::Tensor& piece : pieces) sizes[dim] += is_stack_ ? 1 : piece.size(dim);
  at::Tensor joined = at::zeros(sizes, pieces[0].options());

  int64_t offset = 0;
  for (at::TensorList rest = pieces; !rest.empty();) {
    const size_t count = rest.size() >= kPartLength ? kPartLength : varies ? 1 : rest.size();
    const at::TensorList some = rest.slice(0, count);
    at::Tensor part = is_stack_ ? some[0].unsqueeze(dim) : some[0];
    if (count > 1) part = is_stack_ ? at::stack(some, dim) : at::cat(some, dim);
    joined.narrow(dim, offset, part.size(dim)).copy_(part);
    offset += part.size(dim);
    rest = rest.slice(count);
  }
  return joined;
}

}  // namespace torch_pjrt::backend
