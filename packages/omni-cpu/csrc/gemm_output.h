// The epilogue: scales, bias, nonlinearity, gate and residual. Every path ends in `Epilogue`, so
// equal sums give equal bits.

constexpr Index kMostColumns = 512;

// Up to kMostColumns neighbouring outputs of one layer. With SwiGLU, the same ones of the next
// layer too.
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

OMNI_INLINE void prefetch_to_write(const char* address) {
#if defined(__x86_64__) && OMNI_LANES > 4
  asm volatile("prefetchw (%0)" : : "r"(address));  // A processor that lacks it ignores it.
#else
  __builtin_prefetch(address, 1);
#endif
}

// Finishes some columns, a row at a time. Each step is a short loop over the row's sums.
class Epilogue {
 public:
  OMNI_NOINLINE Epilogue(const Gemm& call, const Columns& columns)
      : call_(call), columns_(columns) {
    const Index count = columns.count;
    for (Index i = 0; i < layers_at_once(call); ++i) {
      const GemmLayer& layer = call.layers[columns.layer + i];
      for (Index c = 0; c < count; c += kLanes) {
        const Vec scale = layer.scale ? load(layer.scale + columns.first + c, count - c) : splat(1);
        store(scale_[i] + c, call.storage == Storage::nvfp4_divided ? 1.0f / scale : scale);
        store(bias_[i] + c, Vec{});
      }
      if (layer.bias) update<Update::copy>(bias_[i], layer.bias.from(0, columns.first), count);
    }
  }

  // It works in place on the sums, which have room for whole vectors. Only SwiGLU has `next_sums`.
  OMNI_NOINLINE void finish(Index row, RowScale row_scale, Word* sums, Word* next_sums) const {
    const Index count = columns_.count, column = columns_.output_column;
    float* x = scale_sums(0, row_scale, sums);
    switch (call_.nonlinearity) {
      case Nonlinearity::none: break;
      case Nonlinearity::gelu: apply<gelu>(x); break;
      case Nonlinearity::gelu_tanh: apply<gelu_tanh>(x); break;
      case Nonlinearity::silu:
      case Nonlinearity::swiglu: apply<silu>(x); break;
    }
    if (call_.nonlinearity == Nonlinearity::swiglu)
      update<Update::multiply>(x, {scale_sums(1, row_scale, next_sums)}, count);
    if (call_.gate) update<Update::multiply>(x, call_.gate.from(row, column), count);
    if (call_.residual) update<Update::add>(x, call_.residual.from(row, column), count);
    copy_to(x, call_.output.from(row, column), count);
  }

  // Starts to fetch the part of a row's output and residual that `finish` will touch.
  void prefetch_row(Index row) const {
    const Index column = columns_.output_column;
    const Index bytes = columns_.count * (call_.output.bfloat16 ? 2 : 4);
    const char* output = static_cast<char*>(call_.output.from(row, column).data);
    const char* residual = static_cast<char*>(call_.residual.from(row, column).data);
    for (Index offset = 0; offset < bytes; offset += 64) {
      prefetch_to_write(output + offset);
      if (residual) __builtin_prefetch(residual + offset, 0, 2);
    }
  }

 private:
  OMNI_INLINE float* scale_sums(int layer, RowScale row_scale, Word* sums) const {
    float* x = reinterpret_cast<float*>(sums);
    const float *scale = scale_[layer], *bias = bias_[layer];
    const bool is_integer = call_.storage == Storage::int8;
    for (Index i = 0, count = columns_.count; i < count; i += kLanes) {
      const IntVec words = load_words(sums + i);
      const IntVec exact = (IntVec)((BitVec)words - std::uint32_t(row_scale.excess));
      const Vec value =
          is_integer ? __builtin_convertvector(exact, Vec) * row_scale.step : (Vec)words;
      store(x + i, value * load(scale + i) + load(bias + i));
    }
    return x;
  }

  template <Vec Function(Vec)>
  OMNI_INLINE void apply(float* x) const {
    for (Index i = 0, count = columns_.count; i < count; i += kLanes)
      store(x + i, Function(load(x + i)));
  }

  const Gemm& call_;
  Columns columns_;
  alignas(64) float scale_[2][kMostColumns], bias_[2][kMostColumns];
};

void finish_sums(const Gemm& call, const RealMatrix* sums, const float* row_scales, int threads) {
  constexpr Index kRows = 16;
  const std::vector<Columns> pieces = cut_columns(call, kMostColumns, kLineWords);
  parallel_for(ceil_div(call.input.rows, kRows), threads, [&](Index task) {
    alignas(64) float copies[2][kMostColumns];
    for (const Columns& columns : pieces) {
      const Epilogue epilogue(call, columns);
      for (Index row = task * kRows; row < std::min(call.input.rows, (task + 1) * kRows); ++row) {
        for (Index i = 0; i < layers_at_once(call); ++i)
          update<Update::copy>(copies[i], sums[columns.layer + i].from(row, columns.first),
                               columns.count);
        epilogue.finish(row, {row_scales ? row_scales[row] : 1}, reinterpret_cast<Word*>(copies[0]),
                        reinterpret_cast<Word*>(copies[1]));
      }
    }
  });
}
