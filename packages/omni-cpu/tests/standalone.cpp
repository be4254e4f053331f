// Checks the kernels against plain loops with no Python, so that an emulator can run it.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "kernels.h"

using namespace omni;
using Floats = std::vector<float>;

Floats noise(Index count) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

struct Error {
  double wrong = 0, total = 0;
  void add(double actual, double expected) {
    wrong += (actual - expected) * (actual - expected), total += expected * expected;
  }
  double relative() const { return std::sqrt(wrong / total); }
};

double convolution_error(const Kernels& kernels, Index side) {
  const Index ins = 70, outs = 21;
  const Floats input = noise(side * side * ins), weight = noise(outs * ins * 9);
  Floats output(side * side * outs);
  Convolution call{};
  call.input = {input.data(), 1, 0, 0, side * ins, ins};
  call.output = output.data(), call.weight = weight.data();
  call.height = call.width = call.out_height = call.out_width = side;
  call.in_channels = ins, call.out_channels = outs, call.size = 3, call.silu = true;
  call.batch = call.depth = call.stride = call.pad_top = call.pad_left = 1, call.output_scale = 1;
  kernels.convolve(call, 2);

  Error error;
  for (Index i = 0; i < Index(output.size()); ++i) {
    double expected = 0;
    for (Index tap = 0; tap < 9; ++tap) {
      const Index y = i / outs / side + tap / 3 - 1, x = i / outs % side + tap % 3 - 1;
      for (Index c = 0; c < ins && y >= 0 && x >= 0 && y < side && x < side; ++c) {
        const double value = input[(y * side + x) * ins + c];
        expected += value / (1 + std::exp(-value)) * weight[(i % outs * ins + c) * 9 + tap];
      }
    }
    error.add(output[i], expected);
  }
  return error.relative();
}

double attention_error(const Kernels& kernels) {
  const Index tokens = 130, dim = 70;
  const Floats q = noise(tokens * dim), k = noise(tokens * dim), v = noise(tokens * dim);
  Floats output(tokens * dim);
  std::vector<std::int32_t> start(tokens), stop(tokens);
  for (Index i = 0; i < tokens; ++i) start[i] = i / 3, stop[i] = i + 1;
  kernels.attend({{q.data(), 0, dim, 0}, {k.data(), 0, dim, 0}, {v.data(), 0, dim, 0}, output.data(),
                  1, tokens, tokens, 1, 1, dim, dim, start.data(), stop.data(), 0.1f}, 2);

  Error error;
  for (Index i = 0; i < tokens; ++i) {
    std::vector<double> mixed(dim);
    double total = 0;
    for (Index j = start[i]; j < stop[i]; ++j) {
      double score = 0;
      for (Index d = 0; d < dim; ++d) score += 0.1 * q[i * dim + d] * k[j * dim + d];
      total += std::exp(score);
      for (Index d = 0; d < dim; ++d) mixed[d] += std::exp(score) * v[j * dim + d];
    }
    for (Index d = 0; d < dim; ++d) error.add(output[i * dim + d], mixed[d] / total);
  }
  return error.relative();
}

double linear_error(const Kernels& kernels) {
  const Index rows = 7, ins = 70, outs = 21;
  const Floats input = noise(rows * ins);
  Floats weight = noise(outs * ins), output(rows * outs);
  std::vector<std::uint16_t> narrow;
  for (float& value : weight) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    narrow.push_back(bits >> 16), bits &= 0xffff0000;
    std::memcpy(&value, &bits, sizeof bits);
  }
  kernels.linear({{input.data(), ins}, {}, narrow.data(), true, nullptr, output.data(), rows, ins, outs}, 2);

  Error error;
  for (Index i = 0; i < rows * outs; ++i) {
    double expected = 0;
    for (Index k = 0; k < ins; ++k) expected += input[i / outs * ins + k] * weight[i % outs * ins + k];
    error.add(output[i], expected);
  }
  return error.relative();
}

#include "standalone_gemm.h"

int main() {
  bool right = gemm_checks::all_are_right();
  for (const Kernels& kernels : supported_kernels())
    // Sides that choose the direct, few-tile, 4x4 and 6x6 paths.
    for (const double error : {convolution_error(kernels, 2), convolution_error(kernels, 7),
                               convolution_error(kernels, 15), convolution_error(kernels, 17),
                               attention_error(kernels), linear_error(kernels)}) {
      std::printf("%s: relative error %.1e\n", kernels.name, error);
      right = right && error < 3e-5;
    }
  return right ? 0 : 1;
}
