// Compiles the kernels once for the instruction set that the including file describes.
//
// Shared headers come before the target pragma: an inline function compiled for AVX-512 could
// otherwise be the copy that the linker keeps for every processor.
#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"
#include "memory.h"
#include "threads.h"

#include "target_begin.h"

namespace omni::OMNI_ISA {
namespace {
// In dependency order.
#include "simd.h"
#include "float16.h"
#include "matmul.h"
#include "attention.h"
#include "block_sparse.h"
#include "activation.h"
#include "schemes.h"
#include "tiling.h"
#include "patches.h"
#include "products.h"
#include "few_products.h"
#include "tiles.h"
#include "convolution.h"
#include "rows.h"
#include "linear_fusions.h"
#include "linear.h"
#include "paged_attention.h"
#include "read_memory.h"
}  // namespace

extern const Kernels kernels = {
    OMNI_QUOTE(OMNI_ISA), convolve, attend, attend_blocks, linear, rms_norm, swiglu, rope,
    attend_paged, read_memory};
}  // namespace omni::OMNI_ISA

#include "target_end.h"
