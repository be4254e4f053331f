// Shares a job's tasks among threads, with as few messages between them as it can. On a processor
// with several dies, each cache line that passes from one core to another takes a quarter of a
// microsecond, and a decoding step has a job every few microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "read_ahead.h"

namespace omni {

using TaskFunction = void (*)(const void* context, Index task);

// The tasks of one `parallel_for`. Each has a ticket, and a team's tickets count up from job to job.
// So a thread that comes too late finds them all taken, and never touches a context that is gone.
struct Job {
  Index first, end;  // tickets
  TaskFunction task;
  const void* context;
  const Reads* next_reads;
};

// Thread 0 leads, and the others serve. The leader waits for tasks and not for threads, so one that
// is asleep, or has lost its core between jobs, holds nothing up.
class Team {
 public:
  explicit Team(int threads) : threads(threads), seats_(threads) {}

  void expect(const Reads* reads) { next_reads_ = reads; }

  Job post(Index count, TaskFunction task, const void* context) {
    const Job job{issued_, issued_ + count, task, context, next_reads_};
    issued_ = job.end;
    notice_.write(job);
    if (sleeping_ > 0) wake_all();
    return job;
  }

  // Does what is left of the owner's share. A thread starts on its own, which the last kernel most
  // likely left in its cache.
  void do_share(const Job& job, int owner, int thread) noexcept {
    const Index count = job.end - job.first;
    const Index first = job.first + count * owner / threads;
    const Index end = job.first + count * (owner + 1) / threads;
    std::atomic<Index>& next = seats_[owner].next_ticket;
    Index done = 0;
    for (Index seen = next, ticket; (ticket = std::max(seen, first)) < end;) {
      if (!next.compare_exchange_weak(seen, ticket + 1)) continue;
      try {
        job.task(job.context, ticket - job.first);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      ++done, seen = ticket + 1;
    }
    std::atomic<Index>& finished = seats_[thread].finished;
    if (done) finished.store(finished + done, std::memory_order_release);
  }

  void help_others(const Job& job, int thread) noexcept {
    for (int turn = 1; turn < threads; ++turn) do_share(job, (thread + turn) % threads, thread);
  }

  void rethrow_failure() {
    if (!failed_) return;
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  // Posts a job, takes part in it, and returns when it is done.
  void lead(Index count, TaskFunction task, const void* context) {
    const Job job = post(count, task, context);
    const auto is_done = [&] {
      Index finished = 0;
      for (const Seat& seat : seats_) finished += seat.finished;
      return finished == job.end;
    };
    take_part(job, 0, leader_ahead_, is_done);
    while (!spin_until(is_done, kLongSpins, leader_ahead_)) std::this_thread::yield();
    rethrow_failure();
  }

  // Takes part in each job until the team is dismissed.
  void serve(int thread) {
    ReadAhead ahead;
    Job job{};
    const auto has_news = [&] { return notice_.end != job.end || dismissed_; };
    while (!dismissed_) {
      if (!spin_until(has_news, kLongSpins, ahead)) {
        std::unique_lock lock(mutex_);
        ++sleeping_;
        wake_.wait(lock, has_news);
        --sleeping_;
      }
      job = notice_.read();
      if (job.first < job.end) take_part(job, thread, ahead, has_news);
    }
  }

  void dismiss() {
    dismissed_ = true;
    if (sleeping_ > 0) wake_all();
  }

  const int threads;

 private:
  static constexpr int kShortSpins = 100, kLongSpins = 4000;  // about 2 and 100 microseconds

  // The latest job, in one cache line. Its `first` is written first and read last. So if the next
  // job is written during a read, the result has no tickets.
  struct alignas(64) Notice {
    std::atomic<Index> first{0}, end{0};
    std::atomic<TaskFunction> task{nullptr};
    std::atomic<const void*> context{nullptr};
    std::atomic<const Reads*> next_reads{nullptr};

    void write(const Job& job) {
      first.store(job.first, std::memory_order_release);
      task.store(job.task, std::memory_order_release);
      context.store(job.context, std::memory_order_release);
      next_reads.store(job.next_reads, std::memory_order_release);
      end = job.end;
    }

    Job read() const {
      Job job;
      job.end = end, job.task = task, job.context = context, job.next_reads = next_reads;
      job.first = first;
      return job;
    }
  };

  struct Seat {
    alignas(64) std::atomic<Index> next_ticket{0};  // of this thread's share
    alignas(64) std::atomic<Index> finished{0};     // by this thread, in all jobs
  };

  template <class Condition>
  static bool spin_until(const Condition& condition, int spins, ReadAhead& ahead) {
    for (int spin = 0; spin < spins; ++spin) {
      if (condition()) return true;
      if (ahead.step()) continue;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    return false;
  }

  // Helping a thread that is nearly done would only slow it, so this waits a little first.
  template <class Condition>
  void take_part(const Job& job, int thread, ReadAhead& ahead, const Condition& is_over) {
    do_share(job, thread, thread);
    ahead.follow(job.next_reads, thread, threads);
    if (!spin_until(is_over, kShortSpins, ahead)) help_others(job, thread);
  }

  void wake_all() {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

  // These are seldom written.
  std::vector<Seat> seats_;
  std::atomic<int> sleeping_{0};
  std::atomic<bool> dismissed_{false}, failed_{false};
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable wake_;

  Notice notice_;

  // Only the leader uses these.
  Index issued_ = 0;
  ReadAhead leader_ahead_;
  const Reads* next_reads_ = nullptr;
};

}  // namespace omni
