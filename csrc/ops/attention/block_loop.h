// The loop of every kind of attention. It takes a block of queries against a block of keys at a
// time, so its memory is linear in the lengths. A block is [batch, heads, rows, features].
#pragma once

#include "ops/core/lowering.h"

namespace torch_pjrt::ops {

// A subclass says which blocks are visited, how they are fetched and how scores are changed. It
// asks nothing of the running lowering, so a padding rule may make one.
class BlockLoop {
 public:
  struct Dropout {
    Value rate;  // float32.
    Value gain;  // What a kept weight is multiplied by.
    Value seed;
  };
  // The arrays are in the subclass's layout, with features last.
  struct Inputs {
    PlatformKind platform;
    Precision precision;
    Value query;
    Value scale;  // In the dtype that maths is done in.
    std::optional<Dropout> dropout = std::nullopt;
    // For the backward pass. The last two have one feature, and the last may be undefined.
    Value grad = {};
    Value out = {};
    Value log_sum_exp = {};
    Value grad_log_sum_exp = {};
  };

  explicit BlockLoop(Inputs inputs) : in_(std::move(inputs)) {}
  virtual ~BlockLoop() = default;

  // Fills the visited rows of the output and of the `statistics`. Returns those, and then what the
  // hooks have made of `carried`.
  Values forward(const Values& results, const Values& carried = {}) const;
  // The same for the gradients of the queries, keys and values, which start as zeros. The last two
  // are in the dtype that maths is done in.
  Values backward(const Values& gradients, const Values& carried = {}) const;

 protected:
  static constexpr int64_t kRows = 2, kColumns = 3;

  // As int32: the first query, the first key, and whatever else locates a block.
  struct Block {
    Value row;
    Value column = {};
    Values place = {};
  };
  using Step = std::function<Values(const Block&, const Values& state)>;

  virtual Values over_queries(const Values& state, const Step& step) const = 0;
  virtual Values over_keys(const Block& block, const Values& state, const Step& step) const = 0;
  // Whether `over_keys` always takes exactly one step.
  virtual bool has_one_key_block() const { return false; }

  // Of an array that is laid out as the queries are. Rows that are padding hold `fill`.
  virtual Value rows(const Value& x, const Block& block, double fill) const = 0;
  virtual Value with_rows(const Value& x, const Value& part, const Block& block) const = 0;
  virtual Values keys_and_values(const Block& block) const = 0;
  // Adds to the gradient of the keys or of the values.
  virtual Value add_to_columns(const Value& sum, const Value& part, const Block& block) const = 0;

  // A key that a query cannot see gets minus infinity.
  virtual Value changed(const Value& scores, const Block& block, Values& carried) const = 0;
  // From the gradient of the changed scores, that of `scores`.
  virtual Value gradient_of_change(const Value& scores, const Value& grad, const Block& block,
                                   Values& carried) const = 0;
  // What the forward pass gives for each row besides its output.
  virtual Values statistics(const Value& largest, const Value& total) const;

  // Calls `step` with the int32 numbers from `first` to before `end`, `stride` apart.
  static Values count_up(const Value& first, const Value& end, int64_t stride, Trips trips,
                         const Values& state,
                         const std::function<Values(const Value&, const Values&)>& step);

  const Inputs& inputs() const { return in_; }

  // Whether some rows may be padding. The backward pass knows them by an infinite `log_sum_exp`.
  bool pads_rows_ = true;
  // A mask of large finite numbers swallows the logarithm in `log_sum_exp`, so the backward pass
  // must total the weights again.
  bool totals_again_ = false;
  // A weight of zero would turn a value that is not finite into NaN for rows that cannot see it.
  bool hides_values_ = false;

 private:
  Values weighted_sums(const Block& block, int64_t features, const Values& carried) const;
  Values gradients(const Block& block, const Values& state) const;
  Value product(const Value& a, const Value& b, const Dims& left, const Dims& right) const;
  Value with_shared(const Value& x, const Value& shared, int64_t dim) const;
  Value over_rows(const Value& weights, const Value& x, int64_t heads) const;
  Value dropout_factors(const Dims& dims, const Block& block) const;

  Inputs in_;
};

// The blocks of a length.
struct Axis {
  Axis(int64_t length, int64_t block) : length(length), size(std::min(length, block)) {}

  int64_t count() const { return (length + size - 1) / size; }
  // A dimension of size 1 broadcasts, so it is never extended or cut.
  Value extended(const Value& x, int64_t dim, double fill = 0) const {
    if (!x.defined() || x.size(dim) == 1) return x;
    return pad_dim(x, constant(fill, x.dtype()), dim, 0, (count() * size) - length);
  }
  Value trimmed(const Value& x, int64_t dim) const {
    return slice_dim(x, dim, 0, std::min(length, x.size(dim)));
  }
  Value part(const Value& x, int64_t dim, const Value& start) const {
    return x.size(dim) <= size ? x : dynamic_slice_dim(x, dim, start, size);
  }

  int64_t length;
  int64_t size;
};

// For arrays in which every query may see every key.
constexpr int64_t kQueryBlock = 512;
constexpr int64_t kKeyBlock = 1024;

}  // namespace torch_pjrt::ops
