// The first step of a convolution: activate and transform each tile's patch of the input.

// Null in the padding. Negative frames are in the history.
OMNI_INLINE const float* source_pixel(const Convolution& call, Index sample, Index frame, Index y,
                                      Index x) {
  const int doubled = call.upsample;
  if (y < 0 || x < 0 || y >= call.height << doubled || x >= call.width << doubled) return nullptr;
  const Video& video = frame < 0 ? call.history : call.input;
  return video.pixel(sample, frame < 0 ? frame + video.frames : frame, y >> doubled, x >> doubled);
}

// `block_frame` counts from the first of the block's leading frames.
template <class Scheme>
OMNI_NOINLINE void transform_patches(const Convolution& call, const Activation& activation,
                                     const Block& block, Index block_frame) {
  constexpr int kIn = Scheme::kIn, kPoints = kIn * kIn;
  const Index frame = block.first_frame - block.lead + block_frame;
  const Index channels = round_up(call.in_channels, kLanes), pitch = channels + kLine;
  const Index step = Scheme::kOut * call.stride, plane = block.patch_plane();
  float* buffers = scratch(Use::pixels, (kPoints + 1) * pitch);
  float* zeros = buffers + kPoints * pitch;
  std::fill_n(zeros, channels, 0.0f);

  const float* pixels[kIn][kIn] = {};  // [column][row]
  for (Index index = 0; index < block.tiles; ++index) {
    const Tile tile = locate<Scheme>(call, block.first_tile + index);
    const Index top = tile.y * call.stride - call.pad_top;
    const Index left = tile.x * call.stride - call.pad_left;
    // Neighbours overlap, so the last columns of one patch are the first of the next.
    const Index kept = kIn > 1 && index > 0 && tile.x > 0 ? std::max<Index>(kIn - step, 0) : 0;
    for (Index column = 0; column < kept; ++column)
      for (int row = 0; row < kIn; ++row) pixels[column][row] = pixels[column + step][row];
    for (Index row = 0; row < kIn; ++row)
      for (Index column = kept; column < kIn; ++column) {
        const Index y = top + row, x = left + column;
        if (const float* next = source_pixel(call, tile.sample, frame, y, x + step))
          for (Index c = 0; c < channels; c += kLine) prefetch(next + c);
        const float* pixel = source_pixel(call, tile.sample, frame, y, x);
        float* buffer = buffers + ((x + call.pad_left) % kIn * kIn + row) * pitch;
        pixels[column][row] = pixel ? activation.apply(pixel, tile.sample, buffer) : zeros;
      }

    float* patch = block.patches + (block_frame * block.tiles + index) * kChunk;
    for (Index c = 0; c < channels; c += kLanes) {
      Vec half[kIn][kIn], line[kIn], result[kIn];
      OMNI_UNROLL for (int column = 0; column < kIn; ++column) {
        OMNI_UNROLL for (int row = 0; row < kIn; ++row) line[row] = load(pixels[column][row] + c);
        Scheme::input(line, result);
        OMNI_UNROLL for (int row = 0; row < kIn; ++row) half[row][column] = result[row];
      }
      float* to = patch + c / kChunk * kPoints * plane + c % kChunk;
      OMNI_UNROLL for (int row = 0; row < kIn; ++row) {
        Scheme::input(half[row], result);
        OMNI_UNROLL for (int column = 0; column < kIn; ++column, to += plane) {
          prefetch(to + kChunk);
          store(to, result[column]);
        }
      }
    }
  }
}
