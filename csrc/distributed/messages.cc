#include "distributed/messages.h"

#include <ATen/ops/empty.h>

#include <future>
#include <thread>

#include "backend/device/dtypes.h"
#include "backend/device/errors.h"
#include "backend/dispatch/recording.h"
#include "distributed/dry_messages.h"
#include "distributed/host_collectives.h"

namespace torch_pjrt::distributed {
namespace {

// Gloo ends the process on a message too long for its buffer. This way it is never matched.
int tag_for(int tag, const Tensor& tensor) {
  return kFirstUserTag + static_cast<int>(hash_combine(hash_combine(1, tag), tensor.nbytes()) %
                                          (INT32_MAX - kFirstUserTag));
}

// A message may be polled for longer than any collective would be waited for.
constexpr std::chrono::hours kWhilePolled(24 * 365);

// Gloo learns that a message is done only in a blocking wait, so that gets a thread.
template <class Wait>
std::shared_future<void> in_background(Wait wait) {
  std::packaged_task<void()> task(std::move(wait));
  std::shared_future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

// It is raised as it is, since the message is not at fault.
struct FailedSource final : std::exception {
  explicit FailedSource(runtime::FailurePtr failure) : failure(std::move(failure)) {}

  runtime::FailurePtr failure;
};

void check_peer(const Request& request, const Membership& members, std::optional<int> peer) {
  const int64_t size = std::ssize(members.global_ranks);
  check_as(ErrorKind::kValue, !peer || (*peer >= 0 && *peer < size && *peer != members.rank),
           request.name, ": expected another rank of a group of ", size, ", got ",
           peer.value_or(0));
}

class Message final : public c10d::Work {
 public:
  Message(const Request& request, const Membership& members, Tensor tensor, std::optional<int> peer,
          bool is_send)
      : Work(members.rank, is_send ? c10d::OpType::SEND : c10d::OpType::RECV),
        tensor_(std::move(tensor)),
        timeout_(request.timeout) {
    name_ = str("tpu_dist: ", request.name, " of ",
                hlo::Type{backend::stored_dtype(tensor_.scalar_type()), tensor_.sizes().vec()},
                is_send ? " to " : " from ",
                peer ? str("rank ", members.global_ranks[*peer]) : "any rank");
  }

  // A send must arrive even if its handle is dropped, so its thread holds all that it needs.
  ~Message() override {
    if (!work_ || completed_ || !polled_.valid()) return;
    try {
      work_->abort();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peer times out.
    }
  }

  // `post` gives gloo's work for the bytes.
  template <class Post>
  void start_receive(Post post) {
    queue().flush();  // The peer may need this rank's earlier collectives first.
    host_ = at::empty(tensor_.sizes(), tensor_.options().device(at::kCPU));
    Tensors bytes{host_.view(-1).view(at::kByte)};
    named([&] { work_ = post(bytes); });
  }

  // Gloo pairs messages by their order, so each is posted after the last.
  void start_send(Peers& peers, int peer, int tag) {
    const auto size = static_cast<int64_t>(tensor_.nbytes());
    const auto memory = std::make_shared_for_overwrite<std::byte[]>(size + 1);
    const auto copy = std::make_shared<runtime::Download>(memory.get(), size, memory);
    if (size > 0) backend::download_later(queue(), tensor_, copy);
    queue().flush();
    std::promise<void> own_turn;
    const std::shared_future<void> earlier = peers.take_turn_to_send(own_turn.get_future());
    polled_ = in_background([=, &device = queue().device, gloo = peers.members().gloo,
                             own_turn = std::move(own_turn)]() mutable {
      WorkPtr work;
      {
        const std::promise<void> ends_with_scope = std::move(own_turn);
        if (earlier.valid()) earlier.wait();
        if (const runtime::FailurePtr failure = size > 0 ? device.await(*copy) : nullptr) {
          throw FailedSource(failure);
        }
        Tensors bytes{bytes_at(memory.get(), size)};
        work = gloo->send(bytes, peer, tag);
      }
      work->wait(kWhilePolled);
    });
  }

  // A failure raises here too, or a loop that polls would go on with nothing received.
  bool isCompleted() override {
    const std::unique_lock lock(waiting_, std::try_to_lock);
    if (Work::isCompleted()) return true;
    if (!lock) return false;
    if (!polled_.valid()) polled_ = in_background([work = work_] { work->wait(kWhilePolled); });
    if (polled_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      backend::guarded([&] { queue().flush_if_collective_pending(); });
      return false;
    }
    backend::guarded([&] { named([&] { polled_.get(); }); });
    deliver();
    return true;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const std::scoped_lock lock(waiting_);
    if (Work::isCompleted()) return true;
    if (timeout == kNoTimeout) timeout = timeout_;
    backend::guarded([&] {
      queue().flush();
      named([&] {
        if (!polled_.valid()) return static_cast<void>(work_->wait(timeout));
        check(polled_.wait_for(timeout) == std::future_status::ready, "timed out after ",
              timeout.count(), " ms");
        polled_.get();
      });
    });
    deliver();
    return true;
  }

  int sourceRank() const override { return work_ ? work_->sourceRank() : rank_; }
  Tensors result() override { return {tensor_}; }

 private:
  backend::Queue& queue() const { return backend::queue_of(tensor_.device().index()); }

  void deliver() {
    const at::AutoDispatchBelowADInplaceOrView no_history;
    if (opType_ == c10d::OpType::RECV) tensor_.copy_(host_);
    finish();
  }

  template <class Step>
  void named(Step step) const {
    try {
      step();
    } catch (const FailedSource& source) {
      queue().synchronize();
      std::rethrow_exception(source.failure->on_read());
    } catch (const std::exception& error) {
      fail_as(ErrorKind::kDistributed, name_, " failed: ", brief(error),
              "; both sides must give the same tag and number of bytes");
    }
  }

  Tensor tensor_;
  Tensor host_;
  std::chrono::milliseconds timeout_;
  std::string name_;
  WorkPtr work_;  // This and `host_` are for a receive.
  std::mutex waiting_;
  std::shared_future<void> polled_;  // Once this is valid, another thread waits for gloo.
};

class Batch final : public c10d::Work {
 public:
  explicit Batch(std::vector<WorkPtr> messages) : messages_(std::move(messages)) {}

  bool isCompleted() override { return std::ranges::all_of(messages_, &Work::isCompleted); }
  bool wait(std::chrono::milliseconds timeout) override {
    for (const WorkPtr& message : messages_) message->wait(timeout);
    return true;
  }

 private:
  const std::vector<WorkPtr> messages_;
};

}  // namespace

WorkPtr batch_of(std::vector<WorkPtr> messages) {
  return c10::make_intrusive<Batch>(std::move(messages));
}

WorkPtr send(const Request& request, Peers& peers, const Tensor& tensor, int peer, int tag) {
  const Membership& members = peers.members();
  check_peer(request, members, peer);
  if (!members.gloo) return dry_message(members, tensor, peer, true);
  auto message = c10::make_intrusive<Message>(request, members, tensor, peer, true);
  message->start_send(peers, peer, tag_for(tag, tensor));
  return message;
}

WorkPtr receive(const Request& request, const Membership& members, const Tensor& tensor,
                std::optional<int> peer, int tag) {
  check_peer(request, members, peer);
  // In a dry run, any rank is the one before.
  const int size = static_cast<int>(members.global_ranks.size());
  if (!members.gloo)
    return dry_message(members, tensor, peer.value_or((members.rank + size - 1) % size), false);
  auto message = c10::make_intrusive<Message>(request, members, tensor, peer, false);
  message->start_receive([&](Tensors& bytes) {
    return peer ? members.gloo->recv(bytes, *peer, tag_for(tag, tensor))
                : members.gloo->recvAnysource(bytes, tag_for(tag, tensor));
  });
  return message;
}

}  // namespace torch_pjrt::distributed
