// Events that complete late and in order, on a thread of the plugin's.
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "state.h"

namespace stand_in {
namespace {

using Clock = std::chrono::steady_clock;

struct State {
  PJRT_Error* outcome() const { return code == PJRT_Error_Code{} ? nullptr : error(code, message); }

  bool is_ready = false;
  PJRT_Error_Code code{};
  std::string message;
  std::vector<std::pair<PJRT_Event_OnReadyCallback, void*>> callbacks;
};

using Event = std::shared_ptr<State>;

struct Job {
  PJRT_Event* inner;
  Clock::time_point due;
  std::function<void()> then;
  Event event;
};

std::mutex mutex;
auto& changed = *new std::condition_variable;
auto& jobs = *new std::deque<Job>;

State& state_of(PJRT_Event* event) { return **reinterpret_cast<Event*>(event); }

void await_inner(const Job& job) {
  if (job.inner == nullptr) return;
  auto await = make<PJRT_Event_Await_Args>();
  auto destroy = make<PJRT_Event_Destroy_Args>();
  await.event = destroy.event = job.inner;
  if (PJRT_Error* failure = real->PJRT_Event_Await(&await)) {
    auto message = make<PJRT_Error_Message_Args>();
    auto discard = make<PJRT_Error_Destroy_Args>();
    message.error = discard.error = failure;
    real->PJRT_Error_Message(&message);
    job.event->code = PJRT_Error_Code_INTERNAL;
    job.event->message.assign(message.message, message.message_size);
    real->PJRT_Error_Destroy(&discard);
  }
  real->PJRT_Event_Destroy(&destroy);
}

void complete_jobs() {
  while (true) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [] { return !jobs.empty(); });
    const Job job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    await_inner(job);
    std::this_thread::sleep_until(job.due);
    if (job.then) job.then();
    lock.lock();
    job.event->is_ready = true;
    lock.unlock();
    changed.notify_all();
    for (const auto& [callback, given] : job.event->callbacks)
      callback(job.event->outcome(), given);
  }
}

}  // namespace

PJRT_Event* later(PJRT_Event* inner, std::chrono::milliseconds delay, bool fails,
                  std::function<void()> then) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(complete_jobs).detach(); });
  auto event = std::make_shared<State>();
  if (fails) {
    event->code = PJRT_Error_Code_INTERNAL;
    event->message = "injected: the chip halted";
  }
  const std::scoped_lock lock(mutex);
  jobs.push_back({inner, Clock::now() + delay, std::move(then), event});
  changed.notify_all();
  return reinterpret_cast<PJRT_Event*>(new Event(event));
}

void wrap_events(PJRT_Api& api) {
  api.PJRT_Event_Destroy = [](PJRT_Event_Destroy_Args* args) -> PJRT_Error* {
    delete reinterpret_cast<Event*>(args->event);
    return nullptr;
  };
  api.PJRT_Event_IsReady = [](PJRT_Event_IsReady_Args* args) -> PJRT_Error* {
    const std::scoped_lock lock(mutex);
    args->is_ready = state_of(args->event).is_ready;
    return nullptr;
  };
  api.PJRT_Event_Await = [](PJRT_Event_Await_Args* args) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return state_of(args->event).is_ready; });
    return state_of(args->event).outcome();
  };
  api.PJRT_Event_OnReady = [](PJRT_Event_OnReady_Args* args) -> PJRT_Error* {
    State& state = state_of(args->event);
    if (const std::scoped_lock lock(mutex); !state.is_ready) {
      state.callbacks.emplace_back(args->callback, args->user_arg);
      return nullptr;
    }
    args->callback(state.outcome(), args->user_arg);
    return nullptr;
  };
  api.PJRT_Event_Error = nullptr;
  api.PJRT_Buffer_ReadyEvent = nullptr;
}

}  // namespace stand_in
