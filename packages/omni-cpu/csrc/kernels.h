// The calls that every instruction set implements. Pointers and sizes are checked by the caller.
#pragma once

#include <cstdint>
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

// Limits that bound each thread's scratch memory.
constexpr Index kMaxChannels = 4096;
constexpr Index kMaxHeadDim = 1024;

struct Kernels {
  const char* name;
  void (*convolve)(const Convolution&, int threads);
  void (*attend)(const Attention&, int threads);
};

// What this processor can run, fastest first.
std::vector<Kernels> supported_kernels();

}  // namespace omni
