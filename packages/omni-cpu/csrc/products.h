// The second step: one matrix product for each point of the transformed patches.
//
// Weights are transformed a slice at a time, straight from the model's tensor into the cache.
// Ready-made ones would be four to seven times larger, would have to come from memory, and could go
// stale when the weights change.

constexpr int kFilterPlane = kChunk * kPanel + kLine;

// Floats that `multiply_panel` needs for its weights.
template <class Scheme>
Index weight_room(const Convolution& call) {
  return Scheme::kIn * kFilterPlane + kChunk * call.depth * call.size * call.size * kPanel;
}

// Copies a slice of the weights to [channel][tap][kPanel], with output channels along the lanes.
void gather_weights(const Convolution& call, const Panel& panel, Index first_in, Index ins,
                    float* to) {
  const Index taps = call.depth * call.size * call.size, stride = call.in_channels * taps;
  const float* from = call.weight + panel.first * stride;
  if (!call.weight_channels_last)
    return transpose(from + first_in * taps, stride, panel.count, ins * taps, to, kPanel);
  for (Index tap = 0; tap < taps; ++tap)
    transpose(from + tap * call.in_channels + first_in, stride, panel.count, ins, to + tap * kPanel,
              taps * kPanel);
}

// The slice that this thread will most likely gather next, to be fetched over `steps` steps.
Lookahead next_weights(const Convolution& call, Index first_out, Index first_in, Index steps) {
  if (call.weight_channels_last) return {};
  first_in += kChunk;
  if (first_in >= call.in_channels) first_in = 0, first_out += kPanel;
  if (first_out >= call.out_channels) first_out = 0;
  const Index taps = call.depth * call.size * call.size;
  const Index outs = std::min<Index>(kPanel, call.out_channels - first_out);
  const Index length = std::min<Index>(kChunk, call.in_channels - first_in) * taps;
  return {call.weight + (first_out * call.in_channels + first_in) * taps, outs,
          call.in_channels * taps, length, ceil_div(outs * ceil_div(length, kLine), steps)};
}

// One row of points of a 3x3 filter whose taps are `pitch` floats apart.
template <class Scheme>
OMNI_INLINE void transform_filter(const float* taps, Index pitch, int row,
                                  Vec (&result)[Scheme::kIn]) {
  const auto& mix = Scheme::kFilter[row];
  Vec mixed[3];
  OMNI_UNROLL for (int i = 0; i < 3; ++i) {
    const float* tap = taps + i * pitch;
    if (row == 0 || row == Scheme::kIn - 1)
      mixed[i] = load(tap + (row ? 6 * pitch : 0));
    else
      mixed[i] = mix[0] * load(tap) + mix[1] * load(tap + 3 * pitch) + mix[2] * load(tap + 6 * pitch);
  }
  Scheme::filter(mixed[0], mixed[1], mixed[2], result);
}

// Writes one row of points as [column][channel][kPanel].
template <class Scheme>
OMNI_NOINLINE void transform_weights(const float* weights, Index stride, Index ins, Index outs,
                                     int row, float* __restrict to) {
  for (Index in = 0; in < ins; ++in, weights += stride, to += kPanel)
    for (Index lane = 0; lane < outs; lane += kLanes) {
      Vec result[Scheme::kIn];
      transform_filter<Scheme>(weights + lane, kPanel, row, result);
      OMNI_UNROLL for (int i = 0; i < Scheme::kIn; ++i)
        store(to + i * kFilterPlane + lane, result[i]);
    }
}

template <class Scheme>
void multiply_panel(const Convolution& call, const Block& block, const Panel& panel, float* room) {
  constexpr int kIn = Scheme::kIn, kPoints = kIn * kIn;
  const Index taps = call.size * call.size, channel_stride = call.depth * taps * kPanel;
  const Index rows = block.rows(), sum_plane = block.sum_plane();
  const bool doubled = call.upsample && call.pad_top == 1 && call.pad_left == 1;
  const int cancelled = Scheme::kWinograd && doubled ? kCancelledPoint : -1;
  float* filters = room;
  float* weights = room + kIn * kFilterPlane;

  for (Index first_in = 0; first_in < call.in_channels; first_in += kChunk) {
    const Index ins = std::min<Index>(kChunk, call.in_channels - first_in);
    const float* patches = block.patches + first_in / kChunk * kPoints * block.patch_plane();
    gather_weights(call, panel, first_in, ins, weights);
    Lookahead lookahead = next_weights(call, panel.first, first_in,
                                       (block.lead + 1) * kPoints * ceil_div(rows, kTileRows));
    // `back` counts frames into the past. Frames before the first are zero, and are skipped.
    for (Index back = 0; back < std::min(call.depth, block.lead + block.frames); ++back) {
      const Index skipped = std::max<Index>(back - block.lead, 0) * block.tiles;
      const Index first_row = (block.lead - back) * block.tiles + skipped;
      const float* slice = weights + (call.depth - 1 - back) * taps * kPanel;
      for (int row = 0; row < kIn; ++row) {
        if (row == cancelled) continue;
        if constexpr (Scheme::kWinograd)
          transform_weights<Scheme>(slice, channel_stride, ins, panel.count, row, filters);
        for (int column = 0; column < kIn; ++column) {
          if (column == cancelled) continue;
          const int point = row * kIn + column;
          Product product;
          product.a = patches + point * block.patch_plane() + first_row * kChunk;
          product.c = panel.sums + skipped * kPanel;
          product.rows = rows - skipped, product.depth = ins;
          product.vectors = ceil_div(panel.count, kLanes);
          product.accumulate = first_in > 0 || back > 0;
          if constexpr (Scheme::kWinograd) {
            product.b = filters + column * kFilterPlane, product.b_stride = kPanel;
            product.c += point * sum_plane;
          } else {
            product.b = slice + point * kPanel, product.b_stride = channel_stride;
            product.accumulate |= point > 0;
          }
          multiply<kChunk, 1>(product, lookahead);
        }
      }
    }
  }
  for (int point = 0; point < kPoints; ++point)
    if (point / kIn == cancelled || point % kIn == cancelled)
      std::fill_n(panel.sums + point * sum_plane, sum_plane, 0.0f);
}
