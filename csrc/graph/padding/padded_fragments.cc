#include "graph/padding/padded_fragments.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "graph/nodes/subgraph.h"
#include "runtime/limits.h"
#include "stablehlo/ir/function.h"
#include "stablehlo/passes/neuron.h"
#include "stablehlo/passes/padding.h"

namespace torch_pjrt::graph {
namespace {

using hlo::Dims;

// No value may grow by more than this factor plus this many bytes.
constexpr double kMaxGrowth = 4;
constexpr double kFreeBytes = 16 << 20;
// Work on arrays up to this size takes about as long whatever their size.
constexpr double kTinyBytes = 64 << 10;

// The padding rules count in 32 bits, and add two sizes or a size and a start.
bool fits_in_32_bits(const hlo::Skeleton& skeleton, const hlo::Variable* variables) {
  constexpr int64_t kLargest = INT32_MAX / 2;
  bool varies = false, is_large = false;
  for (size_t i = 0; i < skeleton.numbers.size(); ++i) {
    if (skeleton.roles[i] != hlo::Role::kSize && skeleton.roles[i] != hlo::Role::kPosition)
      continue;
    const bool is_operand = variables[i].operand >= 0;
    varies = varies || is_operand;
    is_large =
        is_large || std::abs(is_operand ? variables[i].padded : skeleton.numbers[i]) > kLargest;
  }
  return !varies || !is_large;
}

// Null if it cannot take padding.
CodePtr pad_code(const Code& exact, const hlo::Variable* variables,
                 const std::vector<hlo::DType>& added, PaddedCodes& known) {
  if (!fits_in_32_bits(exact.skeleton, variables)) return nullptr;
  std::optional<hlo::Tape> tape = pad_tape(exact.tape, variables, added);
  if (!tape) return nullptr;
  CodePtr code;
  try {
    code = std::make_shared<Code>(*std::move(tape), exact.platform_kind);
  } catch (const hlo::UnsupportedOnNeuron&) {
    return nullptr;
  }
  const uint64_t hash =
      hash_combine(hash_bytes(code->text), static_cast<uint64_t>(code->platform_kind));
  const CodePtr* same = known.find(hash);
  if (same != nullptr && (*same)->text == code->text) return *same;
  return known.insert(hash, runtime::max_programs) = std::move(code);
}

// `variables` covers each of its codes in turn.
FragmentPtr pad(const Fragment& exact, const std::vector<hlo::Variable>& variables,
                const std::vector<hlo::DType>& added, PaddedCodes& known) {
  if (exact.is_collective) return nullptr;  // Another rank might pad it differently.
  auto fragment = std::make_shared<Fragment>();
  const hlo::Variable* next = variables.data();
  for (const CodePtr& code : exact.codes) {
    if (!fragment->codes.emplace_back(pad_code(*code, next, added, known))) return nullptr;
    next += code->skeleton.numbers.size();
  }
  fragment->inputs = types_of(fragment->codes[0]->tape.parameters);
  fragment->results = types_of(fragment->codes[0]->tape.results);
  fragment->op = exact.op;
  fragment->fallback_reasons = exact.fallback_reasons;
  fragment->fused_kernel = exact.fused_kernel;
  fragment->definitions = exact.definitions;
  fragment->inputs.resize(exact.inputs.size());
  fragment->results.resize(exact.results.size());
  fragment->operands = exact.operands;
  fragment->shared_operands = added;
  fragment->checks = exact.checks;
  fragment->updates = exact.updates;
  fragment->seed_operands = exact.seed_operands;
  fragment->identify();
  return fragment;
}

// `exact`, with the next of `leaves` in place of its own.
FragmentPtr rebuilt(const FragmentPtr& exact, std::span<const FragmentPtr>& leaves) {
  const size_t count = exact->is_sealed() ? exact->subgraph->fragments.size() : 1;
  const auto own = std::exchange(leaves, leaves.subspan(count)).first(count);
  if (!exact->is_sealed()) return own[0];
  Subgraph subgraph = *exact->subgraph;
  subgraph.fragments.assign(own.begin(), own.end());
  return sealed_fragment(std::move(subgraph));
}

}  // namespace

bool is_affordable(const Fragments& leaves, const Variation& variation, const Dims& sizes,
                   Buckets buckets) {
  size_t first = 0;
  for (const FragmentPtr& fragment : leaves) {
    for (const CodePtr& code : fragment->codes) {
      for (const hlo::Skeleton::Array& array : code->skeleton.arrays) {
        double exact = 1, padded = 1;
        bool varies = false;
        for (size_t i = array.first_size; i < array.first_size + array.rank; ++i) {
          const int symbol = variation.symbol_at(first + i);
          const int64_t size = code->skeleton.numbers[i];
          exact *= static_cast<double>(size);
          padded *= static_cast<double>(symbol < 0 ? size : sizes[symbol]);
          varies = varies || symbol >= 0;
        }
        const auto item = static_cast<double>(byte_size(array.dtype));
        double most = (kMaxGrowth * exact) + (kFreeBytes / item);
        if (buckets == Buckets::kWide) most = kTinyBytes / item;
        if (buckets == Buckets::kShared) most = INT32_MAX;
        // The padding rules count elements in 32 bits.
        if (varies && padded > std::min<double>(most, INT32_MAX)) {
          return false;
        }
      }
      first += code->skeleton.numbers.size();
    }
  }
  return true;
}

std::optional<Dims> affordable_sizes(const Fragments& leaves, const Variation& variation,
                                     const Dims& numbers) {
  for (const Buckets buckets : {Buckets::kWide, Buckets::kAhead, Buckets::kTight}) {
    Dims sizes = variation.padded_sizes(numbers, buckets);
    if (is_affordable(leaves, variation, sizes, buckets)) return sizes;
  }
  return std::nullopt;
}

PaddedFragmentsPtr PaddedFragments::make(const Fragments& sequence, const Variation& variation,
                                         const Dims& numbers, const Dims& sizes,
                                         PaddedCodes& known) {
  auto padded = std::make_shared<PaddedFragments>();
  for (const Variation::Symbol& symbol : variation.symbols()) {
    padded->dtypes.push_back(operand_dtype(symbol.role));
    padded->bits.push_back(numbers[symbol.position]);
  }
  std::map<Dims, FragmentPtr> made;
  Fragments leaves;
  size_t position = 0;
  for (const FragmentPtr& exact : leaves_of(sequence)) {
    std::vector<hlo::Variable> variables;
    std::vector<int32_t> used;
    std::vector<hlo::DType> added;
    Dims key{static_cast<int64_t>(exact->id)};
    for (const CodePtr& code : exact->codes) {
      for (size_t i = 0; i < code->skeleton.numbers.size(); ++i) {
        const int symbol = variation.symbol_at(position++);
        key.push_back(symbol);
        hlo::Variable& variable = variables.emplace_back();
        if (symbol < 0) continue;
        variable = {static_cast<int>(std::ranges::find(used, symbol) - used.begin()),
                    sizes[symbol]};
        if (variable.operand < std::ssize(used)) continue;
        used.push_back(symbol);
        added.push_back(padded->dtypes[symbol]);
      }
    }
    FragmentPtr& fragment = made[key];
    if (!fragment) fragment = used.empty() ? exact : pad(*exact, variables, added, known);
    if (!fragment) return nullptr;
    leaves.push_back(fragment);
    padded->uses.insert(padded->uses.end(), used.begin(), used.end());
  }
  std::span<const FragmentPtr> rest = leaves;
  for (const FragmentPtr& exact : sequence) {
    const FragmentPtr& fragment = padded->fragments.emplace_back(rebuilt(exact, rest));
    for (size_t i = 0; i < exact->results.size(); ++i) {
      padded->results.push_back(Padding::between(exact->results[i], fragment->results[i]));
    }
  }
  return padded;
}

}  // namespace torch_pjrt::graph
