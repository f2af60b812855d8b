#include "graph/recorder.h"

#include <algorithm>
#include <utility>

#include "graph/cutting/cuts.h"
#include "graph/cutting/forced_cuts.h"
#include "graph/cutting/unused_work.h"

namespace torch_pjrt::graph {
namespace {

// An optimizer applies each op to all parameters in turn, so its ops can be regrouped by parameter
// only once all are pending.
constexpr int kMaxOptimizerOps = 1 << 16;
// Pending work keeps its uploaded inputs alive.
constexpr int64_t kMaxUploadedBytes = int64_t{256} << 20;

}  // namespace

void Recorder::begin_op(Phase phase) {
  if (uploaded_bytes_ > kMaxUploadedBytes) {
    flush();
  } else if (phase == phase_ &&
             pending_ops_ >=
                 (phase.kind == Phase::kOptimizer ? kMaxOptimizerOps : kMaxPendingOps)) {
    start(true);
  } else if (phase == phase_ && pending_ops_ >= next_early_start_) {
    start_early();
  }
  continue_phase(phase);
}

runtime::SizeExchange::Outcome Recorder::awaited_by_op(Phase phase) {
  if (phase == phase_ && pending_ops_ < kMaxPendingOps && uploaded_bytes_ <= kMaxUploadedBytes) {
    return {};
  }
  return launches_.group_sizes().awaited_by(flush_number_, phase_.kind);
}

void Recorder::continue_phase(Phase phase) {
  if (phase != phase_) flush();
  phase_ = phase;
  ++op_number_;
}

const Node& Recorder::append(FragmentPtr fragment, std::vector<ValuePtr> inputs,
                             std::vector<uint64_t> operands, CallSite site) {
  if (nodes_.empty() || nodes_.back().op_number != op_number_) ++pending_ops_;
  for (const hlo::Type& type : fragment->results) inputs.push_back(std::make_shared<Value>(type));
  nodes_.push_back({std::move(fragment), std::move(inputs), std::move(operands), site,
                    runtime::tracer.is_on() ? runtime::Tracer::current_op : 0, op_number_});
  Node& node = nodes_.back();
  if (!node.fragment->checks.empty()) node.thread = caller();
  if (node.fragment->is_sealed()) node.is_discarded = has_sealed_ = true;
  return node;
}

// A backward pass runs on autograd's thread, which no script waits on.
const runtime::Thread& Recorder::caller() const {
  static const runtime::Thread kAny;
  return phase_.kind == Phase::kBackward ? kAny : runtime::this_thread();
}

const Node& Recorder::append_collective(FragmentPtr fragment, std::vector<ValuePtr> inputs,
                                        runtime::GroupCallPtr call) {
  append(std::move(fragment), std::move(inputs), {}, intern_site(call->site));
  nodes_.back().collective = std::move(call);
  return nodes_.back();
}

const runtime::GroupCall* Recorder::first_collective(const runtime::Group* group) const {
  for (const Node& node : nodes_) {
    if (node.collective && (group == nullptr || node.collective->group.get() == group)) {
      return node.collective.get();
    }
  }
  return nullptr;
}

ValuePtr Recorder::adopt(runtime::CellPtr cell, const hlo::Type& type) {
  auto value = std::make_shared<Value>(type);
  value->make_real(std::move(cell), launcher_.memory());
  value->is_upload = true;
  uploaded_bytes_ += value->bytes;
  if (value_listener_ != nullptr) value_listener_->uploaded(*value, type);
  return value;
}

void Recorder::download_later(ValuePtr value, runtime::DownloadPtr download) {
  const bool is_launched = value->cell != nullptr;
  downloads_.emplace_back(std::move(value), std::move(download));
  if (is_launched) start_downloads();
}

void Recorder::start_downloads() {
  for (auto& [value, download] : downloads_) {
    if (!value->cell) continue;
    if (const PaddingPtr padding = value->padding) {
      download->bytes = padding->padded.bytes();
      const auto whole = std::make_shared_for_overwrite<std::byte[]>(download->bytes);
      download->then = [padding, whole, to = std::exchange(download->destination, whole.get())] {
        padding->remove(whole.get(), static_cast<std::byte*>(to));
      };
    }
    launcher_.start_download(std::exchange(value, nullptr)->cell, std::move(download));
  }
  std::erase_if(downloads_, [](const auto& each) { return each.first == nullptr; });
}

std::span<const Node> Recorder::seal(size_t first, const Sealing& sealing) {
  const auto tail = std::span(nodes_).subspan(first);
  std::vector<Node> own(std::move_iterator(tail.begin()), std::move_iterator(tail.end()));
  nodes_.resize(first);
  graph::seal(own, sealing);
  for (Node& node : own) {
    has_sealed_ = has_sealed_ || node.fragment->is_sealed();
    nodes_.push_back(std::move(node));
  }
  return pending().subspan(first);
}

void Recorder::start_sealed() {
  if (!has_sealed_ || first_collective() != nullptr) return;
  count_flush(false);
  drop_or_mark_unused(nodes_);
  size_t end = nodes_.size();
  while (!nodes_[end - 1].fragment->is_sealed()) --end;
  launch_until(cutter_.cut(pending().first(end), phase_.kind, false));
}

// The device then runs a model's first layers while the host records its last ones. A few repeats
// may be part of a longer one, so it waits until the pending ops end in several.
void Recorder::start_early() {
  next_early_start_ = pending_ops_ + kEarlyStartOps;
  if (phase_.kind == Phase::kOptimizer || first_collective() != nullptr) return;
  drop_or_mark_unused(nodes_);
  const std::vector<size_t> ends = cutter_.cut(nodes_, phase_.kind, true);
  if (ends.size() < 3) return;
  const size_t period = ends.back() - ends.end()[-2];
  if (period == ends.end()[-2] - ends.end()[-3] && nodes_.size() - ends.back() < 3 * period) {
    launch_until(ends);
  }
}

void Recorder::start(bool more_follow) {
  if (!nodes_.empty()) count_flush(!more_follow);
  drop_or_mark_unused(nodes_);
  // Collectives must keep their order.
  if (phase_.kind == Phase::kOptimizer && first_collective() == nullptr) group_by_parameter(nodes_);
  launch_until(cutter_.cut(nodes_, phase_.kind, more_follow));
  if (!more_follow && std::exchange(has_launched_, false)) ++flush_number_;
}

void Recorder::launch_until(const std::vector<size_t>& ends) {
  ++start_number_;
  uploaded_bytes_ = 0;
  has_sealed_ = false;
  const LaunchBuilder::Flush flush(launches_);
  for_each_program(nodes_, ends, [&](std::span<Node> program) {
    launches_.launch(program, flush_number_, phase_.kind);
    has_launched_ = true;
    start_downloads();
  });
  if (!ends.empty()) nodes_.erase(nodes_.begin(), nodes_.begin() + std::ptrdiff_t(ends.back()));
  pending_ops_ = 0;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    if (i == 0 || nodes_[i].op_number != nodes_[i - 1].op_number) ++pending_ops_;
  }
  next_early_start_ = pending_ops_ + kEarlyStartOps;
}

}  // namespace torch_pjrt::graph
