#pragma once

#include "kernels.h"

namespace omni {

// False when built without OpenMP: every task then runs on the calling thread.
extern const bool kThreaded;

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context);

// Calls task(0) ... task(count - 1), each on whichever thread is free.
template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  const auto call = [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); };
  run_tasks(count, threads, call, &task);
}

}  // namespace omni
