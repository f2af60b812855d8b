#include "graph/programs/splitting.h"

#include <algorithm>
#include <map>

namespace torch_pjrt::graph {
namespace {

using runtime::FailurePtr;
using runtime::Launch;
using Failures = std::vector<FailurePtr>;

// Takes a list's items in order.
template <class T>
class ListReader {
 public:
  explicit ListReader(const std::vector<T>& items) : next_(items.begin()) {}

  void take(size_t count, std::vector<T>& taken) {
    for (; count > 0; --count) taken.push_back(*next_++);
  }

 private:
  std::vector<T>::const_iterator next_;
};

// Makes launches of a program's fragments, which it takes in order.
class Splitter {
 public:
  Splitter(const ProgramText& whole, const Launch& launch) : whole_(whole), launch_(launch) {
    auto input = whole.inputs.begin();
    int32_t result = 0;
    for (size_t n = 0; n < whole.fragments.size(); ++n) {
      const Fragment& fragment = *whole.fragments[n];
      for (const hlo::Type& type : fragment.inputs) {
        const int32_t id = *input++;
        if (!values_.contains(id)) {
          const auto other = whole.inputs_with_other_padding.find(id);
          values_[id] = {other == whole.inputs_with_other_padding.end() ? type : other->second,
                         launch.inputs[~id]};
        }
        values_[id].last_use = n;
      }
      for (const hlo::Type& type : fragment.results) values_[result++] = {type};
    }
    for (size_t i = 0; i < whole.outputs.size(); ++i) {
      values_[whole.outputs[i]].cell = launch.outputs[i];
      values_[whole.outputs[i]].donor = whole.donors[i];
    }
    take_operands(whole.shared_operands, shared_);
  }

  // The fragments from the last piece's end to `end`, less those that have a failure. It has no
  // program if it would give nothing. A collective's piece has no donation and no operands, so
  // that it is the same on every rank.
  Launch piece(size_t end, ProgramCache& cache, const Failures& failures = {}) {
    const bool is_collective = whole_.fragments[next_]->is_collective;
    Launch launch = is_collective ? Launch() : shared_;
    launch.live_bytes = launch_.live_bytes;
    ProgramText text;
    if (!is_collective) text.shared_operands = whole_.shared_operands;
    // From the whole program's numbers to the piece's.
    std::map<int32_t, int32_t> parameters, results;

    for (; next_ < end; ++next_) {
      if (!failures.empty() && failures[next_]) {
        skip(*whole_.fragments[next_]);
        continue;
      }
      const Fragment& fragment = *text.fragments.emplace_back(whole_.fragments[next_]);
      text.sites.push_back(whole_.sites[next_]);
      for (const hlo::Type& type : fragment.inputs) {
        const int32_t id = whole_.inputs[next_input_++];
        // Whether two operands of a collective are one value may differ from rank to rank.
        if (!results.contains(id) && (is_collective || !parameters.contains(id))) {
          parameters[id] = static_cast<int32_t>(~std::ssize(launch.inputs));
          launch.inputs.push_back(values_[id].cell);
          if (values_[id].type != type)
            text.inputs_with_other_padding[parameters[id]] = values_[id].type;
        }
        text.inputs.push_back(results.contains(id) ? results[id] : parameters[id]);
      }
      for (size_t i = 0; i < fragment.results.size(); ++i) {
        results.try_emplace(next_result_++, std::ssize(results));
      }
      take(fragment, launch, text);
    }
    if (is_collective) collectives_.take(1, launch.collectives);

    for (const auto& [id, number] : results) {
      Known& result = values_[id];
      if (!result.cell && result.last_use < end && !is_collective) continue;
      if (!result.cell) result.cell = std::make_shared<runtime::Cell>();
      const bool donates = !is_collective && result.donor < 0 &&
                           parameters.contains(result.donor) &&
                           values_[result.donor].last_use < end;
      launch.outputs.push_back(result.cell);
      text.outputs.push_back(number);
      text.donors.push_back(donates ? parameters[result.donor] : 0);
    }
    if (!launch.outputs.empty() || !launch.checks.empty()) {
      set_program(launch, std::move(text), cache, true);
    }
    return launch;
  }

 private:
  struct Known {
    hlo::Type type;
    runtime::CellPtr cell = nullptr;
    size_t last_use = 0;
    int32_t donor = 0;
  };

  void take_operands(const std::vector<hlo::DType>& dtypes, Launch& launch) {
    Launch counted;
    for (hlo::DType dtype : dtypes) pack_operand(dtype, 0, counted.words, counted.doubles);
    words_.take(counted.words.size(), launch.words);
    doubles_.take(counted.doubles.size(), launch.doubles);
  }

  void take(const Fragment& fragment, Launch& launch, ProgramText& text) {
    take_operands(fragment.operands, launch);
    shared_uses_.take(fragment.shared_operands.size(), text.shared_uses);
    checks_.take(fragment.checks.size(), launch.checks);
  }

  void skip(const Fragment& fragment) {
    Launch launch;
    ProgramText text;
    take(fragment, launch, text);
    next_input_ += fragment.inputs.size();
    next_result_ += static_cast<int32_t>(fragment.results.size());
  }

  const ProgramText& whole_;
  const Launch& launch_;
  std::map<int32_t, Known> values_;
  Launch shared_;  // Holds the operands that all fragments share.
  size_t next_ = 0;
  size_t next_input_ = 0;
  int32_t next_result_ = 0;
  ListReader<uint32_t> words_{launch_.words};
  ListReader<double> doubles_{launch_.doubles};
  ListReader<int32_t> shared_uses_{whole_.shared_uses};
  ListReader<runtime::PendingCheck> checks_{launch_.checks};
  ListReader<runtime::GroupCallPtr> collectives_{launch_.collectives};
};

class ProgramDataflow final : public runtime::Dataflow {
 public:
  ProgramDataflow(std::shared_ptr<const ProgramText> source, ProgramCache& cache)
      : source_(std::move(source)), cache_(cache) {}

  Failures propagate(const Failures& inputs, const CheckResult& check) const override {
    Failures results;
    const Failures fragments = fragment_failures(inputs, check);
    for (size_t n = 0; n < fragments.size(); ++n) {
      results.insert(results.end(), source_->fragments[n]->results.size(), fragments[n]);
    }
    Failures outputs;
    for (const int32_t output : source_->outputs) outputs.push_back(results[output]);
    return outputs;
  }

  Launch unaffected_part(const Launch& whole, const Failures& inputs) const override {
    return Splitter(*source_, whole)
        .piece(source_->fragments.size(), cache_, fragment_failures(inputs, {}));
  }

  std::vector<Launch> around_collectives(const Launch& whole) const override {
    Splitter splitter(*source_, whole);
    std::vector<Launch> pieces;
    const std::vector<FragmentPtr>& all = source_->fragments;
    for (size_t end = 1; end <= all.size(); ++end) {
      if (end < all.size() && !all[end]->is_collective && !all[end - 1]->is_collective) continue;
      if (Launch piece = splitter.piece(end, cache_); piece.dataflow) {
        pieces.push_back(std::move(piece));
      }
    }
    return pieces;
  }

 private:
  Failures fragment_failures(const Failures& inputs, const CheckResult& check) const {
    Failures fragments, results;
    auto input = source_->inputs.begin();
    size_t next_check = 0;
    for (const FragmentPtr& fragment : source_->fragments) {
      FailurePtr failure;
      for (size_t i = 0; i < fragment->inputs.size(); ++i, ++input) {
        if (!failure) failure = *input < 0 ? inputs[~*input] : results[*input];
      }
      for (size_t i = 0; i < fragment->checks.size(); ++i, ++next_check) {
        if (!failure && check) failure = check(next_check);
      }
      results.insert(results.end(), fragment->results.size(), failure);
      fragments.push_back(std::move(failure));
    }
    return fragments;
  }

  const std::shared_ptr<const ProgramText> source_;
  ProgramCache& cache_;
};

}  // namespace

void set_program(Launch& launch, ProgramText source, ProgramCache& cache, bool is_piece) {
  if (!launch.collectives.empty()) {
    launch.fingerprint = KeyHash()(source.key());
    for (const runtime::GroupCallPtr& call : launch.collectives) {
      launch.fingerprint = hash_combine(launch.fingerprint, hash_bytes(call->description));
    }
    launch.is_fused = !is_piece;
  }
  const bool uses_host = !launch.collectives.empty() && source.devices().empty();
  ProgramCache::Entry entry =
      uses_host ? ProgramCache::Entry{{}, std::make_shared<ProgramText>(std::move(source))}
                : cache.find_or_compile(std::move(source));
  launch.program = std::move(entry.program);
  launch.dataflow = std::make_shared<ProgramDataflow>(std::move(entry.source), cache);
}

}  // namespace torch_pjrt::graph
