#include "stablehlo/passes/padded_movement.h"

#include <algorithm>
#include <span>

#include "stablehlo/builders/elementwise.h"
#include "stablehlo/builders/indexing.h"
#include "stablehlo/builders/shape.h"

namespace torch_pjrt::hlo {
namespace {

using Group = std::span<const Extent>;

// The position along `from`, flattened with its padding, of each element of `to`.
Value addresses(Group from, Group to) {
  const Dims dims = padded_dims({to.begin(), to.end()});
  Value rank = iota(kI32, dims, 0);
  for (int64_t i = 1; i < std::ssize(to); ++i) rank = (rank * to[i].value()) + iota(kI32, dims, i);
  Value address = full_like(rank, 0);
  int64_t stride = 1;
  for (size_t i = from.size() - 1; i > 0; stride *= from[i--].padded) {
    address = address + ((rank % from[i].value()) * stride);
    rank = rank / from[i].value();
  }
  return address + (rank * stride);
}

// Reshapes the dimensions `from`, which start at `at`, into `to`. They hold the same elements.
Value regroup(const Value& x, int64_t at, Group from, Group to) {
  const Dims before = pick(x.dims(), range(at));
  const Dims after = pick(x.dims(), range(at + std::ssize(from), x.rank()));
  const Dims dims = padded_dims({to.begin(), to.end()});
  const Value flat = reshape(x, join(join(before, {-1}), after));
  const auto has_gaps = [](Group group) {
    return std::ranges::any_of(group.subspan(1), &Extent::varies);
  };
  if (has_gaps(from) || has_gaps(to)) return take(flat, at, addresses(from, to));
  return reshape(fit_dim(flat, at, product(dims)), join(join(before, dims), after));
}

Extents without_ones(Extents sizes) {
  std::erase_if(sizes, [](const Extent& size) { return size.logical == 1; });
  return sizes;
}

Dims with_ones_unpadded(const Extents& sizes) {
  Dims dims;
  for (const Extent& size : sizes) dims.push_back(size.logical == 1 ? 1 : size.padded);
  return dims;
}

// A box of logical `sizes` in x, at starts that are clamped as StableHLO clamps them. Its padding
// may run past the end of x, and extending x would copy it. So a window of the padded sizes is
// moved back until it fits, and the box lies at `shifts` within that.
struct Box {
  Box(const Padded& x, const Extents& sizes, std::span<const Padded> given)
      : sizes(sizes), dims(padded_dims(sizes)) {
    Dims whole = x.value.dims();
    for (size_t i = 0; i < sizes.size(); ++i) {
      const Value& wanted = given[i].value;
      whole[i] = std::max(whole[i], dims[i]);
      Value start = full_like(wanted, 0);
      if (x.sizes[i].logical != sizes[i].logical) {
        start = clamp(wanted, 0, convert(x.sizes[i].value() - sizes[i].value(), wanted.dtype()));
        if (sizes[i].varies()) shifted.push_back(static_cast<int64_t>(i));
      }
      starts.push_back(minimum(start, whole[i] - dims[i]));
      shifts.push_back(convert(start - starts.back(), kI32));
    }
    room = fit(x.value, whole);
  }

  Value window() const { return dynamic_slice(room, starts, dims); }

  Value read() const {
    Value part = window();
    for (const int64_t dim : shifted) {
      part = dynamic_slice_dim(fit_dim(part, dim, 2 * dims[dim]), dim, shifts[dim], dims[dim]);
    }
    return part;
  }

  Value write(Value update) const {
    if (shifted.empty()) return dynamic_update_slice(room, update, starts);
    Value is_inside = constant(true, kBool, dims);
    for (const int64_t dim : shifted) {
      const Value extended = pad_dim(update, constant(0, update.dtype()), dim, dims[dim], 0);
      update = dynamic_slice_dim(extended, dim, dims[dim] - shifts[dim], dims[dim]);
      const Value position = iota(kI32, dims, dim) - shifts[dim];
      is_inside = is_inside & (position >= 0) & (position < sizes[dim].operand);
    }
    return dynamic_update_slice(room, select(is_inside, update, window()), starts);
  }

  const Extents& sizes;
  const Dims dims;
  Value room;  // x, at least as large as the window.
  Values starts;
  Values shifts;
  Dims shifted;
};

}  // namespace

Values padded_reshape(PaddedStep& s) {
  const Extents from = without_ones(s.in[0].sizes), to = without_ones(s.out);
  Value x = reshape(fit(s.in[0].value, with_ones_unpadded(s.in[0].sizes)), padded_dims(from));
  for (size_t i = 0, j = 0; i < from.size();) {
    const size_t first_from = i, first_to = j;
    for (int64_t a = from[i++].logical, b = to[j++].logical; a != b;) {
      (a < b ? a : b) *= a < b ? from[i++].logical : to[j++].logical;
    }
    x = regroup(x, static_cast<int64_t>(first_to), Group(from).subspan(first_from, i - first_from),
                Group(to).subspan(first_to, j - first_to));
  }
  return {reshape(x, with_ones_unpadded(s.out))};
}

Values padded_broadcast(PaddedStep& s) {
  const Padded& x = s.in[0];
  Dims dims = pick(padded_dims(s.out), s.step.get<attr::Broadcast>().positions);
  for (size_t i = 0; i < dims.size(); ++i) {
    if (x.sizes[i].logical == 1) dims[i] = 1;
  }
  return s.emit_on({fit(x.value, dims)}, padded_dims(s.out));
}

Values padded_reverse(PaddedStep& s) {
  Value x = s.in[0].value;
  for (int64_t dim : s.step.get<attr::Reverse>().dims) {
    const Extent& size = s.in[0].sizes[dim];
    x = size.varies() ? take(x, dim, size.operand - 1 - iota(kI32, size.padded))
                      : reverse(x, {dim});
  }
  return {x};
}

Values padded_slice(PaddedStep& s) {
  Value x = s.in[0].value;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    const Extent& start = s.numbers[dim];
    const int64_t step = s.step.get<attr::Slice>().step[dim];
    const int64_t span = ((s.out[dim].padded - 1) * step) + 1;
    if (start.varies()) {
      if (s.out[dim].varies()) x = fit_dim(x, dim, x.size(dim) + span);
      x = slice_dim(dynamic_slice_dim(x, dim, start.operand, span), dim, 0, span, step);
    } else {
      const int64_t end = start.logical + span;
      x = slice_dim(fit_dim(x, dim, std::max(end, x.size(dim))), dim, start.logical, end, step);
    }
  }
  return {x};
}

Values padded_dynamic_slice(PaddedStep& s) {
  return {Box(s.in[0], s.out, std::span(s.in).subspan(1)).read()};
}

Values padded_dynamic_update(PaddedStep& s) {
  return {Box(s.in[0], s.in[1].sizes, std::span(s.in).subspan(2)).write(s.in[1].value)};
}

// Each piece overwrites the padding of those before it.
Values padded_concatenate(PaddedStep& s) {
  const int64_t dim = s.step.get<attr::Concatenate>().dim;
  const auto varies = [&](const Padded& piece) { return piece.sizes[dim].varies(); };
  Dims dims = padded_dims(s.out);
  Values pieces;
  for (const Padded& piece : s.in) {
    dims[dim] = piece.value.size(dim);
    pieces.push_back(fit(piece.value, dims));
  }
  const auto first = std::ranges::find_if(s.in, varies) - s.in.begin();
  if (first + 1 >= std::ssize(pieces)) return {concatenate(pieces, dim)};

  int64_t spare = 0;
  Value end = constant(0, kI32);
  for (ptrdiff_t i = 0; i < std::ssize(pieces); ++i) {
    if (i <= first) end = end + s.in[i].sizes[dim].value();
    if (i > first && varies(s.in[i])) spare = std::max(spare, pieces[i].size(dim));
  }
  Value all = concatenate({pieces.begin(), pieces.begin() + first + 1}, dim);
  all = fit_dim(all, dim, s.out[dim].padded + spare);
  for (ptrdiff_t i = first + 1; i < std::ssize(pieces); ++i) {
    all = dynamic_update_dim(all, pieces[i], dim, end);
    end = end + s.in[i].sizes[dim].value();
  }
  return {all};
}

Values padded_pad(PaddedStep& s) {
  const Value& fill = s.in[1].value;
  Value x = s.in[0].masked(range(s.in[0].value.rank()), fill);
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    const Extent& low = s.numbers[dim];
    const int64_t size = s.out[dim].padded;
    x = pad_dim(x, fill, dim, 0, 0, s.step.get<attr::Pad>().interior[dim]);
    if (!low.varies()) {
      x = pad_dim(x, fill, dim, low.logical, size - low.logical - x.size(dim));
    } else {
      // With `size` of fill on each side, a start that is clamped still reads the right thing.
      x = dynamic_slice_dim(pad_dim(x, fill, dim, size, size), dim, size - low.operand, size);
    }
  }
  return {x};
}

}  // namespace torch_pjrt::hlo
