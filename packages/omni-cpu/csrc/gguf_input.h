// Rounds a product's input to 8 bits, with a scale for each group of 32.

struct InputGroup {
  std::int32_t quads[kQuads];
  float scale;
  float total;  // of the rounded values, which a weight's minimum multiplies
  // The codes' sum and their first half's, negated. A weight's zero multiplies these.
  std::int32_t minus_sum, minus_half_sum;
};

// The bits of a magnitude. As integers they are in the same order, and a NaN's are the greatest.
OMNI_INLINE IntVec magnitude(Vec x) { return (IntVec)x & 0x7fffffff; }

// A NaN or an infinity becomes the group's scale, and so reaches every output of its row.
OMNI_INLINE void quantize_group(const float* from, InputGroup& to) {
  constexpr int kVectors = kGroup / kLanes;
  IntVec largest{};
  OMNI_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Vec x = load(from + v * kLanes);
    largest = max(largest, magnitude(x));
#ifndef OMNI_DOTS
    // If no pair of codes adds up to more than 128, its products with bytes fit in 16 bits. That
    // costs a third of a bit on normal values, and nothing beside an outlier.
    largest = max(largest, magnitude(x + (Vec)swap_lanes<1>((IntVec)x)));
#endif
  }
  const float limit = ((Vec)max_of_lanes(largest))[0];
  const bool has_codes = limit > 1e-35f && limit < kInfinity;
  const float inverse = 127 / limit;

  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  IntVec codes[kVectors] = {}, halves[2] = {};
  if (has_codes)
    OMNI_UNROLL for (int v = 0; v < kVectors; ++v) {
      codes[v] = (IntVec)(load(from + v * kLanes) * inverse + kRounder) - (IntVec)splat(kRounder);
      halves[2 * v / kVectors] += codes[v];
    }
  store_bytes(to.quads, codes);
  // Both sums fit in 16 bits, so one pass across the lanes adds them up together.
  const std::int32_t sums = sum_of_lanes(halves[0] * 65536 + halves[0] + halves[1])[0];
  const std::int16_t sum = static_cast<std::int16_t>(sums);
  to.scale = limit * (1.0f / 127);
  to.total = to.scale * sum;
  to.minus_sum = -sum;
  to.minus_half_sum = (sum - sums) >> 16;
}

// Some rows of a call's input, normalized and quantized. They are cut into tiles, within which the
// rows of each group lie together.
class QuantizedRows {
 public:
  static constexpr Index kMostTileRows = 64;

  QuantizedRows(const Linear& call, Index first, Index count, int threads)
      : first_(first), count_(count), groups_(call.inputs / kGroup) {
    const Index floats = count * groups_ * sizeof(InputGroup) / sizeof(float);
    data_ = reinterpret_cast<InputGroup*>(scratch(Use::tiles, floats));
    const Index rows_per_task = 4 * ceil_div(1024, call.inputs);  // Four fill whole cache lines.
    parallel_for(ceil_div(count, rows_per_task), threads, [&](Index task) {
      for (Index i = task * rows_per_task; i < std::min(count, (task + 1) * rows_per_task); ++i) {
        const float* from = normalized_row(call, first + i);
        const Tile own = tile(i / kMostTileRows);
        for (Index group = 0; group < groups_; ++group)
          quantize_group(from + group * kGroup, own.groups[group * own.rows + i % kMostTileRows]);
      }
    });
  }

  struct Tile {
    InputGroup* groups;  // [groups][rows]
    Index first_row, rows;
  };

  Index tiles() const { return ceil_div(count_, kMostTileRows); }

  Tile tile(Index index) const {
    const Index start = index * kMostTileRows;
    return {data_ + start * groups_, first_ + start, std::min(kMostTileRows, count_ - start)};
  }

 private:
  Index first_, count_, groups_;
  InputGroup* data_;
};
