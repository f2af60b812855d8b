#include "stablehlo/regions.h"

#include <algorithm>

#include "base/error.h"
#include "stablehlo/elementwise.h"
#include "stablehlo/limited.h"
#include "stablehlo/shape.h"

namespace torch_pjrt::hlo {
namespace {

std::vector<Type> typed_like(const Values& xs, const Dims& dims) {
  std::vector<Type> types;
  for (const Value& x : xs) types.push_back({x.dtype(), dims});
  return types;
}

Values both(Values front, const Values& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

void check_types(const Values& values, const std::vector<Type>& expected) {
  check(types_of(values) == expected, "expected values of ", expected, ", got ", types_of(values));
}

std::string combiner(const Values& inits, const CombineMany& combine) {
  return Function::current().closed_region(
      types_of(both(inits, inits)), [&](const Values& arguments) {
        const auto middle = arguments.begin() + std::ssize(inits);
        Values results = combine({arguments.begin(), middle}, {middle, arguments.end()});
        check_types(results, types_of(inits));
        return results;
      });
}

CombineMany of_one(const Combine& combine) {
  return [&](const Values& a, const Values& b) { return Values{combine(a[0], b[0])}; };
}

// What `reduce` and `reduce_window` share.
Values reduction(std::string_view op, const Values& xs, const Values& inits, const Dims& dims,
                 const std::string& attributes, std::vector<Dims> lists,
                 const CombineMany& combine) {
  check_types(xs, typed_like(xs, xs[0].dims()));
  check_types(inits, typed_like(xs, {}));
  if (xs[0].numel() == 0 || product(dims) == 0) {
    Values results;
    for (const Value& init : inits) results.push_back(broadcast_to(init, dims));
    return results;
  }
  Limited::refuse_if(xs.size() > 1, "reduction of several arrays at once");
  return Function::current().emit(op, both(xs, inits), typed_like(xs, dims), attributes,
                                  {combiner(inits, combine)}, {.lists = std::move(lists)});
}

// Index vectors, with the coordinates in the last dimension. 32 bits are much cheaper on a TPU.
Value index_vectors(const Value& x, const Dims& dims, const Values& indices) {
  check(!dims.empty() && dims.size() == indices.size(), "expected an index for each of ", dims);
  Dims shape;
  for (const Value& index : indices) shape = broadcast_dims(shape, index.dims());
  const DType dtype = std::ranges::max(pick(x.dims(), dims)) < INT32_MAX ? kI32 : kI64;
  Values columns;
  for (const Value& index : indices) {
    check(is_integer(index.dtype()), "indices must be integers, got ", index.dtype());
    const bool narrows = index.dtype() == kI64 && dtype == kI32;
    columns.push_back(
        broadcast_to(convert(narrows ? clamp(index, -1, INT32_MAX) : index, dtype), shape));
  }
  return stack(columns, -1);
}

// Neuron fails on an index out of range, where StableHLO clamps it or skips it.
Value clamped(const Value& vectors, const Dims& sizes) {
  return minimum(maximum(vectors, 0), table(sizes, vectors.dtype()) - 1);
}

Dims gathered_dims(const Value& x, const Dims& dims, const Value& vectors) {
  return join(pick(vectors.dims(), range(vectors.rank() - 1)),
              pick(x.dims(), other_dims(x.rank(), dims)));
}

Dims sorted(Dims dims) {
  std::ranges::sort(dims);
  return dims;
}

Values coordinates(const Value& x, int64_t dim, const Value& index) {
  check(index.rank() == x.rank(), "the index ", index.type(), " must have the rank of ", x.type());
  Values indices;
  for (int64_t i = 0; i < x.rank(); ++i) {
    indices.push_back(i == wrap_dim(dim, x.rank()) ? index : iota(kI32, index.dims(), i));
  }
  return indices;
}

Value emit_scatter(const Value& x, const Dims& dims, const Value& vectors, const Value& updates,
                   const Combine& combine) {
  const Combine replace = [](const Value&, const Value& update) { return update; };
  const int64_t batch = vectors.rank() - 1;
  return emit("stablehlo.scatter", {x, vectors, updates}, x.type(),
              str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                  range(batch, updates.rank()), ", inserted_window_dims = ", sorted(dims),
                  ", scatter_dims_to_operand_dims = ", dims, ", index_vector_dim = ", batch, ">"),
              {combiner({Value(0, {x.dtype(), {}})}, of_one(combine ? combine : replace))},
              {.lists = {dims}});
}

Values emit_while(const Values& init, const Condition& condition, const Body& body) {
  Function& function = Function::current();
  const std::vector<Type> types = types_of(init);
  const std::string test = function.region(types, [&](const Values& state) {
    Values go_on{condition(state)};
    check_types(go_on, {Type{kBool, {}}});
    return go_on;
  });
  const std::string step = function.region(types, [&](const Values& state) {
    Values next = body(state);
    check_types(next, types);
    return next;
  });
  return function.emit("stablehlo.while", init, types, {}, {test, step});
}

Values choose(const Value& condition, Values if_true, const Values& if_false) {
  check_types(if_false, types_of(if_true));
  for (size_t i = 0; i < if_true.size(); ++i)
    if_true[i] = select(condition, if_true[i], if_false[i]);
  return if_true;
}

}  // namespace

Values reduce(const Values& xs, const Values& inits, const Dims& dims, const CombineMany& combine) {
  if (dims.empty()) return xs;
  const Dims kept = other_dims(xs[0].rank(), dims);
  check(std::ssize(kept) + std::ssize(dims) == xs[0].rank(), "cannot reduce dimensions ", dims,
        " of ", xs[0].type());
  return reduction("stablehlo.reduce", xs, inits, pick(xs[0].dims(), kept),
                   "dimensions = " + array_attribute(sorted(dims)), {dims}, combine);
}

Value reduce(const Value& x, const Value& init, const Dims& dims, const Combine& combine) {
  return reduce(Values{x}, Values{init}, dims, of_one(combine))[0];
}

Value reduce_sum(const Value& x, const Dims& dims) {
  return reduce(x, constant(0, x.dtype()), dims, std::plus());
}

Value reduce_prod(const Value& x, const Dims& dims) {
  return reduce(x, constant(1, x.dtype()), dims, std::multiplies());
}

Value reduce_max(const Value& x, const Dims& dims) {
  return x.dtype() == kBool ? reduce_sum(x, dims) : reduce(x, lowest(x.dtype()), dims, maximum);
}

Value reduce_min(const Value& x, const Dims& dims) {
  return x.dtype() == kBool ? reduce_prod(x, dims) : reduce(x, highest(x.dtype()), dims, minimum);
}

Value keep_dims(const Value& reduced, const Dims& dims) {
  Dims shape = reduced.dims();
  for (int64_t dim : sorted(dims)) {
    check(dim >= 0 && dim <= std::ssize(shape), "cannot restore ", dims, " in ", reduced.type());
    shape.insert(shape.begin() + dim, 1);
  }
  return reshape(reduced, shape);
}

Window Window::completed() const {
  const auto or_all = [&](const Dims& given, int64_t fill) {
    check(given.empty() || given.size() == sizes.size(), given, " does not match window ", sizes);
    return given.empty() ? Dims(sizes.size(), fill) : given;
  };
  return {sizes,           or_all(strides, 1),   or_all(low, 0),
          or_all(high, 0), or_all(dilations, 1), or_all(base_dilations, 1)};
}

Dims Window::count(const Dims& dims) const {
  check(dims.size() == sizes.size(), "window ", sizes, " does not match sizes ", dims);
  const Window w = completed();
  Dims counts;
  for (size_t i = 0; i < dims.size(); ++i) {
    check(w.sizes[i] > 0 && w.strides[i] > 0 && w.dilations[i] > 0 && w.base_dilations[i] > 0,
          "window sizes ", w.sizes, ", strides ", w.strides, " and dilations ", w.dilations,
          " must be positive");
    const int64_t spread = dims[i] == 0 ? 0 : ((dims[i] - 1) * w.base_dilations[i]) + 1;
    const int64_t room = spread + w.low[i] + w.high[i] - ((w.sizes[i] - 1) * w.dilations[i]) - 1;
    counts.push_back(room < 0 ? 0 : (room / w.strides[i]) + 1);
  }
  return counts;
}

std::string Window::padding_attribute() const {
  const Window w = completed();
  std::vector<std::string> pairs;
  for (size_t i = 0; i < sizes.size(); ++i) pairs.push_back(str(Dims{w.low[i], w.high[i]}));
  return str("padding = dense<", pairs.empty() ? "" : str(pairs), "> : tensor<", sizes.size(),
             "x2xi64>");
}

std::string Window::attributes() const {
  const Window w = completed();
  return str("window_dimensions = ", array_attribute(w.sizes),
             ", window_strides = ", array_attribute(w.strides),
             ", base_dilations = ", array_attribute(w.base_dilations),
             ", window_dilations = ", array_attribute(w.dilations), ", ", w.padding_attribute());
}

std::vector<Dims> Window::lists() const {
  const Window w = completed();
  return {w.sizes, w.strides, w.low, w.high, w.dilations, w.base_dilations};
}

Values reduce_window(const Values& xs, const Values& inits, const Window& window,
                     const CombineMany& combine) {
  return reduction("stablehlo.reduce_window", xs, inits, window.count(xs[0].dims()),
                   window.attributes(), window.lists(), combine);
}

Value reduce_window(const Value& x, const Value& init, const Window& window,
                    const Combine& combine) {
  return reduce_window(Values{x}, Values{init}, window, of_one(combine))[0];
}

Values sort(const Values& xs, int64_t dim,
            const std::function<Value(const Values&, const Values&)>& less) {
  check_types(xs, typed_like(xs, xs[0].dims()));
  dim = wrap_dim(dim, xs[0].rank());
  if (xs[0].numel() <= 1 || xs[0].size(dim) == 1) return xs;
  std::vector<Type> pairs;
  for (const Type& type : typed_like(xs, {})) pairs.insert(pairs.end(), 2, type);
  Function& function = Function::current();
  const auto by_less = [&](const Values& arguments) {
    Values left, right;
    for (size_t i = 0; i < 2 * xs.size(); ++i) (i % 2 ? right : left).push_back(arguments[i]);
    return Values{less(left, right)};
  };
  const std::string comparator = function.closed_region(pairs, by_less);
  pairs.insert(pairs.end(), 2, {kBool, {}});
  std::string padding_last = function.closed_region(pairs, [&](const Values& arguments) {
    const Value &left_is_real = arguments.end()[-2], &right_is_real = arguments.back();
    return Values{left_is_real & (by_less(arguments)[0] | ~right_is_real)};
  });
  return function.emit("stablehlo.sort", xs, types_of(xs),
                       str("dimension = ", dim, " : i64, is_stable = true"), {comparator},
                       {.lists = {{dim}}, .padded_region = std::move(padding_last)});
}

Value gather(const Value& x, const Dims& dims, const Values& indices) {
  const Value vectors = index_vectors(x, dims, indices);
  const Type type{x.dtype(), gathered_dims(x, dims, vectors)};
  if (x.numel() == 0) return zeros(type);
  Dims sizes = x.dims();
  for (int64_t dim : dims) sizes[dim] = 1;
  const int64_t batch = vectors.rank() - 1;
  return emit("stablehlo.gather",
              {x, Limited::is_on() ? clamped(vectors, pick(x.dims(), dims)) : vectors}, type,
              str("dimension_numbers = #stablehlo.gather<offset_dims = ",
                  range(batch, std::ssize(type.dims)), ", collapsed_slice_dims = ", sorted(dims),
                  ", start_index_map = ", dims, ", index_vector_dim = ", batch,
                  ">, slice_sizes = ", array_attribute(sizes)),
              {}, {.lists = {dims}});
}

Value scatter(const Value& x, const Dims& dims, const Values& indices, const Value& updates,
              const Combine& combine) {
  check(updates.dtype() == x.dtype(), "cannot write ", updates.type(), " into ", x.type());
  const Value vectors = index_vectors(x, dims, indices);
  const Value spread = broadcast_to(updates, gathered_dims(x, dims, vectors));
  if (x.numel() == 0 || spread.numel() == 0) return x;
  if (!Limited::is_on()) return emit_scatter(x, dims, vectors, spread, combine);

  // What must be skipped goes to a spare place at the end.
  Dims sizes = pick(x.dims(), dims), added(x.rank(), 0);
  const Value is_inside = reduce_prod(eq(vectors, clamped(vectors, sizes)), {vectors.rank() - 1});
  ++sizes[0];
  added[dims[0]] = 1;
  const Value places = select(unsqueeze(is_inside, -1), vectors, table(sizes, vectors.dtype()) - 1);
  const Value roomy = pad(x, constant(0, x.dtype()), Dims(x.rank(), 0), added);
  return slice_dim(emit_scatter(roomy, dims, places, spread, combine), dims[0], 0, x.size(dims[0]));
}

Value take(const Value& x, int64_t dim, const Value& index) {
  dim = wrap_dim(dim, x.rank());
  const Value taken = gather(x, {dim}, {index});
  const int64_t batch = index.rank();
  return transpose(
      taken, join(join(range(batch, batch + dim), range(batch)), range(batch + dim, taken.rank())));
}

Value take_along(const Value& x, int64_t dim, const Value& index) {
  return gather(x, range(x.rank()), coordinates(x, dim, index));
}

Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                const Combine& combine) {
  return scatter(x, range(x.rank()), coordinates(x, dim, index), updates, combine);
}

Values while_loop(const Values& init, const Condition& condition, const Body& body,
                  std::optional<int64_t> most) {
  if (!Limited::is_on()) return emit_while(init, condition, body);
  Limited::refuse_if(!most, "loop whose length depends on values");
  return for_loop(most.value_or(0), init, [&](const Value&, const Values& state) {
    return choose(condition(state), body(state), state);
  });
}

Values for_loop(int64_t count, const Values& init,
                const std::function<Values(const Value&, const Values&)>& body) {
  if (count <= 0) return init;
  Values state = emit_while(
      both(init, {constant(0, kI32)}), [&](const Values& s) { return s.back() < count; },
      [&](const Values& s) {
        const Values next = body(s.back(), {s.begin(), s.end() - 1});
        return both(next, {s.back() + 1});
      });
  state.pop_back();
  return state;
}

Values if_else(const Value& condition, const std::function<Values()>& if_true,
               const std::function<Values()>& if_false) {
  check_types({condition}, {Type{kBool, {}}});
  if (Limited::is_on()) {
    Values yes = if_true();
    return choose(condition, std::move(yes), if_false());
  }
  Function& function = Function::current();
  Values yes, no;
  const std::string first = function.region({}, [&](const Values&) { return yes = if_true(); });
  const std::string second = function.region({}, [&](const Values&) { return no = if_false(); });
  check_types(no, types_of(yes));
  return function.emit("stablehlo.if", {condition}, types_of(yes), {}, {first, second});
}

Values barrier(const Values& xs) {
  return Function::current().emit("stablehlo.optimization_barrier", xs, types_of(xs));
}

}  // namespace torch_pjrt::hlo
