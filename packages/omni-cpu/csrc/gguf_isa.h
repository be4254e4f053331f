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

#define OMNI_QUOTE_(text) #text
#define OMNI_QUOTE(text) OMNI_QUOTE_(text)
#define OMNI_PRAGMA(text) _Pragma(OMNI_QUOTE(text))

#if defined(OMNI_TARGET) && defined(__clang__)
OMNI_PRAGMA(clang attribute push(__attribute__((target(OMNI_TARGET))), apply_to = function))
#elif defined(OMNI_TARGET)
OMNI_PRAGMA(GCC target(OMNI_TARGET))
#endif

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

#if defined(OMNI_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
