// Compiles attention for pairs of bfloat16. As in isa.h, shared headers come before the target.
#include "attention_bfloat16.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "memory.h"
#include "threads.h"

bool omni::can_attend_bfloat16() {
  return supported_kernels()[0].name == std::string("avx512") &&
         __builtin_cpu_supports("avx512bf16");
}

#define OMNI_TARGET "avx512f,avx512dq,avx512vl,avx512bw,avx512bf16,avx2,fma"
#define OMNI_LANES 16
#define OMNI_REGISTERS 32
#define OMNI_BFLOAT16_PAIRS
#include "target_begin.h"

namespace omni {
namespace {
#include "simd.h"
#include "matmul.h"
#include "attention.h"
#include "block_sparse.h"
}  // namespace

void attend_bfloat16(const Attention& call, int threads) { attend(call, threads); }

void attend_blocks_bfloat16(const BlockSparseAttention& call, int threads) {
  attend_blocks(call, threads);
}
}  // namespace omni

#include "target_end.h"
#else
#include <stdexcept>

bool omni::can_attend_bfloat16() { return false; }

void omni::attend_bfloat16(const Attention&, int) {
  throw std::logic_error("this processor does not multiply bfloat16");
}

void omni::attend_blocks_bfloat16(const BlockSparseAttention&, int) {
  throw std::logic_error("this processor does not multiply bfloat16");
}
#endif
