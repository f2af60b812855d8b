// Compiles that are slow or refused, and Neuron's documented gaps.
#include <iostream>
#include <regex>
#include <sstream>
#include <thread>

#include "state.h"

namespace stand_in {
namespace {

bool has(const std::string& line, const char* part) { return line.find(part) != std::string::npos; }

std::vector<std::string> lines_of(const PJRT_Program& program) {
  std::istringstream text(std::string(program.code, program.code_size));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

// What Neuron's compiler lacks in the op at this line, if anything.
const char* gap_at(const std::vector<std::string>& lines, size_t i) {
  const std::string& line = lines[i];
  for (const char* op :
       {"stablehlo.if", "stablehlo.case", "reduce_precision", "rng_bit_generator"}) {
    if (has(line, op)) return op;
  }
  if (has(line, "\"stablehlo.reduce") && line.find(',') < line.find('=')) return "variadic reduce";
  if (has(line, "dot_general") &&
      std::regex_search(line, std::regex(R"(: \(tensor<[\dx]*u?i\d)"))) {
    return "integer dot";
  }
  // After the op's line come its block's arguments, and then the body.
  if (has(line, "stablehlo.sort") &&
      !(has(lines[i + 2], "compare") && has(lines[i + 3], "return"))) {
    return "sort comparator";
  }
  if (has(line, "stablehlo.while") &&
      !(has(lines[i + 2], "constant") && has(lines[i + 3], "compare") &&
        has(lines[i + 4], "return"))) {
    return "dynamic loop";
  }
  return nullptr;
}

// Neuron rounds where it should truncate.
std::string with_rounding(const std::string& line) {
  static const auto& pattern = *new std::regex(
      R"(  %(\d+) = "stablehlo.convert"\((%\d+)\) : \((tensor<[\dx]*b?f\d\d>)\)( -> \(tensor<[\dx]*u?i\d+>.*))");
  if (!has(line, "stablehlo.convert")) return line;
  return std::regex_replace(line, pattern,
                            "%r$1 = \"stablehlo.round_nearest_even\"($2) : ($3) -> $3\n"
                            "%$1 = \"stablehlo.convert\"(%r$1) : ($3)$4");
}

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  if (strikes("compile")) return error(PJRT_Error_Code_INTERNAL, "injected: the compiler gave up");
  if (strikes("slow compile")) std::this_thread::sleep_for(std::chrono::minutes(10));
  if (has({args->compile_options, args->compile_options_size}, "xla_gpu_shard_autotuning")) {
    std::cerr << "compiled alone" << std::endl;
  }
  if (setting("as") != "neuron") return real->PJRT_Client_Compile(args);

  const std::vector<std::string> lines = lines_of(*args->program);
  std::string text;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (const char* gap = gap_at(lines, i)) return error(PJRT_Error_Code_UNIMPLEMENTED, gap);
    text += with_rounding(lines[i]) + "\n";
  }
  PJRT_Program program = *args->program;
  program.struct_size = sizeof program;
  program.code = text.data();
  program.code_size = text.size();
  args->program = &program;
  return real->PJRT_Client_Compile(args);
}

}  // namespace

void wrap_compiler(PJRT_Api& api) {
  api.PJRT_Client_Compile = compile;
  if (!setting("foreign")) return;
  api.PJRT_Executable_DeserializeAndLoad = [](PJRT_Executable_DeserializeAndLoad_Args*) {
    std::cout << "asked to load" << std::endl;
    return error(PJRT_Error_Code_INVALID_ARGUMENT, "that is another chip's executable");
  };
}

}  // namespace stand_in
