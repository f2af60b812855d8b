// Lookup keys made of 64-bit words. Tables compare whole keys, so a hash collision is harmless.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace torch_pjrt {

using Key = std::vector<uint64_t>;

inline uint64_t hash_combine(uint64_t seed, uint64_t word) {
  uint64_t mixed = (seed ^ word) * 0x9e3779b97f4a7c15ULL;
  return mixed ^ (mixed >> 29);
}

inline uint64_t hash_bytes(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

struct KeyHash {
  size_t operator()(const Key& key) const {
    return hash_bytes({reinterpret_cast<const char*>(key.data()), key.size() * sizeof(uint64_t)});
  }
};

}  // namespace torch_pjrt
