#include "graph/pieces.h"

#include <map>

namespace torch_pjrt::graph {
namespace {

using runtime::Launch;

// Hands out a list's items in order.
template <class T>
class Dealer {
 public:
  explicit Dealer(const std::vector<T>& items) : next_(items.begin()) {}

  void deal(size_t count, std::vector<T>& hand) {
    for (; count > 0; --count) hand.push_back(*next_++);
  }

 private:
  std::vector<T>::const_iterator next_;
};

class Splitter {
 public:
  Splitter(const ProgramText& whole, const Launch& launch) : whole_(whole), launch_(launch) {
    auto input = whole.inputs.begin();
    int32_t result = 0;
    for (size_t n = 0; n < whole.fragments.size(); ++n) {
      const Fragment& fragment = *whole.fragments[n];
      if (n == 0 || fragment.is_collective || whole.fragments[n - 1]->is_collective) {
        starts_.push_back(n);
      }
      for (const hlo::Type& type : fragment.inputs) {
        const int32_t id = *input++;
        if (!values_.contains(id)) {
          const auto misfit = whole.misfits.find(id);
          values_[id] = {misfit == whole.misfits.end() ? type : misfit->second, launch.inputs[~id]};
        }
        values_[id].last_use = n;
      }
      for (const hlo::Type& type : fragment.results) values_[result++] = {type};
    }
    starts_.push_back(whole.fragments.size());
    for (size_t i = 0; i < whole.outputs.size(); ++i) {
      values_[whole.outputs[i]].cell = launch.outputs[i];
      values_[whole.outputs[i]].donor = whole.donors[i];
    }
    deal_operands(whole.shared_operands, shared_);
  }

  std::vector<Launch> pieces(ProgramCache& cache) {
    std::vector<Launch> pieces;
    for (size_t i = 1; i < starts_.size(); ++i) {
      pieces.push_back(piece(starts_[i - 1], starts_[i], cache));
    }
    return pieces;
  }

 private:
  struct Known {
    hlo::Type type;
    runtime::CellPtr cell = nullptr;
    size_t last_use = 0;
    int32_t donor = 0;
  };

  void deal_operands(const std::vector<hlo::DType>& dtypes, Launch& launch) {
    Launch counted;
    for (hlo::DType dtype : dtypes) pack_operand(dtype, 0, counted.words, counted.doubles);
    words_.deal(counted.words.size(), launch.words);
    doubles_.deal(counted.doubles.size(), launch.doubles);
  }

  // A collective's piece has no donation and no operands, so that it is the same on every rank.
  Launch piece(size_t begin, size_t end, ProgramCache& cache) {
    const bool is_collective = whole_.fragments[begin]->is_collective;
    Launch launch = is_collective ? Launch() : shared_;
    launch.live_bytes = launch_.live_bytes;
    ProgramText text;
    if (!is_collective) text.shared_operands = whole_.shared_operands;
    const int32_t first_result = next_result_;
    std::map<int32_t, int32_t> parameters;

    for (size_t n = begin; n < end; ++n) {
      const Fragment& fragment = *text.fragments.emplace_back(whole_.fragments[n]);
      text.sites.push_back(whole_.sites[n]);
      for (const hlo::Type& type : fragment.inputs) {
        const int32_t id = whole_.inputs[next_input_++];
        if (id < first_result && parameters.try_emplace(id, ~std::ssize(parameters)).second) {
          launch.inputs.push_back(values_[id].cell);
          if (values_[id].type != type) text.misfits[parameters[id]] = values_[id].type;
        }
        text.inputs.push_back(id < first_result ? parameters[id] : id - first_result);
      }
      next_result_ += static_cast<int32_t>(fragment.results.size());
      deal_operands(fragment.operands, launch);
      shared_uses_.deal(fragment.shared_operands.size(), text.shared_uses);
      checks_.deal(fragment.checks.size(), launch.checks);
    }
    if (is_collective) collectives_.deal(1, launch.collectives);

    for (int32_t id = first_result; id < next_result_; ++id) {
      Known& result = values_[id];
      if (!result.cell && result.last_use < end && !is_collective) continue;
      if (!result.cell) result.cell = std::make_shared<runtime::Cell>();
      const bool donates = !is_collective && result.donor < 0 &&
                           parameters.contains(result.donor) &&
                           values_[result.donor].last_use < end;
      launch.outputs.push_back(result.cell);
      text.outputs.push_back(id - first_result);
      text.donors.push_back(donates ? parameters[result.donor] : 0);
    }
    set_program(launch, std::move(text), cache, true);
    return launch;
  }

  const ProgramText& whole_;
  const Launch& launch_;
  std::vector<size_t> starts_;
  std::map<int32_t, Known> values_;
  Launch shared_;  // Holds the operands that all fragments share.
  size_t next_input_ = 0;
  int32_t next_result_ = 0;
  Dealer<uint32_t> words_{launch_.words};
  Dealer<double> doubles_{launch_.doubles};
  Dealer<int32_t> shared_uses_{whole_.shared_uses};
  Dealer<runtime::CheckFailure> checks_{launch_.checks};
  Dealer<runtime::GroupCallPtr> collectives_{launch_.collectives};
};

}  // namespace

void set_program(Launch& launch, ProgramText source, ProgramCache& cache, bool is_piece) {
  if (!launch.collectives.empty()) {
    launch.fingerprint = KeyHash()(source.key());
    for (const runtime::GroupCallPtr& call : launch.collectives) {
      launch.fingerprint = hash_combine(launch.fingerprint, hash_bytes(call->description));
    }
    if (!is_piece) {
      launch.take_apart = [source, &cache](const Launch& whole) {
        return Splitter(source, whole).pieces(cache);
      };
    }
    if (source.devices().empty()) return;
  }
  launch.program = cache.find_or_compile(std::move(source));
}

}  // namespace torch_pjrt::graph
