// Linear layers whose weights are in GGUF's block types, for any number of rows.
//
// A group of a panel's weights is unpacked into registers once, and every row of a tile passes by
// it. Sums within a group are exact integers, and groups are added in order, so a row is rounded
// alike alone and in any batch.

#define OMNI_ROLLED _Pragma("GCC unroll 1")

constexpr int kSliceVectors = 2;  // A slice is the outputs whose codes are in registers together.
constexpr int kSlice = kSliceVectors * kLanes;
constexpr Index kPrefetchBytes = 8192;  // With this, one stream is read as fast as several.
// A pass is the rows that are quantized together. They should stay in the L2 cache, unless each pass
// has to interleave the weights again.
constexpr Index kPassBytes = Index{512} << 10, kStoredPassBytes = Index{4} << 20;

OMNI_INLINE void prefetch_beyond(const void* weights) {
  __builtin_prefetch(static_cast<const char*>(weights) + kPrefetchBytes);
}

// The codes of one group of one slice, which are unpacked as they are asked for.
template <class Type>
struct PackedCodes {
  const typename Interleaved<Type>::Group& group;
  int first_column;

  OMNI_INLINE BitVec operator()(int quad, int v) const {
    constexpr int kLow = Interleaved<Type>::kLowBits, kHigh = Interleaved<Type>::kHighBits;
    BitVec codes = read(group.low[quad % kLow], v, quad < kLow) >> quad / kLow * kLow & low_bits(kLow);
    if constexpr (kHigh > 0) {
      const BitVec high = read(group.high[quad % kHigh], v, quad < kHigh);
      const int shift = quad / kHigh * kHigh - kLow;
      codes |= (shift < 0 ? high << -shift : high >> shift) & low_bits(kHigh) << kLow;
    }
    if constexpr (kSignedCodes) return (BitVec)((ByteVec)codes - std::uint8_t{Type::kZero});
    return codes;
  }

  // One line is prefetched for each that is read. Prefetching in bursts is a fifth slower.
  OMNI_INLINE BitVec read(const Quad* quads, int v, bool is_first_use) const {
    const Quad* own = quads + first_column + v * kLanes;
    if (is_first_use && v * kLanes % kLine == 0) prefetch_beyond(own);
    return load(own);
  }
};

// The same codes, unpacked once for many rows.
struct UnpackedCodes {
  BitVec codes[kQuads][kSliceVectors];

  template <class Type>
  OMNI_INLINE explicit UnpackedCodes(const PackedCodes<Type>& packed) {
    OMNI_UNROLL for (int quad = 0; quad < kQuads; ++quad)
      OMNI_UNROLL for (int v = 0; v < kSliceVectors; ++v) codes[quad][v] = packed(quad, v);
  }

  OMNI_INLINE BitVec operator()(int quad, int v) const { return codes[quad][v]; }
};

// Multiplies by one group of one slice. It holds the scales, and is given the codes.
template <class Type>
class GroupProduct {
 public:
  OMNI_INLINE GroupProduct(const Interleaved<Type>& block, int group, int first_column) {
    constexpr Index kScaleBytes = (sizeof block - sizeof block.groups) / Type::kGroups;
    OMNI_UNROLL for (Index line = 0; line < kScaleBytes; line += 64)
      prefetch_beyond(reinterpret_cast<const char*>(&block) + group * kScaleBytes + line);
    OMNI_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
      const int column = first_column + v * kLanes;
      OMNI_UNROLL for (int part = 0; part < Type::kParts; ++part) {
        scale_[part][v] = load(block.scale + column);
        if constexpr (Type::kHasFactors)
          scale_[part][v] *= load(block.scale_factors[group * Type::kParts + part] + column);
      }
      if constexpr (Type::kHasMinimum) {
        minimum_[v] = load(block.minimum + column);
        if constexpr (Type::kHasFactors) minimum_[v] *= load(block.minimum_factors[group] + column);
      }
    }
  }

  // Adds the products with one row's group to that row's sums.
  template <class Codes>
  OMNI_INLINE void accumulate(const Codes& codes, const InputGroup& input, float* sums) const {
    Vec totals[kSliceVectors];
    OMNI_UNROLL for (int part = 0; part < Type::kParts; ++part) {
      IntVec dots[kSliceVectors];
      multiply_part(codes, input, part, dots);
      OMNI_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
        const Vec scaled = __builtin_convertvector(dots[v], Vec) * scale_[part][v];
        totals[v] = part == 0 ? settled(scaled) : totals[v] + scaled;
      }
    }
    OMNI_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
      Vec total = load(sums + v * kLanes) + totals[v] * input.scale;
      if constexpr (Type::kHasMinimum) total += minimum_[v] * input.total;
      store(sums + v * kLanes, total);
    }
  }

 private:
  static constexpr int kPartQuads = kQuads / Type::kParts;

  // Computes the sum of (code - zero) * input over one part of the group, for each output.
  template <class Codes>
  static OMNI_INLINE void multiply_part(const Codes& codes, const InputGroup& input, int part,
                                        IntVec (&dots)[kSliceVectors]) {
    IntVec start{};
    if constexpr (Type::kZero > 0 && !kSignedCodes) {
      const IntVec whole = IntVec{} + input.minus_sum, half = IntVec{} + input.minus_half_sum;
      start = settled(Type::kParts == 1 ? whole : part == 0 ? half : whole - half) * Type::kZero;
    }
    OMNI_UNROLL for (int v = 0; v < kSliceVectors; ++v) dots[v] = start;
#ifdef OMNI_DOTS
    OMNI_UNROLL for (int quad = part * kPartQuads; quad < (part + 1) * kPartQuads; ++quad)
      OMNI_UNROLL for (int v = 0; v < kSliceVectors; ++v)
        dots[v] = add_dots(dots[v], codes(quad, v), IntVec{} + input.quads[quad]);
#else
    // A pair of inputs adds up to 128 at most, so this many pairs' products fit in 16 bits.
    constexpr int kRun = std::min(256 >> Type::kBits, kPartQuads);
    ShortVec pairs[kSliceVectors];
    OMNI_UNROLL for (int i = 0; i < kPartQuads; ++i) {
      const int quad = part * kPartQuads + i;
      OMNI_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
        const ShortVec products = pair_products(codes(quad, v), IntVec{} + input.quads[quad]);
        pairs[v] = i % kRun == 0 ? products : settled(pairs[v] + products);
        if (i % kRun == kRun - 1) dots[v] = settled(dots[v] + add_pairs(pairs[v]));
      }
    }
#endif
  }

  Vec scale_[Type::kParts][kSliceVectors], minimum_[kSliceVectors];
};

using Tile = QuantizedRows::Tile;
using TileSums = float[QuantizedRows::kMostTileRows][kPanel];

template <class Type, bool OneRow>
OMNI_NOINLINE void multiply_panel(const void* panel, Index inputs, const Tile tile, TileSums& sums) {
  const auto* block = static_cast<const Interleaved<Type>*>(panel);
  const InputGroup* input = tile.groups;
  for (Index done = 0; done < inputs; done += Type::kGroups * kGroup, ++block)
    OMNI_ROLLED for (int group = 0; group < Type::kGroups; ++group, input += tile.rows)
      OMNI_ROLLED for (int column = 0; column < kPanel; column += kSlice) {
        const GroupProduct<Type> product(*block, group, column);
        const PackedCodes<Type> packed{block->groups[group], column};
        if constexpr (OneRow) {
          product.accumulate(packed, *input, sums[0] + column);
        } else {
          const UnpackedCodes codes(packed);
          for (Index row = 0; row < tile.rows; ++row)
            product.accumulate(codes, input[row], sums[row] + column);
        }
      }
}

// Up to 32 outputs of one projection.
class Panel {
 public:
  // If the weights are as a file stores them, they are interleaved into `room`.
  Panel(const Projection& projection, Index index, char* room) : matrix_(projection.weight) {
    count = std::min<Index>(kPanel, matrix_.outputs - index * kPanel);
    if (projection.bias) std::copy_n(projection.bias + index * kPanel, count, bias_);
    if (matrix_.interleaved) {
      weights_ = static_cast<const char*>(matrix_.data) +
                 index * panel_bytes(matrix_.type, matrix_.inputs);
    } else {
      interleave_panel(matrix_, index, room);
      weights_ = room;
    }
  }

  void multiply(const Tile& tile, TileSums& sums) const {
    for (Index row = 0; row < tile.rows; ++row)
      OMNI_UNROLL for (int i = 0; i < kPanel; i += kLanes) store(sums[row] + i, load(bias_ + i));
    visit(matrix_.type, [&](auto type) {
      if (tile.rows == 1) multiply_panel<decltype(type), true>(weights_, matrix_.inputs, tile, sums);
      else multiply_panel<decltype(type), false>(weights_, matrix_.inputs, tile, sums);
    });
  }

  Index count;

 private:
  const Matrix& matrix_;
  const char* weights_;
  float bias_[kPanel] = {};
};

// Computes one panel of the output. With SwiGLU, that takes a panel of each projection.
void compute_panel(const Linear& call, const QuantizedRows& input, Index index, Index room_bytes) {
  const Projection* projection = call.projections.data();
  Index column = 0;
  for (; index * kPanel >= projection->weight.outputs; ++projection) {
    index -= ceil_div(projection->weight.outputs, kPanel);
    column += projection->weight.outputs;
  }
  column += index * kPanel;

  char* room = nullptr;
  if (room_bytes) room = reinterpret_cast<char*>(scratch(Use::panel, 2 * room_bytes / sizeof(float)));
  const Panel first(*projection, index, room);
  std::optional<Panel> second;
  if (call.activation == Nonlinearity::swiglu) second.emplace(projection[1], index, room + room_bytes);

  alignas(64) TileSums first_sums, second_sums;
  for (Index i = 0; i < input.tiles(); ++i) {
    const Tile tile = input.tile(i);
    first.multiply(tile, first_sums);
    if (second) second->multiply(tile, second_sums);
    for (Index row = 0; row < tile.rows; ++row)
      finish_outputs(call, tile.first_row + row, column, first.count, first_sums[row],
                     second_sums[row]);
  }
}

void linear(const Linear& call, int threads) {
  Index panels = 0, room_bytes = 0;
  for (const Projection& projection : call.projections) {
    const Matrix& weight = projection.weight;
    panels += ceil_div(weight.outputs, kPanel);
    if (!weight.interleaved) room_bytes = std::max(room_bytes, panel_bytes(weight.type, call.inputs));
  }
  if (call.activation == Nonlinearity::swiglu) panels /= 2;

  const Index row_bytes = call.inputs / kGroup * sizeof(InputGroup);
  const Index pass_rows = round_up(ceil_div(room_bytes ? kStoredPassBytes : kPassBytes, row_bytes), 32);
  for (Index first = 0; first < call.rows; first += pass_rows) {
    const QuantizedRows input(call, first, std::min(pass_rows, call.rows - first), threads);
    // Each reference that another thread must follow costs it a miss, so `input` is copied.
    parallel_for(panels, threads, [&call, input, room_bytes](Index panel) {
      compute_panel(call, input, panel, room_bytes);
    });
  }
}
