// How a convolution's output is cut into tiles, and the tiles into blocks.

constexpr int kChunk = 64;  // input channels in one product

struct Tile {
  Index sample, y, x;  // y and x of its first output
};

// Tiles [first_tile, +tiles), counted through the batch, of output frames [first_frame, +frames).
// Its input has `lead` earlier frames too. Each (frame, tile) is one row of the products.
struct Block {
  Index first_tile, tiles, first_frame, frames, lead;
  float* patches;  // [chunk][point][row][kChunk]

  Index rows() const { return frames * tiles; }
  // A spare cache line keeps the points' planes in different cache sets.
  Index patch_plane() const { return (lead + frames) * tiles * kChunk + kLine; }
  Index sum_plane() const { return rows() * kPanel + kLine; }
};

// Up to kPanel output channels of a block.
struct Panel {
  Index first, count;
  float* sums;  // [point][row][kPanel]; a direct scheme adds all its points into one plane
};

template <class Scheme>
Index tiles_in_frame(const Convolution& call) {
  return ceil_div(call.out_height, Scheme::kOut) * ceil_div(call.out_width, Scheme::kOut);
}

template <class Scheme>
OMNI_INLINE Tile locate(const Convolution& call, Index tile) {
  const Index across = ceil_div(call.out_width, Scheme::kOut);
  const Index down = ceil_div(call.out_height, Scheme::kOut);
  return {tile / (down * across), tile / across % down * Scheme::kOut, tile % across * Scheme::kOut};
}
