// Checks the kernels against plain loops with no Python, so that an emulator can run it.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "gguf_weights.h"
#include "kernels.h"

using namespace omni;
using Floats = std::vector<float>;

std::mt19937 generator;

Floats noise(Index count) {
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

// Compares one query's output with its attention over keys [start, stop), at a scale of 0.1.
void add_attention_error(Error& error, const float* query, const Floats& k, const Floats& v,
                         Index dim, Index start, Index stop, const float* output) {
  std::vector<double> mixed(dim);
  double total = 0;
  for (Index j = start; j < stop; ++j) {
    double score = 0;
    for (Index d = 0; d < dim; ++d) score += 0.1 * query[d] * k[j * dim + d];
    total += std::exp(score);
    for (Index d = 0; d < dim; ++d) mixed[d] += std::exp(score) * v[j * dim + d];
  }
  for (Index d = 0; d < dim; ++d) error.add(output[d], mixed[d] / total);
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
  for (Index i = 0; i < tokens; ++i)
    add_attention_error(error, &q[i * dim], k, v, dim, start[i], stop[i], &output[i * dim]);
  return error.relative();
}

// Two global blocks, and two short ones that both choose the first short one.
double block_sparse_error(const Kernels& kernels) {
  const Index size = 70, blocks = 4, slots = size * blocks, dim = 50;
  const Floats q = noise(slots * dim), k = noise(slots * dim), v = noise(slots * dim);
  Floats output(slots * dim);
  const std::int32_t lengths[] = {size, size, 33, 33}, chosen[] = {2, 2};
  const Attention all{{q.data(), 0, dim, 0}, {k.data(), 0, dim, 0}, {v.data(), 0, dim, 0},
                      output.data(), 1, slots, slots, 1, 1, dim, dim, nullptr, nullptr, 0.1f};
  kernels.attend_blocks({all, blocks, size, 2, 1, lengths, chosen}, 2);

  Error error;
  for (Index block = 2; block < blocks; ++block)
    for (Index i = block * size; i < block * size + lengths[block]; ++i)
      add_attention_error(error, &q[i * dim], k, v, dim, 0, 2 * size + 33, &output[i * dim]);
  return error.relative();
}

Linear product(const Floats& input, const Matrix& weight, Floats& output) {
  Linear call{};
  call.input = {input.data(), weight.inputs}, call.output = output.data();
  call.projections = {{weight, nullptr}};
  call.rows = input.size() / weight.inputs, call.inputs = weight.inputs, call.outputs = weight.outputs;
  return call;
}

double product_error(const Floats& input, const Floats& weight, const Floats& output, Index ins) {
  const Index outs = weight.size() / ins;
  Error error;
  for (Index i = 0; i < Index(output.size()); ++i) {
    double expected = 0;
    for (Index k = 0; k < ins; ++k) expected += input[i / outs * ins + k] * weight[i % outs * ins + k];
    error.add(output[i], expected);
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
  kernels.linear(product(input, {narrow.data(), WeightType::bfloat16, false, outs, ins}, output), 2);
  return product_error(input, weight, output, ins);
}

double float16_linear_error(const Kernels& kernels) {
  const Index rows = 7, ins = 70, outs = 21;
  const Floats input = noise(rows * ins);
  Floats weight, output(rows * outs);
  std::vector<std::uint16_t> narrow;
  for (Index i = 0; i < outs * ins; ++i) {
    const int sign = generator() % 2, exponent = 10 + generator() % 8, fraction = generator() % 1024;
    narrow.push_back(sign << 15 | exponent << 10 | fraction);
    weight.push_back(std::ldexp((sign ? -1.0f : 1.0f) * (1024 + fraction), exponent - 25));
  }
  kernels.linear(product(input, {narrow.data(), WeightType::float16, false, outs, ins}, output), 2);
  return product_error(input, weight, output, ins);
}

// The weights' values come from `dequantize`, which the Python tests compare with GGUF's own.
template <class Type>
double gguf_error(gguf::LinearKernel kernel, WeightType type) {
  const Index rows = 67, ins = 512, outs = 45;
  std::vector<Type> blocks(outs * ins / gguf::kGroup / Type::kGroups);
  for (Type& block : blocks) {
    for (std::size_t i = 0; i < sizeof block; ++i) reinterpret_cast<char*>(&block)[i] = generator();
    block.scale &= 0xbfff;  // It stays finite.
    if constexpr (Type::kHasMinimum) block.minimum &= 0xbfff;
  }
  const Matrix stored{blocks.data(), type, false, outs, ins};
  std::vector<char> panels(2 * gguf::panel_bytes(type, ins));
  gguf::interleave(stored, panels.data(), 2);
  const Matrix interleaved{panels.data(), type, true, outs, ins};
  std::vector<std::int64_t> every_row(outs);
  std::iota(every_row.begin(), every_row.end(), 0);
  Floats weight(outs * ins), input(rows * ins), output(rows * outs), again(rows * outs);
  gguf::dequantize(interleaved, every_row.data(), outs, weight.data(), 2);

  // Rounding leaves these as they are: each group has a 127, and no pair adds up to more.
  for (Index i = 0; i < rows * ins; ++i)
    input[i] = i % 32 == 0 ? 127 : i % 32 == 1 ? -127 : static_cast<int>(generator() % 127) - 63;
  kernel(product(input, interleaved, output), 2);
  kernel(product(input, stored, again), 2);
  return output == again ? product_error(input, weight, output, ins) : 1;
}

double paged_attention_error(const Kernels& kernels) {
  const Index tokens = 40, heads = 3, dim = 48;
  const Floats q = noise(tokens * heads * dim), k = noise(tokens * dim), v = noise(tokens * dim);
  Floats keys(3 * kBlockTokens * dim, NAN), values = keys, output(q.size());
  std::vector<std::int32_t> blocks{2, 0, 1}, sequences(tokens), positions(tokens);
  std::iota(positions.begin(), positions.end(), 0);
  kernels.attend_paged({{q.data(), 0, heads * dim, dim}, {k.data(), 0, dim, 0}, {v.data(), 0, dim, 0},
                        keys.data(), values.data(), false, output.data(), blocks.data(),
                        sequences.data(), positions.data(), tokens, heads, 1, dim, 3, 0, 0.1f}, 2);

  Error error;
  for (Index i = 0; i < tokens * heads; ++i)
    add_attention_error(error, &q[i * dim], k, v, dim, 0, i / heads + 1, &output[i * dim]);
  return error.relative();
}

#include "standalone_gemm.h"

int main() {
  bool right = gemm_checks::all_are_right();
  for (const Kernels& kernels : supported_kernels())
    // Sides that choose the direct, few-tile, 4x4 and 6x6 paths.
    for (const double error : {convolution_error(kernels, 2), convolution_error(kernels, 7),
                               convolution_error(kernels, 15), convolution_error(kernels, 17),
                               attention_error(kernels), paged_attention_error(kernels),
                               block_sparse_error(kernels), linear_error(kernels),
                               float16_linear_error(kernels)}) {
      std::printf("%s: relative error %.1e\n", kernels.name, error);
      right = right && error < 3e-5;
    }
  for (const std::string& isa : integer_instruction_sets()) {
    const gguf::LinearKernel kernel = gguf::linear_kernel(isa);
    for (const double error : {gguf_error<gguf::Q8_0>(kernel, WeightType::q8_0),
                               gguf_error<gguf::Q4_0>(kernel, WeightType::q4_0),
                               gguf_error<gguf::Q4_1>(kernel, WeightType::q4_1),
                               gguf_error<gguf::Q5_0>(kernel, WeightType::q5_0),
                               gguf_error<gguf::Q5_1>(kernel, WeightType::q5_1),
                               gguf_error<gguf::Q4_K>(kernel, WeightType::q4_k),
                               gguf_error<gguf::Q5_K>(kernel, WeightType::q5_k),
                               gguf_error<gguf::Q6_K>(kernel, WeightType::q6_k)}) {
      std::printf("%s, GGUF: relative error %.1e\n", isa.c_str(), error);
      right = right && error < 3e-5;
    }
  }
  return right ? 0 : 1;
}
