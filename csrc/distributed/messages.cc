#include "distributed/messages.h"

#include <ATen/ops/empty.h>

#include "backend/dtypes.h"
#include "backend/errors.h"

namespace torch_pjrt::distributed {
namespace {

// Gloo ends the process on a message too long for its buffer. This way it is never matched.
int tag_for(int tag, const Tensor& tensor) {
  return kFirstUserTag + static_cast<int>(hash_combine(hash_combine(1, tag), tensor.nbytes()) %
                                          (INT32_MAX - kFirstUserTag));
}

class Message final : public c10d::Work {
 public:
  Message(const Request& request, const Membership& members, Tensor tensor, std::optional<int> peer,
          bool is_send)
      : Work(members.rank, is_send ? c10d::OpType::SEND : c10d::OpType::RECV),
        tensor_(std::move(tensor)),
        host_(at::empty(tensor_.sizes(), tensor_.options().device(at::kCPU))),
        timeout_(request.timeout) {
    const int64_t size = std::ssize(members.global_ranks);
    check_as(ErrorKind::kValue, !peer || (*peer >= 0 && *peer < size && *peer != members.rank),
             request.name, ": expected another rank of a group of ", size, ", got ",
             peer.value_or(0));
    name_ = str("tpu_dist: ", request.name, " of ",
                hlo::Type{backend::stored_dtype(tensor_.scalar_type()), tensor_.sizes().vec()},
                is_send ? " to " : " from ",
                peer ? str("rank ", members.global_ranks[*peer]) : "any rank");
    // The peer may need this rank's earlier collectives first.
    backend::queue_of(tensor_.device().index()).flush();
    if (is_send && members.gloo) host_.copy_(tensor_);
  }

  // `post` gives gloo's work for the bytes.
  template <class Post>
  void start(Post post) {
    Tensors bytes{host_.view(-1).view(at::kByte)};
    named([&] { work_ = post(bytes); });
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const at::AutoDispatchBelowADInplaceOrView no_history;
    if (!work_ || isCompleted()) return true;
    backend::guarded([&] {
      backend::queue_of(tensor_.device().index()).flush();
      named([&] { work_->wait(timeout == kNoTimeout ? timeout_ : timeout); });
    });
    if (opType_ == c10d::OpType::RECV) tensor_.copy_(host_);
    finish();
    return true;
  }

  int sourceRank() const override { return work_ ? work_->sourceRank() : 0; }
  Tensors result() override { return {tensor_}; }

 private:
  template <class Step>
  void named(Step step) const {
    try {
      step();
    } catch (const std::exception& error) {
      fail_as(ErrorKind::kDistributed, name_, " failed: ", brief(error),
              "; both sides must give the same tag and number of bytes");
    }
  }

  Tensor tensor_;
  Tensor host_;
  std::chrono::milliseconds timeout_;
  std::string name_;
  WorkPtr work_;  // Null in a dry run.
};

}  // namespace

WorkPtr send(const Request& request, const Membership& members, const Tensor& tensor, int peer,
             int tag) {
  auto message = c10::make_intrusive<Message>(request, members, tensor, peer, true);
  if (!members.gloo) return message;
  message->start(
      [&](Tensors& bytes) { return members.gloo->send(bytes, peer, tag_for(tag, tensor)); });
  return message;
}

WorkPtr receive(const Request& request, const Membership& members, const Tensor& tensor,
                std::optional<int> peer, int tag) {
  auto message = c10::make_intrusive<Message>(request, members, tensor, peer, false);
  if (!members.gloo) return message;
  message->start([&](Tensors& bytes) {
    return peer ? members.gloo->recv(bytes, *peer, tag_for(tag, tensor))
                : members.gloo->recvAnysource(bytes, tag_for(tag, tensor));
  });
  return message;
}

}  // namespace torch_pjrt::distributed
