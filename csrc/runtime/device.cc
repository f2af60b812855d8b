#include "runtime/device.h"

#include <thread>
#include <utility>

#include "runtime/counters.h"

namespace torch_pjrt::runtime {
namespace {

// The host runs ahead of a compile by this many launches, and so finds more to compile meanwhile.
constexpr uint64_t kMostQueued = 256;
// A plugin allocates results at launch, so launches in flight hold memory.
constexpr size_t kMostRunning = 16;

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

}  // namespace

Device::Device(const Platform& platform, Compiler& compiler, int index)
    : client_(platform.client),
      compiler_(compiler),
      index_(index),
      info_(platform.devices.at(index)) {}

Program Device::compile(std::shared_ptr<const Source> source) {
  return compiler_.compile(std::move(source), index_);
}

CellPtr Device::upload(const void* data, const hlo::Type& type) const {
  const Timed timed(Span::kTransfer, index_, "Memcpy HtoD");
  if (timed) timed->facts = {{"bytes", str(type.bytes())}};
  return transfer(data, type);
}

CellPtr Device::transfer(const void* data, const hlo::Type& type) const {
  auto cell = std::make_shared<Cell>();
  cell->buffer = client_.upload(info_.handle, data, buffer_type(type.dtype), type.dims);
  return cell;
}

void Device::download(const Cell& cell, void* destination, size_t bytes) {
  ++counters.host_reads;
  synchronize();
  if (cell.error) std::rethrow_exception(cell.error);
  const Timed timed(Span::kTransfer, index_, "Memcpy DtoH");
  if (timed) timed->facts = {{"bytes", str(bytes)}};
  cell.buffer.download(destination, bytes);
}

CellPtr Device::copy(const Cell& cell) const {
  if (cell.error) std::rethrow_exception(cell.error);
  const Timed timed(Span::kTransfer, index_, "Memcpy DtoD");
  return std::make_shared<Cell>(cell.buffer.copy_to(info_.handle));
}

void Device::launch(Launch launch) {
  ++counters.launches;
  if (!launch.collectives.empty()) has_peers_ = true;
  enqueue([this, launch = std::move(launch)]() mutable { issue(launch); });
  const std::scoped_lock lock(mutex_);
  last_launch_ = submitted_;
}

std::shared_future<Device::Time> Device::mark() {
  auto reached = std::make_shared<std::promise<Time>>();
  std::shared_future<Time> future = reached->get_future();
  enqueue([this, reached] {
    retire(0);
    reached->set_value(std::chrono::steady_clock::now());
  });
  return future;
}

void Device::drain() {
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [this, goal = submitted_] { return issued_ >= goal; });
}

void Device::synchronize() {
  drain();
  retire(0);
  raise_unreported();
}

void Device::raise_unreported() {
  const std::scoped_lock lock(mutex_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

bool Device::is_idle() {
  if (const std::scoped_lock lock(mutex_); issued_ < last_launch_) return false;
  const std::unique_lock lock(running_mutex_, std::try_to_lock);
  return lock && std::ranges::all_of(running_, &pjrt::Event::is_ready, &Running::done);
}

void Device::enqueue(std::function<void()> step) {
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return submitted_ - issued_ < kMostQueued; });
  if (!std::exchange(has_thread_, true)) std::thread(&Device::work, this).detach();
  queue_.push_back(std::move(step));
  ++submitted_;
  lock.unlock();
  queued_.notify_one();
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
  std::exception_ptr error;
  for (const CellPtr& input : launch.inputs) error = error ? error : input->error;
  const auto attempt = [&](const auto& step) {
    try {
      step();
    } catch (...) {
      error = error ? error : std::current_exception();
    }
  };
  // Even if it cannot run: nothing may be compiling after a drain.
  if (launch.program.valid()) attempt([&] { launch.program.get(); });

  // The others are told of a failure too, or they would wait for this rank.
  bool is_agreed = launch.program.valid() || !launch.take_apart;
  if (is_agreed && !launch.collectives.empty()) {
    const GroupCall& first = *launch.collectives[0];
    attempt([&] {
      is_agreed =
          first.group->agree(first, {!launch.take_apart, launch.fingerprint, error != nullptr});
    });
  }
  if (!is_agreed) {
    const auto take_apart = std::move(launch.take_apart);
    std::vector<Launch> pieces = take_apart(std::move(launch));
    counters.launches += std::ssize(pieces) - 1;
    for (Launch& piece : pieces) {
      issue(piece);
      piece = {};
    }
    return;
  }

  if (!error) attempt([&] { launch.program.valid() ? execute(launch) : exchange_on_host(launch); });
  if (error) report(error);
  for (const CellPtr& output : launch.outputs) output->error = error;
  counters.collectives += std::ssize(launch.collectives);
  if (launch.take_apart) counters.fused_collectives += std::ssize(launch.collectives);
}

void Device::exchange_on_host(const Launch& launch) const {
  const GroupCall& call = *launch.collectives[0];
  const Timed timed(Span::kLaunch, index_, call.description);
  const hlo::Type type = call.collective.result(call.operand, call.group->size());
  const auto operand = std::make_unique_for_overwrite<std::byte[]>(call.operand.bytes());
  const auto spare = std::make_unique_for_overwrite<std::byte[]>(type.bytes());
  launch.inputs[0]->buffer.download(operand.get(), call.operand.bytes());
  launch.outputs[0]->buffer =
      std::move(upload(call.group->run_on_host(call, operand.get(), spare.get()), type)->buffer);
}

void Device::execute(Launch& launch) {
  const Compiled& compiled = launch.program.get();
  if (compiled.target_refusal) report(compiled.target_refusal);
  memory_.reach(launch.live_bytes + compiled.temporary_bytes);

  if (!launch.words.empty()) {
    launch.inputs.push_back(transfer(launch.words.data(), {hlo::kU32, {std::ssize(launch.words)}}));
  }
  if (!launch.doubles.empty()) {
    launch.inputs.push_back(
        transfer(launch.doubles.data(), {hlo::kF64, {std::ssize(launch.doubles)}}));
  }
  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(launch.inputs.size());
  for (const CellPtr& input : launch.inputs) arguments.push_back(input->buffer.get());

  retire(kMostRunning - 1);
  std::vector<pjrt::Buffer> results(launch.outputs.size() + (launch.checks.empty() ? 0 : 1));
  const GroupCallPtr first = launch.collectives.empty() ? nullptr : launch.collectives[0];
  if (const std::scoped_lock lock(running_mutex_); stuck_) std::rethrow_exception(stuck_);
  const int64_t start = tracer.is_on() ? Span::now() : 0;
  Running running{compiled.executable->execute(arguments, results, first ? info_.handle : nullptr,
                                               first ? first->group->launch_id(*first) : 0),
                  {},
                  std::move(launch.checks),
                  launch.program,
                  first};
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    launch.outputs[i]->buffer = std::move(results[i]);
  }
  if (!running.checks.empty()) running.flags = std::move(results.back());
  if (start != 0) trace(launch, start, running.done);
  const std::scoped_lock lock(running_mutex_);
  running_.push_back(std::move(running));
}

void Device::trace(Launch& launch, int64_t start, const pjrt::Event& done) const {
  const SpanPtr span = launch.span ? launch.span : std::make_shared<Span>();
  span->name = launch.program.get().story->name + span->name;
  span->device = index_;
  span->start = start;
  tracer.add(span);
  done.on_ready([span] { span->end = Span::now(); });
}

void Device::retire(size_t keep) {
  const std::scoped_lock lock(running_mutex_);
  // A rank that dies after agreeing leaves the others' chips waiting for ever.
  for (size_t i = 0; i + keep < running_.size() && !stuck_; ++i) {
    const GroupCallPtr& call = running_[i].first_collective;
    if (call && !running_[i].done.wait_for(call->timeout)) {
      stuck_ = std::make_exception_ptr(
          call->group->explain(*call, "its program did not finish in time"));
    }
  }
  if (stuck_) return report(stuck_);
  // Launches finish in order, so waiting for the newest first saves waking for each.
  for (size_t i = running_.size(); i > keep; --i) {
    try {
      running_[i - keep - 1].done.wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): raised again below, in order.
    }
  }
  for (; running_.size() > keep; running_.pop_front()) {
    const Running& oldest = running_.front();
    try {
      oldest.done.wait();
      std::vector<int64_t> flags(2 * oldest.checks.size());
      if (!flags.empty()) oldest.flags.download(flags.data(), flags.size() * sizeof(int64_t));
      for (size_t i = 0; i < oldest.checks.size(); ++i) {
        if (flags[2 * i] != 0) throw oldest.checks[i](flags[(2 * i) + 1]);
      }
    } catch (...) {
      report(std::current_exception());
    }
  }
}

void Device::report(std::exception_ptr error) {
  const std::scoped_lock lock(mutex_);
  if (!error_) error_ = std::move(error);
}

}  // namespace torch_pjrt::runtime
