// The arithmetic of the products. It works on words of 32 bits, each of which holds one float, two
// int16 or four int8 of neighbouring inputs, so the same loops serve every precision.

typedef std::int32_t Word __attribute__((may_alias));
typedef std::int32_t UnalignedWords __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));

constexpr Index kLineWords = 16;  // A row of words is filled with zeros to a multiple of this.
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <int... Lane>
constexpr IntVec lane_indices(std::integer_sequence<int, Lane...>) {
  return IntVec{Lane...};
}
constexpr IntVec kLaneIndex = lane_indices(std::make_integer_sequence<int, kLanes>{});

OMNI_INLINE IntVec load_words(const void* from) {
  return *static_cast<const UnalignedWords*>(from);
}
OMNI_INLINE void store_words(void* to, IntVec words) { *static_cast<UnalignedWords*>(to) = words; }

Word* scratch_words(Use use, Index count) { return reinterpret_cast<Word*>(scratch(use, count)); }

// to[column][row] = from[row][column], for kLanes rows and columns.
OMNI_INLINE void transpose_words(const Word* from, Index from_stride, Word* to, Index to_stride) {
  transpose_square(reinterpret_cast<const float*>(from), from_stride, reinterpret_cast<float*>(to),
                   to_stride);
}

OMNI_INLINE std::int32_t sum(IntVec words) {
  std::int32_t total = 0;
  OMNI_UNROLL for (int lane = 0; lane < kLanes; ++lane) total += words[lane];
  return total;
}

// Reads kLanes narrow integers, and extends each to a word. GCC 12 would do that in two halves.
template <class Item>
OMNI_INLINE IntVec load_extended(const Item* from) {
  static_assert(std::is_unsigned_v<Item>);
#if OMNI_LANES == 16
  if constexpr (sizeof(Item) == 1)
    return (IntVec)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from));
  return (IntVec)_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256((const __m256i*)from));
#elif OMNI_LANES == 8
  if constexpr (sizeof(Item) == 1)
    return (IntVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
  return (IntVec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
#else
  Item items[kLanes];
  __builtin_memcpy(items, from, sizeof items);
  return IntVec{items[0], items[1], items[2], items[3]};
#endif
}

// Writes the low part of each word.
template <class Item>
OMNI_INLINE void store_truncated(Item* to, IntVec words) {
#if OMNI_LANES == 8
  if constexpr (sizeof(Item) == 1) {
    const __m256i fours = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
    const __m128i low = _mm256_castsi256_si128(fours), high = _mm256_extracti128_si256(fours, 1);
    return _mm_storel_epi64((__m128i*)to, _mm_unpacklo_epi32(low, high));
  }
#endif
  typedef Item Items __attribute__((vector_size(sizeof(Item) * kLanes)));
  const Items items = __builtin_convertvector(words, Items);
  __builtin_memcpy(to, &items, sizeof items);
}

struct FloatArithmetic {
  using Item = float;
  using Sums = Vec;
  static constexpr int kPerWord = 1;

  static OMNI_INLINE Vec multiply_add(Vec sums, IntVec weights, IntVec inputs) {
    return sums + (Vec)weights * (Vec)inputs;
  }
};

// Products of int8 are exact, so every instruction set, and every way of cutting the work, gives
// the same sums.
#if defined(OMNI_DOT_PRODUCT)
struct IntegerArithmetic {
  using Item = std::int8_t;
  using Sums = IntVec;
  static constexpr int kPerWord = 4, kInputOffset = 0;
#if defined(__x86_64__)
  // VNNI wants one side unsigned, so this is added to each weight. The epilogue takes it off.
  static constexpr int kWeightOffset = 128;

  static OMNI_INLINE IntVec read_weights(const std::int8_t* from) {
    return load_words(from) ^ static_cast<std::int32_t>(0x80808080);
  }
  static OMNI_INLINE IntVec multiply_add(IntVec sums, IntVec weights, IntVec inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
#else
  static constexpr int kWeightOffset = 0;

  static OMNI_INLINE IntVec read_weights(const std::int8_t* from) { return load_words(from); }
  static OMNI_INLINE IntVec multiply_add(IntVec sums, IntVec weights, IntVec inputs) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(inputs));
    return sums;
  }
#endif
};
#else
// With no dot product of bytes, both sides are widened to int16, which cannot saturate.
struct IntegerArithmetic {
  using Item = std::int16_t;
  using Sums = IntVec;
  static constexpr int kPerWord = 2;
  static constexpr int kWeightOffset = 0, kInputOffset = 0;

  static OMNI_INLINE IntVec read_weights(const std::int8_t* from) {
#if OMNI_LANES == 16
    return (IntVec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from));
#elif OMNI_LANES == 8
    return (IntVec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
#else
    typedef std::int8_t Bytes __attribute__((vector_size(8), aligned(1), may_alias));
    typedef std::int16_t Shorts __attribute__((vector_size(16)));
    return (IntVec)__builtin_convertvector(*reinterpret_cast<const Bytes*>(from), Shorts);
#endif
  }
  static OMNI_INLINE IntVec multiply_add(IntVec sums, IntVec weights, IntVec inputs) {
#if OMNI_LANES == 16
    sums += (IntVec)_mm512_madd_epi16((__m512i)weights, (__m512i)inputs);
#elif OMNI_LANES == 8
    sums += (IntVec)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
#elif defined(__x86_64__)
    sums += (IntVec)_mm_madd_epi16((__m128i)weights, (__m128i)inputs);
#else
    const auto low = [](IntVec pairs) { return (IntVec)((BitVec)pairs << 16) >> 16; };
    sums += low(weights) * low(inputs) + (weights >> 16) * (inputs >> 16);
#endif
#if defined(__x86_64__)
    asm("" : "+v"(sums));  // Otherwise the compiler regroups the additions, and spills.
#endif
    return sums;
  }
};
#endif

template <class Arithmetic>
constexpr Index words_in_row(Index width) {
  return round_up(ceil_div(width, Arithmetic::kPerWord), kLineWords);
}

OMNI_INLINE Vec widen_bfloat16(const std::uint16_t* from) {
  return (Vec)((BitVec)load_extended(from) << 16);
}

// Rounds to the nearest even, and keeps a NaN.
OMNI_INLINE IntVec round_to_bfloat16(Vec value) {
  const BitVec bits = (BitVec)value;
  const IntVec nearest = (IntVec)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  return value == value ? nearest : IntVec{} + 0x7fc0;
}

// Reads fewer than kLanes numbers. The other lanes are zero.
OMNI_NOINLINE Vec load_tail(const RealMatrix& row, Index first, Index count) {
  if (!row.bfloat16) return load_short(static_cast<const float*>(row.data) + first, count);
  std::uint16_t items[kLanes] = {};
  std::copy_n(static_cast<const std::uint16_t*>(row.data) + first, count, items);
  return widen_bfloat16(items);
}

enum class Update { copy, multiply, add };

template <Update How>
OMNI_INLINE void update_vector(float* x, Vec value) {
  if constexpr (How == Update::multiply) value *= load(x);
  if constexpr (How == Update::add) value += load(x);
  store(x, value);
}

// Updates `count` numbers of `x`, which has room for whole vectors, with those of `row`.
template <Update How>
OMNI_NOINLINE void update(float* x, const RealMatrix& row, Index count) {
  const Index whole = count / kLanes * kLanes;
  if (row.bfloat16) {
    const auto* from = static_cast<const std::uint16_t*>(row.data);
    for (Index i = 0; i < whole; i += kLanes) update_vector<How>(x + i, widen_bfloat16(from + i));
  } else {
    const auto* from = static_cast<const float*>(row.data);
    for (Index i = 0; i < whole; i += kLanes) update_vector<How>(x + i, load(from + i));
  }
  if (whole < count) update_vector<How>(x + whole, load_tail(row, whole, count - whole));
}

OMNI_NOINLINE void copy_to(const float* x, const RealMatrix& row, Index count) {
  const Index whole = count / kLanes * kLanes;
  if (row.bfloat16) {
    auto* to = static_cast<std::uint16_t*>(row.data);
    for (Index i = 0; i < whole; i += kLanes)
      store_truncated(to + i, round_to_bfloat16(load(x + i)));
    for (Index i = whole; i < count; ++i) to[i] = round_to_bfloat16(splat(x[i]))[0];
  } else {
    auto* to = static_cast<float*>(row.data);
    for (Index i = 0; i < whole; i += kLanes) store(to + i, load(x + i));
    if (whole < count) store_short(to + whole, load(x + whole), count - whole);
  }
}
