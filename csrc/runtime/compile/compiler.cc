#include "runtime/compile/compiler.h"

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "base/key.h"
#include "runtime/counters.h"
#include "runtime/tracer.h"

namespace torch_pjrt::runtime {
namespace {

constexpr unsigned kMaxThreads = 8;

using Refusal = std::function<std::optional<std::string>(const std::string&)>;

// Names the op that is refused alone, or else all the ops of the program.
std::string describe_refusal(const Source& source, TextVariant variant, const std::string& reason,
                             const Refusal& refusal) {
  std::set<std::string> ops;
  for (const Source::Part& part : source.parts(variant)) {
    if (const auto own = refusal(part.text)) return str(part.op, ": ", *own);
    ops.insert(part.op.substr(0, part.op.find('(')));
  }
  return str("a program of the ops ", std::vector(ops.begin(), ops.end()), ": ", reason);
}

}  // namespace

Compiler::Compiler(const Platform& platform, const Settings& settings)
    : platform_(platform),
      settings_(settings),
      cache_(settings.cache_folder, settings.cache_bytes, settings.cache_is_shared) {
  for (const Target& target : settings.targets) targets_.emplace_back(settings, target);
}

Program Compiler::compile(std::shared_ptr<const Source> source, int device) {
  const std::scoped_lock lock(mutex_);
  // The task lives as long as its result, so it releases the source when it runs.
  jobs_.emplace_back([this, source = std::move(source), device]() mutable {
    const std::shared_ptr<const Source> own = std::move(source);
    try {
      return build(*own, device);
    } catch (...) {
      own->compile_info->has_failed = true;
      throw;
    }
  });
  if (jobs_.size() > idle_ &&
      threads_ < std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads)) {
    ++threads_;
    std::thread(&Compiler::work, this).detach();
  }
  wake_.notify_one();
  return jobs_.back().get_future();
}

void Compiler::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    wake_.wait(lock, [&] { return !jobs_.empty(); });
    --idle_;
    {
      std::packaged_task<Compiled()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
    lock.lock();
  }
}

std::vector<int> Compiler::device_ids(const Source& source, int device) const {
  const std::vector<int> devices = source.devices();
  return devices.empty() ? std::vector{platform_.devices.at(device).id} : devices;
}

void Compiler::dump(const Source& source, TextVariant variant, const std::string& folder) {
  const std::vector<pjrt::Option> overrides{{"xla_dump_to", folder},
                                            {"xla_dump_hlo_as_text", true}};
  const std::string text = source.annotated_text(variant);
  if (variant == TextVariant::kPlatform) {
    platform_.compile(text, platform_.compile_options(device_ids(source, 0), overrides));
    return;
  }
  check(!targets_.empty(), "no TPU is being checked against; set TORCH_PJRT_CHECK_TARGET");
  const std::optional<std::string> reason = targets_[0].refusal(text, source.devices(), overrides);
  check(!reason, "the TPU compiler for ", targets_[0].name(), " refused it: ", reason.value_or(""));
}

Compiled Compiler::build(const Source& source, int device) {
  CompileInfo& compile_info = *source.compile_info;
  const Timed timed(Span::kCompile, device, "compile " + compile_info.name);
  const int64_t start = Span::now();
  Compiled compiled;
  compiled.compile_info = source.compile_info;
  compiled.executable = share(source, platform_.compile_options(device_ids(source, device)));
  compile_info.seconds = static_cast<double>(Span::now() - start) * 1e-9;
  if (timed) {
    timed->name = (compile_info.is_from_disk ? "load " : "compile ") + compile_info.name;
    timed->metadata = {{"reason", compile_info.reason}, {"op count", str(source.op_count())}};
  }
  compiled.temporary_bytes = compiled.executable->temporary_bytes();
  try {
    if (!settings_.journal) check_targets(source);
  } catch (const Error&) {
    compiled.target_refusal = std::current_exception();
  }
  return compiled;
}

struct Compiler::Shared {
  std::mutex mutex;
  pjrt::LoadedExecutable executable;
};

// Ranks in one process must launch the very same executable: XLA:CPU pairs collectives by module.
std::shared_ptr<const pjrt::LoadedExecutable> Compiler::share(const Source& source,
                                                              const std::string& options) {
  const std::string text = source.text(TextVariant::kPlatform);
  auto shared = std::make_shared<Shared>();
  if (!source.devices().empty()) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(shared_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Shared>& known = shared_[hash_bytes(options + text)];
    if (std::shared_ptr<Shared> other = known.lock()) shared = std::move(other);
    known = shared;
  }
  const std::scoped_lock lock(shared->mutex);
  if (!shared->executable) shared->executable = load_or_compile(source, text, options);
  return {shared, &shared->executable};
}

pjrt::LoadedExecutable Compiler::load_or_compile(const Source& source, const std::string& text,
                                                 const std::string& options) {
  const pjrt::Client& client = platform_.client;
  const std::string key = platform_.identity + options + text;
  pjrt::LoadedExecutable executable;
  try {
    if (const std::optional<std::string> stored = cache_.load(key)) {
      executable = client.load(*stored);
      ++counters.cache_loads;
      source.compile_info->is_from_disk = true;
      return executable;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an entry that does not load is a miss.
  }

  try {
    executable = platform_.compile(source.annotated_text(TextVariant::kPlatform), options);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kOutOfMemory) throw;
    fail("the compiler refused ",
         describe_refusal(source, TextVariant::kPlatform, error.what(),
                          [&](const std::string& part) -> std::optional<std::string> {
                            try {
                              platform_.compile(part, options);
                            } catch (const Error& own) {
                              return own.what();
                            }
                            return std::nullopt;
                          }));
  }
  ++counters.compiles;
  counters.compiled_ops += source.op_count();
  try {
    if (cache_.enabled()) cache_.store(key, executable.executable().serialize());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): some plugins cannot serialise.
  }
  return executable;
}

std::string Compiler::target_figures(const std::string& text, const std::vector<int>& devices,
                                     const std::string& folder) {
  TargetCompiler& target = targets_.at(0);
  const std::string key = "figures from " + target.identity(devices) + text;
  const std::string chips_key =
      slice_identity(settings_.libtpu_path, settings_.slice_name) + tpu_options(devices) + text;
  DiskCache kept(folder, INT64_MAX, false);
  if (const std::optional<std::string> known = cache_.load(key)) {
    if (!kept.enabled() || kept.load(chips_key)) return *known;
  }
  const TargetCompiler::Outputs made = target.build(text, devices, kept.enabled());
  ++counters.target_compiles;
  cache_.store(key, made.figures);
  kept.store(chips_key, made.executable);
  return made.figures;
}

void Compiler::check_targets(const Source& source) {
  if (targets_.empty()) return;
  const std::string text = source.text(TextVariant::kTarget);
  const std::vector<int> devices = source.devices();
  for (TargetCompiler& target : targets_) {
    const std::string key = "accepted by " + target.identity(devices) + text;
    if (cache_.load(key)) {
      ++counters.target_cache_loads;
      continue;
    }
    if (const std::optional<std::string> reason = target.refusal(text, devices)) {
      fail("the TPU compiler for ", target.name(), " refused ",
           describe_refusal(source, TextVariant::kTarget, *reason, [&](const std::string& part) {
             return target.refusal(part, devices);
           }));
    }
    ++counters.target_compiles;
    cache_.store(key, "");
  }
}

}  // namespace torch_pjrt::runtime
