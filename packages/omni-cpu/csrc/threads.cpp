// OpenMP, because torch has already loaded it: both then use one pool and never spin against
// each other.
#include "threads.h"

#include <atomic>
#include <exception>

namespace omni {

#ifdef _OPENMP
const bool kThreaded = true;
#else
const bool kThreaded = false;
#endif

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context) {
  if (threads == 1 || count == 1) {
    for (Index i = 0; i < count; ++i) task(context, i);
    return;
  }
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  // Always the whole team: libgomp ends and restarts threads when a team's size changes.
#pragma omp parallel num_threads(threads)
  try {
    for (Index i = next++; i < count; i = next++) task(context, i);
  } catch (...) {
    next = count;
    if (!failed.exchange(true)) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace omni
