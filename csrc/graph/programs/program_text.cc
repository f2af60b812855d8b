#include "graph/programs/program_text.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "graph/programs/callees.h"
#include "graph/programs/skip_connections.h"
#include "stablehlo/builders/control_flow.h"
#include "stablehlo/builders/elementwise.h"
#include "stablehlo/builders/shape.h"
#include "stablehlo/passes/padded_step.h"

namespace torch_pjrt::graph {
namespace {

using hlo::DType;
using hlo::Values;

// The other side of `pack_operand`.
class Unpacker {
 public:
  Unpacker(hlo::Function& main, const ProgramText& program) {
    std::vector<uint32_t> words;
    std::vector<double> doubles;
    for (DType dtype : program.shared_operands) pack_operand(dtype, 0, words, doubles);
    for (const FragmentPtr& fragment : program.fragments) {
      for (DType dtype : fragment->operands) pack_operand(dtype, 0, words, doubles);
    }
    words_ = main.parameter({hlo::kU32, {std::ssize(words)}});
    doubles_ = main.parameter({hlo::kF64, {std::ssize(doubles)}});
  }

  void add_parameters(Values& parameters) const {
    for (const hlo::Value* packed : {&words_, &doubles_}) {
      if (packed->numel() > 0) parameters.push_back(*packed);
    }
  }

  hlo::Value next(DType dtype) {
    if (dtype == hlo::kF64) return index_dim(doubles_, 0, next_double_++);
    const hlo::Value low = index_dim(words_, 0, next_word_++);
    if (byte_size(dtype) == 4) return bitcast(low, dtype);
    const hlo::Value high = convert(index_dim(words_, 0, next_word_++), hlo::kU64) << 32;
    return convert(high | convert(low, hlo::kU64), dtype);
  }

 private:
  hlo::Value words_;
  hlo::Value doubles_;
  int64_t next_word_ = 0;
  int64_t next_double_ = 0;
};

bool is_for_cpu(const ProgramText& program, runtime::TextVariant variant) {
  return variant == runtime::TextVariant::kPlatform &&
         std::ranges::any_of(program.fragments, [](const FragmentPtr& fragment) {
           return fragment->codes[0]->platform_kind == runtime::PlatformKind::kCpu;
         });
}

// A lowering updates a narrow float on XLA:CPU as an integer, but a bitcast there is a pass over
// the array. That plugin checks only the size of an argument, so a donated one is declared as the
// integer, and the bitcasts cancel.
std::set<int32_t> parameters_as_bits(const ProgramText& program) {
  std::set<int32_t> found;
  auto inputs = program.inputs.begin();
  for (const FragmentPtr& fragment : program.fragments) {
    for (const PartialUpdate& update : fragment->updates) {
      const int32_t source = inputs[update.input];
      if (source < 0 && is_widened_on_cpu(fragment->inputs[update.input].dtype) &&
          std::ranges::count(program.donors, source) > 0) {
        found.insert(source);
      }
    }
    inputs += std::ssize(fragment->inputs);
  }
  return found;
}

}  // namespace

void pack_operand(DType dtype, uint64_t bits, std::vector<uint32_t>& words,
                  std::vector<double>& doubles) {
  if (dtype == hlo::kF64) return doubles.push_back(std::bit_cast<double>(bits));
  words.push_back(static_cast<uint32_t>(bits));
  if (dtype == hlo::kI64 || dtype == hlo::kU64) words.push_back(static_cast<uint32_t>(bits >> 32));
}

ProgramText ProgramText::of(const FragmentPtr& fragment) {
  ProgramText alone;
  alone.fragments = {fragment};
  for (int32_t i = 0; i < std::ssize(fragment->inputs); ++i) alone.inputs.push_back(~i);
  alone.outputs.resize(fragment->results.size());
  std::iota(alone.outputs.begin(), alone.outputs.end(), 0);
  alone.shared_operands = fragment->shared_operands;
  alone.shared_uses.resize(alone.shared_operands.size());
  std::iota(alone.shared_uses.begin(), alone.shared_uses.end(), 0);
  alone.donors.resize(alone.outputs.size());
  alone.flatten();
  return alone;
}

Key ProgramText::key() const {
  Key key = Subgraph::wiring_key();
  key.insert(key.end(), {inputs_with_other_padding.size(), shared_operands.size()});
  for (const std::vector<int32_t>* list : {&donors, &shared_uses}) {
    key.insert(key.end(), list->begin(), list->end());
  }
  for (const auto& [parameter, type] : inputs_with_other_padding)
    key.push_back(hash_combine(type.hash(), parameter));
  for (DType dtype : shared_operands) key.push_back(static_cast<uint64_t>(dtype));
  return key;
}

std::vector<int> ProgramText::devices() const {
  const auto first = std::ranges::find_if(fragments, &Fragment::is_collective);
  return first == fragments.end() ? std::vector<int>() : (*first)->devices;
}

std::string ProgramText::print(runtime::TextVariant variant, bool annotates) const {
  hlo::Function main;
  Unpacker operands(main, *this);
  Values shared;
  for (DType dtype : shared_operands) shared.push_back(operands.next(dtype));
  const bool is_cpu = is_for_cpu(*this, variant);
  const std::set<int32_t> as_bits = is_cpu ? parameters_as_bits(*this) : std::set<int32_t>();
  const std::vector<bool> ends_chain = is_cpu ? ends_of_skip_chains(*this) : std::vector<bool>();
  Values parameters, typed_parameters, results;
  Callees callees(variant);

  auto input = inputs.begin(), use = shared_uses.begin();
  for (size_t n = 0; n < fragments.size(); ++n) {
    const FragmentPtr& fragment = fragments[n];
    Values arguments;
    for (const hlo::Type& type : fragment->inputs) {
      const int32_t source = *input++;
      if (-source > std::ssize(parameters)) {
        const auto other = inputs_with_other_padding.find(source);
        hlo::Type given = other == inputs_with_other_padding.end() ? type : other->second;
        if (as_bits.contains(source)) given.dtype = hlo::unsigned_of_size(byte_size(type.dtype));
        parameters.push_back(main.parameter(given));
        typed_parameters.push_back(bitcast(parameters.back(), type.dtype));
      }
      arguments.push_back(fit(source < 0 ? typed_parameters[~source] : results[source], type.dims));
    }
    for (DType dtype : fragment->operands) arguments.push_back(operands.next(dtype));
    for (size_t i = 0; i < fragment->shared_operands.size(); ++i)
      arguments.push_back(shared[*use++]);

    std::optional<CallSite> site;
    if (annotates) site = sites.empty() ? kUnknownSite : sites[n];
    for (const hlo::Value& made : callees.call(*fragment, arguments, site)) {
      results.push_back(is_cpu && ends_chain[results.size()] ? hlo::barrier({made})[0] : made);
    }
  }
  operands.add_parameters(parameters);

  Values returned;
  std::vector<std::string> attributes(parameters.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const hlo::Value& result = results[outputs[i]];
    returned.push_back(donors[i] < 0 ? bitcast(result, parameters[~donors[i]].dtype()) : result);
    if (donors[i] < 0) attributes[~donors[i]] = str("tf.aliasing_output = ", i, " : i32");
  }
  return callees.module(annotates ? compile_info->name : "torch_pjrt", parameters, returned,
                        attributes);
}

std::vector<runtime::Source::Part> ProgramText::parts(runtime::TextVariant variant) const {
  std::vector<Part> parts;
  std::set<uint64_t> seen;
  for (const FragmentPtr& fragment : fragments) {
    if (!seen.insert(fragment->id).second) continue;
    const std::string types = str(fragment->inputs);
    parts.push_back({str(fragment->op, "(", types.substr(1, types.size() - 2), ")"),
                     of(fragment).text(variant)});
  }
  return parts;
}

}  // namespace torch_pjrt::graph
