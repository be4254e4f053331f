#pragma once

#include "kernels.h"

namespace omni {

// A thread has one buffer for each use, so that a kernel can hold several at once.
enum class Use { tiles, pixels, panel, count };

// No thread's buffers together grow past this.
constexpr Index kScratchCapBytes = Index{32} << 20;

// This thread's buffer, aligned to a cache line. It is kept between calls; its contents are not.
float* scratch(Use use, Index floats);

// Held now, by all threads.
Index scratch_bytes();

// Memory for one call, whose size follows the call's. Unlike scratch, it has no cap and is not kept.
class Workspace {
 public:
  explicit Workspace(Index floats);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  float* data() const { return static_cast<float*>(data_); }

 private:
  void* data_ = nullptr;
};

// Faulting in a large output 4 KiB at a time can cost a third as much as computing it.
void prefer_huge_pages(void* data, Index bytes);

}  // namespace omni
