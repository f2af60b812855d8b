#include "graph/programs/journal.h"

#include <chrono>

namespace torch_pjrt::graph {
namespace {

std::atomic<double> paused_seconds;

}  // namespace

Journal::Pause::~Pause() { paused_seconds += std::max(now() - start_, 0.0); }

double Journal::now() {
  const std::chrono::duration<double> time = std::chrono::steady_clock::now().time_since_epoch();
  return time.count() - paused_seconds;
}

void Journal::note_launch(const ProgramText& source, std::span<const Node> nodes, Values inputs,
                          Values outputs, int64_t live_bytes) {
  const Pause pause;
  Key key = source.key();
  const uint64_t id = KeyHash()(key);
  key.insert(key.end(), source.sites.begin(), source.sites.end());
  std::shared_ptr<Use>& use = uses_[std::move(key)];
  if (!use) {
    use = std::make_shared<Use>(source, id);
    use->source.flatten();
  }
  if (!nodes.empty()) last_launched_ = nodes[nodes.size() / 2].op_number;
  Entry& entry = note(Entry::kLaunch, last_launched_, kUnknownSite);
  entry.time = pause.start();
  entry.use = use;
  entry.live_bytes = live_bytes;
  entry.flush_number = source.flush_number;
  if (!follows_values_) return;
  entry.freed = take_freed();
  entry.inputs = numbers_of(inputs);
  entry.outputs = numbers_of(outputs);
}

Journal::Entry& Journal::note(Entry::Kind kind, uint64_t op_number, CallSite site,
                              std::string what) {
  return entries_.emplace_back(Entry{kind, op_number, now(), site, std::move(what)});
}

std::vector<uint64_t> Journal::numbers_of(Values values) {
  std::vector<uint64_t> numbers;
  for (const ValuePtr* value : values) {
    const auto [known, is_new] = live_.try_emplace(value->get(), *value, next_number_);
    if (is_new) ++next_number_;
    numbers.push_back(known->second.second);
  }
  return numbers;
}

std::vector<uint64_t> Journal::take_freed() {
  // With very many live values, looking at each launch would take quadratic time.
  constexpr size_t kValuesPerLaunch = 4096;
  std::vector<uint64_t> freed;
  if (++launches_since_sweep_ * kValuesPerLaunch < live_.size()) return freed;
  launches_since_sweep_ = 0;
  std::erase_if(live_, [&](const auto& known) {
    const auto& [value, number] = known.second;
    const bool is_freed = value.expired();
    if (is_freed) freed.push_back(number);
    return is_freed;
  });
  return freed;
}

}  // namespace torch_pjrt::graph
