// The last step of a convolution: transform the sums into tiles, and add the biases and residual.

template <class Scheme>
OMNI_NOINLINE void write_tiles(const Convolution& call, const Block& block, const Panel& panel) {
  constexpr int kIn = Scheme::kIn, kOut = Scheme::kOut;
  // Copies, since the compiler must assume that a store could change what a reference points to.
  const Video residual = call.residual;
  const float output_scale = call.output_scale;
  const Index first = panel.first, outs = panel.count, plane = block.sum_plane();
  const Index column_stride = call.out_channels, row_stride = call.out_width * column_stride;

  for (Index row = 0; row < block.rows(); ++row) {
    const Tile tile = locate<Scheme>(call, block.first_tile + row % block.tiles);
    const Index frame = block.first_frame + row / block.tiles;
    const Index height = std::min<Index>(kOut, call.out_height - tile.y);
    const Index width = std::min<Index>(kOut, call.out_width - tile.x);
    const Index top = (tile.sample * call.input.frames + frame) * call.out_height + tile.y;
    const float* sums = panel.sums + row * kPanel;
    float* to = call.output + top * row_stride + tile.x * column_stride + first;
    const float* added =
        residual.data ? residual.pixel(tile.sample, frame, tile.y, tile.x) + first : nullptr;

    for (Index c = 0; c < outs; c += kLanes) {
      Vec bias{}, result[kOut];
      [[maybe_unused]] Vec half[kOut][kIn];
      if (call.bias.data) bias = load(call.bias.data + first + c, outs - c);
      if (call.sample_bias.data) bias += load(call.sample_bias.of(tile.sample) + first + c, outs - c);
      if constexpr (Scheme::kWinograd) {
        OMNI_UNROLL for (int column = 0; column < kIn; ++column) {
          Vec line[kIn];
          OMNI_UNROLL for (int i = 0; i < kIn; ++i)
            line[i] = load(sums + (i * kIn + column) * plane + c);
          Scheme::output(line, result);
          OMNI_UNROLL for (int y = 0; y < kOut; ++y) half[y][column] = result[y];
        }
      }
      for (Index y = 0; y < height; ++y) {
        if constexpr (Scheme::kWinograd)
          Scheme::output(half[y], result);
        else
          result[0] = load(sums + c);
        OMNI_UNROLL for (int x = 0; x < kOut; ++x) {
          if (x >= width) break;
          Vec value = result[x] + bias;
          if (added) {
            const float* from = added + y * residual.row_stride + x * residual.column_stride + c;
            prefetch(from + kOut * residual.column_stride);
            value += load(from, outs - c);
          }
          float* pixel = to + y * row_stride + x * column_stride + c;
          prefetch(pixel + kOut * column_stride);
          store(pixel, value * output_scale, outs - c);
        }
      }
    }
  }
}
