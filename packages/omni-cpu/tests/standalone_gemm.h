// The part of standalone.cpp that checks the linear layers of gemm.h, in every build that can run.
#include "gemm.h"

namespace gemm_checks {

using namespace omni::gemm;

constexpr Index kInputs = 1600, kOutputs = 53;

// The weights as they are stored, and the values that they stand for.
struct Weights {
  std::vector<std::uint8_t> bytes, group_scales;
  std::vector<double> values;
};

// Entry (i, j) of the regular Hadamard matrix of 64.
double hadamard(Index i, Index j) {
  double entry = 1;
  for (int digit = 0; digit < 3; ++digit, i /= 4, j /= 4) entry *= i % 4 + j % 4 == 3 ? -0.5 : 0.5;
  return entry;
}

double fp8_value(int code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  const double size = exponent ? std::ldexp(8 + fraction, exponent - 10) : std::ldexp(fraction, -9);
  return code & 0x80 ? -size : size;
}

Weights random_weights(Storage storage) {
  static std::mt19937 random;
  const Index count = kInputs * kOutputs;
  Weights weights{{}, {}, std::vector<double>(count)};
  if (storage == Storage::float32 || storage == Storage::bfloat16) {
    const int dropped = storage == Storage::bfloat16 ? 2 : 0;
    Floats values = noise(count);
    for (Index i = 0; i < count; ++i) {
      auto* bytes = reinterpret_cast<std::uint8_t*>(&values[i]);
      std::memset(bytes, 0, dropped);
      weights.bytes.insert(weights.bytes.end(), bytes + dropped, bytes + 4);
      weights.values[i] = values[i];
    }
    return weights;
  }
  for (Index i = 0; i < count; ++i) weights.bytes.push_back(random());
  for (Index i = 0; i < count / 16; ++i) weights.group_scales.push_back(random() % 100);
  for (Index i = 0; i < count; ++i) {
    if (storage == Storage::int8) {
      for (Index j = 0; j < 64; ++j)
        weights.values[i] += hadamard(i % 64, j) * std::int8_t(weights.bytes[i / 64 * 64 + j]);
    } else if (storage == Storage::fp8) {
      if ((weights.bytes[i] & 0x7f) == 0x7f) weights.bytes[i] = 0;  // That code is NaN.
      weights.values[i] = fp8_value(weights.bytes[i]);
    } else {
      constexpr double kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
      const int code = weights.bytes[i / 2] >> i % 2 * 4 & 15;
      const double size = kSizes[code & 7] * fp8_value(weights.group_scales[i / 16]);
      weights.values[i] = code & 8 ? -size : size;
    }
  }
  return weights;
}

// Computes gelu(layer_norm(input) @ weights.T * scale + bias) + residual.
struct Layer {
  static constexpr Index kRows = 37;
  Storage storage;
  Weights weights = random_weights(storage);
  Floats input = noise(kRows * kInputs), bias = noise(kOutputs), residual = noise(kRows * kOutputs);
  Floats scale = Floats(kOutputs, 0.01f);

  Floats run(const GemmKernels& kernels, Index rows) {
    Floats output(rows * kOutputs);
    Gemm call{};
    call.input.values = {input.data(), false, kInputs};
    call.input.rows = rows, call.input.width = kInputs, call.input.norm = RowNorm::layer;
    call.input.rotation = storage == Storage::int8 ? 64 : 1;
    const void* group_scales = storage == Storage::nvfp4 ? weights.group_scales.data() : nullptr;
    call.layers = {{weights.bytes.data(), scale.data(), group_scales, {bias.data()}, kOutputs}};
    call.storage = storage, call.nonlinearity = Nonlinearity::gelu;
    call.residual = {residual.data(), false, kOutputs};
    call.output = {output.data(), false, kOutputs};
    kernels.linear(call, 2);
    return output;
  }

  double error_of(const Floats& output) const {
    Error error;
    for (Index i = 0; i < Index(output.size()); ++i) {
      const float* x = &input[i / kOutputs * kInputs];
      double mean = 0, variance = 0, sum = 0;
      for (Index k = 0; k < kInputs; ++k) mean += double(x[k]) / kInputs;
      for (Index k = 0; k < kInputs; ++k) {
        variance += (x[k] - mean) * (x[k] - mean) / kInputs;
        sum += (x[k] - mean) * weights.values[i % kOutputs * kInputs + k];
      }
      const double y = sum / std::sqrt(variance) * scale[i % kOutputs] + bias[i % kOutputs];
      error.add(output[i], y * std::erfc(-y / std::sqrt(2.0)) / 2 + residual[i]);
    }
    return error.relative();
  }
};

bool all_are_right() {
  const std::pair<Storage, const char*> storages[] = {
      {Storage::float32, "float32"}, {Storage::bfloat16, "bfloat16"}, {Storage::int8, "int8"},
      {Storage::fp8, "fp8"},         {Storage::nvfp4, "nvfp4"}};
  bool right = true;
  for (const auto& [storage, name] : storages) {
    Layer layer{storage};
    for (const std::string& isa : integer_instruction_sets()) {
      const Floats few = layer.run(kernels_for(isa), 5);
      const Floats many = layer.run(kernels_for(isa), Layer::kRows);
      const double few_error = layer.error_of(few), many_error = layer.error_of(many);
      std::printf("%s: %s gemm: relative errors %.1e, %.1e\n", isa.c_str(), name, few_error,
                  many_error);
      const double limit = storage == Storage::int8 ? 0.011 : 3e-6;
      right = right && few_error < limit && many_error < limit;
      if (storage == Storage::int8 && !std::equal(few.begin(), few.end(), many.begin())) {
        std::printf("%s: an int8 row depends on the size of its batch\n", isa.c_str());
        right = false;
      }
    }
  }
  return right;
}

}  // namespace gemm_checks
