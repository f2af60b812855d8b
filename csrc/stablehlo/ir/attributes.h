// The attributes of each kind of op. Whatever follows from an op's types is left out.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>

#include "stablehlo/ir/value.h"

namespace torch_pjrt::hlo {

// An entry for each dimension. An empty list means no stride, padding or dilation.
struct Window {
  Dims sizes;
  Dims strides = {};
  Dims low = {};
  Dims high = {};
  Dims dilations = {};
  Dims base_dilations = {};

  // Fills in the empty lists.
  Window completed() const;
  // How many windows fit along each of `dims`.
  Dims count(const Dims& dims) const;
};

// How many bfloat16 passes a TPU spends on a float32 product: one, three or six.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

// The result has the batch dimensions, then the free ones of the left, then those of the right.
struct DotDims {
  Dims left_contracted;
  Dims right_contracted;
  Dims left_batch = {};
  Dims right_batch = {};
};

// Each list has the positions of the batch (for the kernel, the output feature), the feature (for
// the kernel, the input feature), and then the spatial dimensions.
struct ConvDims {
  Dims input;
  Dims kernel;
  Dims output;
  int64_t feature_groups = 1;
  int64_t batch_groups = 1;
};

struct Triangle {
  bool upper = false;
  bool adjoint = false;  // Solve with the conjugate transpose of the triangle.
  bool unit = false;     // Take the diagonal to be ones.
  bool left = true;      // A X = B, or else X A = B.
};

// How many times a loop's body runs.
struct Trips {
  // The mean for typical values, which is what the loop should be priced at.
  double expected;
  // No values make it run more often. Neuron's compiler takes only loops that have a bound.
  std::optional<int64_t> bound = std::nullopt;
};

class PaddedStep;
using PaddingRule = std::function<Values(PaddedStep&)>;

namespace attr {

// An op whose operands and result all have one shape.
struct Elementwise {};
struct Compare {
  enum Direction : uint8_t { kEq, kNe, kLt, kLe, kGt, kGe };
  Direction direction;
  bool is_total_order = false;
};
struct ReducePrecision {
  int exponent_bits;
  int mantissa_bits;
};
// An integer for each element, or the bits of a float32 or float64. A complex one is real.
struct Constant {
  Dims elements;
};
struct Iota {
  int64_t dim;
};

struct Transpose {
  Dims permutation;
};
struct Broadcast {
  Dims positions;
};
struct Reverse {
  Dims dims;
};
struct Slice {
  Dims start;
  Dims limit;
  Dims step;
};
struct DynamicSlice {};
struct Concatenate {
  int64_t dim;
};
struct Pad {
  Dims low;
  Dims high;
  Dims interior;
};
// The last dimension of the index operand has a coordinate for each of `dims`.
struct Gather {
  Dims dims;
};
struct Scatter {
  Dims dims;
};

struct Reduce {
  Dims dims;
};
struct ReduceWindow {
  Window window;
};
struct Sort {
  int64_t dim;
  // The last operand is a second key, which puts padding after all real elements.
  bool has_padding_key = false;
};
struct TopK {};

struct Dot {
  DotDims dims;
  Precision precision;
};
// The left factor's rows are in groups. If those are summed over, each group gives a matrix, and
// if not, each has its own matrix on the right.
struct RaggedDot {
  int64_t left_contracted;
  int64_t right_contracted;
  Precision precision;
};
struct Convolution {
  Window window;
  ConvDims dims;
  Precision precision;
};
struct Fft {
  enum Kind : uint8_t { kForward, kInverse, kReal, kInverseReal };
  Kind kind;
  Dims lengths;
};
struct Cholesky {};
struct TriangularSolve {
  Triangle triangle;
};

struct CustomCall {
  std::string target;
  std::string config;
};
struct Call {
  std::string callee;
};
// A collective, along dimension 0. Each group lists its replicas in the order of their ranks.
struct Replicas {
  std::vector<Dims> groups;
};

// The regions are the condition and the body.
struct Loop {
  Trips trips;
  bool is_counted = false;  // It runs exactly `trips.bound` times, and its condition shows that.
};
// The regions are the two branches.
struct Branch {};
// The one region is printed in place of the step. Padding uses the rule instead of the region.
struct Composite {
  PaddingRule rule;
};

}  // namespace attr

using Attributes =
    std::variant<std::monostate, attr::Elementwise, attr::Compare, attr::ReducePrecision,
                 attr::Constant, attr::Iota, attr::Transpose, attr::Broadcast, attr::Reverse,
                 attr::Slice, attr::DynamicSlice, attr::Concatenate, attr::Pad, attr::Gather,
                 attr::Scatter, attr::Reduce, attr::ReduceWindow, attr::Sort, attr::TopK, attr::Dot,
                 attr::RaggedDot, attr::Convolution, attr::Fft, attr::Cholesky,
                 attr::TriangularSolve, attr::CustomCall, attr::Call, attr::Replicas, attr::Loop,
                 attr::Branch, attr::Composite>;

}  // namespace torch_pjrt::hlo
