// The int8 product of many rows on AVX2, by vpmaddubsw, which takes three instructions where pairs
// of int16 take four.
//
// That instruction multiplies unsigned by signed bytes, and adds each two products in 16 bits with
// saturation. With inputs up to 255, two weights are safe if their sum is within 128 of zero, as
// most pairs are. Of any other pair the second is set aside, and added on its own afterwards. So
// the sums stay exact, whatever the weights.

struct ByteArithmetic {
  using Item = std::uint8_t;
  using Sums = IntVec;
  static constexpr int kPerWord = 4;
  static constexpr int kWeightOffset = 0, kInputOffset = 128;

  static OMNI_INLINE IntVec multiply_add(IntVec sums, IntVec weights, IntVec inputs) {
    static constexpr IntVec kOnes = IntVec{} + 0x00010001;
    IntVec products;  // The tile leaves no register for the ones, so they are read from memory.
    asm("vpmaddubsw %2, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(weights), "x"(inputs), "m"(kOnes));
    return sums;
  }
};

struct ByteWeights {
  using Arithmetic = ByteArithmetic;
  static constexpr int kBits = 8;

  static OMNI_INLINE IntVec decode(const std::uint8_t* bytes, const Gemm&, const GemmLayer&, Index,
                                   Index) {
    return load_words(bytes);
  }
};

template <>
class TileCorrection<ByteArithmetic> {
 public:
  OMNI_NOINLINE void prepare(Word* weights, Index words) {
    const __m256i one_bytes = _mm256_set1_epi8(1), one_shorts = _mm256_set1_epi16(1);
    count_ = 0;
    for (int output = 0; output < kTileOutputs; ++output, weights += kSliceWords) {
      alignas(32) Word remainders[kSliceWords];
      std::uint8_t has_remainder[kSliceWords / 8] = {};  // a bit for each word
      IntVec total{};
      for (Index word = 0; word < words; word += kLanes) {
        const IntVec bytes = load_words(weights + word);
        const __m256i pairs = _mm256_maddubs_epi16(one_bytes, (__m256i)bytes);
        const __m256i unsafe = _mm256_cmpgt_epi16(_mm256_abs_epi16(pairs), _mm256_set1_epi16(128));
        const IntVec remainder = bytes & (IntVec)_mm256_slli_epi16(unsafe, 8);
        store_words(weights + word, bytes ^ remainder);
        store_words(remainders + word, remainder);
        has_remainder[word / kLanes] = ~_mm256_movemask_ps((__m256)(remainder == 0));
        total += (IntVec)_mm256_madd_epi16(pairs, one_shorts);
      }
      excess_[output] = ByteArithmetic::kInputOffset * sum(total);
      list_remainders(output, remainders, has_remainder);
    }
  }

  OMNI_NOINLINE void apply(const Word* inputs, Index input_stride, Word* sums, Index sum_stride,
                           Index panels) const {
    for (Index panel = 0; panel < panels; ++panel)
      OMNI_UNROLL for (int i = 0; i < kTileOutputs * kPanelRows; i += kLanes) {
        Word* to = sums + panel * sum_stride + i;
        store_words(to, (IntVec)((BitVec)load_words(to) - excess_[i / kPanelRows]));
      }
    for (const Remainder* next = remainders_; next < remainders_ + count_; ++next) {
      const IntVec weights = IntVec{} + next->weights;
      const Word* from = inputs + next->word * kPanelRows;
      Word* to = sums + next->output * kPanelRows;
      for (Index panel = 0; panel < panels; ++panel, from += input_stride, to += sum_stride)
        OMNI_UNROLL for (int i = 0; i < kPanelRows; i += kLanes)
          store_words(to + i, ByteArithmetic::multiply_add(load_words(to + i), weights,
                                                           load_words(from + i)));
    }
  }

 private:
  struct Remainder {
    std::int16_t output, word;
    std::int32_t weights;
  };

  OMNI_INLINE void list_remainders(int output, const Word* remainders, const std::uint8_t* bits) {
    static_assert(kSliceWords % 64 == 0);
    for (int first = 0; first < kSliceWords; first += 64) {
      std::uint64_t left;
      __builtin_memcpy(&left, bits + first / 8, sizeof left);
      for (; left; left &= left - 1) {
        const int word = first + __builtin_ctzll(left);
        remainders_[count_++] = {std::int16_t(output), std::int16_t(word), remainders[word]};
      }
    }
  }

  Index count_;
  Remainder remainders_[kTileOutputs * kSliceWords];
  std::uint32_t excess_[kTileOutputs];  // what kInputOffset adds to each output's sums
};
