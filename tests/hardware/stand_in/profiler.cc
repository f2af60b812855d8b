// PJRT's profiler extension. Its profile is an XSpace with one empty plane.
#include <array>

#include "state.h"

namespace stand_in {
namespace {

struct Create {
  size_t struct_size;
  const char* options;
  size_t options_size;
  int* profiler;
};

struct Call {
  size_t struct_size;
  int* profiler;  // Counts the calls, which must come in order.
  const char* buffer;
  size_t buffer_size;
};

void* create(Create* args) {
  args->profiler = new int(args->options_size > 0 ? 0 : -9);
  return nullptr;
}

void* destroy(Call* args) {
  delete args->profiler;
  return nullptr;
}

template <int kTurn>
void* step(Call* args) {
  if (*args->profiler == kTurn) ++*args->profiler;
  return nullptr;
}

void* collect(Call* args) {
  static constexpr char kSpace[] = "\x0a\x0a\x12\x08stand-in";
  args->buffer = kSpace;
  args->buffer_size = *args->profiler == 2 ? sizeof kSpace : 0;  // One too many, as XLA's is.
  return nullptr;
}

}  // namespace

void add_profiler(PJRT_Api& api) {
  static struct {
    size_t struct_size = 10 * sizeof(void*);
    std::array<void*, 4> reserved_and_errors{};
    void* (*create_entry)(Create*) = create;
    std::array<void* (*)(Call*), 4> entries{destroy, step<0>, step<1>, collect};
  } table;
  static struct {
    PJRT_Extension_Base base;
    void* api;
    int64_t context;
  } extension{{sizeof extension, PJRT_Extension_Type_Profiler, api.extension_start}, &table, 0};
  api.extension_start = &extension.base;
}

}  // namespace stand_in
