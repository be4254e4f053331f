// Chooses a scheme for a convolution, and shares its blocks among threads.

constexpr Index kBlockFrames = 4;
constexpr Index kBlockFloats = 3 << 20;  // the most transformed input that a thread holds

template <class Scheme>
void compute_panel(const Convolution& call, const Block& block, Index first) {
  const Index sum_floats = (Scheme::kWinograd ? Scheme::kIn * Scheme::kIn : 1) * block.sum_plane();
  const Panel panel{first, std::min<Index>(kPanel, call.out_channels - first),
                    scratch(Use::panel, sum_floats + weight_room<Scheme>(call))};
  if (std::is_same_v<Scheme, Winograd4> && has_few_tiles(call, block))
    multiply_few(call, block, panel);
  else
    multiply_panel<Scheme>(call, block, panel, panel.sums + sum_floats);
  write_tiles<Scheme>(call, block, panel);
}

template <class Scheme>
void convolve_with(const Convolution& call, int threads) {
  const Activation activation(call, threads);
  const Index planes = ceil_div(call.in_channels, kChunk) * Scheme::kIn * Scheme::kIn;
  const Index tiles = call.batch * tiles_in_frame<Scheme>(call), frames = call.input.frames;
  const Index block_frames = std::min(frames, kBlockFrames);
  const Index frame_blocks = ceil_div(frames, block_frames);

  // More rows spread the cost of transforming the weights; fewer keep the patches in cache.
  const Index rows = Scheme::kWinograd ? std::clamp<Index>(call.in_channels / 2, 66, 132) : 192;
  const Index fitting = kBlockFloats / (planes * kChunk * (block_frames + call.depth - 1));
  Index tile_blocks = ceil_div(tiles, std::max<Index>(1, std::min(rows / block_frames, fitting)));

  // Threads share no transformed data: passing it between cores costs as much as repeating it.
  // When blocks are few, they are cut by tiles or by output channels, whichever repeats less.
  const Index panels = ceil_div(call.out_channels, kPanel);
  Index cuts = 1;
  if (tile_blocks * frame_blocks < threads && 4 * tiles * frames < call.out_channels)
    cuts = std::min(panels, ceil_div(threads, tile_blocks * frame_blocks));
  if (frame_blocks * cuts % threads != 0)
    tile_blocks = std::min(tiles, round_up(tile_blocks, ceil_div(threads, cuts)));

  parallel_for(tile_blocks * frame_blocks * cuts, threads, [&](Index task) {
    const Index cut = task % cuts, part = task / cuts / frame_blocks;
    Block block;
    block.first_tile = tiles * part / tile_blocks;
    block.tiles = tiles * (part + 1) / tile_blocks - block.first_tile;
    block.first_frame = task / cuts % frame_blocks * block_frames;
    block.frames = std::min(block_frames, frames - block.first_frame);
    block.lead = std::min(call.depth - 1, block.first_frame + call.history.frames);
    block.patches = scratch(Use::tiles, planes * block.patch_plane());
    for (Index frame = 0; frame < block.lead + block.frames; ++frame)
      transform_patches<Scheme>(call, activation, block, frame);
    for (Index panel = panels * cut / cuts; panel < panels * (cut + 1) / cuts; ++panel)
      compute_panel<Scheme>(call, block, panel * kPanel);
  });
}

template <class Scheme>
Index multiplications(const Convolution& call) {
  return tiles_in_frame<Scheme>(call) * Scheme::kIn * Scheme::kIn;
}

void convolve(const Convolution& call, int threads) {
  // The choice ignores the batch, so that a sample is rounded alike alone and among others.
  const Index four = multiplications<Winograd4>(call);
  if (call.size == 1)
    convolve_with<Direct<1>>(call, threads);
  else if (call.stride > 1 || multiplications<Direct<3>>(call) <= four)
    convolve_with<Direct<3>>(call, threads);
  else if (multiplications<Winograd6>(call) < 0.92 * four)  // Its transforms cost more.
    convolve_with<Winograd6>(call, threads);
  else
    convolve_with<Winograd4>(call, threads);
}
