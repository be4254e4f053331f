// The epilogue: scales, bias, nonlinearity, gate and residual. Every path ends in `finish_row`, so
// equal sums give equal bits.

// Some neighbouring outputs of one layer. With SwiGLU, the same ones of the next layer too.
struct Columns {
  Index layer, first, count;
  Index output_column;  // where the first lies in the output
};

// How many layers make one output.
Index layers_at_once(const Gemm& call) { return call.nonlinearity == Nonlinearity::swiglu ? 2 : 1; }

// Cuts the outputs into pieces of about equal size. Each has at most `most`, a multiple of `unit`.
std::vector<Columns> cut_columns(const Gemm& call, Index most, Index unit) {
  std::vector<Columns> pieces;
  Index output_column = 0;
  for (Index layer = 0; layer < Index(call.layers.size()); layer += layers_at_once(call)) {
    const Index outputs = call.layers[layer].outputs;
    const Index units = ceil_div(outputs, unit), count = ceil_div(outputs, most);
    for (Index piece = 0; piece < count; ++piece) {
      const Index first = units * piece / count * unit;
      const Index end = std::min(units * (piece + 1) / count * unit, outputs);
      pieces.push_back({layer, first, end - first, output_column + first});
    }
    output_column += outputs;
  }
  return pieces;
}

Index output_width(const Gemm& call) {
  Index outputs = 0;
  for (const GemmLayer& layer : call.layers) outputs += layer.outputs;
  return outputs / layers_at_once(call);
}

// The complementary error function is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
OMNI_INLINE Vec gelu(Vec x) {
  const Vec t = 1.0f / (1.0f + max(x, -x) * (0.3275911f * 0.70710678f));
  Vec series = t * 1.061405429f - 1.453152027f;
  series = series * t + 1.421413741f;
  series = series * t - 0.284496736f;
  series = series * t + 0.254829592f;
  const Vec tail = 0.5f * t * series * exp2(x * x * (-0.5f * kLog2E));
  return x * (x > 0.0f ? 1.0f - tail : tail);
}

OMNI_INLINE Vec gelu_tanh(Vec x) {
  constexpr float kGain = -2 * 0.79788456f * kLog2E;
  return x / (1.0f + exp2(x * (x * x * (0.044715f * kGain) + kGain)));
}

// Turns one layer's sums for a row into its outputs before the nonlinearity.
class ScaledSums {
 public:
  ScaledSums(const Gemm& call, const GemmLayer& layer, Index first, const Word* sums, RowScale row)
      : sums_(reinterpret_cast<const float*>(sums)),
        scale_(layer.scale ? layer.scale + first : nullptr), bias_(layer.bias.from(0, first)),
        storage_(call.storage), row_(row) {}

  OMNI_INLINE Vec at(Index i, Index count) const {
    Vec value = load(sums_ + i, count);
    if (storage_ == Storage::int8)
      value = __builtin_convertvector((IntVec)value - row_.excess, Vec) * row_.step;
    if (storage_ == Storage::nvfp4_divided) value /= load(scale_ + i, count);
    else if (scale_) value *= load(scale_ + i, count);
    return bias_ ? value + load(bias_, i, count) : value;
  }

 private:
  const float *sums_, *scale_;
  RealMatrix bias_;
  Storage storage_;
  RowScale row_;
};

// `sums` are those of the columns' layer, and `next_sums` those of SwiGLU's second.
OMNI_NOINLINE void finish_row(const Gemm& call, Columns columns, Index row, RowScale scale,
                              const Word* sums, const Word* next_sums) {
  const GemmLayer* layers = &call.layers[columns.layer];
  const ScaledSums first(call, layers[0], columns.first, sums, scale);
  const ScaledSums second(call, layers[layers_at_once(call) - 1], columns.first, next_sums, scale);
  const RealMatrix gate = call.gate.from(row, columns.output_column);
  const RealMatrix residual = call.residual.from(row, columns.output_column);
  const RealMatrix output = call.output.from(row, columns.output_column);
  const Nonlinearity nonlinearity = call.nonlinearity;
  for (Index i = 0, left = columns.count; left > 0; i += kLanes, left -= kLanes) {
    Vec value = first.at(i, left);
    switch (nonlinearity) {
      case Nonlinearity::none: break;
      case Nonlinearity::gelu: value = gelu(value); break;
      case Nonlinearity::gelu_tanh: value = gelu_tanh(value); break;
      case Nonlinearity::silu: value = silu(value); break;
      case Nonlinearity::swiglu: value = silu(value) * second.at(i, left); break;
    }
    if (gate) value *= load(gate, i, left);
    if (residual) value += load(residual, i, left);
    store(output, i, value, left);
  }
}

void finish_sums(const Gemm& call, const std::int32_t* const* sums, const float* row_scales,
                 int threads) {
  const std::vector<Columns> layers = cut_columns(call, output_width(call), 1);
  parallel_for(call.input.rows, threads, [&](Index row) {
    for (const Columns& columns : layers) {
      const Index offset = row * columns.count, last = columns.layer + layers_at_once(call) - 1;
      finish_row(call, columns, row, {row_scales[row], 0}, sums[columns.layer] + offset,
                 sums[last] + offset);
    }
  });
}
