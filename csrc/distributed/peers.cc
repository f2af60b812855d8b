#include "distributed/peers.h"

#include <random>
#include <thread>

#include "distributed/host_collectives.h"
#include "runtime/switches.h"

namespace torch_pjrt::distributed {
namespace {

using namespace std::chrono_literals;

// A rank that has waited this long writes its collective to the store.
constexpr auto kPollPeriod = 250ms;
// How long the others get to say where they are, once something has gone wrong.
constexpr auto kReportTimeout = 6 * kPollPeriod;
constexpr auto kIdle = 3s;
constexpr size_t kMaxNamed = 8;
constexpr const char* kAwaited = "awaited";

int64_t random_number() {
  std::random_device source;
  return std::uniform_int_distribution<int64_t>(2)(source);
}

// Shared by the ranks whose devices one client reaches.
int64_t client_token() {
  static const int64_t own = random_number();
  const runtime::Settings& settings = backend::context().settings;
  return settings.job_store ? ~int64_t{settings.slice_number} : own;
}

std::string note_of(const GroupCall& call) { return str(call.sequence, " ", call.description); }

std::string name_of(const GroupCall& call) {
  return str("tpu_dist: ", call.description, ", the group's collective number ", call.sequence,
             " (called at ", call.site, "),");
}

}  // namespace

std::string brief(const std::exception& error) {
  std::string words = error.what();
  if (words.starts_with('[')) words.erase(0, words.find("] ") + 2);
  return words.substr(0, std::min(words.find(". "), words.find('\n')));
}

void Peers::connect(const GroupCall& first, backend::Queue& queue) {
  record_on(queue);
  const std::vector<int> devices = find_devices(first, queue);
  const int slice_size = backend::context().settings.slice_size;
  const bool uses_host = runtime::switches.subgroups_use_host && size() < slice_size;
  replicas_ = devices.empty() || uses_host ? runtime::ReplicaGroups{{}, {hlo::range(size())}}
                                           : runtime::replica_groups_of(devices, slice_size);
}

std::vector<int> Peers::find_devices(const GroupCall& first, backend::Queue& queue) {
  if (!members_.gloo) {
    const std::vector<pjrt::DeviceInfo> slice = backend::context().compiler.target_devices();
    std::vector<int> devices = members_.global_ranks;
    for (int& device : devices) device = device < std::ssize(slice) ? slice[device].id : device;
    return devices;
  }
  std::thread([weak = weak_from_this()] {
    for (;; std::this_thread::sleep_for(kPollPeriod)) {
      const std::shared_ptr<Peers> peers = weak.lock();
      if (!peers) return;
      peers->watch();
    }
  }).detach();

  hlo::Dims numbers(size()), slices(size());
  numbers[members_.rank] = queue.device.info().id;
  slices[members_.rank] = backend::context().settings.slice_number;
  numbers.insert(numbers.end(), {client_token(), ~client_token(), random_number()});
  numbers = exchange(first, kRecording, hlo::join(numbers, slices));
  id_ = numbers[size() + 2];
  slices_.assign(numbers.end() - size(), numbers.end());
  const std::vector<int> devices(numbers.begin(), numbers.begin() + size());
  const bool is_spanned = numbers[size()] == ~numbers[size() + 1] &&
                          std::set(devices.begin(), devices.end()).size() == devices.size();
  return is_spanned ? devices : std::vector<int>();
}

std::vector<int64_t> Peers::largest(const GroupCall& next, std::vector<int64_t> numbers) {
  return exchange(next, kRecording, std::move(numbers));
}

runtime::GroupCallPtr Peers::repeat(const GroupCall& call) {
  auto next = std::make_shared<GroupCall>(call);
  next->sequence = ++sequence;
  next->timeout = timeout;
  return next;
}

std::optional<hlo::Dims> Peers::agree(const GroupCall& first, const runtime::Proposal& proposal) {
  const auto hash = static_cast<int64_t>(proposal.hash);
  const int64_t failed = proposal.has_failed ? members_.global_ranks[members_.rank] : -1;
  while (true) {
    const hlo::Dims most = exchange(
        first, kLaunching, hlo::join({hash, ~hash, proposal.extent, failed}, proposal.numbers));
    const bool is_same = most[0] == ~most[1];
    if (is_same && most[3] < 0) return hlo::Dims(most.begin() + 4, most.end());
    if (proposal.extent < most[2]) continue;  // The ranks that proposed more now propose less.
    if (proposal.extent != runtime::Proposal::kCollective) return std::nullopt;
    if (!is_same) throw explain(first, "the ranks called different collectives");
    fail_as(ErrorKind::kDistributed, name_of(first), " failed: rank ", most[3],
            " could not compute its input");
  }
}

// All-reduce by recursive doubling. A number may arrive twice, which changes no maximum.
std::vector<int64_t> Peers::exchange(const GroupCall& call, Tag waiter,
                                     std::vector<int64_t> numbers) {
  const Clock::time_point start = Clock::now();
  {
    const std::scoped_lock lock(mutex_);
    if (!failure_.empty()) throw Error(ErrorKind::kDistributed, failure_);
    waits_[waiter] = {note_of(call), start};
  }
  const auto left = [&] {
    return std::max(
        1ms, std::chrono::ceil<std::chrono::milliseconds>(start + call.timeout - Clock::now()));
  };
  std::vector<int64_t> theirs(numbers.size());
  const int64_t bytes = std::ssize(numbers) * 8;
  std::vector out{bytes_at(numbers.data(), bytes)}, in{bytes_at(theirs.data(), bytes)};
  try {
    for (int distance = 1; distance < size(); distance *= 2) {
      const auto received = members_.gloo->recv(in, (members_.rank + distance) % size(), waiter);
      const auto sent =
          members_.gloo->send(out, (members_.rank + size() - distance) % size(), waiter);
      received->wait(left());
      sent->wait(left());
      for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = std::max(numbers[i], theirs[i]);
    }
  } catch (const std::exception& error) {
    throw explain(call, left() == 1ms ? str("timed out after ", call.timeout.count(), " ms")
                                      : str("a rank has ended or given up (", brief(error), ")"));
  }
  const std::scoped_lock lock(mutex_);
  waits_[waiter] = {};
  return numbers;
}

void Peers::run_on_host(const GroupCall& call, std::byte* operands, const Deliver& deliver) {
  try {
    run_over_gloo(*members_.gloo, call, operands, deliver);
  } catch (const Error&) {
    throw;  // It comes from this rank's device, and the group is still usable.
  } catch (const std::exception& error) {
    throw explain(call, brief(error));
  }
}

bool Peers::is_aborted() {
  const std::scoped_lock lock(mutex_);
  return !failure_.empty();
}

void Peers::abort(const std::string& why) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = why;
  waits_ = {};
  queue_ = nullptr;
}

Error Peers::explain(const GroupCall& call, const std::string& cause) {
  std::string message = str(name_of(call), " failed: ", cause);
  try {
    message += describe_missing_ranks(call);
  } catch (const std::exception&) {
    message += "; the store is gone too, so the rank that hosts it has ended";
  }
  abort(message);
  return {ErrorKind::kDistributed, message};
}

std::string Peers::describe_missing_ranks(const GroupCall& call) {
  const std::string own = note_of(call), prefix = str(call.sequence, " ");
  post(own);
  std::map<int, std::string> notes;
  const Clock::time_point end = Clock::now() + kReportTimeout;
  while (true) {
    for (int rank : members_.global_ranks) {
      const std::string key = str("rank ", rank);
      if (notes.contains(rank) || !members_.store->check({key})) continue;
      const std::string note = members_.store->get_to_str(key);
      if (note.starts_with(prefix)) notes[rank] = note;
    }
    if (std::ssize(notes) == size() || Clock::now() >= end) break;
    std::this_thread::sleep_for(kPollPeriod);
  }
  std::string words;
  size_t odd = 0;
  for (int rank : members_.global_ranks) {
    const std::string& note = notes[rank];
    if (note == own || ++odd > kMaxNamed) continue;
    words += str("; rank ", rank,
                 note.empty() ? " is missing" : " called " + note.substr(prefix.size()));
  }
  return odd > kMaxNamed ? str(words, "; and ", odd - kMaxNamed, " more") : words;
}

void Peers::post(const std::string& note) {
  members_.store->set(str("rank ", members_.global_ranks[members_.rank]), note);
  members_.store->set(kAwaited, note);
}

void Peers::watch() {
  std::string note;
  {
    const std::scoped_lock lock(mutex_);
    // The launching thread is at the earlier collective.
    Wait& wait = waits_[waits_[kLaunching].since == Clock::time_point() ? kRecording : kLaunching];
    if (Clock::now() - wait.since >= kPollPeriod) note = std::exchange(wait.note, {});
  }
  try {
    if (!note.empty()) post(note);
    start_awaited_work();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the waiting rank reports it.
  }
}

// A rank that waits on the host for another, as at a gloo barrier, may hold the very collective
// that the other is waiting for.
void Peers::start_awaited_work() {
  backend::Queue* queue = queue_;
  if (queue == nullptr) return;
  std::unique_lock lock(queue->mutex, std::try_to_lock);
  if (!lock) return;
  if (std::exchange(last_op_, queue->recorder.op_number()) != queue->recorder.op_number()) {
    last_op_seen_ = Clock::now();
  }
  const GroupCall* first = queue->recorder.first_collective(this);
  if (first == nullptr || Clock::now() - last_op_seen_ < kIdle) return;
  const uint64_t held = first->sequence;
  lock.unlock();
  if (members_.store->check({kAwaited}) &&
      std::stoull(members_.store->get_to_str(kAwaited)) >= held) {
    queue->flush();
  }
}

}  // namespace torch_pjrt::distributed
