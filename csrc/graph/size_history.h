// Decides which runs of fragments are padded. Like cutting, it depends only on the op stream.
#pragma once

#include <deque>
#include <unordered_map>
#include <utility>

#include "base/key.h"
#include "graph/padded_run.h"

namespace torch_pjrt::graph {

class SizeHistory {
 public:
  // Null if the run keeps its exact sizes. `window` counts flushes: sizes that differ within one
  // belong to different layers, and are not varying.
  PaddedRunPtr choose(const Run& run, uint64_t window, bool has_padded_inputs);

 private:
  // Counts the windows in which something was used.
  struct Uses {
    void note(uint64_t now) { count += std::exchange(last, now) != now ? 1 : 0; }

    uint64_t last = 0;
    int64_t count = 0;
  };
  struct Family {
    Variation variation;
    uint64_t window;
    Uses uses = {};
  };
  struct Exact {
    Run run;
    uint64_t window;
  };
  struct Skeleton {
    std::deque<Exact> exact;
    std::deque<std::shared_ptr<Family>> families;
  };
  struct Choice {
    PaddedRunPtr padded = nullptr;
    std::shared_ptr<Family> family = nullptr;
    Uses uses = {};
    int64_t family_uses_before = 0;
  };

  Choice first_choice(const Run& run, uint64_t window, bool has_padded_inputs);
  static std::shared_ptr<Family> found_family(const Skeleton& known, const Run& run,
                                              const hlo::Dims& numbers, uint64_t window,
                                              size_t needed);
  static bool has_settled(Choice& choice, uint64_t window);

  std::unordered_map<uint64_t, Skeleton> skeletons_;
  std::unordered_map<Key, Choice, KeyHash> choices_;
  size_t remembered_ops_ = 0;
};

}  // namespace torch_pjrt::graph
