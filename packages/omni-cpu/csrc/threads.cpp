// OpenMP, because torch has already loaded it: both then use one pool and never spin against
// each other.
#include "threads.h"

#include <atomic>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace omni {

#ifdef _OPENMP
const bool kThreaded = true;
#else
const bool kThreaded = false;
static int omp_get_thread_num() { return 0; }
#endif

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context) {
  if (threads == 1 || count == 1) {
    for (Index i = 0; i < count; ++i) task(context, i);
    return;
  }
  // Each thread starts on its own share, which the last kernel most likely left in its cache, and
  // then helps with the others'.
  struct alignas(64) Share {
    std::atomic<Index> taken{0};
  };
  std::vector<Share> shares(threads);
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  // Always the whole team: libgomp ends and restarts threads when a team's size changes.
#pragma omp parallel num_threads(threads)
  try {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (omp_get_thread_num() + turn) % threads;
      const Index first = count * owner / threads, size = count * (owner + 1) / threads - first;
      std::atomic<Index>& taken = shares[owner].taken;
      for (Index i; taken < size && (i = taken++) < size;) task(context, first + i);
    }
  } catch (...) {
    if (!failed.exchange(true)) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace omni
