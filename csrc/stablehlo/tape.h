// What a function did, kept so that it can be done again at padded sizes.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "stablehlo/value.h"

namespace torch_pjrt::hlo {

class Replay;
using PaddedRule = std::function<Values(Replay&)>;

// How a number would travel if it became an operand.
enum class Role : uint8_t { kSize, kPosition, kWhole, kFloat32, kFloat64 };

// What an op's text does not say in a form that can be read back.
struct Details {
  bool elementwise = false;
  std::vector<Dims> lists = {};  // Dimension numbers and the like.
  Dims numbers = {};             // Starts and constants, which may vary as sizes do.
  Role role = Role::kPosition;
  std::string padded_region = {};  // A body for the padded form alone.
  PaddedRule rule = nullptr;       // For a composite.
};

struct Step {
  std::string op;
  std::string attributes;
  std::vector<std::string> regions;
  Details details;
  std::vector<int> operands;
  Values results;
  size_t first_number = 0;  // Where `details.numbers` are among the tape's.
};

// Values are numbered from 0: the parameters, then the results of each step.
struct Tape {
  // Takes values by their ids, and keeps the steps that `returned` needs.
  Tape(const Values& parameters, const std::vector<Step>& all, const Values& returned,
       bool can_replay);

  std::vector<Type> types;
  std::vector<size_t> first_size;  // Where each value's sizes are among `numbers`.
  size_t parameter_count;
  std::vector<Step> steps;
  std::vector<int> results;
  bool replayable;
  bool is_limited;

  // Tapes with one skeleton differ only in their numbers, which correspond by position.
  uint64_t skeleton = 0;
  Dims numbers;
  std::vector<Role> roles;
};

using TapePtr = std::shared_ptr<const Tape>;

}  // namespace torch_pjrt::hlo
