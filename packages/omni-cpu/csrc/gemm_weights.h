// Readers of each storage. They turn weights into words as they are needed, straight from the
// model's tensors: a packed copy would double the memory, and go stale when the weights change.
//
// `decode` gives one vector of words, from the bytes of `row`'s inputs `first` and onwards.

struct Float32Weights {
  using Arithmetic = FloatArithmetic;
  static constexpr int kBits = 32;

  static OMNI_INLINE IntVec decode(const std::uint8_t* bytes, const Gemm&, const GemmLayer&, Index,
                                   Index) {
    return load_words(bytes);
  }
};

struct Bfloat16Weights {
  using Arithmetic = FloatArithmetic;
  static constexpr int kBits = 16;

  static OMNI_INLINE IntVec decode(const std::uint8_t* bytes, const Gemm&, const GemmLayer&, Index,
                                   Index) {
    return (IntVec)widen_bfloat16(reinterpret_cast<const std::uint16_t*>(bytes));
  }
};

struct Int8Weights {
  using Arithmetic = IntegerArithmetic;
  static constexpr int kBits = 8;

  static OMNI_INLINE IntVec decode(const std::uint8_t* bytes, const Gemm&, const GemmLayer&, Index,
                                   Index) {
    return Arithmetic::read_weights(reinterpret_cast<const std::int8_t*>(bytes));
  }
};

// E4M3. Its subnormals are converted as integers, since subnormal floats are slow on many
// processors.
OMNI_INLINE Vec fp8_values(IntVec codes) {
  const IntVec magnitude = codes & 0x7f;
  const Vec normal = (Vec)((magnitude << 20) + (120 << 23));
  Vec value = magnitude < 8 ? __builtin_convertvector(magnitude, Vec) * 0x1p-9f : normal;
  value = magnitude == 0x7f ? splat(kNan) : value;
  return (Vec)((BitVec)value | (BitVec)(codes & 0x80) << 24);
}

struct Fp8Weights {
  using Arithmetic = FloatArithmetic;
  static constexpr int kBits = 8;

  static OMNI_INLINE IntVec decode(const std::uint8_t* bytes, const Gemm& call,
                                   const GemmLayer& layer, Index row, Index first) {
    const Vec values = fp8_values(load_extended(bytes));
    if (!layer.group_scale) return (IntVec)values;
    const std::uint32_t width = call.input.width, group = call.group;
    const float* scales = static_cast<const float*>(layer.group_scale);
    scales += row * ((width + group - 1) / group);
    if (group % kLanes) return (IntVec)(values * gather_scales(scales, first, width, group));
    return (IntVec)(values * scales[std::uint32_t(first) / group]);
  }

  static OMNI_NOINLINE Vec gather_scales(const float* scales, Index first, Index width,
                                         Index group) {
    Vec gathered{};
    for (Index i = 0; i < std::min<Index>(kLanes, width - first); ++i)
      gathered[i] = scales[(first + i) / group];
    return gathered;
  }
};

// The same values, for reading one at a time.
struct Fp8Table {
  float of[256] = {};

  constexpr Fp8Table() {
    for (int code = 0; code < 128; ++code) {
      const int exponent = code / 8, fraction = code % 8;
      of[code] = (exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9f;
      of[code + 128] = -of[code];
    }
    of[127] = of[255] = kNan;
  }
};
constexpr Fp8Table kFp8Values;

// E2M1, from the low four bits of each lane.
OMNI_INLINE Vec fp4_values(BitVec codes) {
#if OMNI_LANES == 16
  const Vec table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, table);
#else
  const IntVec magnitude = (IntVec)(codes & 7);
  const IntVec bits = magnitude < 2 ? -magnitude & 126 << 23 : (magnitude << 22) + (126 << 23);
  return (Vec)((BitVec)bits | (codes & 8) << 28);
#endif
}

struct Nvfp4Weights {
  using Arithmetic = FloatArithmetic;
  static constexpr int kBits = 4;
  static constexpr Index kGroup = 16;

  static OMNI_INLINE IntVec decode(const std::uint8_t* bytes, const Gemm& call,
                                   const GemmLayer& layer, Index row, Index first) {
    std::uint32_t eights[2] = {};
    __builtin_memcpy(eights, bytes, kLanes / 2);
    const BitVec packed = kLaneIndex < 8 ? BitVec{} + eights[0] : BitVec{} + eights[1];
    const BitVec codes = packed >> (BitVec)(kLaneIndex % 8 * 4);
    const Vec values = fp4_values(codes);
    const auto* scales = static_cast<const std::uint8_t*>(layer.group_scale);
    const std::uint8_t scale = scales[(row * call.input.width + first) / kGroup];
    return (IntVec)(values * kFp8Values.of[scale]);
  }
};

// The matrix of one layer, as rows of words.
template <class Weights>
class WeightRows {
 public:
  static constexpr Index kPerWord = Weights::Arithmetic::kPerWord;

  WeightRows(const Gemm& call, const GemmLayer& layer)
      : call_(call), layer_(layer), data_(static_cast<const std::uint8_t*>(layer.weights)),
        row_bytes_(call.input.width * Weights::kBits / 8) {}

  static constexpr Index bytes_of(Index words) {
    constexpr Index kWordBits = kPerWord * Weights::kBits;
    if constexpr (kWordBits < 8) return words / (8 / kWordBits);
    else return words * (kWordBits / 8);
  }

  Index row_bytes() const { return row_bytes_; }

  // How many words of a row lie in whole vectors.
  Index whole_words() const { return call_.input.width / (kLanes * kPerWord) * kLanes; }

  const std::uint8_t* address(Index row, Index word) const {
    return data_ + row * row_bytes_ + bytes_of(word);
  }

  OMNI_INLINE IntVec read(Index row, Index word) const {
    return Weights::decode(address(row, word), call_, layer_, row, word * kPerWord);
  }

  // Reads past the whole vectors, and touches nothing beyond the row.
  OMNI_NOINLINE IntVec read_tail(Index row, Index word) const {
    const Index left = row_bytes_ - bytes_of(word);
    if (left <= 0) return IntVec{};
    alignas(64) std::uint8_t bytes[bytes_of(kLanes)] = {};
    std::copy_n(address(row, word), left, bytes);
    return Weights::decode(bytes, call_, layer_, row, word * kPerWord);
  }

 private:
  const Gemm& call_;
  const GemmLayer& layer_;
  const std::uint8_t* data_;
  Index row_bytes_;
};
