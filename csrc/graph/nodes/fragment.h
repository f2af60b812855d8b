// One op, lowered once for one signature.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "base/error.h"
#include "graph/nodes/call_site.h"
#include "runtime/group.h"
#include "runtime/platform_kind.h"
#include "stablehlo/passes/skeleton.h"

namespace torch_pjrt::graph {

struct Check {
  ErrorKind kind;
  std::string message;  // "{}" stands for the offending value.
  // These two are set if it comes from an op inside the fragment.
  std::string op = {};
  CallSite site = kUnknownSite;
};

// A result that is a large input with a small part changed, and so should take that one's buffer.
struct PartialUpdate {
  int32_t input;
  int32_t result;
  CallSite site = kUnknownSite;  // As for a check.
};

// What an op's random bits are a function of.
struct RandomKey {
  uint64_t seed;
  uint64_t offset;
};
using Rekey = std::function<RandomKey(RandomKey)>;

struct Subgraph;

// A fragment's function, as one kind of platform gets it.
struct Code {
  // Throws UnsupportedOnNeuron if the platform is Neuron and cannot run it.
  Code(hlo::Tape built, runtime::PlatformKind platform_kind);

  hlo::Tape tape;  // Without dead steps, and before any changes for Neuron.
  runtime::PlatformKind platform_kind;
  std::string text;
  hlo::Skeleton skeleton;
};

using CodePtr = std::shared_ptr<const Code>;

// The matrix products of an op that a hand-written kernel does in one pass over its operands. The
// cost model prices such a kernel by them, since it cannot read one.
struct FusedKernel {
  bool is_attention;
  double outputs;   // The elements that each product gives.
  hlo::Dims inner;  // For each product, the size that it sums over.
  hlo::DType dtype;
  hlo::Precision precision;
  std::optional<double> bytes = std::nullopt;  // If it reads only part of its operands.
};

// A function that takes `inputs`, then a scalar for each of `operands` and `shared_operands`. It
// gives `results`, then an int64[2] for each of `checks`: whether it failed, and on what value.
struct Fragment {
  // Sets `id`, once all else is set.
  void identify();
  const Code& code_for(runtime::PlatformKind platform_kind) const;
  bool is_sealed() const { return subgraph != nullptr; }
  // Whether it reads or writes a view of a storage, for some op.
  bool is_view() const { return op.starts_with("aten::as_strided"); }
  void change_keys(std::span<uint64_t> operand_bits, const Rekey& rekey) const;

  std::string op;
  // The platform's, and then those of the targets that get another text.
  std::vector<CodePtr> codes;
  std::shared_ptr<const Subgraph> subgraph;  // A sealed fragment has this flat one, and no codes.
  // The targets that would leave it to the CPU, and why.
  std::map<runtime::PlatformKind, std::string> fallback_reasons;
  std::optional<FusedKernel> fused_kernel;
  std::map<std::string, std::string> definitions;  // Of what the texts call, by name.
  std::vector<hlo::Type> inputs;
  std::vector<hlo::DType> operands;         // float32, float64, int32, int64 or uint64.
  std::vector<hlo::DType> shared_operands;  // Of a padded fragment.
  std::vector<hlo::Type> results;
  std::vector<Check> checks;
  std::vector<size_t> seed_operands;  // The operand after each is its offset.
  std::vector<PartialUpdate> updates;
  bool is_costly = false;  // It has a matrix product, a loop or the like. Set by `identify`.
  bool is_collective = false;
  std::vector<int> devices;  // That a collective spans; none if it goes through the host.
  uint64_t id = 0;           // A hash of the texts.
};

using FragmentPtr = std::shared_ptr<const Fragment>;
using Fragments = std::vector<FragmentPtr>;

// With no operands, and the same on every platform. Each input gives a result, by `body`.
std::shared_ptr<Fragment> simple_fragment(std::string op, const std::vector<hlo::Type>& inputs,
                                          const std::function<hlo::Value(const hlo::Value&)>& body);

FragmentPtr collective_fragment(const runtime::GroupCall& call);

}  // namespace torch_pjrt::graph
