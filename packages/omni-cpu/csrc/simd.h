// Vectors of OMNI_LANES floats, in the vector extension that GCC and Clang share.

#define OMNI_INLINE inline __attribute__((always_inline))
#define OMNI_NOINLINE __attribute__((noinline))
#define OMNI_UNROLL _Pragma("GCC unroll 32")

constexpr int kLanes = OMNI_LANES;
constexpr int kLine = 16;  // floats in a cache line
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t BitVec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

OMNI_INLINE Vec splat(float value) { return value - Vec{}; }
OMNI_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
OMNI_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

OMNI_NOINLINE Vec load_short(const float* from, Index count) {
  Vec value{};
  for (Index i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

OMNI_NOINLINE void store_short(float* to, Vec value, Index count) {
  for (Index i = 0; i < count; ++i) to[i] = value[i];
}

// These touch no more than `count` floats; the other lanes read as zero.
OMNI_INLINE Vec load(const float* from, Index count) {
  return __builtin_expect(count >= kLanes, 1) ? load(from) : load_short(from, count);
}

OMNI_INLINE void store(float* to, Vec value, Index count) {
  __builtin_expect(count >= kLanes, 1) ? store(to, value) : store_short(to, value, count);
}

OMNI_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

OMNI_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b if either is NaN
OMNI_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

OMNI_INLINE float sum(Vec value) {
  float parts[4] = {};
  OMNI_UNROLL for (int i = 0; i < kLanes; ++i) parts[i % 4] += value[i];
  return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}

constexpr float kLog2E = 1.44269504088896341f;

// 2^x to about 2e-7, for x from -127 to 128. It keeps a NaN.
OMNI_INLINE Vec exp2_in_range(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
  const Vec shifted = x + kRounder;
  const Vec f = x - (shifted - kRounder);
  Vec series = f * 1.32764719e-3f + 9.67554133e-3f;
  series = series * f + 5.55071327e-2f;
  series = series * f + 2.40221197e-1f;
  series = series * f + 6.93146967e-1f;
  series = series * f + 1.00000007f;
  return series * (Vec)((BitVec)shifted << 23);
}

// It is 0 below -126.5 and infinite above 127.5.
OMNI_INLINE Vec exp2(Vec x) { return exp2_in_range(min(splat(128), max(splat(-127), x))); }

OMNI_INLINE Vec silu(Vec x) { return x / (1.0f + exp2(x * -kLog2E)); }

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, which is right to 1e-7.
OMNI_INLINE Vec gelu(Vec x) {
  const Vec t = 1.0f / (1.0f + 0.23164189f * max(-x, x));
  Vec series = t * 0.5307027145f - 0.7265760135f;
  series = series * t + 0.7107068705f;
  series = series * t - 0.142248368f;
  series = series * t + 0.127414796f;
  const Vec tail = series * t * exp2(x * x * (-0.5f * kLog2E));
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
OMNI_INLINE Vec gelu_tanh(Vec x) {
  return x / (1.0f + exp2((x * x * 0.044715f + 1.0f) * x * (-1.5957691216f * kLog2E)));
}

// Which of the 2 * kLanes inputs lands in `lane`. Distance 1 interleaves within each four lanes;
// a greater distance exchanges blocks of that length. Each is one instruction.
constexpr int source_lane(int distance, bool high, int lane) {
  if (distance == 1) return lane / 4 * 4 + lane % 4 / 2 + (high ? 2 : 0) + (lane % 2) * kLanes;
  return (lane & ~distance) + (high ? distance : 0) + (lane & distance ? kLanes : 0);
}

template <int Distance, bool High, int... Lane>
OMNI_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source_lane(Distance, High, Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{source_lane(Distance, High, Lane)...});
#endif
}

template <int Distance>
OMNI_INLINE void exchange(Vec a, Vec b, Vec& low, Vec& high) {
  low = shuffle<Distance, false>(a, b, std::make_integer_sequence<int, kLanes>{});
  high = shuffle<Distance, true>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Distance>
OMNI_INLINE void exchange_blocks(Vec (&rows)[kLanes]) {
  if constexpr (Distance < kLanes) {
    OMNI_UNROLL for (int i = 0; i < kLanes; ++i)
      if (!(i & Distance))
        exchange<Distance>(rows[i], rows[i + Distance], rows[i], rows[i + Distance]);
  }
}

OMNI_INLINE void transpose(Vec (&rows)[kLanes]) {
  OMNI_UNROLL for (int i = 0; i < kLanes; i += 4) {
    Vec a, b, c, d;
    exchange<1>(rows[i], rows[i + 2], a, b);
    exchange<1>(rows[i + 1], rows[i + 3], c, d);
    exchange<1>(a, c, rows[i], rows[i + 1]);
    exchange<1>(b, d, rows[i + 2], rows[i + 3]);
  }
  exchange_blocks<4>(rows);
  exchange_blocks<8>(rows);
}

// These two stay out of line: inlined in a loop, their 32 addresses are kept in memory.
OMNI_NOINLINE void transpose_square(const float* from, Index from_stride, float* to,
                                    Index to_stride) {
  Vec block[kLanes];
  OMNI_UNROLL for (int i = 0; i < kLanes; ++i, from += from_stride) block[i] = load(from);
  transpose(block);
  OMNI_UNROLL for (int i = 0; i < kLanes; ++i, to += to_stride) store(to, block[i]);
}

OMNI_NOINLINE void transpose_edge(const float* from, Index from_stride, Index rows, Index columns,
                                  float* to, Index to_stride, bool exact) {
  Vec block[kLanes] = {};
  for (Index i = 0; i < std::min<Index>(kLanes, rows); ++i)
    block[i] = load(from + i * from_stride, columns);
  transpose(block);
  for (Index i = 0; i < std::min<Index>(kLanes, columns); ++i)
    store(to + i * to_stride, block[i], exact ? rows : kLanes);
}

// to[column][row] = from[row][column]. Each row of `to` is filled with zeros to a whole vector,
// unless `exact`.
inline void transpose(const float* from, Index from_stride, Index rows, Index columns, float* to,
                      Index to_stride, bool exact = false) {
  for (Index row = 0; row < rows; row += kLanes)
    for (Index column = 0; column < columns; column += kLanes) {
      const float* source = from + row * from_stride + column;
      float* target = to + column * to_stride + row;
      if (row + kLanes <= rows && column + kLanes <= columns)
        transpose_square(source, from_stride, target, to_stride);
      else
        transpose_edge(source, from_stride, rows - row, columns - column, target, to_stride, exact);
    }
}
