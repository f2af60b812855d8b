// torchvision's ops for boxes: non-maximum suppression and RoIAlign.
#include "ops/indexing/selection.h"
#include "ops/reduction/reduction.h"
#include "ops/reduction/sorting.h"

namespace torch_pjrt::ops {
namespace {

// Whether each box is kept, for boxes in falling order of score. A trip takes the next kept box.
Value survivors(const Value& boxes, const Value& threshold) {
  const int64_t count = boxes.size(0);
  const Value places = iota(kI32, count);
  Values sides;
  for (int64_t i = 0; i < 4; ++i) sides.push_back(index_dim(boxes, 1, i));
  const Value areas = (sides[2] - sides[0]) * (sides[3] - sides[1]);
  const auto step = [&](const Values& state) {
    const auto own = [&](const Value& all) { return dynamic_slice_dim(all, 0, state[0], 1); };
    const auto overlap = [&](const Value& low, const Value& high) {
      return maximum(minimum(high, own(high)) - maximum(low, own(low)), 0);
    };
    const Value shared = overlap(sides[0], sides[2]) * overlap(sides[1], sides[3]);
    const Value is_later = places > state[0];
    const Value kept =
        state[1] & ~(is_later & (shared / (own(areas) + areas - shared) > threshold));
    return Values{reduce_min(select(kept & is_later, places, count), {0}), kept};
  };
  return while_loop({constant(0, kI32), constant(true, kBool, {count})},
                    [&](const Values& state) { return state[0] < count; }, step,
                    {static_cast<double>(count) / 2, count})[1];
}

Results nms(const Call& c) {
  const Arg &boxes = c[0], &scores = c[1];
  expect_float(boxes);
  expect_rank(scores, 1, 1);
  expect_dims(boxes, {scores.size(0), 4});
  if (scores.numel() == 0) return zeros({kI64, {0}});
  const Value order = sort_along(math(scores), 0, true).positions;
  const Value sorted = take(math(boxes), 0, order);
  const Value kept = survivors(sorted, c["iou_threshold"].as(sorted.dtype()));
  const int64_t count = read_back(count_true(kept, {0}));
  return convert(take(order, 0, true_positions(kept, count)), kI64);
}

// Where the regions' bins are sampled along one dimension of the image.
class Axis {
 public:
  Axis(const Call& c, const Value& rois, int64_t first_column, int64_t bins, int64_t size)
      : size_(size) {
    const bool is_aligned = c["aligned"].boolean();
    const Value scale = c["spatial_scale"].as(rois.dtype());
    const auto side = [&](int64_t column) {
      return (slice_dim(rois, 1, column, column + 1) * scale) - (is_aligned ? 0.5 : 0);
    };
    const Value start = side(first_column), extent = side(first_column + 2) - start;
    bin_ = (is_aligned ? extent : maximum(extent, 1)) / bins;
    starts_ = start + (iota(rois.dtype(), bins) * bin_);
    const int64_t ratio = c["sampling_ratio"].integer();
    const Value wanted = ratio > 0 ? full_like(bin_, ratio) : ceil(bin_);
    require(~(wanted > kMaxSamples), ErrorKind::kRuntime,
            str("a bin takes at most ", kMaxSamples, " samples along a side, got {}"),
            convert(wanted, kI64));
    samples = convert(select((wanted > 0) & (wanted <= kMaxSamples), wanted, 0), kI32);
  }

  struct Neighbour {
    Value index;
    Value weight;
  };

  // The pixels on either side of one sample of each bin, as [regions, bins].
  std::array<Neighbour, 2> around(const Value& sample) const {
    const DType dtype = bin_.dtype();
    const Value at = starts_ + ((convert(sample, dtype) + 0.5) * bin_ / convert(samples, dtype));
    const Value is_near = (at >= -1) & (at <= size_), inside = clamp(at, 0, size_ - 1);
    const Value low = convert(select(is_near, inside, 0), kI32), share = inside - floor(inside);
    return {{{low, select(is_near, 1 - share, 0)},
             {minimum(low + 1, size_ - 1), select(is_near, share, 0)}}};
  }

  Value samples;  // In each bin, as [regions, 1].

 private:
  static constexpr int64_t kMaxSamples = 1 << 12;

  int64_t size_;
  Value bin_;
  Value starts_;
};

// Takes the total so far, and the pixels' coordinates and weights for [regions, rows, columns].
using AddCorner = std::function<Value(const Value&, const Values&, const Value&)>;

Value over_corners(const Call& c, const Dims& image, const Value& total, const AddCorner& add) {
  expect_rank(c["rois"], 2, 2);
  expect_dims(c["rois"], {c["rois"].size(0), 5});
  if (c["rois"].numel() == 0 || product(image) == 0) return total;
  const Value rois = c["rois"].as(total.dtype());
  const Value images = checked_index(convert(index_dim(rois, 1, 0), kI32), image[0], false);
  const Axis down(c, rois, 2, c["pooled_height"].integer(), image[2]);
  const Axis across(c, rois, 1, c["pooled_width"].integer(), image[3]);
  const Value counts = down.samples * across.samples, width = maximum(across.samples, 1);
  const auto step = [&](const Values& state) {
    const Value& trip = state[0];
    const Value share = select(trip < counts, 1 / convert(counts, rois.dtype()), 0);
    Value sum = state[1];
    for (const auto& [row, row_weight] : down.around(trip / width)) {
      for (const auto& [column, column_weight] : across.around(trip % width)) {
        sum = add(sum, {keep_dims(images, {1, 2}), unsqueeze(row, 2), unsqueeze(column, 1)},
                  unsqueeze(unsqueeze(row_weight * share, 2) * unsqueeze(column_weight, 1), 3));
      }
    }
    return Values{trip + 1, sum};
  };
  const int64_t ratio = c["sampling_ratio"].integer();
  const Trips trips =
      ratio > 0 ? Trips{static_cast<double>(ratio * ratio), ratio * ratio} : Trips{.expected = 4};
  const Value most = reduce_max(counts, {0, 1});
  return while_loop(
      {constant(0, kI32), total}, [&](const Values& state) { return state[0] < most; }, step,
      trips)[1];
}

Dims pooled_dims(const Call& c, int64_t channels) {
  const Dims bins{c["pooled_height"].integer(), c["pooled_width"].integer()};
  check(bins[0] > 0 && bins[1] > 0, "the output's sizes must be positive, got ", bins);
  return {c["rois"].size(0), bins[0], bins[1], channels};
}

Results roi_align(const Call& c) {
  const Arg& input = c[0];
  expect_float(input);
  expect_rank(input, 4, 4);
  const Value pixels = move_dim(math(input), 1, 3);
  const auto add = [&](const Value& sum, const Values& at, const Value& weights) {
    return sum + select(weights > 0, gather(pixels, {0, 1, 2}, at) * weights, 0);
  };
  const Value none = zeros({pixels.dtype(), pooled_dims(c, input.size(1))});
  return convert(move_dim(over_corners(c, input.dims(), none, add), 3, 1), input.dtype());
}

Results roi_align_backward(const Call& c) {
  const Dims image{c["batch_size"].integer(), c["channels"].integer(), c["height"].integer(),
                   c["width"].integer()};
  expect_dims(c[0], pick(pooled_dims(c, image[1]), {0, 3, 1, 2}));
  const Value grad = move_dim(math(c[0]), 1, 3);
  const auto add = [&](const Value& sum, const Values& at, const Value& weights) {
    return scatter(sum, {0, 1, 2}, at, select(weights > 0, grad * weights, 0), std::plus());
  };
  const Value none = zeros({grad.dtype(), pick(image, {0, 2, 3, 1})});
  return convert(move_dim(over_corners(c, image, none, add), 3, 1), c[0].dtype());
}

const Table kOps{
    {"torchvision::nms", nms},
    {"torchvision::roi_align", roi_align},
    {"torchvision::_roi_align_backward", roi_align_backward},
};

}  // namespace
}  // namespace torch_pjrt::ops
