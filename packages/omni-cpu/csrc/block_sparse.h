// Block-sparse attention, on the panels and tiles of attention.h.
//
// Dense attention shares each copy of a tile among 512 queries, but here only one block of queries
// may want it. So a head's keys and values are packed into tiles once, for all threads, and each
// block of queries streams the tiles that it chose. Padding is never read.

constexpr Index kSparseTile = 64;      // the most keys in a tile
constexpr Index kTasksPerThread = 32;  // between two waits for the slowest thread
static_assert(kSparseTile <= kKeyBlock, "a span's scores must hold a tile");

// One head of one sample, with its packed keys and values.
struct PackedHead {
  const BlockSparseAttention& call;
  Index sample, head;
  float* memory;  // [block][tile]

  static Index tile_room(const BlockSparseAttention& call) {
    return std::min(round_up(call.block_size, 2), kSparseTile);
  }
  static Index block_floats(const BlockSparseAttention& call) {
    return ceil_div(call.block_size, kSparseTile) * KeyTile::floats(call.slots, tile_room(call));
  }

  // The tile that starts `offset` tokens into a block.
  KeyTile tile(Index block, Index offset) const {
    const Index room = tile_room(call);
    float* keys = memory + block * block_floats(call) +
                  offset / kSparseTile * KeyTile::floats(call.slots, room);
    return {block * call.block_size + offset, std::min(kSparseTile, call.lengths[block] - offset),
            room, keys};
  }
};

// The blocks of keys that one block of queries sees: the first few, and then its choices.
struct SeenBlocks {
  Index leading, count;
  const std::int32_t* chosen;

  Index operator[](Index i) const { return i < leading ? i : chosen[i - leading]; }
};

SeenBlocks seen_blocks(const PackedHead& packed, Index block) {
  const BlockSparseAttention& call = packed.call;
  if (block < call.global_blocks) return {call.blocks, call.blocks, nullptr};
  const Index head = packed.sample * call.slots.heads + packed.head;
  const Index row = head * (call.blocks - call.global_blocks) + block - call.global_blocks;
  return {call.global_blocks, call.global_blocks + call.choices, call.chosen + row * call.choices};
}

// Has a tile fetched evenly, while some panels attend to the one before it.
void look_ahead(const Attention& call, const KeyTile& tile, Index panels, Lookahead& keys,
                Lookahead& values) {
  const Index key_rows = (ceil_div(call.dim, kDimBlock) - 1) * tile.room + tile.count;
  const Index key_length = std::min<Index>(call.dim, kDimBlock);
  const Index key_steps = panels * ceil_div(call.dim, kDimBlock) * ceil_div(tile.room, kTileRows);
  keys = {tile.keys, key_rows, kDimBlock, key_length,
          ceil_div(key_rows * ceil_div(key_length, kLine), key_steps)};

  const Index value_dim = call.value_dim * kPerFloat;
  const Index value_rows = ceil_div(value_dim, kValueBlock);
  const Index value_length = ceil_div(tile.count, kPerFloat) * kValueBlock;
  const Index value_steps = panels * ceil_div(value_dim, kTileRows);
  values = {tile.values(call), value_rows, tile.room / kPerFloat * kValueBlock, value_length,
            ceil_div(value_rows * value_length / kLine, value_steps)};
}

// Attends from the tokens of a block that lie `offset` and more into it, as many as fit in a span.
void attend_span(const PackedHead& packed, Index block, Index offset) {
  const BlockSparseAttention& call = packed.call;
  const Index count = std::min(kMaxPanels * kPanel, call.lengths[block] - offset);
  PanelSpan span;
  open_span(call.slots, packed.sample, packed.head, block * call.block_size + offset, count, span);
  const SeenBlocks seen = seen_blocks(packed, block);
  for (Index i = 0; i < seen.count; ++i)
    for (Index key = 0, keys = call.lengths[seen[i]]; key < keys; key += kSparseTile) {
      Lookahead next_keys, next_values;
      const bool ends_block = key + kSparseTile >= keys;
      if (!ends_block || i + 1 < seen.count) {
        const KeyTile next =
            ends_block ? packed.tile(seen[i + 1], 0) : packed.tile(seen[i], key + kSparseTile);
        look_ahead(call.slots, next, span.panel_count, next_keys, next_values);
      }
      const KeyTile tile = packed.tile(seen[i], key);
      for (QueryPanel& panel : span)
        attend_tile(call.slots, panel, tile, span.scores, next_keys, next_values);
    }
  for (QueryPanel& panel : span) close_panel(call.slots, packed.sample, packed.head, panel);
}

void attend_block(const PackedHead& packed, Index block) {
  const BlockSparseAttention& call = packed.call;
  const Attention& slots = call.slots;
  for (Index offset = 0; offset < call.lengths[block]; offset += kMaxPanels * kPanel)
    attend_span(packed, block, offset);
  const Index first = packed.sample * slots.queries + block * call.block_size;
  for (Index slot = first + call.lengths[block]; slot < first + call.block_size; ++slot)
    std::fill_n(slots.output + (slot * slots.heads + packed.head) * slots.value_dim,
                slots.value_dim, 0.0f);
}

void attend_blocks(const BlockSparseAttention& call, int threads) {
  // As few heads at a time as keep the threads busy, so that their tiles stay in the shared cache.
  const Index heads = call.slots.batch * call.slots.heads;
  const Index group = std::min(heads, ceil_div(kTasksPerThread * threads, call.blocks));
  const Index head_floats = call.blocks * PackedHead::block_floats(call);
  const Workspace workspace(group * head_floats);
  for (Index first = 0; first < heads; first += group) {
    const Index tasks = std::min(group, heads - first) * call.blocks;
    const auto head_of = [&](Index task) {
      const Index member = task / call.blocks, head = first + member;
      return PackedHead{call, head / call.slots.heads, head % call.slots.heads,
                        workspace.data() + member * head_floats};
    };
    parallel_for(tasks, threads, [&](Index task) {
      const PackedHead packed = head_of(task);
      const Index block = task % call.blocks;
      for (Index key = 0; key < call.lengths[block]; key += kSparseTile)
        fill_tile(call.slots, packed.sample, packed.head, packed.tile(block, key));
    });
    parallel_for(tasks, threads, [&](Index task) { attend_block(head_of(task), task % call.blocks); });
  }
}
