// Which numbers of a sequence of fragments vary from one use to the next, and what to pad them to.
#pragma once

#include <span>

#include "graph/nodes/fragment.h"

namespace torch_pjrt::graph {

// Sequences with one skeleton differ only in their numbers, which correspond by position.
uint64_t skeleton_of(const Fragments& sequence);
hlo::Dims numbers_of(const Fragments& sequence);
int64_t count_differences(const hlo::Dims& a, const hlo::Dims& b);

// The largest size of the bucket that holds this one.
int64_t bucket_of(int64_t size);

enum class Buckets : uint8_t {
  kWide,   // Few, for arrays so small that their size costs nothing.
  kAhead,  // A size that grows is given room for many steps.
  kTight,
  kShared,  // A rank pads to any size that another needs, since it would wait for that one anyway.
};

// It is only a guess about later sequences: any variation that fits a sequence gives right results.
class Variation {
 public:
  // Numbers that were equal in each sample.
  struct Symbol {
    hlo::Role role;
    size_t position;  // The first of them.
    // The smallest size that it was proportional to. Padding both in proportion makes a merged
    // dimension, such as batch * length, change bucket when the length does.
    size_t base;
    bool grows = false;  // It went up by one from each sample to the next.
  };

  // The samples are the numbers of sequences like `sequence`, oldest first.
  Variation(const Fragments& sequence, const std::vector<hlo::Dims>& samples);

  bool fits(const hlo::Dims& numbers) const;
  // A size for each symbol.
  hlo::Dims padded_sizes(const hlo::Dims& numbers, Buckets buckets) const;

  const hlo::Dims& sample() const { return sample_; }
  const std::vector<Symbol>& symbols() const { return symbols_; }
  // -1 for a number that does not vary.
  int symbol_at(size_t position) const { return symbol_at_[position]; }

 private:
  void find_siblings(const Fragments& sequence);

  hlo::Dims sample_;
  std::vector<int> symbol_at_;
  std::vector<Symbol> symbols_;
  // The bases of the pieces of a ragged concatenation. They share a bucket, or else each
  // combination of theirs would be a program.
  std::vector<std::vector<size_t>> siblings_;
};

}  // namespace torch_pjrt::graph
