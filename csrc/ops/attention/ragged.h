// Attention over sequences of their own lengths, whose queries lie end to end as [tokens, heads,
// features]. A sequence's last query is at the position of its last key. The work follows the
// lengths, which stay on the device.
#pragma once

#include "ops/attention/block_loop.h"

namespace torch_pjrt::ops {

// Each is int32[sequences].
struct Sequences {
  Value query_starts;
  Value query_counts;
  Value key_counts;
};

// From an int32 array of starts, with the last sequence's end, each sequence's count. It raises
// unless they rise from 0 to at most `total`, and then gives counts that end any loop soon.
Value counts_between(const Arg& starts, int64_t total);

// Raises unless each sequence's keys fit the table, in pages that exist.
void check_page_table(const Value& table, const Value& key_counts, int64_t pages,
                      int64_t page_size);

// How a query's scores depend on its distance from each key.
struct Distances {
  static constexpr int64_t kUnlimited = 1 << 30;

  // int32 scalars: how far before and after its own position a query sees.
  Value before;
  Value after;
  Value slopes = {};  // ALiBi's, for each head or for each sequence and head.
  double soft_cap = 0;
};

class RaggedLoop : public BlockLoop {
 public:
  struct Sizes {
    int64_t queries;      // In a block.
    int64_t keys;         // In a block.
    int64_t most_keys;    // In a sequence.
    double visited_keys;  // By a typical query, for the cost model.
    // How many blocks of one query each take a trip together, which lasts as long as the longest.
    int64_t together = 1;
  };

  // Arrays that are laid out as the queries are must have a block's worth of rows after the last.
  RaggedLoop(Inputs inputs, const Sequences& sequences, Distances distances, Sizes sizes);

  static Value extended(const Value& x, int64_t rows);

 protected:
  // In `Block::place`. Like the row and the column, each is [blocks, 1, 1, 1].
  enum Place : uint8_t { kSequence, kRowEnd, kPosition, kFirstKey, kKeyEnd, kPlaces };

  // [blocks, keys, heads, features] of each. What no query sees may be anything.
  virtual Values fetch(const Block& block) const = 0;

  // Between [blocks, rows, heads, features] and the loop's order.
  static Value swapped(const Value& x) { return swap_dims(x, 1, 2); }
  Value is_seen_key(const Block& block) const;

  const Sizes sizes_;

 private:
  Values over_queries(const Values& state, const Step& step) const override;
  Values over_keys(const Block& block, const Values& state, const Step& step) const override;
  Value rows(const Value& x, const Block& block, double fill) const override;
  Value with_rows(const Value& x, const Value& part, const Block& block) const override;
  Values keys_and_values(const Block& block) const override;
  Value changed(const Value& scores, const Block& block, Values& carried) const override;
  Value gradient_of_change(const Value& scores, const Value& grad, const Block& block,
                           Values& carried) const override;
  Values statistics(const Value& largest, const Value& total) const override;
  Value is_real_row(const Block& block) const;

  const Distances distances_;
  Value block_count_;
  Value blocks_;  // A row for each block of queries: its `place`, and then its first row.
  double expected_trips_;
};

// Keys and values lie end to end too, with a block's worth of rows after the last.
class PackedLoop final : public RaggedLoop {
 public:
  PackedLoop(Inputs inputs, const Sequences& sequences, Distances distances, Sizes sizes,
             Value key_starts, Values keys_and_values);

 private:
  Values fetch(const Block& block) const override;
  Value add_to_columns(const Value& sum, const Value& part, const Block& block) const override;
  Value first_key(const Block& block) const;

  const Value key_starts_;
  const Values arrays_;
};

// Keys and values lie in pages, and a table lists each sequence's. There is no backward pass.
class PagedLoop final : public RaggedLoop {
 public:
  // From page numbers, the keys and the values as [pages, slots, heads, features].
  using Read = std::function<Values(const Value& pages)>;

  // The blocks of keys grow to whole pages.
  PagedLoop(Inputs inputs, const Sequences& sequences, Distances distances, Sizes sizes,
            Value table, int64_t page_size, Read read);

 private:
  Values fetch(const Block& block) const override;
  Value add_to_columns(const Value& sum, const Value& part, const Block& block) const override;

  const Value table_;
  const int64_t page_size_;
  const Read read_;
};

}  // namespace torch_pjrt::ops
