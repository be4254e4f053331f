// The calls that every instruction set implements. Pointers and sizes are checked by the caller.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace omni {

using Index = std::int64_t;

// [batch, frames, height, width, channels], with adjacent channels. Strides count floats.
struct Video {
  const float* data = nullptr;
  Index frames = 0;
  Index batch_stride = 0, frame_stride = 0, row_stride = 0, column_stride = 0;

  const float* pixel(Index sample, Index frame, Index y, Index x) const {
    return data + sample * batch_stride + frame * frame_stride + y * row_stride + x * column_stride;
  }
};

// One value a channel. A zero stride shares the values among all samples.
struct PerChannel {
  const float* data = nullptr;
  Index batch_stride = 0;

  const float* of(Index sample) const { return data + sample * batch_stride; }
};

enum class Norm { none, group, rms };

// output = (convolve(upsample(silu(norm(history ++ input)))) + bias + residual) * output_scale
struct Convolution {
  Video input, history, residual;
  float* output;  // dense [batch, input.frames, out_height, out_width, out_channels]
  Index batch, height, width, in_channels;
  Index out_height, out_width, out_channels;

  const float* weight;  // [out, in, depth, size, size], or with `in` last
  bool weight_channels_last;
  Index depth, size, stride, pad_top, pad_left;
  bool upsample;

  Norm norm;
  Index groups;
  float epsilon;
  PerChannel norm_weight, norm_bias;
  bool silu;

  PerChannel bias, sample_bias;
  float output_scale;
};

// [batch, sequence, heads, dim], with adjacent `dim`.
struct Sequence {
  const float* data;
  Index batch_stride, token_stride, head_stride;

  const float* token(Index sample, Index position, Index head) const {
    return data + sample * batch_stride + position * token_stride + head * head_stride;
  }
};

struct Attention {
  Sequence query, key, value;
  float* output;  // dense [batch, queries, heads, value_dim]
  Index batch, queries, keys, heads, key_heads, dim, value_dim;
  // Dense [batch, queries]: a query sees keys [start, stop). Null means every key.
  const std::int32_t *start, *stop;
  float scale;
};

// Attention over slots that come in blocks, each of which has its tokens first and then padding.
// The first `global_blocks` see every block. The others see those, and the ones that they chose.
struct BlockSparseAttention {
  Attention slots;  // with as many keys as queries, as many key heads as heads, and no intervals
  Index blocks, block_size, global_blocks, choices;
  const std::int32_t* lengths;  // [blocks]
  const std::int32_t* chosen;   // dense [batch, heads, blocks - global_blocks, choices]
};

// A matrix with adjacent columns.
struct Rows {
  const float* data = nullptr;
  Index stride = 0;

  const float* row(Index index) const { return data + index * stride; }
};

// A matrix of which each row serves some neighbouring rows of another.
struct BySample {
  Rows samples;
  Index rows_in_sample = 1;

  const float* of(Index row) const {
    return samples.data ? samples.row(row / rows_in_sample) : nullptr;
  }
};

enum class WeightType { float32, bfloat16, float16, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k };

// Dense [outputs, inputs], unless it is interleaved as gguf_types.h describes.
struct Matrix {
  const void* data;
  WeightType type;
  bool interleaved;
  Index outputs, inputs;
};

struct Projection {
  Matrix weight;
  const float* bias;
};

struct InputNorm {
  float epsilon;
  bool centered;
  BySample scale, shift;
};

enum class Nonlinearity { none, gelu, gelu_tanh, silu, swiglu };

// output = activation(norm(input) @ weights.T + biases) * gate + residual, with the projections side
// by side. SwiGLU has two of one size, and multiplies the second by the SiLU of the first.
//
// Outputs are dense, here and below. Weights, biases and residuals that are optional may be null.
struct Linear {
  Rows input, residual;
  std::optional<InputNorm> norm;
  std::vector<Projection> projections;
  Nonlinearity activation;
  BySample gate;
  float* output;
  Index rows, inputs, outputs;
};

struct RmsNorm {
  Rows input;
  const float* weight;
  float* output;
  Index rows, width;
  float epsilon;
};

struct SwiGlu {
  Rows input, gate;
  float* output;
  Index rows, width;
};

struct Rope {
  Sequence input, cos, sin;
  const float* weight;
  float* output;
  Index batch, tokens, heads, dim, rotated;
  bool interleaved, norm;
  float epsilon;
};

constexpr Index kBlockTokens = 16;

struct PagedAttention {
  Sequence query, key, value;  // a batch of one. A call that only reads has no key or value.
  void* key_cache;             // [blocks, key_heads, dim, kBlockTokens]
  void* value_cache;           // [blocks, key_heads, kBlockTokens, dim]
  bool is_cache_float16;       // Only a call that writes nothing may have such caches.
  float* output;
  const std::int32_t *blocks, *sequences, *positions;
  Index tokens, heads, key_heads, dim, table_width;
  Index window;  // 0 for none
  float scale;
};

// Limits that bound each thread's scratch memory.
constexpr Index kMaxChannels = 4096;
constexpr Index kMaxHeadDim = 1024;
constexpr Index kMaxLinearInputs = 32768;

struct Kernels {
  const char* name;
  void (*convolve)(const Convolution&, int threads);
  void (*attend)(const Attention&, int threads);
  void (*attend_blocks)(const BlockSparseAttention&, int threads);
  void (*linear)(const Linear&, int threads);
  void (*rms_norm)(const RmsNorm&, int threads);
  void (*swiglu)(const SwiGlu&, int threads);
  void (*rope)(const Rope&, int threads);
  void (*attend_paged)(const PagedAttention&, int threads);
  void (*read_memory)(const std::uint8_t* data, Index bytes, int threads);
};

// What this processor can run, fastest first.
std::vector<Kernels> supported_kernels();

// The same instruction sets, after the one that adds a dot product of bytes to the best of them,
// if the processor has it: "avx512_vnni", or "dotprod" on Arm. Integer kernels are built for these.
std::vector<std::string> integer_instruction_sets();

}  // namespace omni
