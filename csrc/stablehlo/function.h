// The one printer: every op is written in MLIR's generic form.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "stablehlo/tape.h"

namespace torch_pjrt::hlo {

using Body = std::function<Values(const Values&)>;

std::vector<Type> types_of(const Values& values);

// Collects the ops that its thread emits while it lives. Functions nest.
class Function {
 public:
  Function();
  ~Function();
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  static Function& current();

  // Parameters may be added at any time; `text` says in which order they are passed.
  Value parameter(Type type);

  Values emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
              std::string_view attributes = {}, const std::vector<std::string>& regions = {},
              Details details = {});
  // The body may use values from outside, so the function can no longer be replayed.
  std::string region(const std::vector<Type>& arguments, const Body& body);
  // The body uses only its arguments, and its text is the same wherever it is made.
  std::string closed_region(const std::vector<Type>& arguments, const Body& body);
  // Runs `body` as one step of the tape, with a padded form of its own. The rule outlives the
  // caller, so it captures by value.
  Values composite(std::string_view name, const Values& operands, const Body& body,
                   PaddedRule rule);

  void forbid_replay() { replayable_ = false; }

  // Notes the text of a function that this one calls.
  void define(const std::string& name, const std::string& text) { definitions_[name] = text; }
  const std::map<std::string, std::string>& definitions() const { return definitions_; }

  // All that follows the name in `func.func @name`. `attributes` is empty, or has an entry for
  // each parameter.
  std::string text(const Values& parameters, const Values& results,
                   const std::vector<std::string>& attributes = {}) const;
  TapePtr tape(const Values& parameters, const Values& results) const;

 private:
  std::string block(const std::vector<Type>& arguments, const Body& body);
  void record(Step step, const Values& operands);

  Function* outer_;
  int next_id_ = 0;
  std::string block_;
  std::map<std::string, std::string> definitions_;
  std::vector<Step> steps_;
  int depth_ = 0;  // Of regions and composites, whose insides are not steps.
  bool replayable_ = true;
};

// Emits an op with one result. An empty result becomes a constant, since StableHLO refuses some
// ops on empty tensors.
Value emit(std::string_view op, const Values& operands, const Type& result,
           std::string_view attributes = {}, const std::vector<std::string>& regions = {},
           Details details = {});

// The attribute array<i64: 1, 2>.
std::string array_attribute(const Dims& numbers);

}  // namespace torch_pjrt::hlo
