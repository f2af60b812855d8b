// The part of StableHLO that Amazon's Neuron compiler takes. While a thread is limited to it, the
// ops that differ are written another way, or refused.
#pragma once

#include <utility>

#include "base/error.h"

namespace torch_pjrt::hlo {

class Limited {
 public:
  explicit Limited(bool is_on) : outer_(std::exchange(is_on_, is_on)) {}
  ~Limited() { is_on_ = outer_; }
  Limited(const Limited&) = delete;
  Limited& operator=(const Limited&) = delete;

  static bool is_on() { return is_on_; }

  struct Refusal : Error {
    using Error::Error;
  };

  static void refuse_if(bool uses, const char* what) {
    if (uses && is_on_) {
      throw Refusal(ErrorKind::kNotImplemented, str("Neuron's compiler has no ", what));
    }
  }

 private:
  static inline thread_local bool is_on_ = false;
  bool outer_;
};

}  // namespace torch_pjrt::hlo
