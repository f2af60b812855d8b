#include "graph/program_text.h"

#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "stablehlo/elementwise.h"
#include "stablehlo/shape.h"

namespace torch_pjrt::graph {
namespace {

using hlo::DType;
using hlo::Values;

// The other side of `pack_operand`.
class Unpacker {
 public:
  Unpacker(hlo::Function& main, const std::vector<FragmentPtr>& fragments) {
    std::vector<uint32_t> words;
    std::vector<double> doubles;
    for (const FragmentPtr& fragment : fragments) {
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

const std::string& body(const Fragment& fragment, runtime::Flavor flavor) {
  const bool differs = flavor == runtime::Flavor::kTarget && !fragment.target_text.empty();
  return differs ? fragment.target_text : fragment.text;
}

}  // namespace

void pack_operand(DType dtype, uint64_t bits, std::vector<uint32_t>& words,
                  std::vector<double>& doubles) {
  if (dtype == hlo::kF64) return doubles.push_back(std::bit_cast<double>(bits));
  words.push_back(static_cast<uint32_t>(bits));
  if (dtype == hlo::kI64 || dtype == hlo::kU64) words.push_back(static_cast<uint32_t>(bits >> 32));
}

std::string ProgramText::text(runtime::Flavor flavor) const {
  hlo::Function main;
  Unpacker operands(main, fragments);
  Values parameters, results, flags;
  std::map<std::string_view, size_t> numbers;
  std::string functions;

  auto input = inputs.begin();
  for (const FragmentPtr& fragment : fragments) {
    Values arguments;
    for (const hlo::Type& type : fragment->inputs) {
      const int32_t source = *input++;
      if (-source > std::ssize(parameters)) parameters.push_back(main.parameter(type));
      arguments.push_back(source < 0 ? parameters[~source] : results[source]);
    }
    for (DType dtype : fragment->operands) arguments.push_back(operands.next(dtype));

    const auto [entry, is_new] = numbers.try_emplace(body(*fragment, flavor), numbers.size());
    const std::string name = "@f" + std::to_string(entry->second);
    if (is_new) functions.append("func.func private ").append(name).append(entry->first);
    std::vector<hlo::Type> types = fragment->results;
    types.resize(types.size() + fragment->checks.size(), {hlo::kI64, {2}});
    const Values made = main.emit("func.call", arguments, types, "callee = " + name);
    const auto first_flag = made.begin() + std::ssize(fragment->results);
    results.insert(results.end(), made.begin(), first_flag);
    flags.insert(flags.end(), first_flag, made.end());
  }
  operands.add_parameters(parameters);

  Values returned;
  std::vector<std::string> attributes(parameters.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    returned.push_back(results[outputs[i]]);
    if (donors[i] < 0) attributes[~donors[i]] = str("tf.aliasing_output = ", i, " : i32");
  }
  if (!flags.empty()) returned.push_back(concatenate(flags, 0));
  return "module @torch_pjrt {\n" + functions + "func.func public @main" +
         main.text(parameters, returned, attributes) + "}\n";
}

std::vector<runtime::Source::Part> ProgramText::parts(runtime::Flavor flavor) const {
  std::vector<Part> parts;
  std::set<uint64_t> seen;
  for (const FragmentPtr& fragment : fragments) {
    if (!seen.insert(fragment->id).second) continue;
    ProgramText alone;
    alone.fragments = {fragment};
    for (int32_t i = 0; i < std::ssize(fragment->inputs); ++i) alone.inputs.push_back(~i);
    alone.outputs.resize(fragment->results.size());
    std::iota(alone.outputs.begin(), alone.outputs.end(), 0);
    alone.donors.resize(alone.outputs.size());
    const std::string types = str(fragment->inputs);
    parts.push_back(
        {str(fragment->op, "(", types.substr(1, types.size() - 2), ")"), alone.text(flavor)});
  }
  return parts;
}

}  // namespace torch_pjrt::graph
