// Lets a thread that waits for others fetch the weights that it will read next.
//
// A small model's decoding step is bound by memory, and its threads meet every few microseconds.
// Without this, the memory would be idle at each meeting.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace omni {

struct Extent {
  const char* data = nullptr;
  Index bytes = 0;
};

// What a call's tasks read, in their order. The pieces are of about one size.
using Reads = std::vector<Extent>;

class ReadAhead {
 public:
  // Turns to a thread's share of these reads, unless it is on them already. They may be null.
  void follow(const Reads* reads, int thread, int threads) {
    if (reads == reads_) return;
    reads_ = reads, current_ = {}, allowance_ = reads ? kMostBytes : 0;
    if (reads) next_ = reads->size() * thread / threads, end_ = reads->size() * (thread + 1) / threads;
  }

  // Fetches a few lines. Returns false if there is nothing more to fetch.
  bool step() {
    if (allowance_ <= 0) return false;
    if (current_.bytes <= 0) {
      if (next_ == end_) return false;
      current_ = (*reads_)[next_++];
    }
    const Index bytes = std::min(kStepBytes, current_.bytes);
    for (Index line = 0; line < bytes; line += 64) __builtin_prefetch(current_.data + line, 0, 2);
    current_.data += bytes, current_.bytes -= bytes, allowance_ -= bytes;
    return true;
  }

 private:
  static constexpr Index kStepBytes = 512;
  static constexpr Index kMostBytes = 256 << 10;  // They must stay in the L2 cache.

  const Reads* reads_ = nullptr;
  std::size_t next_ = 0, end_ = 0;
  Extent current_;
  Index allowance_ = 0;
};

// Inside `with_threads_ready`, says what comes after the next `parallel_for`. It may be null, and
// must otherwise last until the threads are released.
void expect_reads(const Reads* reads);

}  // namespace omni
