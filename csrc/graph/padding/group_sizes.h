// Pads a program with collectives to the largest bucket that any rank has needed, so that ranks
// with batches of different lengths share it. All that it knows comes from exchanges in which every
// rank took part, so all choose alike.
#pragma once

#include "graph/padding/padded_fragments.h"
#include "runtime/launch/agreement.h"

namespace torch_pjrt::graph {

class GroupSizes {
 public:
  struct Choice {
    PaddedFragmentsPtr padded;  // Null unless the ranks' sizes have differed.
    std::shared_ptr<runtime::SizeExchange> exchange;
  };

  // It waits until the ranks have agreed on this program's launches of earlier flushes. The choice
  // would otherwise depend on time.
  Choice choose(const Fragments& sequence, uint64_t flush_number, runtime::Phase::Kind phase);
  // Once this is ready, the programs of that phase mostly need no such wait. It may be invalid.
  runtime::SizeExchange::Outcome awaited_by(uint64_t flush_number, runtime::Phase::Kind phase) {
    const auto& [flush, outcome] = last_in_phase_[phase];
    return flush < flush_number ? outcome : runtime::SizeExchange::Outcome();
  }

 private:
  // Of the programs that have one skeleton and the same collectives.
  struct Known {
    void learn(const Fragments& leaves, const runtime::SizeExchange::Range& range);

    std::vector<runtime::SizeExchange::Outcome> outcomes;
    uint64_t flush_number = 0;
    std::vector<hlo::Dims> samples;
    std::optional<Variation> variation;
    hlo::Dims largest;
    // These two are this rank's own, since the last review.
    hlo::Dims recent_largest;
    int flushes = 0;
  };

  PaddedFragmentsPtr pad(const Fragments& sequence, const Known& known, const hlo::Dims& numbers);

  LruCacheByHash<Known> known_;
  std::map<runtime::Phase::Kind, std::pair<uint64_t, runtime::SizeExchange::Outcome>>
      last_in_phase_;
  LruCache<PaddedFragmentsPtr> padded_;
  PaddedCodes padded_codes_;
};

}  // namespace torch_pjrt::graph
