#include "graph/padding/variation.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "base/key.h"

namespace torch_pjrt::graph {
namespace {

using hlo::Dims;
using hlo::Role;

constexpr int64_t kMinBucket = 8;
constexpr int64_t kMinGrowingBucket = 128;
// Above this, doubling would waste too much, so there are four buckets to each doubling.
constexpr int64_t kLargestDoubling = 1024;

int64_t wide_bucket(int64_t size) {
  int64_t room = kMinGrowingBucket;
  while (room < size) room *= 4;
  return room;
}

Dims direction(Dims values) {
  const int64_t divisor =
      std::accumulate(values.begin(), values.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  for (int64_t& value : values) value /= divisor;
  return values;
}

bool counts_up(const Dims& values) {
  return std::ranges::adjacent_find(values, [](int64_t a, int64_t b) { return b != a + 1; }) ==
         values.end();
}

}  // namespace

int64_t bucket_of(int64_t size) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  if (power <= kLargestDoubling) return std::max(power, kMinBucket);
  const int64_t step = power / 8;
  return (size + step - 1) / step * step;
}

uint64_t skeleton_of(const Fragments& sequence) {
  uint64_t skeleton = 0;
  for (const FragmentPtr& fragment : sequence) {
    for (const CodePtr& code : fragment->codes) {
      skeleton = hash_combine(skeleton, code->skeleton.hash);
    }
  }
  return skeleton;
}

Dims numbers_of(const Fragments& sequence) {
  Dims numbers;
  for (const FragmentPtr& fragment : sequence) {
    for (const CodePtr& code : fragment->codes) {
      numbers.insert(numbers.end(), code->skeleton.numbers.begin(), code->skeleton.numbers.end());
    }
  }
  return numbers;
}

int64_t count_differences(const Dims& a, const Dims& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), int64_t{0}, std::plus(),
                            std::not_equal_to());
}

Variation::Variation(const Fragments& sequence, const std::vector<Dims>& samples)
    : sample_(samples.back()) {
  std::vector<Role> roles;
  for (const FragmentPtr& fragment : sequence) {
    for (const CodePtr& code : fragment->codes) {
      roles.insert(roles.end(), code->skeleton.roles.begin(), code->skeleton.roles.end());
    }
  }
  const auto values_at = [&](size_t position) {
    Dims values;
    for (const Dims& sample : samples) values.push_back(sample[position]);
    return values;
  };

  std::map<std::pair<Role, Dims>, int> known;
  std::map<Dims, size_t> smallest;
  symbol_at_.assign(sample_.size(), -1);
  for (size_t i = 0; i < sample_.size(); ++i) {
    if (std::ranges::all_of(samples, [&](const Dims& s) { return s[i] == sample_[i]; })) continue;
    const auto [entry, is_new] = known.try_emplace({roles[i], values_at(i)}, known.size());
    symbol_at_[i] = entry->second;
    if (!is_new) continue;
    symbols_.push_back({roles[i], i, i});
    if (roles[i] != Role::kSize) continue;
    size_t& base = smallest.try_emplace(direction(values_at(i)), i).first->second;
    if (sample_[i] < sample_[base]) base = i;
  }
  for (Symbol& symbol : symbols_) {
    if (symbol.role != Role::kSize) continue;
    symbol.base = smallest.at(direction(values_at(symbol.position)));
    symbol.grows = counts_up(values_at(symbol.base));
  }
  find_siblings(sequence);
}

void Variation::find_siblings(const Fragments& sequence) {
  constexpr size_t kFewestSiblings = 3;
  size_t first = 0;
  for (const FragmentPtr& fragment : sequence) {
    if (fragment->op.starts_with("aten::cat")) {
      std::map<size_t, std::set<size_t>> bases_by_dim;
      for (const hlo::Skeleton::Array& piece :
           std::span(fragment->codes[0]->skeleton.arrays).first(fragment->inputs.size())) {
        for (size_t dim = 0; dim < piece.rank; ++dim) {
          const int symbol = symbol_at_[first + piece.first_size + dim];
          if (symbol >= 0) bases_by_dim[dim].insert(symbols_[symbol].base);
        }
      }
      for (const auto& [dim, bases] : bases_by_dim) {
        if (bases.size() >= kFewestSiblings) siblings_.emplace_back(bases.begin(), bases.end());
      }
    }
    for (const CodePtr& code : fragment->codes) first += code->skeleton.numbers.size();
  }
}

bool Variation::fits(const Dims& numbers) const {
  for (size_t i = 0; i < numbers.size(); ++i) {
    const int symbol = symbol_at_[i];
    if (numbers[i] != (symbol < 0 ? sample_[i] : numbers[symbols_[symbol].position])) return false;
  }
  return true;
}

Dims Variation::padded_sizes(const Dims& numbers, Buckets buckets) const {
  std::map<size_t, int64_t> longest_sibling;
  for (const std::vector<size_t>& bases : siblings_) {
    const size_t longest = std::ranges::max(bases, {}, [&](size_t base) { return numbers[base]; });
    for (const size_t base : bases) longest_sibling[base] = numbers[longest];
  }
  Dims sizes;
  for (const Symbol& symbol : symbols_) {
    const int64_t size = numbers[symbol.position], base = numbers[symbol.base];
    if (symbol.role != Role::kSize || base == 0) {
      sizes.push_back(size);
      continue;
    }
    int64_t room = bucket_of(base);
    if (buckets != Buckets::kTight) {
      const int64_t needed = std::max(base, longest_sibling[symbol.base]);
      room = buckets == Buckets::kWide
                 ? wide_bucket(needed)
                 : std::max(bucket_of(needed), symbol.grows ? kMinGrowingBucket : 0);
    }
    sizes.push_back(((size * room) + base - 1) / base);
  }
  return sizes;
}

}  // namespace torch_pjrt::graph
