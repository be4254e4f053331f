// Runs tasks on several threads: torch's own, where it has OpenMP, and otherwise a pool of ours.
#pragma once

#include <functional>

#include "kernels.h"

namespace omni {

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context);

// Calls task(0) ... task(count - 1), each on whichever thread is free.
template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  const auto call = [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); };
  run_tasks(count, threads, call, &task);
}

// Calls `work` on this thread while the others stand by, so that each `parallel_for` in it starts
// and ends sooner. That pays when there are hundreds of them, each a few microseconds long.
void with_threads_ready(int threads, const std::function<void()>& work);

}  // namespace omni
