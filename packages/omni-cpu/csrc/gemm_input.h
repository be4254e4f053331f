// The prologue: each row of the input is normalized, modulated, rotated and quantized while it is
// in the cache.

// What the epilogue needs to know of a row that was quantized.
struct RowScale {
  float step = 1;
  std::int32_t excess = 0;  // what kWeightOffset adds to each of the row's sums
};

void normalize(const GemmInput& input, Index row, float* x) {
  const Index width = input.width;
  const auto inside = [&](Index i) { return kLaneIndex < static_cast<std::int32_t>(width - i); };
  float mean = 0;
  if (input.norm == RowNorm::layer) {
    Vec total{};
    for (Index i = 0; i < width; i += kLanes) total += load(x + i);
    mean = sum(total) / width;
  }
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec centered = inside(i) ? load(x + i) - mean : Vec{};
    squares += centered * centered;
  }
  const float gain = 1 / std::sqrt(sum(squares) / width + input.epsilon);
  for (Index i = 0; i < width; i += kLanes)
    store(x + i, inside(i) ? (load(x + i) - mean) * gain : Vec{});
  if (input.scale) update<Update::multiply>(x, input.scale.from(row, 0), width);
  if (input.shift) update<Update::add>(x, input.shift.from(row, 0), width);
}

// Writes a row after its norm, and zeros up to `padded`.
OMNI_NOINLINE void read_row(const GemmInput& input, Index row, float* x, Index padded) {
  update<Update::copy>(x, input.values.from(row, 0), input.width);
  std::fill(x + input.width, x + padded, 0.0f);
  if (input.norm != RowNorm::none) normalize(input, row, x);
}

template <int Mask, int... Lane>
OMNI_INLINE Vec flip_lanes(Vec x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Mask)...);
#else
  return __builtin_shuffle(x, IntVec{(Lane ^ Mask)...});
#endif
}

// Vector `v` of the numbers x[i ^ Mask].
template <int Mask, int Vectors>
OMNI_INLINE Vec partner(const Vec (&x)[Vectors], int v) {
  if constexpr (Mask >= kLanes) return x[v ^ Mask / kLanes];
  else return flip_lanes<Mask>(x[v], std::make_integer_sequence<int, kLanes>{});
}

// Multiplies each four numbers that lie `Stride` apart by twice the 4x4 regular Hadamard matrix:
// y[i] = x[i] + x[i ^ 1] + x[i ^ 2] - x[i ^ 3].
template <int Stride, int Vectors>
OMNI_INLINE void mix_fours(Vec (&x)[Vectors]) {
  Vec sums[Vectors], differences[Vectors];
  OMNI_UNROLL for (int v = 0; v < Vectors; ++v) {
    sums[v] = x[v] + partner<Stride>(x, v);
    differences[v] = x[v] - partner<Stride>(x, v);
  }
  OMNI_UNROLL for (int v = 0; v < Vectors; ++v)
    x[v] = sums[v] + partner<2 * Stride>(differences, v);
}

// Rotates each group, and leaves it too large by the square root of the group's size.
void rotate_row(float* x, Index width, Index rotation) {
  constexpr int kVectors = 16 / kLanes;
  for (Index i = 0; i < width; i += 16) {
    Vec sixteen[kVectors];
    OMNI_UNROLL for (int v = 0; v < kVectors; ++v) sixteen[v] = load(x + i + v * kLanes);
    mix_fours<1>(sixteen);
    if (rotation >= 16) mix_fours<4>(sixteen);
    OMNI_UNROLL for (int v = 0; v < kVectors; ++v) store(x + i + v * kLanes, sixteen[v]);
  }
  for (Index stride = 16; stride < rotation; stride *= 4)
    for (Index group = 0; group < width; group += 4 * stride)
      for (Index i = group; i < group + stride; i += kLanes) {
        Vec four[4];
        OMNI_UNROLL for (int v = 0; v < 4; ++v) four[v] = load(x + i + v * stride);
        mix_fours<kLanes>(four);
        OMNI_UNROLL for (int v = 0; v < 4; ++v) store(x + i + v * stride, four[v]);
      }
}

// It compares bits, in which order a NaN is above infinity and so cannot be lost.
float largest_magnitude(const float* x, Index padded) {
  IntVec peaks{};
  for (Index i = 0; i < padded; i += kLanes) {
    const IntVec magnitude = load_words(x + i) & 0x7fffffff;
    peaks = magnitude > peaks ? magnitude : peaks;
  }
  std::int32_t peak = 0;
  OMNI_UNROLL for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  return ((Vec)(IntVec{} + peak))[0];
}

// Writes `padded` integers from -127 to 127, plus the arithmetic's offset. A row that is not finite
// gets a step of NaN, which reaches every one of its outputs.
template <class Arithmetic>
OMNI_NOINLINE RowScale quantize_row(const GemmInput& input, Index row,
                                    typename Arithmetic::Item* to, Index padded) {
  float* x = scratch(Use::pixels, padded);
  read_row(input, row, x, padded);
  if (input.rotation > 1) rotate_row(x, input.width, input.rotation);
  const float peak = largest_magnitude(x, padded), gain = 127 / peak;
  if (!std::isfinite(peak) || !std::isfinite(gain)) {
    std::fill_n(to, padded, Arithmetic::kInputOffset);
    return {std::isfinite(peak) ? 0 : kNan, 0};
  }
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  IntVec totals{};
  for (Index i = 0; i < padded; i += kLanes) {
    const IntVec integers = (IntVec)(load(x + i) * gain + kRounder) - (IntVec)splat(kRounder);
    store_truncated(to + i, integers + Arithmetic::kInputOffset);
    totals += integers;
  }
  const float step = peak / (127 * std::sqrt(float(input.rotation)));
  return {step, sum(totals) * Arithmetic::kWeightOffset};
}

// Writes one row of the input as words.
template <class Arithmetic>
RowScale prepare_row(const GemmInput& input, Index row, Word* to) {
  auto* items = reinterpret_cast<typename Arithmetic::Item*>(to);
  const Index padded = words_in_row<Arithmetic>(input.width) * Arithmetic::kPerWord;
  if constexpr (std::is_integral_v<typename Arithmetic::Item>) {
    return quantize_row<Arithmetic>(input, row, items, padded);
  } else {
    read_row(input, row, items, padded);
    return {};
  }
}

void quantize_input(const GemmInput& input, std::int8_t* values, float* row_scales, int threads) {
  const Index padded = words_in_row<IntegerArithmetic>(input.width) * IntegerArithmetic::kPerWord;
  parallel_for(input.rows, threads, [&](Index row) {
    auto* items = reinterpret_cast<IntegerArithmetic::Item*>(scratch(Use::panel, padded));
    row_scales[row] = quantize_row<IntegerArithmetic>(input, row, items, padded).step;
    std::copy_n(items, input.width, values + row * input.width);
  });
}

void normalize_input(const GemmInput& input, RealMatrix output, int threads) {
  const Index padded = round_up(input.width, kLanes);
  parallel_for(input.rows, threads, [&](Index row) {
    float* x = scratch(Use::pixels, padded);
    read_row(input, row, x, padded);
    copy_to(x, output.from(row, 0), input.width);
  });
}
