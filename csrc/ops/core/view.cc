#include "ops/core/view.h"

#include <algorithm>

#include "ops/core/in_place.h"
#include "ops/core/lowering.h"

namespace torch_pjrt::ops {
namespace {

constexpr int64_t kLongRow = 1 << 15;
// An element of a gather or a scatter takes about as long as this many of a slice.
constexpr int64_t kScatterCost = 8;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

Value resize_flat(const Value& flat, int64_t size) {
  if (size <= flat.numel()) return slice_dim(flat, 0, 0, size);
  return pad_dim(flat, constant(0, flat.dtype()), 0, 0, size - flat.numel());
}

// Whether any bytes come back unchanged from being held and moved as this dtype. A bool keeps only
// 0 or 1, compilers move narrow floats in a wider dtype, and a TPU emulates float64.
bool keeps_bits(DType dtype) { return is_integer(dtype) || dtype == kF32 || dtype == kC64; }

// The dtype in which a storage is sliced and updated. The bytes outside a view may mean nothing in
// the view's own dtype, and must survive.
DType carrier_of(const Call& c) {
  const DType view = c[kViewTensor].type.dtype;
  const DType base = c[kViewBase].defined() ? c[kViewBase].dtype() : view;
  if (real_of(base) == real_of(view) || keeps_bits(view) || is_complex(view)) return view;
  const bool base_serves = is_integer(base) && byte_size(base) == byte_size(view);
  return base_serves ? base : unsigned_of_size(byte_size(view));
}

Rule<DType(DType)> update_dtype_rule([](DType dtype) { return dtype; });

// Widening would also change the bits of every NaN in the array.
std::optional<DType> update_as_bits(DType dtype) { return unsigned_of_size(byte_size(dtype)); }
const Quirk kCpuUpdate(update_dtype_rule, PlatformKind::kCpu, update_as_bits);

// Each element as another dtype of the same size.
Value same_bits(const Value& x, DType dtype) {
  return x.dtype() == kBool || dtype == kBool ? convert(x, dtype) : bitcast(x, dtype);
}

// The same bytes as another dtype, in one dimension. Neither is bool unless both are.
Value reinterpret(const Value& flat, DType dtype) {
  if (flat.dtype() == dtype) return flat;
  if (is_complex(flat.dtype())) {
    return reinterpret(flatten(stack({real(flat), imag(flat)}, 1)), dtype);
  }
  const auto in_rows = [](const Value& x, int64_t width) {
    return reshape(resize_flat(x, ceil_div(x.numel(), width) * width), {-1, width});
  };
  if (is_complex(dtype)) {
    const Value pairs = in_rows(reinterpret(flat, real_of(dtype)), 2);
    return make_complex(index_dim(pairs, 1, 0), index_dim(pairs, 1, 1));
  }
  const int64_t ratio = byte_size(dtype) / byte_size(flat.dtype());
  if (ratio > 0) return flatten(bitcast(ratio > 1 ? in_rows(flat, ratio) : flat, dtype));
  // XLA merges two bitcasts in a row, and fails if both change the width. With this extra
  // dimension, no such bitcast gives the rank that another takes, so a reshape stays between them.
  return flatten(bitcast(unsqueeze(flat, 0), dtype));
}

Dims by_falling_stride(Dims dims, const Dims& strides) {
  std::ranges::stable_sort(dims, std::greater(), [&](int64_t dim) { return strides[dim]; });
  return dims;
}

// Seen as a row-major array with these strides, a storage holds the view as a box of these
// extents. Slicing that array is far cheaper than a gather.
struct Box {
  Dims strides;
  Dims extents;

  bool is_nested() const {
    for (size_t i = 1; i < strides.size(); ++i) {
      if (strides[i - 1] % strides[i] != 0 || extents[i] > strides[i - 1] / strides[i])
        return false;
    }
    return true;
  }

  Dims array_dims(int64_t capacity) const {
    Dims dims{ceil_div(capacity, strides[0])};
    for (size_t i = 1; i < strides.size(); ++i) dims.push_back(strides[i - 1] / strides[i]);
    return dims;
  }

  int64_t start(size_t level, int64_t offset) const {
    return (level == 0 ? offset : offset % strides[level - 1]) / strides[level];
  }

  // False where a row of the view runs over the end of a row of the array.
  bool holds(int64_t offset) const {
    for (size_t i = 1; i < strides.size(); ++i) {
      if (start(i, offset) + extents[i] > strides[i - 1] / strides[i]) return false;
    }
    return true;
  }

  // Adds a level at `stride` where one fits, so that the array keeps a dimension of the base: on a
  // TPU, merging dimensions can move the whole array.
  void split_at(int64_t stride) {
    const auto level = std::ranges::find_if(strides, [&](int64_t s) { return s <= stride; });
    const ptrdiff_t i = level - strides.begin();
    if (*level == stride || stride % *level != 0 || (i > 0 && strides[i - 1] % stride != 0)) return;
    const int64_t row = stride / *level, extent = extents[i];
    if (extent > row && extent % row != 0) return;
    extents[i] = std::min(extent, row);
    extents.insert(extents.begin() + i, ceil_div(extent, row));
    strides.insert(level, stride);
  }
};

template <class Function>
Scalar of_offset(const Scalar& offset, const Function& function) {
  return Scalar::combine(Number::kInteger, offset, 0, [=](const Number& x, const Number&) {
    return Number::of(static_cast<int64_t>(function(x.integer)));
  });
}

class View {
 public:
  View(const Call& c, DType carrier)
      : base_(c[kViewBase]),
        view_(c[kViewTensor]),
        offset_(c[kViewOffset].scalar()),
        capacity_(c[kViewCapacity].integers()[0]),
        carrier_(carrier),
        base_order_(by_falling_stride(range(base_.rank()), base_.strides)) {
    for (int64_t dim = 0; dim < view_.rank(); ++dim) {
      if (view_.size(dim) > 1 && view_.strides[dim] > 0) moving_.push_back(dim);
    }
    order_ = by_falling_stride(moving_, view_.strides);
  }

  Value read() const {
    const Dims sizes = pick(view_.dims(), order_);
    const std::optional<Box> box = solve();
    Value part;
    if (box && has_long_rows(*box)) {
      const Value rows = zeros({carrier_, {product(sizes)}});
      part = reshape(copy_rows(*box, flat(), rows, false), sizes);
    } else if (box) {
      part = as_array(*box);
      part = reshape(dynamic_slice(part, starts(*box), box->extents), sizes);
    } else {
      part = gather(flat(), {0}, {addresses()});
    }
    part = broadcast_in_dim(transpose(part, inverse_permutation(ranks())), view_.dims(), moving_);
    return same_bits(part, view_.type.dtype);
  }

  Result write(Value update) const {
    update = same_bits(update, carrier_);
    // Along a stride of 0, every element lands in one place.
    for (int64_t dim : other_dims(view_.rank(), moving_)) update = slice_dim(update, dim, 0, 1);
    update = transpose(reshape(update, pick(view_.dims(), moving_)), ranks());
    const std::optional<Box> box = solve();
    if (box && has_long_rows(*box)) return copy_rows(*box, flatten(update), flat(), true);
    Value array = box ? update_slice(as_array(*box), reshape(update, box->extents), starts(*box))
                      : update_at(flat(), {0}, {addresses()}, update);

    // Keeping the base's shape lets the update happen in place.
    if (base_.defined() && has_base_elements() && base_.numel() == capacity_) {
      array = reshape(resize_flat(flatten(array), capacity_), pick(base_.dims(), base_order_));
      return {transpose(array, inverse_permutation(base_order_)), base_order_};
    }
    return array.numel() == capacity_ ? array : resize_flat(flatten(array), capacity_);
  }

 private:
  bool has_base_elements() const { return byte_size(base_.dtype()) == byte_size(carrier_); }

  // The position in `moving_` of each of `order_`.
  Dims ranks() const {
    return by_falling_stride(range(std::ssize(moving_)), pick(view_.strides, moving_));
  }

  Value flat() const {
    if (!base_.defined()) return zeros({carrier_, {capacity_}});
    Value stored = base_.value();
    const int64_t size = byte_size(stored.dtype());
    if (stored.dtype() != carrier_ && size < 4 && !keeps_bits(stored.dtype())) {
      stored = same_bits(stored, unsigned_of_size(size));
    }
    return resize_flat(reinterpret(flatten(transpose(stored, base_order_)), carrier_), capacity_);
  }

  // A flat array seen as a few long rows, as FSDP sees its buffers. libtpu takes minutes and
  // gigabytes to compile that reshape, so the rows are copied one by one and all stays flat.
  bool has_long_rows(const Box& box) const {
    return base_.defined() && base_.rank() == 1 && box.strides.size() == 2 &&
           box.strides[0] >= kLongRow && box.extents[1] > 1;
  }

  Value copy_rows(const Box& box, const Value& from, const Value& to, bool is_write) const {
    const DType dtype = capacity_ <= INT32_MAX ? kI32 : kI64;
    const Value offset = offset_.as(dtype);
    return for_loop(box.extents[0], {to}, [&](const Value& counter, const Values& state) {
      const Value row = convert(counter, dtype), packed = row * box.extents[1];
      const Value spread = offset + (row * box.strides[0]);
      const Value piece = dynamic_slice_dim(from, 0, is_write ? packed : spread, box.extents[1]);
      return Values{dynamic_update_dim(state[0], piece, 0, is_write ? spread : packed)};
    })[0];
  }

  Value as_array(const Box& box) const {
    const Dims dims = box.array_dims(capacity_);
    return reshape(resize_flat(flat(), product(dims)), dims);
  }

  std::optional<Box> solve() const {
    Box plain;
    for (int64_t dim : order_) {
      const int64_t stride = view_.strides[dim], size = view_.size(dim);
      if (!plain.strides.empty() && plain.strides.back() == stride * size) {
        plain.strides.back() = stride;
        plain.extents.back() *= size;
      } else {
        plain.strides.push_back(stride);
        plain.extents.push_back(size);
      }
    }
    if (plain.strides.empty() || plain.strides.back() > 1) {
      plain.strides.push_back(1);
      plain.extents.push_back(1);
    }
    if (!plain.is_nested()) return std::nullopt;
    if (product(plain.extents) == capacity_) return plain;

    Box refined = plain;
    for (int64_t dim : base_order_) {
      if (base_.size(dim) > 1 && has_base_elements()) {
        refined.split_at(base_.strides[dim]);
      }
    }
    for (const Box& box : {refined, plain}) {
      // An array that is larger than the storage, as for a diagonal, is a copy of all of it. And
      // XLA copies one to update it, once the last dimension is split for a step.
      const size_t rank = box.strides.size();
      const bool has_step = rank > 1 && box.extents.back() == 1 && base_order_.size() > 1 &&
                            box.strides[rank - 2] < base_.size(base_order_.back());
      if ((capacity_ % box.strides[0] != 0 || has_step) && !has_long_rows(box) &&
          is_small_part(kScatterCost * product(box.extents), Value(0, {carrier_, {capacity_}}))) {
        continue;
      }
      if (of_offset(offset_, [=](int64_t offset) { return box.holds(offset); }) == 1) return box;
    }
    return std::nullopt;
  }

  // Starts are operands, so that a loop index compiles nothing. The exception is one of a few
  // equal pieces of the last dimension, as from `chunk`, where a TPU gains most from a constant.
  // Integers are mostly tokens, of which half are sliced off only by chance.
  Values starts(const Box& box) const {
    const Dims dims = box.array_dims(capacity_);
    const DType dtype = std::ranges::max(dims) <= INT32_MAX ? kI32 : kI64;
    Values starts;
    for (size_t i = 0; i < dims.size(); ++i) {
      const int64_t extent = box.extents[i];
      Scalar start = of_offset(offset_, [=](int64_t offset) { return box.start(i, offset); });
      if (extent == dims[i]) {
        start = 0;
      } else if (i > 0 && i + 1 == dims.size() && is_inexact(view_.type.dtype) && extent > 1 &&
                 dims[i] % extent == 0 && dims[i] / extent <= 4 &&
                 of_offset(start, [=](int64_t at) { return at % extent; }) == 0) {
        start = start.integer();
      }
      starts.push_back(start.as(dtype));
    }
    return starts;
  }

  Value addresses() const {
    const DType dtype = capacity_ <= INT32_MAX ? kI32 : kI64;
    const Dims sizes = pick(view_.dims(), order_);
    Value address = offset_.as(dtype);
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      address = address + (iota(dtype, sizes, i) * view_.strides[order_[i]]);
    }
    return address;
  }

  const Arg& base_;
  const Arg& view_;
  const Scalar offset_;
  const int64_t capacity_;
  const DType carrier_;
  const Dims base_order_;
  Dims moving_;  // The dimensions along which the address changes.
  Dims order_;   // The same, slowest first.
};

// Its own inverse.
Value with_signs(Value x, const Call& c) {
  const Dims signs = c[kViewSigns].integers();
  if (signs[0] != 0) x = conj(x);
  return signs[1] != 0 ? -x : x;
}

}  // namespace

Results read_view(const Call& c) {
  if (!c[kViewBase].defined()) return zeros(c[kViewTensor].type);
  return with_signs(View(c, carrier_of(c)).read(), c);
}

Results write_view(const Call& c) {
  const DType dtype = carrier_of(c);
  Result stored = View(c, is_widened_on_cpu(dtype) ? update_dtype_rule(dtype) : dtype)
                      .write(with_signs(c[kViewTensor].value(), c));
  stored.value = same_bits(stored.value, dtype);
  return stored;
}

Results converting_copy(const Call& c) { return broadcast_to(c[1].as(c[0].dtype()), c[0].dims()); }

}  // namespace torch_pjrt::ops
