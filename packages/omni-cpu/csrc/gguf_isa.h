// Compiles the product with GGUF weights once for the instruction set that the including file
// describes. As in isa.h, shared headers come before the target pragma.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "gguf_weights.h"
#include "memory.h"
#include "threads.h"

#include "target_begin.h"

namespace omni::gguf::OMNI_ISA {
namespace {
// In dependency order.
#include "simd.h"
#include "linear_fusions.h"
#include "gguf_simd.h"
#include "gguf_input.h"
#include "gguf_linear.h"
}  // namespace

extern const LinearKernel kernel = linear;
}  // namespace omni::gguf::OMNI_ISA

#include "target_end.h"
