// The second step for a handful of tiles. Storing the transformed weights would cost more than
// using them, so they stay in registers.

constexpr int kFewTiles = 4;
constexpr int kFewChannels = 16;  // so that their weights, patches and sums stay in the L1 cache
constexpr int kFewFloats = kFewChannels * 9 * kLanes;

bool has_few_tiles(const Convolution& call, const Block& block) {
  return block.tiles <= kFewTiles && block.frames == 1 && call.depth == 1 &&
         !call.weight_channels_last;
}

// Adds `ins` channels to one vector of sums. It also fetches the kFewFloats at `ahead`.
template <int Tiles = OMNI_REGISTERS / 8>
OMNI_NOINLINE void add_few(const Block& block, Index tiles, const float* weights, Index ins,
                           const float* patches, float* sums, const float* ahead) {
  constexpr int kIn = Winograd4::kIn;
  const Index patch_plane = block.patch_plane(), sum_plane = block.sum_plane();
  for (; tiles >= Tiles; tiles -= Tiles, patches += Tiles * kChunk, sums += Tiles * kPanel)
    OMNI_UNROLL for (int row = 0; row < kIn; ++row) {
      const float* from = patches + row * kIn * patch_plane;
      float* to = sums + row * kIn * sum_plane;
      Vec totals[kIn][Tiles];
      OMNI_UNROLL for (int i = 0; i < kIn; ++i)
        OMNI_UNROLL for (int t = 0; t < Tiles; ++t)
          totals[i][t] = load(to + i * sum_plane + t * kPanel);
      _Pragma("GCC unroll 1") for (Index in = 0; in < ins; ++in) {
        for (int offset = 0; row < kIn - 1 && offset < 2 * kLanes; offset += kLine)
          prefetch(ahead + (row * kFewChannels + in) * 2 * kLanes + offset);
        Vec filter[kIn];
        transform_filter<Winograd4>(weights + in * 9 * kLanes, kLanes, row, filter);
        OMNI_UNROLL for (int i = 0; i < kIn; ++i)
          OMNI_UNROLL for (int t = 0; t < Tiles; ++t)
            totals[i][t] += filter[i] * from[i * patch_plane + t * kChunk + in];
      }
      OMNI_UNROLL for (int i = 0; i < kIn; ++i)
        OMNI_UNROLL for (int t = 0; t < Tiles; ++t)
          store(to + i * sum_plane + t * kPanel, totals[i][t]);
    }
  if constexpr (Tiles > 1)
    if (tiles > 0) add_few<Tiles / 2>(block, tiles, weights, ins, patches, sums, ahead);
}

void multiply_few(const Convolution& call, const Block& block, const Panel& panel) {
  constexpr int kPoints = Winograd4::kIn * Winograd4::kIn;
  const Index stride = call.in_channels * 9;
  std::fill_n(panel.sums, kPoints * block.sum_plane(), 0.0f);
  for (Index out = 0; out < panel.count; out += kLanes) {
    const float* from = call.weight + (panel.first + out) * stride;
    const float* ahead = from + kLanes * stride;
    for (Index in = 0; in < call.in_channels; in += kFewChannels, ahead += kFewFloats) {
      const Index ins = std::min<Index>(kFewChannels, call.in_channels - in);
      alignas(64) float weights[kFewFloats];
      transpose(from + in * 9, stride, std::min<Index>(kLanes, panel.count - out), ins * 9, weights,
                kLanes);
      const float* patches = block.patches + in / kChunk * kPoints * block.patch_plane();
      add_few(block, block.tiles, weights, ins, patches + in % kChunk, panel.sums + out, ahead);
    }
  }
}
