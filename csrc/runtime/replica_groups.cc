#include "runtime/replica_groups.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace torch_pjrt::runtime {

ReplicaGroups replica_groups_of(const std::vector<int>& members, int slice_size) {
  const int size = static_cast<int>(members.size());
  if (std::ranges::max(members) >= slice_size || slice_size % size != 0) {
    return {members, {hlo::range(size)}};
  }
  ReplicaGroups replicas{std::vector<int>(slice_size), {{members.begin(), members.end()}}};
  std::iota(replicas.devices.begin(), replicas.devices.end(), 0);
  std::set left(replicas.devices.begin(), replicas.devices.end());
  for (int id : members) left.erase(id);

  // Shifted copies are what a mesh's other groups are, so all its ranks get one text.
  const int least = std::ranges::min(members);
  while (!left.empty()) {
    const int shift = *left.begin() - least;
    const bool fits =
        std::ranges::all_of(members, [&](int id) { return left.contains(id + shift); });
    hlo::Dims& group = replicas.groups.emplace_back();
    for (int id : members) group.push_back(left.extract(fits ? id + shift : *left.begin()).value());
  }
  std::ranges::sort(replicas.groups);
  return replicas;
}

// Any two groups of `a` must meet the same groups of `b`, or have none in common.
bool form_mesh(const ReplicaGroups& a, const ReplicaGroups& b) {
  if (a.devices.empty() || a.devices != b.devices) return false;
  std::vector<size_t> group_in_b(b.devices.size());
  for (size_t i = 0; i < b.groups.size(); ++i) {
    for (const int64_t replica : b.groups[i]) group_in_b[replica] = i;
  }
  std::set<std::set<size_t>> distinct;
  for (const hlo::Dims& group : a.groups) {
    std::set<size_t> met;
    for (const int64_t replica : group) met.insert(group_in_b[replica]);
    distinct.insert(std::move(met));
  }
  size_t total = 0;
  for (const std::set<size_t>& met : distinct) total += met.size();
  return total == b.groups.size();
}

}  // namespace torch_pjrt::runtime
