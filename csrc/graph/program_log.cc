#include "graph/program_log.h"

#include <algorithm>
#include <iomanip>
#include <utility>

#include "runtime/limits.h"

namespace torch_pjrt::graph {
namespace {

constexpr size_t kMostEntries = 1024;
// The flushes in which one line brought a known program in a new form. Buckets are not counted.
constexpr int kRepeatsToWarn = 16;

constexpr const char* kSizeCure =
    "Pad the inputs to a few fixed sizes, or move the op whose size changes out of the loop";
constexpr const char* kNumberCure = "Keep that argument to a few values, or pass it in a tensor";
constexpr const char* kShapeCure =
    "Make each pass do the same ops on the same number of tensors, and end it with "
    "torch.tpu.synchronize()";

struct Cause {
  std::string reason;
  size_t position = 0;  // Among the fragments.
  const char* cure = nullptr;
};

std::optional<std::string> change(const char* side, const std::string& op,
                                  const std::vector<hlo::Type>& old,
                                  const std::vector<hlo::Type>& now) {
  const auto [a, b] = std::ranges::mismatch(old, now);
  if (a == old.end() || b == now.end()) return std::nullopt;
  return str(side, " of ", op, " changed from ", *a, " to ", *b);
}

Cause difference(const ProgramText& before, const ProgramText& after) {
  const auto id = [](const FragmentPtr& fragment) { return fragment->id; };
  const auto [a, b] = std::ranges::mismatch(before.fragments, after.fragments, {}, id, id);
  if (a == before.fragments.end() && b == after.fragments.end()) {
    return {"the same ops kept other results, or shared their inputs otherwise", 0, kShapeCure};
  }
  const size_t position = std::min<size_t>(b - after.fragments.begin(), after.fragments.size() - 1);
  if (before.fragments.size() != after.fragments.size()) {
    return {str("the number of ops changed from ", before.fragments.size(), " to ",
                after.fragments.size()),
            position, kShapeCure};
  }
  const Fragment &old = **a, &now = **b;
  if (old.inputs.size() != now.inputs.size()) {
    return {str("the number of inputs of ", now.op, " changed from ", old.inputs.size(), " to ",
                now.inputs.size()),
            position, kShapeCure};
  }
  std::optional<std::string> size = change("an input", now.op, old.inputs, now.inputs);
  if (!size) size = change("a result", now.op, old.results, now.results);
  if (size) return {after.is_padded ? *size + ", with padding" : *size, position, kSizeCure};
  return {str("a fixed argument of ", now.op, " changed"), position, kNumberCure};
}

// A run of one op counts once, so that a list that grows keeps its skeleton.
uint64_t skeleton_of(const ProgramText& source) {
  uint64_t hash = 0;
  std::string_view last;
  for (const FragmentPtr& fragment : source.fragments) {
    if (std::exchange(last, fragment->op) != fragment->op)
      hash = hash_combine(hash, hash_bytes(last));
  }
  return hash;
}

uint64_t lines_of(const ProgramText& source) {
  uint64_t hash = 0;
  CallSite last = kUnknownSite;
  for (CallSite site : source.sites) {
    if (std::exchange(last, site) != site) hash = hash_combine(hash, site);
  }
  return hash;
}

}  // namespace

ProgramLog& ProgramLog::instance() {
  static auto& log = *new ProgramLog;
  return log;
}

const ProgramLog::Entry* ProgramLog::closest_to(const Entry& entry) const {
  const Entry* closest = nullptr;
  int best = 0;
  for (const Entry& other : entries_) {
    if (other.skeleton != entry.skeleton) continue;
    const int likeness = other.id == entry.id ? 3 : other.lines == entry.lines ? 2 : 1;
    if (likeness >= best) closest = &other;
    best = std::max(best, likeness);
  }
  return closest;
}

void ProgramLog::add(const std::shared_ptr<ProgramText>& source, uint64_t id) {
  Entry entry{source, kUnknownSite, id, skeleton_of(*source), lines_of(*source)};
  const std::scoped_lock lock(mutex_);
  const Entry* closest = closest_to(entry);
  Cause cause{"these ops ran together for the first time"};
  if (closest != nullptr && closest->id == id) {
    cause = {"it had failed, been dropped from memory, or been compiled for another device"};
  } else if (closest != nullptr) {
    cause = difference(*closest->source, *source);
  }
  for (size_t i = cause.position; i < source->sites.size() && entry.site == kUnknownSite; ++i) {
    entry.site = source->sites[i];
  }
  const std::string name = str("program_", std::hex, std::setw(8), std::setfill('0'), id >> 32);
  source->story = std::make_shared<runtime::Story>(name, cause.reason);

  const std::string line = site_name(entry.site);
  if (news_.size() < kMostEntries) {
    news_.push_back({str("compiling ", name, " (ops: ", source->op_count(), ") from ", line,
                         ", because ", cause.reason),
                     false});
  }
  if (cause.cure != nullptr && !source->is_padded && closest->lines == entry.lines) {
    Repeats& repeats = repeats_[entry.site];
    if (std::exchange(repeats.window, source->window) != source->window &&
        ++repeats.count == kRepeatsToWarn) {
      news_.push_back({str(line, " keeps compiling new programs, the last because ", cause.reason,
                           ". ", cause.cure, ". torch.tpu.programs() lists them."),
                       true});
    }
  }
  has_news_ = true;
  entries_.push_back(std::move(entry));
  if (entries_.size() > std::min(kMostEntries, runtime::most_programs.load())) entries_.pop_front();
}

std::vector<ProgramLog::Entry> ProgramLog::entries() {
  const std::scoped_lock lock(mutex_);
  return {entries_.begin(), entries_.end()};
}

std::vector<ProgramLog::News> ProgramLog::take_news() {
  const std::scoped_lock lock(mutex_);
  has_news_ = false;
  return std::exchange(news_, {});
}

}  // namespace torch_pjrt::graph
