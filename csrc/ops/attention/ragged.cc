#include "ops/attention/ragged.h"

#include <cmath>

#include "ops/indexing/selection.h"
#include "ops/reduction/scan.h"

namespace torch_pjrt::ops {
namespace {

int64_t blocks_in(int64_t length, int64_t size) { return (length + size - 1) / size; }

// The rows of x from a block's `first` on, as [blocks, count, heads, features].
Value rows_from(const Value& x, const Value& first, int64_t count) {
  if (first.numel() > 1) return take(x, 0, reshape(first, {-1, 1}));
  return unsqueeze(dynamic_slice_dim(x, 0, reshape(first, {}), count), 0);
}

// The inverse. Of several blocks, one whose row is out of range is left out.
Value with_rows_from(const Value& x, const Value& first, const Value& part) {
  if (first.numel() > 1) return scatter(x, {0}, {reshape(first, {-1, 1})}, part);
  return dynamic_update_dim(x, squeeze(part, 0), 0, reshape(first, {}));
}

Value row_numbers(int64_t count, const Value& first) {
  return iota(kI32, {count, 1, 1}, 0) + first;
}

RaggedLoop::Sizes in_whole_pages(RaggedLoop::Sizes sizes, int64_t page_size) {
  sizes.keys = blocks_in(std::min(sizes.keys, sizes.most_keys), page_size) * page_size;
  return sizes;
}

}  // namespace

Value counts_between(const Arg& starts, int64_t total) {
  check(starts.dtype() == kI32 && starts.rank() == 1 && starts.numel() >= 2, "expected ",
        starts.name,
        " to be an int32 vector with each sequence's start and the last one's end, got ",
        starts.dtype(), " of shape ", starts.dims());
  const int64_t count = starts.numel() - 1;
  const Value all = starts.value(), first = slice_dim(all, 0, 0, count);
  const Value ends = slice_dim(all, 0, 1, count + 1);
  const Value is_ordered = (first <= ends) & (ends <= total);
  const Value is_valid = is_ordered & (eq(first, 0) | (iota(kI32, count) > 0));
  require(
      is_valid, ErrorKind::kRuntime,
      str(starts.name, " must rise from 0 to at most the number of tokens, ", total, ", got {}"),
      select(is_ordered, first, ends));
  return select(reduce_prod(is_valid, {0}), ends - first, 0);
}

void check_page_table(const Value& table, const Value& key_counts, int64_t pages,
                      int64_t page_size) {
  const int64_t room = table.size(1) * page_size;
  require((key_counts >= 0) & (key_counts <= room), ErrorKind::kRuntime,
          str("the page table has room for ", room, " keys of a sequence, got a length of {}"),
          key_counts);
  const Value is_unused = iota(kI32, table.dims(), 1) * page_size >= unsqueeze(key_counts, 1);
  require(is_unused | ((table >= 0) & (table < pages)), ErrorKind::kIndex,
          str("page {} is out of range for a cache of ", pages, " pages"), table);
}

RaggedLoop::RaggedLoop(Inputs inputs, const Sequences& sequences, Distances distances, Sizes sizes)
    : BlockLoop(std::move(inputs)), sizes_(sizes), distances_(std::move(distances)) {
  const int64_t size = sizes.queries, tokens = this->inputs().query.size(0);
  const int64_t count = sequences.query_counts.numel();
  const int64_t most =
      size == 1 ? blocks_in(count, sizes.together) * sizes.together : (tokens / size) + count;
  expected_trips_ =
      static_cast<double>(size == 1 ? most / sizes.together : std::max<int64_t>(tokens / size, 1));
  const Value counts = (sequences.query_counts + (size - 1)) / size;
  const Value starts = cumulative_sum(counts, 0) - counts;
  block_count_ = reduce_sum(counts, {0});

  const Value sequence = segment_ids(starts, most);
  const auto own = [&](const Value& x) { return take(x, 0, sequence); };
  const Value row = own(sequences.query_starts) + ((iota(kI32, most) - own(starts)) * size);
  const Value row_end = own(sequences.query_starts + sequences.query_counts);
  const Value keys = clamp(own(sequences.key_counts), 0, sizes.most_keys);
  const Value position = keys - (row_end - row);
  // The last trip may hold blocks past the last, which see no key and fill no row.
  const Value is_real = iota(kI32, most) < block_count_;
  blocks_ = stack({sequence, row_end, position, maximum(position - distances_.before, 0),
                   select(is_real, minimum(keys, position + size + distances_.after), 0),
                   select(is_real, row, tokens)},
                  1);
}

Value RaggedLoop::extended(const Value& x, int64_t rows) {
  return pad_dim(x, constant(0, x.dtype()), 0, 0, rows);
}

Values RaggedLoop::over_queries(const Values& state, const Step& step) const {
  const int64_t together = sizes_.together;
  const auto visit = [&](const Value& first, const Values& now) {
    const Value own = dynamic_slice_dim(blocks_, 0, first, together);
    const auto column = [&](int n) { return keep_dims(index_dim(own, 1, n), {1, 2, 3}); };
    Block block{column(kPlaces)};
    for (int n = 0; n < kPlaces; ++n) block.place.push_back(column(n));
    return step(block, now);
  };
  return count_up(constant(0, kI32), block_count_, together,
                  {expected_trips_, blocks_.size(0) / together}, state, visit);
}

Values RaggedLoop::over_keys(const Block& block, const Values& state, const Step& step) const {
  const int64_t size = sizes_.keys;
  const Trips trips{std::ceil(sizes_.visited_keys / static_cast<double>(size)),
                    blocks_in(sizes_.most_keys, size)};
  const Value first = block.place[kFirstKey] / size * size, spans = block.place[kKeyEnd] - first;
  const Value longest = spans.numel() == 1 ? reshape(spans, {}) : reduce_max(spans, range(4));
  return count_up(constant(0, kI32), longest, size, trips, state,
                  [&](const Value& offset, const Values& now) {
                    return step({block.row, first + offset, block.place}, now);
                  });
}

Value RaggedLoop::is_real_row(const Block& block) const {
  return row_numbers(sizes_.queries, block.row) < block.place[kRowEnd];
}

Value RaggedLoop::is_seen_key(const Block& block) const {
  const Value column = row_numbers(sizes_.keys, block.column);
  return (column >= block.place[kFirstKey]) & (column < block.place[kKeyEnd]);
}

Value RaggedLoop::rows(const Value& x, const Block& block, double fill) const {
  const Value part = rows_from(x, block.row, sizes_.queries);
  return swapped(sizes_.queries == 1 ? part : select(is_real_row(block), part, fill));
}

Value RaggedLoop::with_rows(const Value& x, const Value& part, const Block& block) const {
  Value made = swapped(part);
  if (sizes_.queries > 1) {
    made = select(is_real_row(block), made, rows_from(x, block.row, sizes_.queries));
  }
  return with_rows_from(x, block.row, made);
}

// What lies outside the sequence is another's, and may be NaN, which a weight of zero would keep.
Values RaggedLoop::keys_and_values(const Block& block) const {
  Values both = fetch(block);
  for (Value& x : both) x = swapped(select(is_seen_key(block), x, 0));
  return both;
}

Value RaggedLoop::changed(const Value& scores, const Block& block, Values& /*carried*/) const {
  const Dims square{sizes_.queries, sizes_.keys};
  const Value column = iota(kI32, square, 1) + block.column;
  const Value distance = iota(kI32, square, 0) + block.place[kPosition] - column;
  Value s = scores;
  if (const double cap = distances_.soft_cap; cap != 0) s = tanh(s * (1 / cap)) * cap;
  if (const Value& all = distances_.slopes; all.defined()) {
    const Value slopes =
        all.rank() == 1 ? unsqueeze(all, 0) : take(all, 0, flatten(block.place[kSequence]));
    s = s - (keep_dims(convert(slopes, s.dtype()), {2, 3}) * convert(abs(distance), s.dtype()));
  }
  const Value is_near = (distance <= distances_.before) & (-distance <= distances_.after);
  return select(is_near & (column < block.place[kKeyEnd]), s, -INFINITY);
}

// The changes other than the soft cap only add to a score.
Value RaggedLoop::gradient_of_change(const Value& scores, const Value& grad, const Block& /*block*/,
                                     Values& /*carried*/) const {
  if (distances_.soft_cap == 0) return grad;
  const Value capped = tanh(scores * (1 / distances_.soft_cap));
  // The score of a row past the sequence's end may be NaN.
  return select(eq(grad, 0), 0, grad * (1 - (capped * capped)));
}

// As in FlashAttention, a row that sees no key has an infinite total.
Values RaggedLoop::statistics(const Value& largest, const Value& total) const {
  return {select(eq(total, 0), INFINITY, largest + log(total))};
}

PackedLoop::PackedLoop(Inputs inputs, const Sequences& sequences, Distances distances, Sizes sizes,
                       Value key_starts, Values keys_and_values)
    : RaggedLoop(std::move(inputs), sequences, std::move(distances), sizes),
      key_starts_(std::move(key_starts)),
      arrays_(std::move(keys_and_values)) {}

Value PackedLoop::first_key(const Block& block) const {
  return take(key_starts_, 0, block.place[kSequence]) + block.column;
}

Values PackedLoop::fetch(const Block& block) const {
  const Value first = first_key(block);
  return {rows_from(arrays_[0], first, sizes_.keys), rows_from(arrays_[1], first, sizes_.keys)};
}

Value PackedLoop::add_to_columns(const Value& sum, const Value& part, const Block& block) const {
  const Value first = first_key(block), more = select(is_seen_key(block), swapped(part), 0);
  return with_rows_from(sum, first, rows_from(sum, first, sizes_.keys) + more);
}

PagedLoop::PagedLoop(Inputs inputs, const Sequences& sequences, Distances distances, Sizes sizes,
                     Value table, int64_t page_size, Read read)
    : RaggedLoop(std::move(inputs), sequences, std::move(distances),
                 in_whole_pages(sizes, page_size)),
      table_(std::move(table)),
      page_size_(page_size),
      read_(std::move(read)) {
  // The pages of a prefix are shared, so what follows it must not reach them.
  hides_values_ = sizes.queries > 1;
}

Values PagedLoop::fetch(const Block& block) const {
  const auto each = [](const Value& x) { return reshape(x, {-1, 1}); };
  const Value places = iota(kI32, sizes_.keys / page_size_) + (each(block.column) / page_size_);
  Values both = read_(flatten(gather(table_, {0, 1}, {each(block.place[kSequence]), places})));
  for (Value& x : both) x = reshape(x, {sizes_.together, sizes_.keys, x.size(2), x.size(3)});
  return both;
}

Value PagedLoop::add_to_columns(const Value& /*sum*/, const Value& /*part*/,
                                const Block& /*block*/) const {
  fail("attention over pages has no gradient");
}

}  // namespace torch_pjrt::ops
