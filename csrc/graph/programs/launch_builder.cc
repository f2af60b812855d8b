#include "graph/programs/launch_builder.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "graph/nodes/history.h"
#include "graph/programs/launch_span.h"
#include "graph/programs/splitting.h"
#include "runtime/counters.h"
#include "stablehlo/passes/padded_step.h"

namespace torch_pjrt::graph {
namespace {

runtime::PendingCheck pending_check(const Node& node, size_t index) {
  auto error = [fragment = node.fragment, index, site = node.site](int64_t bad_value) {
    const Check& check = fragment->checks[index];
    std::string message = check.message;
    if (const size_t hole = message.find("{}"); hole != std::string::npos) {
      message.replace(hole, 2, std::to_string(bad_value));
    }
    return Error(check.kind,
                 str(check.op.empty() ? fragment->op : check.op, ": ", message, " (called at ",
                     site_name(check.site == kUnknownSite ? site : check.site), ")"));
  };
  return {std::move(error), node.thread};
}

uint64_t padded_hash(const Value& value) { return value.padding ? value.padding->hash : 0; }

}  // namespace

void LaunchBuilder::launch(std::span<Node> nodes, uint64_t flush_number,
                           runtime::Phase::Kind phase) {
  const Wiring wiring(nodes);
  if (listeners_.values != nullptr) listeners_.values->launching(nodes, wiring.kept);
  runtime::Launch launch;
  launch.phase = phase;
  for (const Node& node : nodes) {
    for (size_t i = 0; i < node.fragment->checks.size(); ++i) {
      launch.checks.push_back(pending_check(node, i));
    }
    if (node.collective) launch.collectives.push_back(node.collective);
  }
  if (!wiring.kept.empty() || !launch.checks.empty() || !launch.collectives.empty())
    start(nodes, wiring, flush_number, std::move(launch));
  for (Node& node : nodes) node = {};
}

void LaunchBuilder::start(std::span<const Node> nodes, const Wiring& wiring, uint64_t flush_number,
                          runtime::Launch launch) {
  ProgramText source;
  source.inputs = wiring.inputs;
  if (listeners_.journal == nullptr && !wants_lines()) last_site_ = kUnknownSite;
  source.sites = sites_of(nodes, last_site_);
  source.flush_number = flush_number;
  source.fragments.reserve(nodes.size());
  for (const Node& node : nodes) source.fragments.push_back(node.fragment);
  GroupSizes::Choice shared;
  if (pads_ && !source.devices().empty())
    shared = group_sizes_.choose(source.fragments, flush_number, launch.phase);
  launch.sizes = std::move(shared.exchange);
  const PaddedFragmentsPtr padded = shared.padded || !pads_
                                        ? shared.padded
                                        : history_.choose(source.fragments, wiring, flush_number);
  if (padded) {
    source.is_padded = true;
    source.fragments = padded->fragments;
    source.shared_operands = padded->dtypes;
    source.shared_uses = padded->uses;
    for (size_t i = 0; i < padded->bits.size(); ++i) {
      pack_operand(padded->dtypes[i], padded->bits[i], launch.words, launch.doubles);
    }
  }

  launch.inputs.reserve(wiring.parameters.size() + 2);
  auto input = wiring.inputs.begin();
  for (size_t n = 0; n < nodes.size(); ++n) {
    const Fragment& fragment = *nodes[n].fragment;
    for (size_t i = 0; i < fragment.operands.size(); ++i) {
      pack_operand(fragment.operands[i], nodes[n].operands[i], launch.words, launch.doubles);
    }
    for (size_t i = 0; i < fragment.inputs.size(); ++i, ++input) {
      if (~*input != std::ssize(launch.inputs)) continue;  // Not the first use of a parameter.
      Value& value = *nodes[n].values[i];
      const hlo::Type& wanted = source.fragments[n]->inputs[i];
      launch.inputs.push_back(
          padded || value.padding ? input_buffer(value, fragment.inputs[i], wanted) : value.cell);
      if (!value.padding || value.padding->padded == wanted) continue;
      if (shared.padded) {  // Its padding is this rank's own, and must not show in the program.
        launch.inputs.back() = change_padding(value.cell, value.padding->padded, wanted);
      } else {
        source.inputs_with_other_padding[*input] = value.padding->padded;
      }
    }
  }

  runtime::MemoryMeter& memory = launcher_.memory();
  launch.outputs.reserve(wiring.kept.size());
  for (size_t i = 0; i < wiring.kept.size(); ++i) {
    Value &result = **wiring.kept[i], *donor = wiring.donors[i];
    if (padded) result.padding = padded->results[result.index];
    if (donor != nullptr) donor->uncount();
    // A buffer is reused only if it is the value's own, and has the result's size.
    const bool fits = donor != nullptr && launch.inputs[~donor->index] == donor->cell &&
                      padded_hash(*donor) == padded_hash(result);
    if (!fits) launch.new_bytes += result.bytes;
    source.outputs.push_back(result.index);
    source.donors.push_back(fits ? donor->index : 0);
    launch.outputs.push_back(std::make_shared<runtime::Cell>());
    result.make_real(launch.outputs.back(), memory);
    History::note_launch(*wiring.kept[i], fits ? donor : nullptr);
  }
  launch.live_bytes = memory.stats().bytes.current;
  note_forced_copies(nodes, source);
  if (listeners_.journal != nullptr) {
    listeners_.journal->note_launch(source, nodes, wiring.parameters, wiring.kept,
                                    launch.live_bytes);
  }
  if (runtime::tracer.is_on()) launch.span = span_of(nodes, source.sites);
  set_program(launch, std::move(source), cache_, false);
  submit(std::move(launch));
}

// Any other launch might fail on this rank alone, so it ends a series.
void LaunchBuilder::submit(runtime::Launch launch) {
  const bool joins = !launch.collectives.empty() && launch.program.valid() &&
                     !(launch.sizes && launch.sizes->own.is_review);
  if (!joins || (series_ && !series_->admits(launch))) end_series();
  if (joins) {
    if (!series_) series_ = std::make_shared<runtime::LaunchSeries>();
    series_->add(launch);
    launch.series = series_;
  }
  if (!launch.checks.empty()) end_series();
  launcher_.launch(std::move(launch));
}

void LaunchBuilder::end_series() {
  if (series_) std::exchange(series_, nullptr)->close();
}

// A small write copies its whole storage if something else still holds the old values.
void LaunchBuilder::note_forced_copies(std::span<const Node> nodes, const ProgramText& source) {
  for (size_t n = 0; n < nodes.size(); ++n) {
    const Node& node = nodes[n];
    for (const PartialUpdate& update : node.fragment->updates) {
      const ValuePtr& old = node.inputs()[update.input];
      const bool overwrites =
          old->storage_id != 0 && old->storage_id == node.outputs()[update.result]->storage_id;
      if (!overwrites || old->index >= 0 || old.use_count() <= old->uses) continue;
      ++runtime::counters.forced_copies;
      if (listeners_.journal == nullptr) continue;
      const CallSite site = update.site == kUnknownSite ? source.sites[n] : update.site;
      listeners_.journal->note(Journal::Entry::kCopy, node.op_number, site).bytes = old->bytes;
    }
  }
}

// Only removing padding changes the value, so a weight that was padded by mistake does not stay
// padded.
runtime::CellPtr LaunchBuilder::input_buffer(Value& value, const hlo::Type& logical,
                                             const hlo::Type& wanted) {
  // A batch of a new length must compile nothing, and nor should a small value that passes between
  // an exact program and a padded one. So the host changes their padding.
  const bool is_small = value.bytes <= kLaunchBytes;
  if ((wanted == logical) == (value.padding != nullptr)) end_series();
  if (wanted == logical && value.padding) {
    const PaddingPtr padding = std::exchange(value.padding, nullptr);
    value.cell = is_small ? launcher_.repack_on_host(value.cell, padding->padded, logical,
                                                     std::bind_front(&Padding::remove, padding))
                          : change_padding(value.cell, padding->padded, logical);
  }
  if (wanted == logical || value.padding) return value.cell;
  if (!value.is_upload && !is_small) return change_padding(value.cell, logical, wanted);
  return launcher_.repack_on_host(
      value.cell, logical, wanted,
      std::bind_front(&Padding::add, Padding::between(logical, wanted)));
}

runtime::CellPtr LaunchBuilder::change_padding(runtime::CellPtr cell, const hlo::Type& from,
                                               const hlo::Type& to) {
  ProgramText source;
  source.fragments = {
      simple_fragment("padding", {from}, [&](const hlo::Value& x) { return fit(x, to.dims); })};
  source.inputs = {~0};
  source.sites = {kUnknownSite};
  source.outputs = source.donors = {0};

  runtime::Launch launch;
  launch.inputs = {std::move(cell)};
  runtime::CellPtr result = launch.outputs.emplace_back(std::make_shared<runtime::Cell>());
  launch.live_bytes = launcher_.memory().stats().bytes.current + to.bytes();
  if (listeners_.journal != nullptr) {
    listeners_.journal->note_launch(source, {}, {}, {}, launch.live_bytes);
  }
  set_program(launch, std::move(source), cache_, false);
  submit(std::move(launch));
  return result;
}

}  // namespace torch_pjrt::graph
