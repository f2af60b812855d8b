// Decides which sequences of fragments are padded. Like cutting, it depends only on the op stream.
#pragma once

#include <deque>
#include <utility>

#include "base/lru_cache.h"
#include "graph/nodes/wiring.h"
#include "graph/padding/padded_fragments.h"

namespace torch_pjrt::graph {

class SizeHistory {
 public:
  // Null if the sequence keeps its exact sizes.
  PaddedFragmentsPtr choose(const Fragments& sequence, const Wiring& wiring, uint64_t flush_number);

  // Each sample is the sealed fragments of one graph, at a size of one bucket. From now on, sizes
  // up to the samples' largest are padded to those, from their first use and however frequent they
  // are.
  void declare(const std::vector<Fragments>& samples);

 private:
  // Counts the iterations in which something was used.
  struct Uses {
    void note(uint64_t now) { count += std::exchange(last, now) != now ? 1 : 0; }
    uint64_t last = 0;
    int64_t count = 0;
  };
  struct Pattern {
    Variation variation;
    uint64_t iteration;
    Uses uses = {};
    std::vector<hlo::Dims> buckets = {};  // The padded sizes that have been used.
  };
  struct Declared {
    Variation variation;
    hlo::Dims sizes;  // For each symbol.
  };
  struct Exact {
    Fragments leaves;
    uint64_t iteration;
    Key values;  // The serials of its parameters and results; sorted.
  };
  struct SkeletonHistory {
    std::deque<Exact> exact;
    std::deque<std::shared_ptr<Pattern>> patterns;
    std::deque<Declared> declared;
  };
  struct Choice {
    PaddedFragmentsPtr padded = nullptr;
    std::shared_ptr<Pattern> pattern = nullptr;  // Null for a size that was declared.
    Uses uses = {};
    int64_t pattern_uses_before = 0;
    bool is_borrowed = false;  // It uses a larger bucket's program.
  };

  void remember_exact(const Fragments& leaves, Key values);
  Key serials_of(std::span<const ValuePtr* const> values);
  Choice first_choice(const Fragments& sequence, const Wiring& wiring);
  Choice padded_choice(const Fragments& sequence, const std::shared_ptr<Pattern>& pattern,
                       bool may_borrow);
  static const Declared* find_declared(const SkeletonHistory& known, const hlo::Dims& numbers);
  void notice_next_iteration(const SkeletonHistory& known, const Key& parameters);
  std::shared_ptr<Pattern> infer_pattern(const SkeletonHistory& known, const Fragments& leaves,
                                         const hlo::Dims& numbers, size_t needed) const;
  bool is_frequent(Choice& choice) const;

  // Sizes that differ within an iteration belong to different layers, and do not count as varying.
  // An iteration ends with a flush, or where a loop that reads nothing is seen to start again.
  uint64_t iteration_ = 0;
  uint64_t flush_number_ = 0;
  uint64_t serials_ = 0;
  LruCacheByHash<SkeletonHistory> skeletons_;
  LruCache<Choice> choices_;
  PaddedCodes padded_codes_;
};

}  // namespace torch_pjrt::graph
