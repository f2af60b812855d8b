// Typed values, and the one printer: every op is written in MLIR's generic form.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "stablehlo/type.h"

namespace torch_pjrt::hlo {

// A result inside the function being built. A default-made one stands for "no value".
class Value {
 public:
  Value() = default;
  Value(int id, Type type) : id_(id), type_(std::move(type)) {}

  bool defined() const { return id_ >= 0; }
  int id() const { return id_; }
  const Type& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Dims& dims() const { return type_.dims; }
  int64_t rank() const { return std::ssize(type_.dims); }
  int64_t numel() const { return type_.numel(); }
  // A negative `dim` counts from the end.
  int64_t size(int64_t dim) const;

 private:
  int id_ = -1;
  Type type_;
};

using Values = std::vector<Value>;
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
              std::string_view attributes = {}, const std::vector<std::string>& regions = {});
  std::string region(const std::vector<Type>& arguments, const Body& body);

  // All that follows the name in `func.func @name`. `attributes` is empty, or has an entry for
  // each parameter.
  std::string text(const Values& parameters, const Values& results,
                   const std::vector<std::string>& attributes = {}) const;

 private:
  Function* outer_;
  int next_id_ = 0;
  std::string block_;
};

// Emits an op with one result. An empty result becomes a constant, since StableHLO refuses some
// ops on empty tensors.
Value emit(std::string_view op, const Values& operands, const Type& result,
           std::string_view attributes = {}, const std::vector<std::string>& regions = {});

// The attribute array<i64: 1, 2>.
std::string array_attribute(const Dims& numbers);

}  // namespace torch_pjrt::hlo
