// Convolution as one matrix product for each point of a transformed patch.
//
// A block of tiles is activated and transformed once. Then, for each panel of output channels, the
// weights are transformed a slice at a time, straight from the model's tensor into the cache. That
// costs less than reading ready-made ones, four to seven times larger, from memory, and leaves
// nothing to go stale when the weights change.

#ifndef CHUNK
#define CHUNK 64
#endif
constexpr int kChunk = CHUNK;                    // input channels in one product
#define TUNE(name, value) static const Index name = getenv(#name) ? atol(getenv(#name)) : value
TUNE(kBlockRows, 96);             // over which one weight transform is spread
TUNE(kBlockFloats, 3 << 20);  // the most transformed input held at once
TUNE(kSix, 92);
constexpr Index kBlockFrames = 4;

// Tiles [first_tile, +tiles), counted through the batch, of output frames [first_frame, +frames).
// Its input has `lead` earlier frames too; row (frame, tile) of the products is frame * tiles + tile.
struct Block {
  Index first_tile, tiles, first_frame, frames, lead;
  float* patches;  // [chunk][point][row][kChunk]

  // A spare cache line keeps the points' planes in different cache sets.
  Index plane() const { return (lead + frames) * tiles * kChunk + kLine; }
};

template <class Scheme>
class Convolver {
  static constexpr int kIn = Scheme::kIn, kOut = Scheme::kOut, kPoints = kIn * kIn;
  static constexpr int kTaps = Scheme::kSize * Scheme::kSize;
  static constexpr int kSums = Scheme::kWinograd ? kPoints : 1;
  static constexpr int kFilterPlane = kChunk * kPanel + kLine;

  struct Tile {
    Index sample, y, x;  // y and x of its first output
  };

 public:
  Convolver(const Convolution& call, int threads)
      : call_(call), threads_(threads), activation_(call, threads),
        across_(ceil_div(call.out_width, kOut)), down_(ceil_div(call.out_height, kOut)),
        chunks_(ceil_div(call.in_channels, kChunk)) {}

  void run() const {
    const Index tiles = call_.batch * down_ * across_, frames = call_.input.frames;
    const Index block_frames = std::min(frames, kBlockFrames);
    const Index tile_floats = chunks_ * kChunk * kPoints * (block_frames + call_.depth - 1);
    const Index rows = Scheme::kWinograd ? kBlockRows : 2 * kBlockRows;
    const Index most_tiles =
        std::max<Index>(1, std::min(rows / block_frames, kBlockFloats / tile_floats));
    const Index frame_blocks = ceil_div(frames, block_frames);
    Index tile_blocks = ceil_div(tiles, most_tiles);

    // With enough blocks each thread takes its own. Otherwise all share each block, and split its
    // output channels.
    const Index panels = ceil_div(call_.out_channels, kPanel);
    const bool shared = tile_blocks * frame_blocks < 2 * threads_ && panels >= threads_ &&
                        tile_blocks * frame_blocks % threads_ != 0;
    if (!shared && frame_blocks % threads_ != 0)
      tile_blocks = std::min(tiles, round_up(tile_blocks, threads_));

    const auto run_block = [&](Index index, int threads) {
      Block block;
      const Index part = index % tile_blocks;
      block.first_tile = tiles * part / tile_blocks;
      block.tiles = tiles * (part + 1) / tile_blocks - block.first_tile;
      block.first_frame = index / tile_blocks * block_frames;
      block.frames = std::min(block_frames, frames - block.first_frame);
      block.lead = std::min(call_.depth - 1, block.first_frame + call_.history.frames);
      block.patches = scratch(Use::tiles, chunks_ * kPoints * block.plane());
      const Index runs = std::min<Index>(block.tiles, threads);
      const auto transform = [&](Index task) {
        const Index run = task % runs;
        transform_patches(block, task / runs, block.tiles * run / runs,
                          block.tiles * (run + 1) / runs);
      };
      const auto compute = [&](Index panel) { compute_panel(block, panel * kPanel, threads); };
      parallel_for((block.lead + block.frames) * runs, threads, transform);
      parallel_for(panels, threads, compute);
    };
    if (shared)
      for (Index index = 0; index < tile_blocks * frame_blocks; ++index) run_block(index, threads_);
    else
      parallel_for(tile_blocks * frame_blocks, threads_, [&](Index index) { run_block(index, 1); });
  }

 private:
  Tile locate(Index tile) const {
    return {tile / (down_ * across_), tile / across_ % down_ * kOut, tile % across_ * kOut};
  }

  bool cancelled(int point) const {
    return Scheme::kWinograd && call_.upsample && call_.pad_top == 1 && call_.pad_left == 1 &&
           point == kCancelledPoint;
  }

  // Null in the padding. Negative frames are in the history.
  OMNI_INLINE const float* source(Index sample, Index frame, Index y, Index x) const {
    const int doubled = call_.upsample;
    if (y < 0 || x < 0 || y >= call_.height << doubled || x >= call_.width << doubled)
      return nullptr;
    const Video& video = frame < 0 ? call_.history : call_.input;
    return video.pixel(sample, frame < 0 ? frame + video.frames : frame, y >> doubled, x >> doubled);
  }

  __attribute__((noinline)) void transform_patches(const Block& block, Index block_frame, Index begin, Index end) const {
    const Index frame = block.first_frame - block.lead + block_frame;
    const Index channels = round_up(call_.in_channels, kLanes), pitch = channels + kLine;
    const Index step = kOut * call_.stride, plane = block.plane();
    float* buffers = scratch(Use::pixels, (kPoints + 1) * pitch);
    float* zeros = buffers + kPoints * pitch;
    std::fill_n(zeros, channels, 0.0f);

    const float* pixels[kIn][kIn];  // [column][row]
    for (Index index = begin; index < end; ++index) {
      const Tile tile = locate(block.first_tile + index);
      const Index top = tile.y * call_.stride - call_.pad_top;
      const Index left = tile.x * call_.stride - call_.pad_left;
      // Neighbours overlap, so the last columns of one patch are the first of the next.
      const Index kept = index > begin && tile.x > 0 ? std::max<Index>(kIn - step, 0) : 0;
      for (Index column = 0; column < kept; ++column)
        std::copy_n(pixels[column + step], kIn, pixels[column]);
      for (Index row = 0; row < kIn; ++row)
        for (Index column = kept; column < kIn; ++column) {
          const float* pixel = source(tile.sample, frame, top + row, left + column);
          float* buffer = buffers + ((left + call_.pad_left + column) % kIn * kIn + row) * pitch;
          if (const float* next = source(tile.sample, frame, top + row, left + column + step))
            for (Index c = 0; c < channels; c += kLine) prefetch(next + c);
          pixels[column][row] = pixel ? activation_.apply(pixel, tile.sample, buffer) : zeros;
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
          OMNI_UNROLL for (int column = 0; column < kIn; ++column, to += plane)
            store(to, result[column]);
        }
      }
    }
  }

  // Copies a slice of the weights to [channel][tap][kPanel], with output channels along the lanes.
  __attribute__((noinline)) void gather_weights(Index first_out, Index outs, Index first_in, Index ins, float* to) const {
    const Index taps = call_.depth * kTaps, stride = call_.in_channels * taps;
    const float* from = call_.weight + first_out * stride;
    if (!call_.weight_channels_last)
      return transpose(from + first_in * taps, stride, outs, ins * taps, to, kPanel);
    for (Index tap = 0; tap < taps; ++tap)
      transpose(from + tap * call_.in_channels + first_in, stride, outs, ins, to + tap * kPanel,
                taps * kPanel);
  }

  // One row of points of the transformed weights, as [column][channel][kPanel].
  __attribute__((noinline)) void transform_weights(const float* weights, Index ins, Index vectors, int row, float* to) const {
    const Vec a = splat(Scheme::kFilter[row][0]), b = splat(Scheme::kFilter[row][1]),
              c = splat(Scheme::kFilter[row][2]);
    const bool edge = row == 0 || row == kIn - 1;
    const Index stride = call_.depth * kTaps * kPanel;
    for (Index in = 0; in < ins; ++in, weights += stride, to += kPanel)
      for (Index lane = 0; lane < vectors * kLanes; lane += kLanes) {
        Vec mixed[3], result[kIn];
        OMNI_UNROLL for (int i = 0; i < 3; ++i) {
          const float* tap = weights + i * kPanel + lane;
          mixed[i] = edge ? load(tap + (row ? 6 * kPanel : 0))
                          : a * load(tap) + b * load(tap + 3 * kPanel) + c * load(tap + 6 * kPanel);
        }
        Scheme::filter(mixed[0], mixed[1], mixed[2], result);
        OMNI_UNROLL for (int i = 0; i < kIn; ++i) store(to + i * kFilterPlane + lane, result[i]);
      }
  }

  // The slice of weights that this thread is likely to gather next.
  Lookahead next_weights(Index first_out, Index first_in, int threads, Index steps) const {
    first_in += kChunk;
    if (first_in >= call_.in_channels) first_in = 0, first_out += threads * kPanel;
    if (first_out >= call_.out_channels || call_.weight_channels_last) return {};
    const Index taps = call_.depth * kTaps;
    const Index outs = std::min<Index>(kPanel, call_.out_channels - first_out);
    const Index length = std::min<Index>(kChunk, call_.in_channels - first_in) * taps;
    return {call_.weight + (first_out * call_.in_channels + first_in) * taps, outs,
            call_.in_channels * taps, length, ceil_div(outs * ceil_div(length, kLine), steps)};
  }

  void compute_panel(const Block& block, Index first_out, int threads) const {
    const Index outs = std::min<Index>(kPanel, call_.out_channels - first_out);
    const Index vectors = ceil_div(outs, kLanes), rows = block.frames * block.tiles;
    const Index taps = call_.depth * kTaps, sum_plane = rows * kPanel + kLine;
    const Index filter_floats = Scheme::kWinograd ? kIn * kFilterPlane : 0;
    float* sums = scratch(Use::panel, kSums * sum_plane + filter_floats + kChunk * taps * kPanel);
    float* filters = sums + kSums * sum_plane;
    float* weights = filters + filter_floats;

    for (Index chunk = 0; chunk < chunks_; ++chunk) {
      const Index first_in = chunk * kChunk;
      const Index ins = std::min<Index>(kChunk, call_.in_channels - first_in);
      gather_weights(first_out, outs, first_in, ins, weights);
      Lookahead lookahead = next_weights(first_out, first_in, threads,
                                         (block.lead + 1) * kPoints * ceil_div(rows, kTileRows));
      // `back` counts frames into the past. Frames before the first are zero, and are skipped.
      for (Index back = 0; back < std::min(call_.depth, block.lead + block.frames); ++back) {
        const Index skipped = std::max<Index>(back - block.lead, 0) * block.tiles;
        const Index first_row = (block.lead - back) * block.tiles + skipped;
        const float* slice = weights + (call_.depth - 1 - back) * kTaps * kPanel;
        for (int row = 0; row < kIn; ++row) {
          if (cancelled(row)) continue;
          if constexpr (Scheme::kWinograd) transform_weights(slice, ins, vectors, row, filters);
          for (int column = 0; column < kIn; ++column) {
            if (cancelled(column)) continue;
            const int point = row * kIn + column;
            Product product{
                block.patches + (chunk * kPoints + point) * block.plane() + first_row * kChunk,
                slice + point * kPanel, taps * kPanel, sums + skipped * kPanel, rows - skipped, ins,
                vectors, chunk > 0 || back > 0 || (!Scheme::kWinograd && point > 0)};
            if constexpr (Scheme::kWinograd) {
              product.b = filters + column * kFilterPlane, product.b_stride = kPanel;
              product.c += point * sum_plane;
            }
            multiply<kChunk, 1>(product, lookahead);
          }
        }
      }
    }
    for (int point = 0; point < kSums; ++point)
      if (cancelled(point / kIn) || cancelled(point % kIn))
        std::fill_n(sums + point * sum_plane, sum_plane, 0.0f);
    write_tiles(block, sums, sum_plane, first_out, outs);
  }

  OMNI_INLINE float* target(Index sample, Index frame, Index y, Index x) const {
    const Index row = (sample * call_.input.frames + frame) * call_.out_height + y;
    return call_.output + (row * call_.out_width + x) * call_.out_channels;
  }

  __attribute__((noinline)) void write_tiles(const Block& block, const float* sums, Index plane, Index first_out,
                   Index outs) const {
    const Video residual = call_.residual;
    const Index column_stride = call_.out_channels, row_stride = call_.out_width * column_stride;
    const float output_scale = call_.output_scale;
    for (Index row = 0; row < block.frames * block.tiles; ++row, sums += kPanel) {
      const Tile tile = locate(block.first_tile + row % block.tiles);
      const Index frame = block.first_frame + row / block.tiles;
      const Index height = std::min<Index>(kOut, call_.out_height - tile.y);
      const Index width = std::min<Index>(kOut, call_.out_width - tile.x);
      float* to = target(tile.sample, frame, tile.y, tile.x) + first_out;
      const float* added =
          residual.data ? residual.pixel(tile.sample, frame, tile.y, tile.x) + first_out : nullptr;

      for (Index c = 0; c < outs; c += kLanes) {
        Vec bias{}, half[kOut][kIn], result[kOut];
        if (call_.bias.data) bias = load(call_.bias.data + first_out + c, outs - c);
        if (call_.sample_bias.data)
          bias += load(call_.sample_bias.of(tile.sample) + first_out + c, outs - c);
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

  const Convolution& call_;
  const int threads_;
  const Activation activation_;
  const Index across_, down_, chunks_;
};

template <class Scheme>
Index multiplications(const Convolution& call) {
  return ceil_div(call.out_height, Scheme::kOut) * ceil_div(call.out_width, Scheme::kOut) *
         Scheme::kIn * Scheme::kIn;
}

void convolve(const Convolution& call, int threads) {
  // The choice ignores the batch, so a sample gives the same bits alone and among others.
  const Index four = multiplications<Winograd4>(call);
  if (call.size == 1)
    Convolver<Direct<1>>(call, threads).run();
  else if (call.stride > 1 || multiplications<Direct<3>>(call) <= four)
    Convolver<Direct<3>>(call, threads).run();
  else if (multiplications<Winograd6>(call) * 100 < four * kSix)
    Convolver<Winograd6>(call, threads).run();
  else
    Convolver<Winograd4>(call, threads).run();
}
