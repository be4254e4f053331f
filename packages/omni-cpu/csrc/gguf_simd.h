// The few operations on bytes and float16 that each instruction set does in its own way.
//
// Each lane holds a quad. One with a dot-product instruction defines `add_dots`. The others multiply
// bytes in pairs, into 16 bits, and then widen sums of those.

typedef std::int16_t ShortVec __attribute__((vector_size(4 * kLanes)));
typedef std::uint8_t ByteVec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t UnalignedQuads __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

OMNI_INLINE BitVec load(const Quad* from) { return *reinterpret_cast<const UnalignedQuads*>(from); }

#if OMNI_LANES == 16

#define OMNI_DOTS
constexpr bool kSignedCodes = false;

OMNI_INLINE IntVec add_dots(IntVec sums, BitVec codes, IntVec inputs) {
  return (IntVec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}
// The masks select every lane. Without one, GCC 12 warns of its own header's undefined vector.
OMNI_INLINE Vec load(const Half* from) {
  return (Vec)_mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)from));
}
OMNI_INLINE Vec load(const std::int8_t* from) {
  const __m128i bytes = _mm_loadu_si128((const __m128i*)from);
  return __builtin_convertvector((IntVec)_mm512_maskz_cvtepi8_epi32(0xffff, bytes), Vec);
}
OMNI_INLINE void store_bytes(void* to, const IntVec (&values)[2]) {
  for (int i = 0; i < 2; ++i)
    _mm_storeu_si128((__m128i*)to + i, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values[i]));
}

#elif OMNI_LANES == 8

constexpr bool kSignedCodes = false;

OMNI_INLINE ShortVec pair_products(BitVec codes, IntVec inputs) {
  return (ShortVec)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}
OMNI_INLINE IntVec add_pairs(ShortVec pairs) {
  return (IntVec)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
OMNI_INLINE Vec load(const Half* from) {
  return (Vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}
OMNI_INLINE Vec load(const std::int8_t* from) {
  return (Vec)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
OMNI_INLINE void store_bytes(void* to, const IntVec (&values)[4]) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                                           _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
  const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256((__m256i*)to, _mm256_permutevar8x32_epi32(bytes, in_order));
}

#else

#if defined(OMNI_ARM_DOT)

#define OMNI_DOTS
constexpr bool kSignedCodes = true;  // Its instruction cannot mix signed bytes with unsigned ones.

OMNI_INLINE IntVec add_dots(IntVec sums, BitVec codes, IntVec inputs) {
  return (IntVec)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)inputs);
}

#else

constexpr bool kSignedCodes = false;
typedef std::uint16_t UnsignedShortVec __attribute__((vector_size(4 * kLanes)));

OMNI_INLINE ShortVec pair_products(BitVec codes, IntVec inputs) {
  const UnsignedShortVec both = (UnsignedShortVec)codes;
  const ShortVec even = (ShortVec)((UnsignedShortVec)inputs << 8) >> 8, odd = (ShortVec)inputs >> 8;
  return (ShortVec)(both & 255) * even + (ShortVec)(both >> 8) * odd;
}
OMNI_INLINE IntVec add_pairs(ShortVec pairs) {
  return ((IntVec)((BitVec)pairs << 16) >> 16) + ((IntVec)pairs >> 16);
}

#endif

OMNI_INLINE Vec load(const Half* from) {
#if defined(__aarch64__)
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
  const BitVec bits = {from[0], from[1], from[2], from[3]};
  const IntVec size = (IntVec)(bits & 0x7fff);
  const Vec normal = (Vec)((size << 13) + (size < 0x7c00 ? 112 << 23 : 224 << 23));
  const Vec subnormal = __builtin_convertvector(size, Vec) * 0x1p-24f;
  return (Vec)((BitVec)(size < 0x400 ? subnormal : normal) | bits >> 15 << 31);
#endif
}
OMNI_INLINE Vec load(const std::int8_t* from) {
  return __builtin_convertvector(IntVec{from[0], from[1], from[2], from[3]}, Vec);
}
OMNI_INLINE void store_bytes(void* to, const IntVec (&values)[8]) {
  for (int i = 0; i < kGroup; ++i) static_cast<std::int8_t*>(to)[i] = values[i / kLanes][i % kLanes];
}

#endif

// Returns the vector with each lane exchanged for the one `Distance` away.
template <int Distance, int... Lane>
OMNI_INLINE IntVec swap_lanes(IntVec x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, IntVec{(Lane ^ Distance)...});
#endif
}

template <int Distance>
OMNI_INLINE IntVec swap_lanes(IntVec x) {
  return swap_lanes<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

OMNI_INLINE IntVec max(IntVec a, IntVec b) { return a > b ? a : b; }

// These two leave the result in every lane.
template <int Distance = kLanes / 2>
OMNI_INLINE IntVec max_of_lanes(IntVec x) {
  if constexpr (Distance == 0) return x;
  else return max_of_lanes<Distance / 2>(max(x, swap_lanes<Distance>(x)));
}

template <int Distance = kLanes / 2>
OMNI_INLINE IntVec sum_of_lanes(IntVec x) {
  if constexpr (Distance == 0) return x;
  else return sum_of_lanes<Distance / 2>(x + swap_lanes<Distance>(x));
}

// Stops the compiler from combining the work that made a value with what follows. It would reorder
// a chain of sums and run out of registers, or fuse one product here and the other one there.
template <class Vector>
OMNI_INLINE Vector settled(Vector x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
  return x;
}
