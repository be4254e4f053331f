// Reads float16 as float32, which is exact.

struct Float16 {
  std::uint16_t bits;
};

OMNI_INLINE float widen(Float16 number) {
  const std::uint32_t magnitude = number.bits & 0x7fff;
  const std::uint32_t rebias = magnitude >= 0x7c00 ? 224 : 112;  // Infinity and NaN stay so.
  const std::uint32_t bits = (magnitude << 13) + (rebias << 23);
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  if (magnitude < 0x400) value = magnitude * 0x1p-24f;  // It is subnormal.
  return number.bits & 0x8000 ? -value : value;
}

OMNI_INLINE Vec load(const Float16* from) {
#if OMNI_LANES == 16
  return (Vec)_mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)from));
#elif OMNI_LANES == 8
  return (Vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#elif defined(__aarch64__)
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
#else
  return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
#endif
}
