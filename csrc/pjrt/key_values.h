// A store through which the processes of a job let their clients find one another.
#pragma once

#include <chrono>
#include <optional>

#include "pjrt/plugin.h"

namespace torch_pjrt::pjrt {

// The plugin calls it from any thread, for as long as its client lives.
class KeyValues {
 public:
  virtual ~KeyValues() = default;
  // Raises if the key does not appear in time.
  virtual std::string get(const std::string& key, std::chrono::milliseconds timeout) = 0;
  virtual std::optional<std::string> try_get(const std::string& key) = 0;
  virtual void put(const std::string& key, const std::string& value) = 0;

  void offer(PJRT_Client_Create_Args& args);
};

}  // namespace torch_pjrt::pjrt
