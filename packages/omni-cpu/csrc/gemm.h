// A linear layer with the work around it, for any number of rows. Pointers and sizes are checked
// by the caller.
#pragma once

#include "kernels.h"

namespace omni::gemm {

// A matrix of float32 or bfloat16 with adjacent columns. Each of its rows may serve several
// neighbouring rows of the product. One that is absent has no data.
struct RealMatrix {
  void* data = nullptr;
  bool bfloat16 = false;
  Index stride = 0, rows_served = 1;

  explicit operator bool() const { return data != nullptr; }

  // The part that starts at this column, for this row of the product.
  RealMatrix from(Index row, Index column) const {
    if (!data) return {};
    const Index offset = (stride ? row / rows_served * stride : 0) + column;
    return {static_cast<char*>(data) + offset * (bfloat16 ? 2 : 4), bfloat16};
  }
};

enum class RowNorm { none, rms, layer };
enum class Storage { float32, bfloat16, int8, fp8, grouped_fp8, nvfp4, nvfp4_divided };

// What is multiplied: rotate(norm(values) * scale + shift).
struct GemmInput {
  RealMatrix values, scale, shift;
  Index rows, width;
  RowNorm norm;
  float epsilon;
  Index rotation;  // 1, 4, 16, 64 or 256, which divides the width
};

// One of the stacked layers. Its tensors are dense, with a row for each output.
struct GemmLayer {
  const void* weights;
  const float* scale;       // of each row, if the storage has one
  const void* group_scale;  // float32 for grouped FP8, and FP8 for NVFP4
  RealMatrix bias;
  Index outputs;
};

// output = nonlinearity(input @ weights.T + bias) * gate + residual, with the layers side by side.
// SwiGLU has two layers of one size, and multiplies the second by the SiLU of the first.
struct Gemm {
  GemmInput input;
  std::vector<GemmLayer> layers;
  Storage storage;
  Index group;  // how many inputs share a scale, in grouped FP8
  Nonlinearity nonlinearity;
  RealMatrix gate, residual, output;
};

constexpr Index kMaxGemmInputs = 32768;  // It bounds the scratch memory, and the int32 sums.

struct GemmKernels {
  const char* name;
  void (*linear)(const Gemm&, int threads);

  // The steps before and after the product, for when a library does that. `values` is dense.
  // Each layer has a matrix of `sums`, which for int8 are the bits of int32.
  void (*normalize_input)(const GemmInput&, RealMatrix output, int threads);
  void (*quantize_input)(const GemmInput&, std::int8_t* values, float* row_scales, int threads);
  void (*finish_sums)(const Gemm&, const RealMatrix* sums, const float* row_scales, int threads);
};

// Returns the build for one of `integer_instruction_sets()`. It throws for any other name.
const GemmKernels& kernels_for(const std::string& isa);

}  // namespace omni::gemm
