// The OpenMP runtime is found at run time, and never linked. So no compiler needs OpenMP, and the
// kernels use the very threads that torch does: two pools would spin against each other.
#include "threads.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace omni {
namespace {

// The runtimes of GCC, LLVM and Intel all have these two functions.
class OpenMp {
 public:
  explicit operator bool() const { return parallel_ && thread_number_; }

  // Calls body(thread) on each thread, of which this one is the first. The body must not throw.
  template <class Body>
  void on_each_thread(int threads, Body body) const {
    auto numbered = [&] { body(thread_number_()); };
    parallel_([](void* call) { (*static_cast<decltype(numbered)*>(call))(); }, &numbered, threads, 0);
  }

 private:
  using Parallel = void (*)(void (*body)(void*), void* context, unsigned threads, unsigned flags);
  using ThreadNumber = int (*)();
  Parallel parallel_ = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  ThreadNumber thread_number_ =
      reinterpret_cast<ThreadNumber>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
};

const OpenMp& openmp() {
  static const OpenMp runtime;
  return runtime;
}

// The tasks of one `parallel_for`.
class Job {
 public:
  Job(Index count, int threads, void (*task)(const void*, Index), const void* context)
      : count_(count), task_(task), context_(context), shares_(threads) {}

  // Each thread starts on its own share, which the last kernel most likely left in its cache, and
  // then helps with the others'.
  void work(int thread) noexcept {
    const Index threads = shares_.size();
    try {
      for (Index turn = 0; turn < threads; ++turn) {
        const Index owner = (thread + turn) % threads;
        const Index first = count_ * owner / threads, size = count_ * (owner + 1) / threads - first;
        std::atomic<Index>& taken = shares_[owner].taken;
        for (Index i; taken < size && (i = taken++) < size;) task_(context_, first + i);
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct alignas(64) Share {
    std::atomic<Index> taken{0};
  };

  Index count_;
  void (*task_)(const void*, Index);
  const void* context_;
  std::vector<Share> shares_;
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

// Returns whether the condition came true within about a tenth of a millisecond.
template <class Condition>
bool spin_until(const Condition& condition) {
  for (int spins = 0; spins < 4000; ++spins) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return false;
}

// Workers that wait for a leader's jobs. The leader waits only for those that have joined a job, so
// one that is asleep, or has lost its core, holds nothing up.
class Team {
 public:
  explicit Team(int threads) : threads(threads) {}

  void lead(Job& job) {
    open_job_ = &job;
    announce();
    job.work(0);
    open_job_ = nullptr;
    while (!spin_until([&] { return working_ == 0; })) std::this_thread::yield();
  }

  void serve(int thread) {
    for (unsigned seen = 0;;) {
      const auto has_news = [&] { return announcements_ != seen; };
      if (!spin_until(has_news)) {
        std::unique_lock lock(mutex_);
        ++sleeping_;
        wake_.wait(lock, has_news);
        --sleeping_;
      }
      seen = announcements_;
      if (dismissed_) return;
      ++working_;  // This comes first, so that the leader cannot destroy the job that is read next.
      if (Job* job = open_job_) job->work(thread);
      --working_;
    }
  }

  void dismiss() {
    dismissed_ = true;
    announce();
  }

  const int threads;

 private:
  void announce() {
    ++announcements_;
    if (sleeping_ > 0) {
      const std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
  }

  std::atomic<Job*> open_job_{nullptr};
  std::atomic<unsigned> announcements_{0};
  std::atomic<int> working_{0}, sleeping_{0};
  std::atomic<bool> dismissed_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The workers of a process that has no OpenMP. As with OpenMP, each calling thread has its own.
class Pool {
 public:
  ~Pool() { dismiss(); }

  Team& team(int threads) {
    if (!team_ || team_->threads != threads || process_ != getpid()) {
      dismiss();
      team_ = std::make_shared<Team>(threads), process_ = getpid();
      for (int thread = 1; thread < threads; ++thread)
        std::thread([team = team_, thread] { team->serve(thread); }).detach();
    }
    return *team_;
  }

 private:
  void dismiss() {
    if (team_ && process_ == getpid()) team_->dismiss();  // A fork's child has no workers.
  }

  std::shared_ptr<Team> team_;
  pid_t process_ = 0;
};

thread_local Pool pool;
thread_local Team* ready_team = nullptr;  // This thread leads it, inside `with_threads_ready`.

}  // namespace

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context) {
  if (threads == 1 || count <= 1) {
    for (Index i = 0; i < count; ++i) task(context, i);
    return;
  }
  Job job(count, threads, task, context);
  if (ready_team)
    ready_team->lead(job);
  else if (openmp())  // Always all threads: libgomp ends and restarts them when their number changes.
    openmp().on_each_thread(threads, [&](int thread) { job.work(thread); });
  else
    pool.team(threads).lead(job);
  job.rethrow_failure();
}

void with_threads_ready(int threads, const std::function<void()>& work) {
  if (threads == 1 || ready_team || !openmp()) return work();  // The pool always stands by.
  Team team(threads);
  std::exception_ptr failure;
  openmp().on_each_thread(threads, [&](int thread) {
    if (thread > 0) return team.serve(thread);
    ready_team = &team;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    ready_team = nullptr;
    team.dismiss();
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace omni
