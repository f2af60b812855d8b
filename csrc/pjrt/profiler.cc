#include "pjrt/profiler.h"

namespace torch_pjrt::pjrt {
namespace {

// The wheel has no header for these. The layouts are those of pjrt_c_api_profiler_extension.h and
// xla/backends/profiler/plugin/profiler_c_api.h.
struct ErrorArgs {
  size_t struct_size;
  void* reserved;
  void* error;
  const char* message;
  size_t message_size;
};

struct CreateArgs {
  size_t struct_size;
  const char* options;
  size_t options_size;
  void* profiler;
};

struct ProfilerArgs {
  size_t struct_size;
  void* profiler;
  const char* buffer;
  size_t buffer_size;
};

struct Extension {
  PJRT_Extension_Base base;
  const Profiler::Api* api;
};

// A ProfileOptions: host_tracer_level 2, device_tracer_level 1, version 1 and enable_hlo_proto.
constexpr std::string_view kOptions = "\x10\x02\x18\x01\x28\x01\x38\x01";

}  // namespace

struct Profiler::Api {
  size_t struct_size;
  void* reserved;
  void (*destroy_error)(ErrorArgs*);
  void (*error_message)(ErrorArgs*);
  void* error_code;
  void* (*create)(CreateArgs*);
  void* (*destroy)(ProfilerArgs*);
  void* (*start)(ProfilerArgs*);
  void* (*stop)(ProfilerArgs*);
  void* (*collect)(ProfilerArgs*);
};

std::unique_ptr<Profiler> Profiler::start(const Plugin& plugin) {
  const auto* extension =
      reinterpret_cast<const Extension*>(plugin.extension(PJRT_Extension_Type_Profiler));
  if (extension == nullptr || extension->api == nullptr) return nullptr;
  std::unique_ptr<Profiler> profiler(new Profiler(*extension->api));
  Args<ProfilerArgs> args;
  args.profiler = profiler->handle_;
  profiler->raise_if(extension->api->start(&args));
  return profiler;
}

Profiler::Profiler(const Api& api) : api_(api) {
  Args<CreateArgs> args;
  args.options = kOptions.data();
  args.options_size = kOptions.size();
  raise_if(api_.create(&args));
  handle_ = args.profiler;
}

Profiler::~Profiler() {
  Args<ProfilerArgs> args;
  args.profiler = handle_;
  Args<ErrorArgs> failure;
  failure.error = api_.destroy(&args);
  if (failure.error != nullptr) api_.destroy_error(&failure);
}

std::string Profiler::stop() {
  Args<ProfilerArgs> args;
  args.profiler = handle_;
  raise_if(api_.stop(&args));
  // Whatever the header says, the first call gives the plugin's own buffer, one byte too long.
  raise_if(api_.collect(&args));
  if (args.buffer == nullptr || args.buffer_size == 0) return {};
  return {args.buffer, args.buffer_size - 1};
}

void Profiler::raise_if(void* error) const {
  if (error == nullptr) return;
  Args<ErrorArgs> args;
  args.error = error;
  api_.error_message(&args);
  const std::string text(args.message, args.message_size);
  api_.destroy_error(&args);
  fail("the plugin's profiler failed: ", text);
}

}  // namespace torch_pjrt::pjrt
