// An immutable array. Its count of references is what tells, at a cut, whether it must be kept and
// whether its buffer may be reused.
#pragma once

#include <memory>

#include "runtime/launcher.h"
#include "stablehlo/type.h"

namespace torch_pjrt::graph {

// Pending until it has a cell. Apart from its destruction, it is used under its recorder's lock.
struct Value {
  explicit Value(const hlo::Type& type) : bytes(type.bytes()), type_hash(type.hash()) {}
  ~Value() { uncount(); }
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;

  void make_real(runtime::CellPtr contents, runtime::MemoryMeter& memory) {
    cell = std::move(contents);
    meter = &memory;
    meter->add(bytes);
  }

  void uncount() {
    if (meter != nullptr) meter->add(-bytes);
    meter = nullptr;
  }

  const int64_t bytes;
  const uint64_t type_hash;
  runtime::CellPtr cell;
  runtime::MemoryMeter* meter = nullptr;
  // Shared by the values that one storage has held in turn; 0 for none. A value is donated only
  // to its successor, because any other pairing can cost a copy.
  uint64_t lineage = 0;

  // Scratch for a pass over pending work, valid while `pass` is that pass's number.
  uint64_t pass = 0;
  int32_t index = 0;
  int32_t uses = 0;
};

using ValuePtr = std::shared_ptr<Value>;

}  // namespace torch_pjrt::graph
