// Compiles the linear layers of gemm.h for the instruction set that the including file describes.
// As in isa.h, shared headers come before the target pragma.
#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "gemm.h"
#include "memory.h"
#include "threads.h"

#include "target_begin.h"

namespace omni::gemm::OMNI_ISA {
namespace {
// In dependency order.
#include "simd.h"
#include "gemm_words.h"
#include "gemm_weights.h"
#include "gemm_input.h"
#include "gemm_output.h"
#include "gemm_tiles.h"
#include "gemm_dots.h"
#if OMNI_LANES == 8
#include "gemm_avx2_bytes.h"
using TiledInt8Weights = ByteWeights;
#else
using TiledInt8Weights = Int8Weights;
#endif

template <class Weights, class TiledWeights = Weights>
void multiply(const Gemm& call, int threads) {
  if (call.input.rows <= kFewRows) multiply_few_rows<Weights>(call, threads);
  else multiply_many_rows<TiledWeights>(call, threads);
}

void linear(const Gemm& call, int threads) {
  switch (call.storage) {
    case Storage::float32: return multiply<Float32Weights>(call, threads);
    case Storage::int8: return multiply<Int8Weights, TiledInt8Weights>(call, threads);
    case Storage::bfloat16: return multiply<Bfloat16Weights>(call, threads);
    case Storage::fp8:
    case Storage::grouped_fp8: return multiply<Fp8Weights>(call, threads);
    case Storage::nvfp4:
    case Storage::nvfp4_divided: return multiply<Nvfp4Weights>(call, threads);
  }
}
}  // namespace

extern const GemmKernels kernels = {OMNI_QUOTE(OMNI_ISA), linear, normalize_input, quantize_input,
                                    finish_sums};
}  // namespace omni::gemm::OMNI_ISA

#include "target_end.h"
