#include "ops/core/in_place.h"

#include "ops/core/lowering.h"
#include "ops/core/trace.h"

namespace torch_pjrt::ops {
namespace {

constexpr int64_t kLargeBytes = 1 << 20;
constexpr int64_t kSmallShare = 8;

// What XLA:CPU can update in place: see `is_widened_on_cpu`.
Value as_bits(const Value& x) {
  return is_widened_on_cpu(x.dtype()) ? bitcast(x, unsigned_of_size(byte_size(x.dtype()))) : x;
}

Rule<Value(const Value&, const Value&, const Values&)> slice_rule(dynamic_update_slice);

// XLA:CPU computes an update inside the loop that stores it. It holds back one that reads the same
// array, but does not recognise the array through a reshape. It also fuses the store into each op
// that reads the new array, which then needs a copy of the old one.
std::optional<Value> update_between_barriers(const Value& array, const Value& update,
                                             const Values& starts) {
  const Value bits = dynamic_update_slice(as_bits(array), barrier({as_bits(update)})[0], starts);
  return bitcast(array.type().bytes() < kLargeBytes ? bits : barrier({bits})[0], array.dtype());
}
const Quirk kCpuSlice(slice_rule, PlatformKind::kCpu, update_between_barriers);

Rule<Value(const Value&, const Dims&, const Values&, const Value&)> scatter_rule(
    [](const Value& array, const Dims& dims, const Values& indices, const Value& updates) {
      return scatter(array, dims, indices, updates);
    });

Value update_one_by_one(const Value& array, const Dims& dims, const Values& indices,
                        const Value& updates) {
  Dims shape, sizes = array.dims();
  for (const Value& index : indices) shape = broadcast_dims(shape, index.dims());
  for (const int64_t dim : dims) sizes[dim] = 1;
  const int64_t count = product(shape);
  const Value pieces = reshape(updates, join({count}, sizes));
  const auto step = [&](const Value& trip, const Values& state) {
    const auto own = [&](const Value& all) {
      return squeeze(dynamic_slice_dim(all, 0, trip, 1), 0);
    };
    Values starts(array.rank(), constant(0, kI64));
    Value is_inside = constant(true, kBool);
    for (size_t i = 0; i < dims.size(); ++i) {
      const Value start = convert(own(flatten(broadcast_to(indices[i], shape))), kI64);
      is_inside = is_inside & (start >= 0) & (start < array.size(dims[i]));
      starts[dims[i]] = start;
    }
    const Value piece = select(is_inside, own(pieces), dynamic_slice(state[0], starts, sizes));
    return Values{dynamic_update_slice(state[0], barrier({piece})[0], starts)};
  };
  return for_loop(count, {array}, step)[0];
}

// XLA:CPU's scatter transposes the whole array unless the indexed dimensions lead. A loop of slice
// updates does not.
std::optional<Value> scatter_in_place(const Value& array, const Dims& dims, const Values& indices,
                                      const Value& updates) {
  constexpr int64_t kBytesPerTrip = 1 << 10;  // A pass over these takes about as long as a trip.
  if (!is_small_part(updates.numel(), array)) return std::nullopt;
  const int64_t trips =
      product(pick(updates.dims(), range(updates.rank() - array.rank() + std::ssize(dims))));
  const bool loops =
      dims != range(std::ssize(dims)) && trips * kBytesPerTrip <= array.type().bytes();
  const Value bits = loops ? update_one_by_one(as_bits(array), dims, indices, as_bits(updates))
                           : scatter(as_bits(array), dims, indices, as_bits(updates));
  return bitcast(bits, array.dtype());
}
const Quirk kCpuScatter(scatter_rule, PlatformKind::kCpu, scatter_in_place);

Rule<Value(const Value&, const Value&)> take_rule([](const Value& array, const Value& indices) {
  return take(array, 0, indices);
});

// The array is then never needed as anything but its bits.
const Quirk kCpuTake(take_rule, PlatformKind::kCpu, [](const Value& array, const Value& indices) {
  return bitcast(take(as_bits(array), 0, indices), array.dtype());
});

}  // namespace

bool is_small_part(int64_t elements, const Value& array) {
  return array.type().bytes() >= kLargeBytes && elements * kSmallShare <= array.numel();
}

Value update_slice(const Value& array, const Value& update, const Values& starts) {
  if (is_small_part(update.numel(), array)) note_partial_update(array.type().bytes());
  return slice_rule(array, update, starts);
}

Value update_at(const Value& array, const Dims& dims, const Values& indices, const Value& updates) {
  if (is_small_part(updates.numel(), array)) note_partial_update(array.type().bytes());
  return scatter_rule(array, dims, indices, updates);
}

Value take_slices(const Value& array, const Value& indices) { return take_rule(array, indices); }

}  // namespace torch_pjrt::ops
