// A lowering's arguments and results.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "graph/nodes/fragment.h"
#include "ops/core/scalar.h"
#include "stablehlo/builders/contraction.h"

namespace torch_pjrt::ops {

using namespace hlo;  // Lowerings are written in StableHLO's vocabulary.

// One argument of an ATen op. Asking for something that it is not raises.
struct Arg {
  enum Kind : uint8_t {
    kNone,        // None, an undefined tensor, or not in this overload.
    kTensor,      // On the device.
    kHostTensor,  // A Python number in a tensor's place, or a CPU tensor of rank 0.
    kScalar,      // Scalar, int or float.
    kFixed,       // bool, str, ScalarType, or a list of ints, floats or bools.
    kList,        // Tensors or Scalars.
  };

  bool defined() const { return kind != kNone; }
  bool is_tensor() const { return kind == kTensor || kind == kHostTensor; }
  // Whether `scalar()` works.
  bool is_scalar() const { return kind == kScalar || kind == kHostTensor; }

  // Tensors and scalars. A scalar has rank 0 and dtype bool, int64, float64 or complex128.
  // A ScalarType argument also answers `dtype()`.
  DType dtype() const;
  const Dims& dims() const { return type.dims; }
  int64_t rank() const { return std::ssize(type.dims); }
  int64_t size(int64_t dim) const { return Value(0, type).size(dim); }
  int64_t numel() const { return type.numel(); }
  // A tensor that a lowering never asks for is not an input of the program.
  Value value() const { return as(dtype()); }
  Value as(DType dtype) const;

  Scalar scalar() const;
  Scalar scalar_or(const Scalar& otherwise) const { return defined() ? scalar() : otherwise; }
  // These two make a program for each value: right for a dimension, wrong for a learning rate.
  int64_t integer() const { return scalar().integer(); }
  double real() const { return scalar().real(); }
  int64_t integer_or(int64_t otherwise) const { return defined() ? integer() : otherwise; }
  DType dtype_or(DType otherwise) const { return defined() ? dtype() : otherwise; }

  // None reads as false, or as empty.
  bool boolean() const { return !fixed_integers.empty() && fixed_integers[0] != 0; }
  Dims integers() const { return is_scalar() ? Dims{integer()} : fixed_integers; }
  const std::vector<double>& reals() const { return fixed_reals; }
  const std::string& string() const { return fixed_string; }
  const std::vector<Arg>& list() const { return items; }

  Kind kind = kNone;
  std::string name;
  Type type;
  Dims strides;
  bool weak = false;  // A Python number, which yields to tensors in type promotion.
  int index = -1;     // Among the call's tensors, or among its numbers.
  Dims fixed_integers;
  std::vector<double> fixed_reals;
  std::string fixed_string;
  std::vector<Arg> items;
};

// One return of an ATen op. An undefined value gives an undefined tensor.
struct Result {
  Result(Value value = {}, Dims order = {}) : value(std::move(value)), order(std::move(order)) {}
  // For a return of type int, SymInt or bool.
  static Result number(int64_t number);

  Value value;
  // The dimensions from the largest stride to the smallest; empty for a contiguous tensor.
  Dims order;
  std::optional<int64_t> integer;
};

struct Results : std::vector<Result> {
  Results() = default;
  Results(std::initializer_list<Result> results) : vector(results) {}
  Results(Result result) : vector{std::move(result)} {}
  Results(Value value) : vector{Result(std::move(value))} {}
  Results(const Values& values) : vector(values.begin(), values.end()) {}
};

// One call of one overload. The `out=` arguments are left out, and a `_foreach_` op makes a call
// for each position of its lists.
struct Call {
  // An argument that this overload lacks reads as None.
  const Arg& operator[](int position) const;
  const Arg& operator[](const char* name) const;
  bool has(std::string_view name) const;

  // For an op that changes an argument other than by being `name_` or `name.out`, as batch norm
  // does its running statistics. The value is converted to the argument's dtype.
  void write(const Arg& tensor, const Value& value) const;

  std::string name;      // As the dispatcher has it, such as "add_" or "_foreach_add".
  std::string overload;  // Such as "Tensor".
  bool in_place = false;
  std::vector<Arg> args;
  std::vector<Arg> outs;  // The `out=` tensors, for their dtypes. Their sizes may be anything.
  std::string library = "aten";
};

// A matrix on the device, transposed. If it is a transposed view, this is the value that it views,
// and no op lies between. A lowering may ask for one argument in this way, and then in no other.
Value transposed_value(const Arg& matrix);

// torch.get_default_dtype().
DType default_dtype();
// What torch.get_float32_matmul_precision() asks of a product of `dtype` values.
Precision matmul_precision(DType dtype);
// The same outside a lowering.
Precision precision_for(DType dtype, const std::function<Precision()>& float32_precision);

// Raises by the next synchronisation unless all of `ok` is true. "{}" in the message stands for
// an element of `bad_value`, an integer tensor shaped like `ok`, at which it is false.
void require(const Value& ok, ErrorKind kind, std::string message, const Value& bad_value = {});

// Runs the work so far and reads an integer or bool scalar, for a size that depends on data.
int64_t read_back(const Value& count);

// uint64[2]: the seed of the call's generator, and an offset that no other call gets.
Value random_key();

// Tells the cost model what a hand-written kernel for this op would compute.
void describe_kernel(graph::FusedKernel kernel);

// Sends the call to the counted CPU fallback.
[[noreturn]] void unsupported(const std::string& why);

}  // namespace torch_pjrt::ops
