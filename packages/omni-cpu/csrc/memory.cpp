#include "memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <stdexcept>

namespace omni {
namespace {

constexpr Index kHugePage = Index{2} << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactSizes = true;  // Spare room would hide an overrun.
#else
constexpr bool kExactSizes = false;
#endif

std::atomic<Index> total_bytes{0};

struct Buffer {
  void* data = nullptr;
  Index bytes = 0;

  void release() {
    std::free(data);
    total_bytes -= bytes;
    data = nullptr;
    bytes = 0;
  }
  ~Buffer() { release(); }
};

thread_local Buffer buffers[static_cast<int>(Use::count)];

}  // namespace

float* scratch(Use use, Index floats) {
  Buffer& buffer = buffers[static_cast<int>(use)];
  Index bytes = floats * Index{sizeof(float)};
  const bool huge = !kExactSizes && bytes > kHugePage / 8;
  if (huge) bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  if (kExactSizes ? bytes != buffer.bytes : bytes > buffer.bytes) {
    buffer.release();
    Index held = bytes;
    for (const Buffer& other : buffers) held += other.bytes;
    if (held > kScratchCapBytes) throw std::length_error("the call needs too much scratch memory");
    if (posix_memalign(&buffer.data, huge ? kHugePage : 64, bytes)) throw std::bad_alloc();
    prefer_huge_pages(buffer.data, bytes);
    buffer.bytes = bytes;
    total_bytes += bytes;
  }
  return static_cast<float*>(buffer.data);
}

Index scratch_bytes() { return total_bytes; }

Workspace::Workspace(Index floats) {
  const Index bytes = floats * Index{sizeof(float)};
  if (posix_memalign(&data_, 64, bytes)) throw std::bad_alloc();
  prefer_huge_pages(data_, bytes);
}

Workspace::~Workspace() { std::free(data_); }

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const auto end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace omni
