// One device's launches, in order and without blocking the caller, and its transfers.
#pragma once

#include <chrono>

#include "base/lru_cache.h"
#include "runtime/launch/in_flight.h"
#include "stablehlo/ir/type.h"

namespace torch_pjrt::runtime {

class Device final : public Launcher {
 public:
  using Time = std::chrono::steady_clock::time_point;

  Device(const Platform& platform, Compiler& compiler, int index);

  const pjrt::DeviceInfo& info() const { return info_; }

  Program compile(std::shared_ptr<const Source> source) override;
  void launch(Launch launch) override;
  void release_unless_failed(CellPtr result, std::weak_ptr<Backup> backup) override;
  MemoryMeter& memory() override { return memory_; }

  std::optional<int64_t> memory_limit() const override { return info_.memory_bytes; }
  CellPtr upload(const hlo::Type& type, const HostData& data) const override {
    return upload(data(), type);
  }
  CellPtr repack_on_host(const CellPtr& cell, const hlo::Type& from, const hlo::Type& to,
                         const Repack& repack) override;
  CellPtr upload(const void* data, const hlo::Type& type) const;
  // Waits for the launch that fills the cell, for the last collective and for all before those, and
  // raises their errors.
  void download(const Cell& cell, void* destination, size_t bytes);
  void start_download(CellPtr cell, DownloadPtr download) override;
  // Waits for one that has been started, and gives its source's failure or null. It raises nothing,
  // so any thread may call it.
  FailurePtr await(const Download& download);

  // Waits until the cell can be copied to another chip, and raises if it has failed.
  void prepare_copy(const Cell& cell);
  // From another chip, after that one's `prepare_copy`.
  CellPtr copy(const Cell& cell) const;

  // Waits while the host is too far ahead. As for the waits below, no lock may be held.
  void limit_queue_depth();
  // Becomes ready when the launches so far have finished.
  std::shared_future<Time> mark();
  // Waits until the launches so far are compiled and handed to the plugin.
  void drain();
  // Waits until they have finished, and unloads the cached programs.
  void free_memory();
  // Waits until they have finished, then calls `raise_pending_error`.
  void synchronize(OtherThreads others = OtherThreads::kEnded);
  // Raises the first error that has not been raised yet, unless it is another thread's.
  void raise_pending_error(OtherThreads others = OtherThreads::kEnded);
  bool is_idle();
  // Whether it has ever been given a collective, and so may be waiting for other ranks.
  bool has_peers() const { return has_peers_; }
  // True once after a launch has failed because its group can no longer be used.
  bool take_lost_group() { return has_lost_group_ && has_lost_group_.exchange(false); }

  std::function<void()> drop_programs = [] {};
  // Called with no lock held, when failures have been marked as raised.
  std::function<void()> restore_old_values = [] {};

 private:
  uint64_t enqueue(std::function<void()> step);
  void work();
  void wait_until_issued(uint64_t goal);
  // Whether all had finished.
  bool forget_finished_downloads();
  // All but the newest that have this many bytes between them.
  void await_downloads(int64_t bytes_left = 0);
  void issue(Launch& launch);
  void await_inputs(const Launch& launch);
  void issue_unaffected(Launch& launch);
  void fail_output(const Cell& output, const FailurePtr& failure);
  void raise_if_failed(const Cell& cell);
  void execute(Launch& launch);
  CellPtr transfer(const void* data, const hlo::Type& type) const;
  CellPtr transfer_words(const std::vector<uint32_t>& words);
  void trace(Launch& launch, int64_t start, const pjrt::Event& done) const;
  void exchange_on_host(const Launch& launch) const;
  InFlight::Running start(Launch& launch, const Compiled& compiled);
  Error out_of_memory(const std::string& need, const Error& cause) const;

  const pjrt::Client& client_;
  Compiler& compiler_;
  const int index_;
  const bool is_cpu_;
  const pjrt::DeviceInfo& info_;
  mutable MemoryMeter memory_;
  std::atomic<bool> has_peers_;
  std::atomic<bool> has_lost_group_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable progress_;
  std::deque<std::function<void()>> queue_;
  std::atomic<uint64_t> submitted_;
  std::atomic<uint64_t> issued_;
  std::atomic<uint64_t> last_launch_;  // Marks after it are not work.
  std::atomic<uint64_t> last_collective_;
  bool has_thread_ = false;
  std::atomic<uint64_t> last_download_;
  std::deque<std::pair<DownloadPtr, pjrt::Event>> downloads_;

  // The launch thread alone uses these three.
  uint64_t last_issued_collective_ = 0;
  bool is_in_optimizer_ = false;
  LruCache<CellPtr> uploaded_words_;
  UnraisedErrors unraised_;
  InFlight in_flight_{unraised_};
};

}  // namespace torch_pjrt::runtime
