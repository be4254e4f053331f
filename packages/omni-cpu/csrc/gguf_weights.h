// Matrices in GGUF's block types: their sizes, their interleaving, and the product that reads them.
#pragma once

#include <string>

#include "gguf_types.h"
#include "read_ahead.h"

namespace omni::gguf {

// The bytes of one stored row, and of one interleaved panel. They throw unless rows are whole blocks.
Index row_bytes(WeightType type, Index inputs);
Index panel_bytes(WeightType type, Index inputs);

// Interleaves one panel of a stored matrix. Outputs past the matrix's last have weights of zero.
void interleave_panel(const Matrix& stored, Index panel, void* to);
void interleave(const Matrix& stored, void* to, int threads);

// Writes the exact values of some rows of an interleaved matrix.
void dequantize(const Matrix& interleaved, const std::int64_t* rows, Index count, float* to,
                int threads);

// Returns the interleaved panels that a product reads, in its order.
Reads panels_read(const Linear& call);

using LinearKernel = void (*)(const Linear&, int threads);

// Returns the product that was compiled for one of `integer_instruction_sets`.
LinearKernel linear_kernel(const std::string& isa);

}  // namespace omni::gguf
