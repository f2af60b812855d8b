// Loads a PJRT plugin, and is the one place where a call crosses the C API.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "pjrt_c_api.h"

namespace torch_pjrt::pjrt {

// An argument struct inside a larger zeroed block. A plugin newer than our header refuses a struct
// smaller than its own; this way it reads the fields that we do not know as zero.
template <class T>
struct Args : T {
  Args() : T{} { this->struct_size = sizeof(Args); }
  std::array<char, 256> newer_fields{};
};

struct Option {
  std::string name;
  std::variant<std::string, bool, int64_t, std::vector<int64_t>, float> value;
};

// The result points into `options`.
std::vector<PJRT_NamedValue> named_values(const std::vector<Option>& options);

class Plugin {
 public:
  // A plugin is initialised once and never unloaded.
  static const Plugin& load(const std::string& path);

  template <class T>
  void call(PJRT_Error* (*PJRT_Api::*entry)(T*), Args<T>& args) const {
    check_as(ErrorKind::kNotImplemented, has(entry), "the PJRT plugin (API 0.",
             api_->pjrt_api_version.minor_version, ") lacks a call that is needed");
    if (PJRT_Error* error = (api_->*entry)(&args)) raise(error);
  }

  // An older plugin has a shorter table.
  template <class Entry>
  bool has(Entry PJRT_Api::* entry) const {
    const auto* end = reinterpret_cast<const char*>(&(api_->*entry) + 1);
    return end <= reinterpret_cast<const char*>(api_) + api_->struct_size && api_->*entry;
  }

  // Null if it has none of that type.
  const PJRT_Extension_Base* extension(PJRT_Extension_Type type) const;

  // It may be null.
  void discard(PJRT_Error* error) const;

 private:
  explicit Plugin(const PJRT_Api* api) : api_(api) {}
  [[noreturn]] void raise(PJRT_Error* error) const;

  const PJRT_Api* api_;
};

// Owns a handle, given the call that destroys it and that call's field.
template <class Handle, class DestroyArgs, PJRT_Error* (*PJRT_Api::*Destroy)(DestroyArgs*),
          Handle* DestroyArgs::* Field>
class Owned {
 public:
  Owned() = default;
  Owned(const Plugin& plugin, Handle* handle) : handle_(handle, {&plugin}) {}

  Handle* get() const { return handle_.get(); }
  explicit operator bool() const { return handle_ != nullptr; }
  const Plugin& plugin() const { return *handle_.get_deleter().plugin; }

 private:
  struct Deleter {
    const Plugin* plugin;

    void operator()(Handle* handle) const noexcept {
      Args<DestroyArgs> args;
      args.*Field = handle;
      try {
        plugin->call(Destroy, args);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell.
      }
    }
  };

  std::unique_ptr<Handle, Deleter> handle_;
};

}  // namespace torch_pjrt::pjrt
