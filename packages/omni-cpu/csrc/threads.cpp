// The OpenMP runtime is found at run time, and never linked. So no compiler needs OpenMP, and the
// kernels use the very threads that torch does: two pools would spin against each other.
#include "threads.h"

#include <dlfcn.h>
#include <unistd.h>

#include <memory>

#include "team.h"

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
  if (ready_team) return ready_team->lead(count, task, context);
  if (!openmp()) return pool.team(threads).lead(count, task, context);
  Team team(threads);
  const Job job = team.post(count, task, context);
  // Always all threads: libgomp ends and restarts them when their number changes.
  openmp().on_each_thread(threads, [&team, job](int thread) {
    team.do_share(job, thread, thread);
    team.help_others(job, thread);
  });
  team.rethrow_failure();
}

void expect_reads(const Reads* reads) {
  if (ready_team) ready_team->expect(reads);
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
