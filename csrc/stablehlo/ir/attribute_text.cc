#include "stablehlo/ir/attribute_text.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace torch_pjrt::hlo {
namespace {

std::string array(const Dims& numbers) {
  std::string text = "array<i64";
  for (size_t i = 0; i < numbers.size(); ++i) {
    text += (i ? ", " : ": ") + std::to_string(numbers[i]);
  }
  return text + ">";
}

Dims sorted(Dims dims) {
  std::ranges::sort(dims);
  return dims;
}

const char* truth(bool flag) { return flag ? "true" : "false"; }

// Bit patterns are exact, and are MLIR's only way to write NaN and the infinities.
std::string literal(int64_t element, DType dtype) {
  if (is_complex(dtype)) return "(" + literal(element, real_of(dtype)) + ",0x0)";
  if (is_float(dtype)) return str("0x", std::hex, static_cast<uint64_t>(element));
  if (dtype == kBool) return truth(element != 0);
  const int64_t unused_bits = 64 - (8 * byte_size(dtype));
  const uint64_t shifted = static_cast<uint64_t>(element) << unused_bits;
  if (is_unsigned(dtype)) return std::to_string(shifted >> unused_bits);
  return std::to_string(static_cast<int64_t>(shifted) >> unused_bits);
}

std::string padding(const Window& window) {
  std::vector<std::string> pairs;
  for (size_t i = 0; i < window.sizes.size(); ++i) {
    pairs.push_back(str(Dims{window.low[i], window.high[i]}));
  }
  return str("padding = dense<", pairs.empty() ? "" : str(pairs), "> : tensor<", pairs.size(),
             "x2xi64>");
}

std::string precision_config(Precision precision, const char* dialect = "stablehlo") {
  constexpr std::array kNames{"DEFAULT", "HIGH", "HIGHEST"};
  const std::string each =
      str("#", dialect, "<precision ", kNames.at(static_cast<size_t>(precision)), ">");
  return str("precision_config = [", each, ", ", each, "]");
}

std::string dimension_labels(const Dims& positions, const char* first, const char* second) {
  std::vector<std::string> labels(positions.size());
  for (size_t i = 0; i < positions.size(); ++i) {
    labels.at(positions[i]) = i == 0 ? first : i == 1 ? second : std::to_string(i - 2);
  }
  return str(labels);
}

class Spelling {
 public:
  explicit Spelling(const Step& step) : step_(step) {}

  std::string operator()(std::monostate /*none*/) const { return {}; }
  std::string operator()(const attr::Elementwise& /*none*/) const { return {}; }
  std::string operator()(const attr::Loop& /*none*/) const { return {}; }
  std::string operator()(const attr::Branch& /*none*/) const { return {}; }
  std::string operator()(const attr::Composite& /*none*/) const { return {}; }

  std::string operator()(const attr::Compare& a) const {
    constexpr std::array kNames{"EQ", "NE", "LT", "LE", "GT", "GE"};
    std::string text = "comparison_direction = #stablehlo<comparison_direction ";
    text.append(kNames.at(a.direction)).append(">");
    if (a.is_total_order) text += ", compare_type = #stablehlo<comparison_type TOTALORDER>";
    // Left unsaid, the compiler folds signed constants as unsigned ones: -1 < 0 becomes false.
    if (is_signed(operand(0).dtype)) text += ", compare_type = #stablehlo<comparison_type SIGNED>";
    return text;
  }
  std::string operator()(const attr::ReducePrecision& a) const {
    return str("exponent_bits = ", a.exponent_bits, " : i32, mantissa_bits = ", a.mantissa_bits,
               " : i32");
  }
  std::string operator()(const attr::Constant& a) const {
    std::vector<std::string> items;
    for (const int64_t element : a.elements) items.push_back(literal(element, result().dtype));
    const std::string text = items.empty() ? "" : result().dims.empty() ? items[0] : str(items);
    return "value = dense<" + text + "> : " + result().text();
  }
  std::string operator()(const attr::Iota& a) const {
    return str("iota_dimension = ", a.dim, " : i64");
  }

  std::string operator()(const attr::Transpose& a) const {
    return "permutation = " + array(a.permutation);
  }
  std::string operator()(const attr::Broadcast& a) const {
    return "broadcast_dimensions = " + array(a.positions);
  }
  std::string operator()(const attr::Reverse& a) const { return "dimensions = " + array(a.dims); }
  std::string operator()(const attr::Slice& a) const {
    return "start_indices = " + array(a.start) + ", limit_indices = " + array(a.limit) +
           ", strides = " + array(a.step);
  }
  std::string operator()(const attr::DynamicSlice& /*none*/) const {
    return "slice_sizes = " + array(result().dims);
  }
  std::string operator()(const attr::Concatenate& a) const {
    return str("dimension = ", a.dim, " : i64");
  }
  std::string operator()(const attr::Pad& a) const {
    return "edge_padding_low = " + array(a.low) + ", edge_padding_high = " + array(a.high) +
           ", interior_padding = " + array(a.interior);
  }
  std::string operator()(const attr::Gather& a) const {
    Dims sizes = operand(0).dims;
    for (const int64_t dim : a.dims) sizes[dim] = 1;
    const int64_t batch = std::ssize(operand(1).dims) - 1;
    return str("dimension_numbers = #stablehlo.gather<offset_dims = ",
               range(batch, std::ssize(result().dims)), ", collapsed_slice_dims = ", sorted(a.dims),
               ", start_index_map = ", a.dims, ", index_vector_dim = ", batch,
               ">, slice_sizes = ", array(sizes));
  }
  std::string operator()(const attr::Scatter& a) const {
    const int64_t batch = std::ssize(operand(1).dims) - 1;
    return str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
               range(batch, std::ssize(operand(2).dims)),
               ", inserted_window_dims = ", sorted(a.dims),
               ", scatter_dims_to_operand_dims = ", a.dims, ", index_vector_dim = ", batch, ">");
  }

  std::string operator()(const attr::Reduce& a) const {
    return "dimensions = " + array(sorted(a.dims));
  }
  std::string operator()(const attr::ReduceWindow& a) const {
    const Window& w = a.window;
    return "window_dimensions = " + array(w.sizes) + ", window_strides = " + array(w.strides) +
           ", base_dilations = " + array(w.base_dilations) +
           ", window_dilations = " + array(w.dilations) + ", " + padding(w);
  }
  std::string operator()(const attr::Sort& a) const {
    return str("dimension = ", a.dim, " : i64, is_stable = true");
  }
  std::string operator()(const attr::TopK& /*none*/) const {
    return str("k = ", result().dims.back(), " : i64");
  }

  std::string operator()(const attr::Dot& a) const {
    return str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ",
               a.dims.left_batch, ", rhs_batching_dimensions = ", a.dims.right_batch,
               ", lhs_contracting_dimensions = ", a.dims.left_contracted,
               ", rhs_contracting_dimensions = ", a.dims.right_contracted, ">, ",
               precision_config(a.precision));
  }
  std::string operator()(const attr::RaggedDot& a) const {
    return str(precision_config(a.precision, "chlo"),
               ", ragged_dot_dimension_numbers = #chlo.ragged_dot<lhs_contracting_dimensions = [",
               a.left_contracted, "], rhs_contracting_dimensions = [", a.right_contracted,
               "], lhs_ragged_dimensions = [0]",
               a.left_contracted == 0 ? ">" : ", rhs_group_dimensions = [0]>");
  }
  std::string operator()(const attr::Convolution& a) const {
    const auto& [window, dims, precision] = a;
    return str(
        "window_strides = ", array(window.strides), ", ", padding(window),
        ", lhs_dilation = ", array(window.base_dilations),
        ", rhs_dilation = ", array(window.dilations), ", dimension_numbers = #stablehlo.conv<",
        dimension_labels(dims.input, "b", "f"), "x", dimension_labels(dims.kernel, "o", "i"), "->",
        dimension_labels(dims.output, "b", "f"), ">, feature_group_count = ", dims.feature_groups,
        " : i64, batch_group_count = ", dims.batch_groups, " : i64, ", precision_config(precision));
  }
  std::string operator()(const attr::Fft& a) const {
    constexpr std::array kNames{"FFT", "IFFT", "RFFT", "IRFFT"};
    return str("fft_type = #stablehlo<fft_type ", kNames.at(a.kind),
               ">, fft_length = ", array(a.lengths));
  }
  std::string operator()(const attr::Cholesky& /*none*/) const { return "lower = true"; }
  std::string operator()(const attr::TriangularSolve& a) const {
    const Triangle& t = a.triangle;
    return str("left_side = ", truth(t.left), ", lower = ", truth(!t.upper),
               ", unit_diagonal = ", truth(t.unit), ", transpose_a = #stablehlo<transpose ",
               t.adjoint ? "ADJOINT" : "NO_TRANSPOSE", ">");
  }

  std::string operator()(const attr::CustomCall& a) const {
    return "call_target_name = \"" + a.target + "\", backend_config = \"" + a.config + "\"";
  }
  std::string operator()(const attr::Call& a) const { return "callee = @" + a.callee; }
  std::string operator()(const attr::Replicas& a) const {
    const size_t size = a.groups[0].size();
    std::string text;
    if (step_.op == "stablehlo.all_gather") text = "all_gather_dim = 0 : i64, ";
    if (step_.op == "stablehlo.reduce_scatter") text = "scatter_dimension = 0 : i64, ";
    if (step_.op == "stablehlo.all_to_all") {
      text = str("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = ", size,
                 " : i64, ");
    }
    std::vector<std::string> groups;
    for (const Dims& group : a.groups) groups.push_back(str(group));
    return str(text, "replica_groups = dense<", groups, "> : tensor<", groups.size(), "x", size,
               "xi64>");
  }

 private:
  const Type& operand(size_t i) const { return step_.operands[i].type(); }
  const Type& result() const { return step_.results[0].type(); }

  const Step& step_;
};

}  // namespace

std::string attribute_text(const Step& step) { return std::visit(Spelling(step), step.attributes); }

}  // namespace torch_pjrt::hlo
