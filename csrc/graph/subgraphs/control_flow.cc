#include "graph/subgraphs/control_flow.h"

#include <algorithm>
#include <span>

#include "stablehlo/builders/control_flow.h"
#include "stablehlo/builders/elementwise.h"
#include "stablehlo/builders/shape.h"
#include "stablehlo/passes/neuron.h"
#include "stablehlo/passes/rewriter.h"

namespace torch_pjrt::graph {
namespace {

using hlo::Type;
using hlo::Values;

constexpr std::array kNames{"higher_order::cond", "higher_order::while_loop", "higher_order::scan"};

Values part_of(const Values& values, size_t begin, size_t count) {
  const auto part = std::span(values).subspan(begin, count);
  return {part.begin(), part.end()};
}

Type stacked(const Type& row, int64_t length) { return {row.dtype, hlo::join({length}, row.dims)}; }

// Each trip of a loop draws other numbers. The two factors keep the trips of nested loops apart.
hlo::Value offset_on_trip(const hlo::Value& offset, const hlo::Value& trip) {
  constexpr uint64_t kFirst = 0x9e3779b97f4a7c15, kSecond = 0x2545f4914f6cdd1d;
  return ((offset * kFirst) + convert(trip, hlo::kU64) + 1) * kSecond;
}

// Builds the tape for one kind of platform. The flags of all the bodies' checks travel together.
class Builder {
 public:
  Builder(const ControlFlow& flow, const Fragment& fragment, runtime::PlatformKind kind)
      : flow_(flow), kind_(kind) {
    for (const Type& type : fragment.inputs) parameters_.push_back(function_.parameter(type));
    for (const hlo::DType dtype : fragment.operands) {
      parameters_.push_back(function_.parameter({dtype, {}}));
    }
    size_t captured = fragment.inputs.size(), operand = captured, check = 0;
    for (const Body& body : flow.bodies) captured -= body.captured.size();
    own_ = part_of(parameters_, 0, captured);
    for (const Body& body : flow.bodies) {
      starts_.push_back({captured, operand, check});
      captured += body.captured.size();
      for (const FragmentPtr& part : body.subgraph.fragments) {
        operand += part->operands.size();
        check += part->checks.size();
      }
    }
    passed_.assign(check, hlo::zeros({hlo::kI64, {2}}));
  }

  hlo::Tape build() {
    if (flow_.kind == ControlFlow::kCond) return function_.tape(parameters_, cond());
    if (flow_.kind == ControlFlow::kLoop) {
      const auto call_body = [&](size_t which, const Values& arguments, Values& flags) {
        return call(which, arguments, flags, {});
      };
      return function_.tape(parameters_, flow_.loop.emit(kind_, own_, passed_, call_body));
    }
    return function_.tape(parameters_, flow_.kind == ControlFlow::kWhile ? loop() : scan());
  }

 private:
  // Where a body's own begin among the parameters and the flags.
  struct Start {
    size_t captured;
    size_t operand;
    size_t check;
  };

  // Emits a body's steps. The flag of a check that has already failed stays as it is.
  Values call(size_t which, const Values& arguments, Values& flags, const hlo::Value& trip) const {
    const Body& body = flow_.bodies[which];
    auto [captured, operand, check] = starts_[which];
    const Values outside = concat(arguments, part_of(parameters_, captured, body.captured.size()));
    Values made;
    const auto find = [&](int32_t number) { return number < 0 ? outside[~number] : made[number]; };
    auto input = body.subgraph.inputs.begin();
    for (const FragmentPtr& part : body.subgraph.fragments) {
      Values inputs;
      for (size_t i = 0; i < part->inputs.size(); ++i) inputs.push_back(find(*input++));
      Values operands = part_of(parameters_, operand, part->operands.size());
      operand += operands.size();
      for (const size_t seed : part->seed_operands) {
        if (trip.defined()) operands[seed + 1] = offset_on_trip(operands[seed + 1], trip);
      }
      const Values results =
          hlo::Rewriter().apply(part->code_for(kind_).tape, concat(inputs, operands));
      made = concat(std::move(made), part_of(results, 0, part->results.size()));
      for (size_t i = part->results.size(); i < results.size(); ++i, ++check) {
        flags[check] = select(has_failed(flags[check]), flags[check], results[i]);
      }
    }
    Values results;
    std::ranges::transform(body.subgraph.outputs, std::back_inserter(results), find);
    return results;
  }

  static hlo::Value has_failed(const hlo::Value& flag) { return ne(index_dim(flag, 0, 0), 0); }

  Values cond() const {
    const auto branch = [&](size_t which) {
      Values flags = passed_;
      const Values results = call(which, {}, flags, {});
      return concat(results, flags);
    };
    return hlo::if_else(own_[0], [&] { return branch(0); }, [&] { return branch(1); });
  }

  // The loop carries the state, the flags, the number of trips and whether to go on. A failed check
  // ends it, since the values that follow might never do so.
  Values loop() const {
    const auto tested = [&](const Values& state, Values flags, const hlo::Value& trip) {
      hlo::Value goes_on = call(0, state, flags, trip)[0];
      for (const hlo::Value& flag : flags) goes_on = goes_on & ~has_failed(flag);
      return concat(concat(state, flags), {trip, goes_on});
    };
    const auto step = [&](const Values& all) {
      Values flags = part_of(all, own_.size(), passed_.size());
      const hlo::Value& trip = all.end()[-2];
      const Values next = call(1, part_of(all, 0, own_.size()), flags, trip);
      return tested(next, flags, trip + 1);
    };
    const Values all =
        hlo::while_loop(tested(own_, passed_, hlo::constant(0, hlo::kU32)),
                        [](const Values& now) { return now.back(); }, step, {.expected = 1});
    return part_of(all, 0, all.size() - 2);
  }

  // The loop carries the state, the stacked rows and the flags.
  Values scan() const {
    const std::vector<Type>& results = flow_.bodies[0].results;
    const size_t count = flow_.state_count;
    Values start = part_of(own_, 0, count);
    for (const Type& row : std::span(results).subspan(count)) {
      start.push_back(hlo::zeros(stacked(row, flow_.length)));
    }
    const auto step = [&](const hlo::Value& trip, const Values& all) {
      Values arguments = part_of(all, 0, count);
      for (const hlo::Value& rows : std::span(own_).subspan(count)) {
        arguments.push_back(squeeze(dynamic_slice_dim(rows, 0, trip, 1), 0));
      }
      Values flags = part_of(all, results.size(), passed_.size());
      Values next = call(0, arguments, flags, trip);
      for (size_t i = count; i < next.size(); ++i) {
        next[i] = dynamic_update_dim(all[i], unsqueeze(next[i], 0), 0, trip);
      }
      return concat(next, flags);
    };
    return hlo::for_loop(flow_.length, concat(start, passed_), step);
  }

  const ControlFlow& flow_;
  const runtime::PlatformKind kind_;
  hlo::Function function_;
  Values parameters_;
  Values own_;  // The inputs that no body captured.
  Values passed_;
  std::vector<Start> starts_;
};

void set_types(Fragment& fragment, const ControlFlow& flow) {
  fragment.inputs = flow.bodies[0].arguments;
  fragment.results = flow.bodies.back().results;
  if (flow.kind == ControlFlow::kCond) fragment.inputs = {{hlo::kBool, {}}};
  if (flow.kind == ControlFlow::kLoop) {
    fragment.inputs = flow.loop.inputs;
    fragment.results = flow.loop.results;
  }
  if (flow.kind == ControlFlow::kScan) {
    for (std::vector<Type>* types : {&fragment.inputs, &fragment.results}) {
      for (Type& row : std::span(*types).subspan(flow.state_count)) row = stacked(row, flow.length);
    }
  }
  for (const Body& body : flow.bodies) {
    std::ranges::copy(body.captured, std::back_inserter(fragment.inputs));
  }
}

}  // namespace

Key ControlFlow::key() const {
  Key key{kind, state_count, static_cast<uint64_t>(length), hash_bytes(loop.op)};
  std::ranges::copy(loop.options, std::back_inserter(key));
  std::ranges::transform(loop.inputs, std::back_inserter(key), &Type::hash);
  for (const Body& body : bodies) {
    std::ranges::copy(body.subgraph.wiring_key(), std::back_inserter(key));
    for (const std::vector<Type>* types : {&body.arguments, &body.captured}) {
      key.push_back(types->size());
      std::ranges::transform(*types, std::back_inserter(key), &Type::hash);
    }
    // The fragment's checks hold their lines and messages.
    for (size_t n = 0; n < body.subgraph.fragments.size(); ++n) {
      for (const Check& check : body.subgraph.fragments[n]->checks) {
        key.insert(key.end(), {body.subgraph.sites[n], hash_bytes(check.message)});
      }
    }
  }
  return key;
}

FragmentPtr ControlFlow::fragment(const std::vector<runtime::PlatformKind>& kinds) const {
  auto whole = std::make_shared<Fragment>();
  whole->op = kind == kLoop ? loop.op : kNames.at(kind);
  set_types(*whole, *this);
  for (const Body& body : bodies) {
    for (size_t n = 0; n < body.subgraph.fragments.size(); ++n) {
      const Fragment& part = *body.subgraph.fragments[n];
      add_part(*whole, part, body.subgraph.sites[n]);
      whole->definitions.insert(part.definitions.begin(), part.definitions.end());
      whole->fallback_reasons.insert(part.fallback_reasons.begin(), part.fallback_reasons.end());
    }
  }
  for (const runtime::PlatformKind platform : kinds) {
    try {
      auto code = std::make_shared<Code>(Builder(*this, *whole, platform).build(), platform);
      if (whole->codes.empty() || code->text != whole->codes[0]->text) {
        whole->codes.push_back(std::move(code));
      }
    } catch (const hlo::UnsupportedOnNeuron& refusal) {
      if (whole->codes.empty()) throw;
      whole->fallback_reasons[platform] = refusal.what();
    }
  }
  whole->identify();
  return whole;
}

}  // namespace torch_pjrt::graph
