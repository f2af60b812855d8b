#include "runtime/launch/device.h"

#include <iomanip>
#include <ranges>
#include <thread>
#include <utility>

#include "runtime/counters.h"
#include "runtime/launch/agreement.h"
#include "runtime/waiting.h"

namespace torch_pjrt::runtime {
namespace {

// The host runs ahead of a compile by this many launches, and so finds more to compile meanwhile.
constexpr uint64_t kMaxQueued = 256;
// A plugin allocates results at launch, so launches in flight hold memory.
constexpr size_t kMaxRunning = 16;
// A download holds its buffer, so programs wait rather than get further ahead of the copies.
constexpr int64_t kMaxDownloadingBytes = int64_t{2} << 30;
constexpr size_t kMaxUploadedScalars = 256;

PJRT_Buffer_Type buffer_type(hlo::DType dtype) {
  static constexpr std::array kTypes{
      PJRT_Buffer_Type_PRED,       PJRT_Buffer_Type_S8,        PJRT_Buffer_Type_S16,
      PJRT_Buffer_Type_S32,        PJRT_Buffer_Type_S64,       PJRT_Buffer_Type_U8,
      PJRT_Buffer_Type_U16,        PJRT_Buffer_Type_U32,       PJRT_Buffer_Type_U64,
      PJRT_Buffer_Type_F8E4M3FN,   PJRT_Buffer_Type_F8E5M2,    PJRT_Buffer_Type_F8E4M3FNUZ,
      PJRT_Buffer_Type_F8E5M2FNUZ, PJRT_Buffer_Type_F8E8M0FNU, PJRT_Buffer_Type_F16,
      PJRT_Buffer_Type_BF16,       PJRT_Buffer_Type_F32,       PJRT_Buffer_Type_F64,
      PJRT_Buffer_Type_C64,        PJRT_Buffer_Type_C128};
  return kTypes[static_cast<size_t>(dtype)];
}

std::string in_units(int64_t bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return str(std::fixed, std::setprecision(unit == 0 ? 0 : 2), amount, " ", kUnits.at(unit));
}

std::vector<OutcomePtr> outcomes_of(const std::vector<CellPtr>& cells) {
  std::vector<OutcomePtr> outcomes;
  outcomes.reserve(cells.size());
  for (const CellPtr& cell : cells) outcomes.push_back(cell->outcome);
  return outcomes;
}

bool overwrites(const CellPtr& output) { return !output->backups.empty(); }

// Whether its own checks decide all that it overwrites, as for a write to a cache by index. The
// checks of a backward pass do not count: they repeat the forward pass's, which would fail first.
bool overwrites_after_own_checks(const Launch& launch) {
  if (launch.checks.empty() || launch.phase == Phase::kBackward) return false;
  const auto any = std::make_shared<Failure>();
  const std::vector<FailurePtr> reached = launch.dataflow->propagate(
      std::vector<FailurePtr>(launch.inputs.size()), [&](size_t) { return FailurePtr(any); });
  for (size_t i = 0; i < reached.size(); ++i) {
    if (!reached[i] && overwrites(launch.outputs[i])) return false;
  }
  return true;
}

}  // namespace

Device::Device(const Platform& platform, Compiler& compiler, int index)
    : client_(platform.client),
      compiler_(compiler),
      index_(index),
      is_cpu_(platform.kind == PlatformKind::kCpu),
      info_(platform.devices.at(index)) {}

Program Device::compile(std::shared_ptr<const Source> source) {
  return compiler_.compile(std::move(source), index_);
}

CellPtr Device::upload(const void* data, const hlo::Type& type) const {
  const Timed timed(Span::kTransfer, index_, "Memcpy HtoD");
  if (timed) timed->metadata = {{"bytes", str(type.bytes())}};
  try {
    return transfer(data, type);
  } catch (const Error& error) {
    throw out_of_memory(str("a tensor of ", type, " needs ", in_units(type.bytes())), error);
  }
}

CellPtr Device::repack_on_host(const CellPtr& cell, const hlo::Type& from, const hlo::Type& to,
                               const Repack& repack) {
  auto result = std::make_shared<Cell>();
  result->launch_number =
      enqueue([this, cell, from, to, repack, result, number = cell->launch_number] {
        in_flight_.retire_through(number);
        if (const FailurePtr failure = cell->outcome->failure())
          return result->outcome->fail(failure);
        try {
          std::vector<std::byte> before(from.bytes()), after(to.bytes());
          cell->buffer.download(before.data(), before.size());
          repack(before.data(), after.data());
          result->buffer = std::move(upload(after.data(), to)->buffer);
        } catch (...) {
          result->outcome->fail(unraised_.add(std::current_exception()));
        }
      });
  return result;
}

// Any other error stays as it is.
Error Device::out_of_memory(const std::string& need, const Error& cause) const {
  if (cause.kind() != ErrorKind::kOutOfMemory) return cause;
  return {cause.kind(),
          str("out of memory on tpu:", index_, ": ", need, ", and the device has ",
              info_.memory_bytes ? in_units(*info_.memory_bytes) : "an unknown amount",
              ", of which tensors hold or await ", in_units(memory_.stats().bytes.current),
              ". The plugin said: ", cause.what())};
}

CellPtr Device::transfer(const void* data, const hlo::Type& type) const {
  auto cell = std::make_shared<Cell>();
  cell->buffer = client_.upload(info_.handle, data, buffer_type(type.dtype), type.dims);
  return cell;
}

void Device::download(const Cell& cell, void* destination, size_t bytes) {
  ++counters.host_reads;
  // A training loop learns of a failed peer where it reads its loss, which came before the
  // gradients' collectives.
  const uint64_t last = std::max<uint64_t>(cell.launch_number, last_collective_);
  wait_until_issued(std::max<uint64_t>(last, last_download_));
  in_flight_.retire_through(last);
  await_downloads();
  // Tensors return to their old values only once the failure has reached all that it will.
  if (unraised_.has_any() || cell.outcome->failure()) synchronize(OtherThreads::kNone);
  raise_if_failed(cell);
  const Timed timed(Span::kTransfer, index_, "Memcpy DtoH");
  if (timed) timed->metadata = {{"bytes", str(bytes)}};
  cell.buffer.download(destination, bytes);
}

void Device::start_download(CellPtr cell, DownloadPtr download) {
  download->outcome = cell->outcome;
  download->launch_number = cell->launch_number;
  last_download_ = enqueue([this, cell = std::move(cell), download = std::move(download)] {
    try {
      if (const FailurePtr failure = cell->outcome->failure()) {
        if (failure->is_raised) unraised_.add(failure->on_read());
        return download->finish();
      }
      pjrt::Event arrived = cell->buffer.start_download(download->destination, download->bytes);
      arrived.on_ready([download] {
        if (download->then) download->then();
        download->finish();
      });
      const std::scoped_lock lock(mutex_);
      downloads_.emplace_back(download, std::move(arrived));
    } catch (...) {
      unraised_.add(std::current_exception());
      download->finish();
    }
    await_downloads(kMaxDownloadingBytes);
  });
}

// The plugin may have failed to copy a value that is good.
bool Device::forget_finished_downloads() {
  const std::scoped_lock lock(mutex_);
  for (; !downloads_.empty(); downloads_.pop_front()) {
    const auto& [download, arrived] = downloads_.front();
    if (!download->is_done()) return false;
    try {
      arrived.wait();
    } catch (...) {
      if (!download->outcome->failure()) unraised_.add(std::current_exception());
    }
  }
  return true;
}

void Device::await_downloads(int64_t bytes_left) {
  if (last_download_ == 0) return;
  std::vector<DownloadPtr> awaited;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [download, arrived] : std::views::reverse(downloads_)) {
      bytes_left -= download->bytes;
      if (bytes_left < 0) awaited.push_back(download);
    }
  }
  for (const DownloadPtr& download : awaited) await(*download);
  forget_finished_downloads();
}

FailurePtr Device::await(const Download& download) {
  wait_until_issued(download.launch_number);
  in_flight_.retire_through(download.launch_number);
  try {
    in_flight_.check_usable();  // If not, the bytes would never come.
  } catch (...) {
    return unraised_.add(std::current_exception());
  }
  wait_for(download.done);
  return download.outcome->failure();
}

void Device::raise_if_failed(const Cell& cell) {
  const FailurePtr failure = cell.outcome->failure();
  if (!failure) return;
  failure->is_raised = true;
  restore_old_values();
  std::rethrow_exception(failure->on_read());
}

void Device::prepare_copy(const Cell& cell) {
  drain();
  in_flight_.await_checks();
  if (cell.outcome->failure()) synchronize(OtherThreads::kNone);
  raise_if_failed(cell);
}

CellPtr Device::copy(const Cell& cell) const {
  const Timed timed(Span::kTransfer, index_, "Memcpy DtoD");
  return std::make_shared<Cell>(cell.buffer.copy_to(info_.handle));
}

void Device::launch(Launch launch) {
  ++counters.launches;
  const bool has_collectives = !launch.collectives.empty();
  if (has_collectives) has_peers_ = true;
  const std::vector<CellPtr> outputs = launch.outputs;
  last_launch_ = enqueue([this, launch = std::move(launch)]() mutable { issue(launch); });
  for (const CellPtr& output : outputs) output->launch_number = last_launch_;
  if (has_collectives) last_collective_ = last_launch_.load();
}

void Device::release_unless_failed(CellPtr result, std::weak_ptr<Backup> backup) {
  enqueue([this, outcome = result->outcome, backup = std::move(backup)] {
    in_flight_.await_checks();
    if (!outcome->failure()) Backup::release(backup);
  });
}

std::shared_future<Device::Time> Device::mark() {
  auto reached = std::make_shared<std::promise<Time>>();
  std::shared_future<Time> future = reached->get_future();
  enqueue([this, reached] {
    in_flight_.retire(0);
    await_downloads();
    reached->set_value(std::chrono::steady_clock::now());
  });
  return future;
}

void Device::wait_until_issued(uint64_t goal) {
  std::unique_lock lock(mutex_);
  while (!progress_.wait_for(lock, kInterruptPeriod, [&] { return issued_ >= goal; })) {
    lock.unlock();
    check_interrupt.load()();
    lock.lock();
  }
}

void Device::limit_queue_depth() {
  const uint64_t issued = issued_, submitted = submitted_;
  if (submitted - issued > kMaxQueued) wait_until_issued(submitted - kMaxQueued);
}

void Device::drain() { wait_until_issued(submitted_); }

void Device::free_memory() {
  drain();
  in_flight_.retire(0);
  drop_programs();
}

void Device::synchronize(OtherThreads others) {
  drain();
  in_flight_.retire(0);
  await_downloads();
  raise_pending_error(others);
}

void Device::raise_pending_error(OtherThreads others) {
  const std::exception_ptr error = unraised_.take(others);
  if (!error) return;
  restore_old_values();
  std::rethrow_exception(error);
}

bool Device::is_idle() {
  return issued_ >= std::max<uint64_t>(last_launch_, last_download_) && in_flight_.is_idle() &&
         forget_finished_downloads();
}

uint64_t Device::enqueue(std::function<void()> step) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(has_thread_, true)) std::thread(&Device::work, this).detach();
  queue_.push_back(std::move(step));
  const uint64_t number = ++submitted_;
  lock.unlock();
  queued_.notify_one();
  return number;
}

void Device::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [&] { return !queue_.empty(); });
    {
      const std::function<void()> step = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      step();
    }
    lock.lock();
    ++issued_;
    progress_.notify_all();
  }
}

void Device::issue(Launch& launch) {
  await_inputs(launch);
  FailurePtr inherited;
  for (const CellPtr& input : launch.inputs) {
    if (!inherited) inherited = input->outcome->failure();
  }
  std::exception_ptr error;
  const auto attempt = [&](const auto& step) {
    try {
      step();
    } catch (...) {
      error = error ? error : std::current_exception();
    }
  };
  // Even if it cannot run: nothing may be compiling after a drain.
  if (launch.program.valid()) attempt([&] { launch.program.get(); });
  if (inherited && launch.collectives.empty()) return issue_unaffected(launch);

  // The others are told of a failure too, or they would wait for this rank.
  bool is_agreed = launch.program.valid() || !launch.is_fused;
  if (is_agreed && !launch.collectives.empty()) {
    attempt([&] {
      launch.id = agree_to_launch(launch, error || inherited).value_or(0);
      is_agreed = launch.id != 0;
    });
  }
  if (!is_agreed) {
    std::vector<Launch> pieces = launch.dataflow->around_collectives(launch);
    launch = {};
    counters.launches += std::ssize(pieces) - 1;
    for (Launch& piece : pieces) {
      issue(piece);
      piece = {};
    }
    return;
  }

  // A launch that another rank has failed keeps its backups, as one with a failed input does.
  const auto release_backups = [&] {
    for (const CellPtr& output : launch.outputs) output->release_backups();
  };
  if (launch.program.valid() && (!error || launch.collectives.empty())) release_backups();
  if (!error && !inherited) {
    attempt([&] { launch.program.valid() ? execute(launch) : exchange_on_host(launch); });
    if (!error && !launch.program.valid()) release_backups();
  }
  if (error || inherited) {
    const FailurePtr failure = inherited ? inherited : unraised_.add(error);
    // The other ranks raise, so this one must too.
    if (inherited) unraised_.add(inherited->cause, inherited->thread, true);
    for (const CellPtr& output : launch.outputs) fail_output(*output, failure);
    for (const GroupCallPtr& call : launch.collectives) {
      if (call->group->is_aborted()) has_lost_group_ = true;
    }
  }
  counters.collectives += std::ssize(launch.collectives);
  if (launch.is_fused) counters.fused_collectives += std::ssize(launch.collectives);
}

// Most launches run before it is known whether their inputs are good, and are marked afterwards.
// That is too late for one that consumes a tensor's old values, or sends its own to other ranks.
void Device::await_inputs(const Launch& launch) {
  const bool consumes = std::ranges::any_of(launch.outputs, overwrites);
  // Weights are worth waiting for the whole backward pass, which could fail in any program.
  const bool was_in_optimizer =
      std::exchange(is_in_optimizer_, launch.phase == Phase::kOptimizer && consumes);
  // XLA:CPU runs independent programs at once, and a collective blocks one of its few threads.
  if (is_cpu_ && launch.program.valid() && !launch.collectives.empty()) {
    in_flight_.retire_through(last_issued_collective_);
    last_issued_collective_ = issued_ + 1;
  }
  if (is_in_optimizer_ && !was_in_optimizer) return in_flight_.retire(0);
  if (!launch.collectives.empty() ||
      (consumes && in_flight_.has_checks() && !overwrites_after_own_checks(launch))) {
    in_flight_.await_checks();
  }
}

// A program holds whatever was recorded, so a failure must not take unrelated results with it.
void Device::issue_unaffected(Launch& launch) {
  std::vector<FailurePtr> inputs;
  inputs.reserve(launch.inputs.size());
  for (const CellPtr& input : launch.inputs) inputs.push_back(input->outcome->failure());
  const std::vector<FailurePtr> outputs = launch.dataflow->propagate(inputs, nullptr);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i]) fail_output(*launch.outputs[i], outputs[i]);
  }
  Launch rest = launch.dataflow->unaffected_part(launch, inputs);
  if (rest.program.valid()) issue(rest);
}

// A tensor returns to its old values only once the thread that wrote it has been told.
void Device::fail_output(const Cell& output, const FailurePtr& failure) {
  if (output.backups.empty()) return output.outcome->fail(failure);
  const Thread& thread = output.writer ? output.writer : failure->thread;
  output.outcome->fail(unraised_.add(failure->cause, thread, true));
}

void Device::exchange_on_host(const Launch& launch) const {
  const GroupCall& call = *launch.collectives[0];
  const Timed timed(Span::kLaunch, index_, call.description);
  int64_t bytes = 0;
  for (const hlo::Type& type : call.operands) bytes += type.bytes();
  const auto operands = std::make_unique_for_overwrite<std::byte[]>(bytes);
  std::byte* next = operands.get();
  for (size_t i = 0; i < call.operands.size(); next += call.operands[i++].bytes()) {
    launch.inputs[i]->buffer.download(next, call.operands[i].bytes());
  }
  call.group->run_on_host(call, operands.get(), [&](size_t i, const std::byte* result) {
    const hlo::Type type = call.collective.result(call.operands[i], call.group->size());
    launch.outputs[i]->buffer = std::move(upload(result, type)->buffer);
  });
}

void Device::execute(Launch& launch) {
  const Compiled& compiled = launch.program.get();
  if (compiled.target_refusal) unraised_.add(compiled.target_refusal);
  memory_.reach(launch.live_bytes + compiled.temporary_bytes);

  in_flight_.retire(kMaxRunning - 1);
  in_flight_.check_usable();
  const auto explain = [this, name = compiled.compile_info, results = launch.new_bytes,
                        temporary = compiled.temporary_bytes](const Error& cause) {
    return out_of_memory(str(name->name, " needs ", in_units(results), " for its results and ",
                             in_units(temporary), " while it runs"),
                         cause);
  };
  const auto is_consumed = [](const CellPtr& input) { return input->buffer.is_deleted(); };
  for (bool is_last_try = false;; is_last_try = true) {
    try {
      InFlight::Running running = start(launch, compiled);
      running.explain = explain;
      return in_flight_.add(std::move(running));
    } catch (const Error& error) {
      if (is_last_try || error.kind() != ErrorKind::kOutOfMemory ||
          std::ranges::any_of(launch.inputs, is_consumed)) {
        throw explain(error);
      }
    }
    // Launches in flight hold their inputs and temporaries, and a loaded program its code.
    in_flight_.retire(0);
    drop_programs();
  }
}

// Most programs get the same scalars at each launch.
CellPtr Device::transfer_words(const std::vector<uint32_t>& words) {
  Key key(words.begin(), words.end());
  if (const CellPtr* known = uploaded_words_.find(key)) return *known;
  const CellPtr cell = transfer(words.data(), {hlo::kU32, {std::ssize(words)}});
  return uploaded_words_.insert(std::move(key), kMaxUploadedScalars) = cell;
}

InFlight::Running Device::start(Launch& launch, const Compiled& compiled) {
  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(launch.inputs.size() + 2);
  for (const CellPtr& input : launch.inputs) arguments.push_back(input->buffer.get());
  const CellPtr words = launch.words.empty() ? nullptr : transfer_words(launch.words);
  const CellPtr doubles =
      launch.doubles.empty()
          ? nullptr
          : transfer(launch.doubles.data(), {hlo::kF64, {std::ssize(launch.doubles)}});
  for (const CellPtr& scalars : {words, doubles}) {
    if (scalars) arguments.push_back(scalars->buffer.get());
  }

  std::vector<pjrt::Buffer> results(launch.outputs.size() + (launch.checks.empty() ? 0 : 1));
  const GroupCallPtr first = launch.collectives.empty() ? nullptr : launch.collectives[0];
  const int64_t began = tracer.is_on() ? Span::now() : 0;
  pjrt::Event done =
      compiled.executable->execute(arguments, results, first ? info_.handle : nullptr, launch.id);
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    launch.outputs[i]->buffer = std::move(results[i]);
  }
  if (began != 0) trace(launch, began, done);
  return {.number = issued_ + 1,
          .done = std::move(done),
          .flags = launch.checks.empty() ? pjrt::Buffer() : std::move(results.back()),
          .checks = std::move(launch.checks),
          .inputs = outcomes_of(launch.inputs),
          .outputs = outcomes_of(launch.outputs),
          .dataflow = launch.dataflow,
          .program = launch.program,
          .first_collective = first,
          .explain = nullptr};
}

void Device::trace(Launch& launch, int64_t start, const pjrt::Event& done) const {
  const SpanPtr span = launch.span ? launch.span : std::make_shared<Span>();
  span->name = launch.program.get().compile_info->name + span->name;
  span->device = index_;
  span->start = start;
  tracer.add(span);
  done.on_ready([span] { span->end = Span::now(); });
}

}  // namespace torch_pjrt::runtime
