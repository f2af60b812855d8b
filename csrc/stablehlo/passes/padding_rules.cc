// A rule must be right for the sizes at hand, and
// should leave those that vary out of its text. It never infers from an op's numbers what the op
// is for: a lowering that needs another padded form, as a scan does, records a composite.
#include "stablehlo/passes/padding_rules.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>

#include "stablehlo/builders/contraction.h"
#include "stablehlo/builders/control_flow.h"
#include "stablehlo/builders/elementwise.h"
#include "stablehlo/builders/indexing.h"
#include "stablehlo/builders/shape.h"
#include "stablehlo/passes/padded_movement.h"
#include "stablehlo/passes/rewriter.h"

namespace torch_pjrt::hlo {
namespace {

Values elementwise(PaddedStep& s) {
  Values operands = s.values();
  for (Value& x : operands) x = fit(x, padded_dims(s.out));
  return s.emit_on(operands, padded_dims(s.out));
}

Values varying_constant(PaddedStep& s) {
  if (s.numbers.empty() || !s.numbers[0].varies()) PaddedStep::refuse();
  return {convert(s.numbers[0].operand, s.step.results[0].dtype())};
}

Values iota_rule(PaddedStep& s) { return s.emit_on({}, padded_dims(s.out)); }

// An operand, with its padding along `dims` replaced by its own initial value.
Values with_identities(const PaddedStep& s, const Dims& dims) {
  Values operands = s.values();
  const size_t count = operands.size() / 2;
  for (size_t i = 0; i < count; ++i) {
    operands[i] = fit(s.in[i].masked(dims, operands[count + i]), s.in[0].value.dims());
  }
  return operands;
}

Values reduce_rule(PaddedStep& s) {
  const Value& x = s.in[0].value;
  const Dims& dims = s.step.get<attr::Reduce>().dims;
  return s.emit_on(with_identities(s, dims), pick(x.dims(), other_dims(x.rank(), dims)));
}

// Pads the end of dimension `i` until `count` windows fit.
void make_room(Window& w, size_t i, int64_t size, int64_t count) {
  const int64_t needed = ((count - 1) * w.strides[i]) + ((w.sizes[i] - 1) * w.dilations[i]) + 1;
  w.high[i] = std::max<int64_t>(needed - w.low[i] - ((size - 1) * w.base_dilations[i]) - 1, 0);
}

Values window_rule(PaddedStep& s) {
  const Padded& x = s.in[0];
  Window w = s.step.get<attr::ReduceWindow>().window;
  for (size_t i = 0; i < x.sizes.size(); ++i) {
    const Extent& size = x.sizes[i];
    if (!size.varies() && !s.out[i].varies()) continue;
    make_room(w, i, size.padded, s.out[i].padded);
  }
  const Values operands = with_identities(s, range(x.value.rank()));
  std::vector<Type> types;
  for (const Value& result : s.step.results) {
    types.push_back({result.dtype(), w.count(x.value.dims())});
  }
  return Function::current().emit(s.step.op, operands, types, attr::ReduceWindow{w},
                                  s.step.regions);
}

// The same comparator with one more pair of arguments, which say whether each side is real.
Tape with_padding_last(const Tape& less) {
  std::vector<Type> types = types_of(less.parameters);
  types.insert(types.end(), 2, {kBool, {}});
  return Function::current().closed_region(types, [&](const Values& arguments) {
    const Value &left_is_real = arguments.end()[-2], &right_is_real = arguments.back();
    return Values{left_is_real & (Rewriter().apply(less, arguments)[0] | ~right_is_real)};
  });
}

bool orders_one_array_of_integers(const Tape& less) {
  if (less.parameters.size() != 2 || less.steps.size() != 1) return false;
  const Step& step = less.steps[0];
  const auto* compare = step.find<attr::Compare>();
  return compare != nullptr && compare->direction == attr::Compare::kLt &&
         is_integer(less.parameters[0].dtype()) &&
         std::ranges::equal(step.operands, less.parameters, {}, &Value::id, &Value::id);
}

Values sort_rule(PaddedStep& s) {
  const Padded& first = s.in[0];
  Values operands = s.values();
  for (Value& x : operands) x = fit(x, first.value.dims());
  const int64_t dim = s.step.get<attr::Sort>().dim;
  if (!first.varies({dim})) return s.emit_on(operands, first.value.dims());
  // Equal integers cannot be told apart, so the padding may tie with real ones.
  if (orders_one_array_of_integers(s.step.regions[0])) {
    return s.emit_on({first.masked({dim}, highest(first.value.dtype()))}, first.value.dims());
  }
  operands.push_back(first.inside({dim}));
  Values sorted =
      Function::current().emit(s.step.op, operands, types_of(operands), attr::Sort{dim, true},
                               {with_padding_last(s.step.regions[0])});
  sorted.pop_back();
  return sorted;
}

// A NaN with its sign set is the smallest key, and of equal keys the first wins.
Values top_k_rule(PaddedStep& s) {
  const Padded& x = s.in[0];
  const int64_t last = x.value.rank() - 1;
  Dims dims = x.value.dims();
  dims[last] = s.out[last].padded;
  const Value smallest = constant(-NAN, x.value.dtype());
  const Value keys = pad_dim(x.masked({last}, smallest), smallest, last, 0,
                             std::max<int64_t>(dims[last] - x.value.size(last), 0));
  return s.emit_on({keys}, dims);
}

// For an op on the last `rank` dimensions, with the others as its batch.
Values batched(PaddedStep& s, size_t rank) {
  const auto has_varying_tail = [&](const Extents& sizes) {
    return std::ranges::any_of(std::span(sizes).last(rank), &Extent::varies);
  };
  if (has_varying_tail(s.out) || std::ranges::any_of(s.in, has_varying_tail, &Padded::sizes)) {
    PaddedStep::refuse();
  }
  return s.emit_on(s.values(), padded_dims(s.out));
}

// A library may transform two real rows as one complex row, so the padding must be finite.
Values fft_rule(PaddedStep& s) {
  s.in[0].value = s.in[0].zeroed(range(s.in[0].value.rank()));
  return batched(s, s.step.get<attr::Fft>().lengths.size());
}

Values gather_rule(PaddedStep& s) {
  const Padded &x = s.in[0], &vectors = s.in[1];
  const Dims& dims = s.step.get<attr::Gather>().dims;
  Values indices;
  for (int64_t dim : dims) {
    const Value index = index_dim(vectors.value, -1, std::ssize(indices));
    const Extent& size = x.sizes[dim];
    indices.push_back(size.varies() ? minimum(index, convert(size.operand - 1, index.dtype()))
                                    : index);
  }
  return {gather(x.value, dims, indices)};
}

Values scatter_rule(PaddedStep& s) {
  const Value& x = s.in[0].value;
  const Padded& vectors = s.in[1];
  const Dims batch = range(vectors.value.rank() - 1);
  const Dims window = other_dims(x.rank(), s.step.get<attr::Scatter>().dims);
  const Dims spread = join(pick(vectors.value.dims(), batch), pick(x.dims(), window));
  // A scatter skips an index that is out of range.
  const Value skipping = vectors.masked(batch, constant(-1, vectors.value.dtype()));
  return s.emit_on({x, skipping, fit(s.in[2].value, spread)}, x.dims());
}

// Both sides are masked: zero times NaN is NaN.
Values dot_rule(PaddedStep& s) {
  const DotDims& dims = s.step.get<attr::Dot>().dims;
  const Value left = s.in[0].zeroed(dims.left_contracted);
  Value right = s.in[1].zeroed(dims.right_contracted);
  const Dims left_used = join(dims.left_batch, dims.left_contracted),
             right_used = join(dims.right_batch, dims.right_contracted);
  for (size_t i = 0; i < left_used.size(); ++i) {
    if (left.size(left_used[i]) != right.size(right_used[i])) PaddedStep::refuse();
  }
  return s.emit_on(
      {left, right},
      join(pick(left.dims(), join(dims.left_batch, other_dims(left.rank(), left_used))),
           pick(right.dims(), other_dims(right.rank(), right_used))));
}

using Convolve = std::function<Value(const Value&, const Value&)>;

// A kernel's padding is zero, but it slides over real elements, and zero times infinity is NaN. So
// the input is made finite, and what its other elements give under the real taps is added back.
Value over_real_taps(const Padded& input, const Value& x, const Padded& kernel, const Value& taps,
                     const Convolve& convolve) {
  const auto sign = [](const Value& v) {
    return select(v > 0, full_like(v, 1), select(v < 0, full_like(v, -1), 0));
  };
  const Dims all = range(x.rank());
  const Value is_special = ~is_finite(x) & input.inside(all);
  const Value sums = convolve(select(is_special, sign(x), x), taps);
  const auto with_specials = [&] {
    // A sum of such terms is infinite if they all are, with one sign. Otherwise it is NaN.
    const Value count =
        convolve(convert(is_special, x.dtype()), convert(kernel.inside(all), x.dtype()));
    const Value balance = convolve(select(is_special, sign(x), 0), sign(taps));
    const Value special = select(abs(balance) + 0.5 >= count, balance * INFINITY, NAN);
    return Values{select(count > 0.5, sums + special, sums)};
  };
  return if_else(reduce_sum(is_special, all), with_specials, [&] { return Values{sums}; })[0];
}

Values convolution_rule(PaddedStep& s) {
  const Padded &input = s.in[0], &kernel = s.in[1];
  const attr::Convolution& exact = s.step.get<attr::Convolution>();
  const ConvDims& dims = exact.dims;
  const bool splits_features = input.varies({dims.input[1]}) || kernel.varies({dims.kernel[0]});
  const bool splits_batch = input.varies({dims.input[0]}) || kernel.varies({dims.kernel[0]});
  if ((dims.feature_groups > 1 && splits_features) || (dims.batch_groups > 1 && splits_batch)) {
    PaddedStep::refuse();
  }
  Window w = exact.window;
  for (size_t i = 0; i < w.sizes.size(); ++i) {
    w.sizes[i] = kernel.value.size(dims.kernel[i + 2]);
    make_room(w, i, input.value.size(dims.input[i + 2]), s.out[dims.output[i + 2]].padded);
  }
  const Dims summed = range(1, input.value.rank());
  const Value x = input.zeroed(pick(dims.input, summed));
  const Value taps = kernel.zeroed(pick(dims.kernel, summed));
  const auto convolve = [&](const Value& image, const Value& weights) {
    return convolution(image, weights, w, dims, s.step.results[0].dtype(), exact.precision);
  };
  if (!is_float(x.dtype()) || !kernel.varies(pick(dims.kernel, range(2, x.rank())))) {
    return {convolve(x, taps)};
  }
  return {over_real_taps(input, x, kernel, taps, convolve)};
}

Values ragged_dot_rule(PaddedStep& s) {
  const attr::RaggedDot& form = s.step.get<attr::RaggedDot>();
  const Value left = s.in[0].zeroed({form.left_contracted});
  const Value right = s.in[1].zeroed({form.right_contracted});
  if (s.in[2].varies({0}) || left.size(form.left_contracted) != right.size(form.right_contracted)) {
    PaddedStep::refuse();
  }
  return {ragged_dot(left, right, s.in[2].value, form, s.step.results[0].dtype())};
}

Values bitcast_rule(PaddedStep& s) {
  const Padded& x = s.in[0];
  if (s.out.size() < x.sizes.size() && x.sizes.back().varies()) PaddedStep::refuse();
  return {bitcast(x.value, s.step.results[0].dtype())};
}

}  // namespace

Values apply_padding_rule(PaddedStep& s) {
  static const auto& rules = *new std::map<std::string_view, PaddingRule>{
      {"", elementwise},
      {"chlo.ragged_dot", ragged_dot_rule},
      {"chlo.top_k", top_k_rule},
      {"stablehlo.bitcast_convert", bitcast_rule},
      {"stablehlo.broadcast_in_dim", padded_broadcast},
      {"stablehlo.cholesky", [](PaddedStep& s) { return batched(s, 2); }},
      {"stablehlo.concatenate", padded_concatenate},
      {"stablehlo.constant", varying_constant},
      {"stablehlo.convolution", convolution_rule},
      {"stablehlo.dot_general", dot_rule},
      {"stablehlo.dynamic_slice", padded_dynamic_slice},
      {"stablehlo.dynamic_update_slice", padded_dynamic_update},
      {"stablehlo.fft", fft_rule},
      {"stablehlo.gather", gather_rule},
      {"stablehlo.iota", iota_rule},
      {"stablehlo.optimization_barrier", [](PaddedStep& s) { return barrier(s.values()); }},
      {"stablehlo.pad", padded_pad},
      {"stablehlo.reduce", reduce_rule},
      {"stablehlo.reduce_precision", elementwise},
      {"stablehlo.reduce_window", window_rule},
      {"stablehlo.reshape", padded_reshape},
      {"stablehlo.reverse", padded_reverse},
      {"stablehlo.scatter", scatter_rule},
      {"stablehlo.slice", padded_slice},
      {"stablehlo.sort", sort_rule},
      {"stablehlo.transpose",
       [](PaddedStep& s) -> Values {
         return {transpose(s.in[0].value, s.step.get<attr::Transpose>().permutation)};
       }},
      {"stablehlo.triangular_solve", [](PaddedStep& s) { return batched(s, 2); }},
  };
  const auto rule = rules.find(s.step.is_elementwise() ? std::string_view() : s.step.op);
  if (rule == rules.end()) PaddedStep::refuse();
  return rule->second(s);
}

}  // namespace torch_pjrt::hlo
