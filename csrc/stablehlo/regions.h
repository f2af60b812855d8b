// Ops that carry a body: reductions, sorting, indexing and control flow. Only the bodies of
// `while_loop`, `for_loop` and `if_else` may use values from outside.
#pragma once

#include <optional>

#include "stablehlo/function.h"

namespace torch_pjrt::hlo {

using Combine = std::function<Value(const Value&, const Value&)>;
using CombineMany = std::function<Values(const Values&, const Values&)>;

// The reduced dimensions are dropped. `dims` are not negative, and an empty list reduces nothing.
Values reduce(const Values& xs, const Values& inits, const Dims& dims, const CombineMany& combine);
Value reduce(const Value& x, const Value& init, const Dims& dims, const Combine& combine);
Value reduce_sum(const Value& x, const Dims& dims);   // "Any" on bool.
Value reduce_prod(const Value& x, const Dims& dims);  // "All" on bool.
Value reduce_max(const Value& x, const Dims& dims);
Value reduce_min(const Value& x, const Dims& dims);
// Puts reduced dimensions back, with size 1.
Value keep_dims(const Value& reduced, const Dims& dims);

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
  std::string padding_attribute() const;
  std::string attributes() const;  // Those of `reduce_window`.
  std::vector<Dims> lists() const;
};

Values reduce_window(const Values& xs, const Values& inits, const Window& window,
                     const CombineMany& combine);
Value reduce_window(const Value& x, const Value& init, const Window& window,
                    const Combine& combine);

// Stable. `less` gets one element of each of `xs` for the left, and one for the right.
Values sort(const Values& xs, int64_t dim,
            const std::function<Value(const Values&, const Values&)>& less);

// indices[i] indexes dimension dims[i]. They broadcast to one shape, and the result has that
// shape followed by the other dimensions of x. An index out of range is clamped.
Value gather(const Value& x, const Dims& dims, const Values& indices);
// The inverse: `updates` broadcasts to the shape that `gather` would give. An index out of range
// is skipped. `combine` gets the old element and the update; without it the update wins.
Value scatter(const Value& x, const Dims& dims, const Values& indices, const Value& updates,
              const Combine& combine = nullptr);
// NumPy's take: the dimensions of `index` replace `dim`.
Value take(const Value& x, int64_t dim, const Value& index);
// torch.gather and torch.scatter. `index` has the rank of x.
Value take_along(const Value& x, int64_t dim, const Value& index);
Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                const Combine& combine = nullptr);

using Condition = std::function<Value(const Values&)>;
// `most` bounds its passes, for a compiler that needs to know their number.
Values while_loop(const Values& init, const Condition& condition, const Body& body,
                  std::optional<int64_t> most = std::nullopt);
// The body gets an int32 counter, from 0 to count - 1.
Values for_loop(int64_t count, const Values& init,
                const std::function<Values(const Value&, const Values&)>& body);
Values if_else(const Value& condition, const std::function<Values()>& if_true,
               const std::function<Values()>& if_false);
// The compiler moves and merges nothing across it.
Values barrier(const Values& xs);

}  // namespace torch_pjrt::hlo
