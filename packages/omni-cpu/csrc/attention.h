// Streaming-softmax attention in which each query sees one interval of keys.
//
// Queries lie along the vector lanes, so the softmax needs no reduction across lanes. Memory does
// not grow with the sequence, and keys that no query of a panel sees are skipped.
//
// Where kPerFloat is 2, the call's floats are pairs of bfloat16. Scores and sums are still float32.

constexpr int kKeyBlock = 96;
constexpr int kDimBlock = 128;                  // the scores' row length for keys
constexpr int kValueBlock = 48;                 // and for values
constexpr Index kMaxPanels = 512 / kPanel;      // that share one copy of a key block

// Up to kPanel queries of one head, and their running softmax.
struct QueryPanel {
  Index first, count, vectors;
  Index begin, end;                // keys that some query sees
  Index common_begin, common_end;  // keys that every query sees
  IntVec start[kPanelVectors], stop[kPanelVectors];
  Vec peak[kPanelVectors], total[kPanelVectors];
  float* query;   // [dim][kPanel]
  float* output;  // [value_dim * kPerFloat][kPanel]
};

void open_panel(const Attention& call, Index sample, Index head, QueryPanel& panel) {
  panel.vectors = ceil_div(panel.count, kLanes);
  panel.begin = panel.common_end = call.keys;
  panel.end = panel.common_begin = 0;
  for (int v = 0; v < kPanelVectors; ++v) {
    panel.start[v] = panel.stop[v] = IntVec{};
    panel.peak[v] = splat(std::numeric_limits<float>::lowest());
    panel.total[v] = Vec{};
  }
  for (Index i = 0; i < panel.count; ++i) {
    const Index row = sample * call.queries + panel.first + i;
    const Index start = call.start ? call.start[row] : 0;
    const Index stop = call.stop ? call.stop[row] : call.keys;
    panel.start[i / kLanes][i % kLanes] = start;
    panel.stop[i / kLanes][i % kLanes] = stop;
    panel.common_begin = std::max(panel.common_begin, start);
    panel.common_end = std::min(panel.common_end, stop);
    if (start < stop) {
      panel.begin = std::min(panel.begin, start);
      panel.end = std::max(panel.end, stop);
    }
  }
  transpose(call.query.token(sample, panel.first, head), call.query.token_stride, panel.count,
            call.dim, panel.query, kPanel);
  // Scores then come out scaled, and in base two. In bfloat16 that would round the query again, so
  // there the softmax scales them.
  for (Index d = 0; kPerFloat == 1 && d < call.dim; ++d)
    for (Index v = 0; v < panel.vectors; ++v) {
      float* query = panel.query + d * kPanel + v * kLanes;
      store(query, load(query) * (call.scale * kLog2E));
    }
  std::fill_n(panel.output, call.value_dim * kPerFloat * kPanel, 0.0f);
}

void mask_scores(const QueryPanel& panel, float* scores, Index begin, Index end) {
  for (Index key = begin; key < end; ++key, scores += kPanel) {
    const IntVec position = IntVec{} + static_cast<std::int32_t>(key);
    for (Index v = 0; v < panel.vectors; ++v) {
      Vec score = load(scores + v * kLanes);
      score = position >= panel.start[v] ? score : splat(-kInfinity);
      store(scores + v * kLanes, position < panel.stop[v] ? score : splat(-kInfinity));
    }
  }
}

// Turns the scores of some keys into weights, and rescales what the panel has so far. The vectors
// go side by side, so that none waits for its own last maximum or sum.
template <int Vectors = kPanelVectors>
void softmax_step(const Attention& call, QueryPanel& panel, float* scores, Index keys) {
  if constexpr (Vectors > 1)
    if (panel.vectors < Vectors) return softmax_step<Vectors - 1>(call, panel, scores, keys);
  const float gain = kPerFloat == 1 ? 1.0f : call.scale * kLog2E;
  Vec peak[Vectors], total[Vectors] = {}, fade[Vectors];
  OMNI_UNROLL for (int v = 0; v < Vectors; ++v) peak[v] = panel.peak[v];
  for (const float* row = scores; row < scores + keys * kPanel; row += kPanel)
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v) peak[v] = max(load(row + v * kLanes), peak[v]);
  for (float* row = scores; row < scores + keys * kPanel; row += kPanel)
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v) {
      // Weights under 2^-100 become zero: subnormal products are slow on many processors.
      const Vec exponent = (load(row + v * kLanes) - peak[v]) * gain;
      const Vec weight = exponent < -100.0f ? Vec{} : exp2_in_range(exponent);
      store(row + v * kLanes, weight);
      total[v] += weight;
    }
  OMNI_UNROLL for (int v = 0; v < Vectors; ++v) {
    fade[v] = exp2((panel.peak[v] - peak[v]) * gain);
    panel.peak[v] = peak[v];
    panel.total[v] = panel.total[v] * fade[v] + total[v];
  }
  float* output = panel.output;
  for (Index d = 0, dim = call.value_dim * kPerFloat; d < dim; ++d, output += kPanel)
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v)
      store(output + v * kLanes, load(output + v * kLanes) * fade[v]);
}

// Rounds each two rows of a panel's matrix to one row of bfloat16 pairs, in place.
inline void pair_rows(float* rows, Index count, Index vectors) {
  for (Index row = 0; row < count; row += 2)
    for (Index i = 0; i < vectors * kLanes; i += kLanes) {
      const BitVec low = (BitVec)load(rows + row * kPanel + i);
      const BitVec high = row + 1 < count ? (BitVec)load(rows + (row + 1) * kPanel + i) : BitVec{};
      const BitVec pairs = (low + 0x8000) >> 16 | ((high + 0x8000) & 0xffff0000);
      store(rows + row / 2 * kPanel + i, (Vec)pairs);
    }
}

void close_panel(const Attention& call, Index sample, Index head, QueryPanel& panel) {
  for (Index v = 0; v < panel.vectors; ++v) {
    const Vec inverse = 1.0f / panel.total[v];
    for (Index d = 0; d < call.value_dim * kPerFloat; ++d) {
      float* output = panel.output + d * kPanel + v * kLanes;
      store(output, panel.total[v] == 0.0f ? Vec{} : load(output) * inverse);
    }
  }
  if (kPerFloat == 2) pair_rows(panel.output, call.value_dim * kPerFloat, panel.vectors);
  const Index token_stride = call.heads * call.value_dim;
  float* to = call.output + (sample * call.queries + panel.first) * token_stride;
  transpose(panel.output, kPanel, call.value_dim, panel.count, to + head * call.value_dim,
            token_stride, /*exact=*/true);
}

// Copies tokens to [dim / Block][room][Block]. In place they are often 4 KiB apart, and would evict
// each other from the cache.
template <int Block>
void copy_tokens(const float* from, Index stride, Index count, Index dim, Index room, float* to) {
  for (Index token = 0; token < count; ++token, from += stride)
    for (Index d = 0; d < dim; d += kLanes)
      store(to + (d / Block * room + token) * Block + d % Block, load(from + d, dim - d));
}

#ifdef OMNI_BFLOAT16_PAIRS
// Values come in pairs of dimensions, and their product needs pairs of tokens.
void copy_values(const float* from, Index stride, Index count, Index dim, Index room, float* to) {
  for (Index token = 0; token < count; token += 2, from += 2 * stride)
    for (Index d = 0; d < 2 * dim; d += kLanes) {
      const __mmask8 inside = (1 << std::min<Index>(kLanes / 2, dim - d / 2)) - 1;
      const __m256i first = _mm256_maskz_loadu_epi32(inside, from + d / 2);
      const __m256i second =
          _mm256_maskz_loadu_epi32(token + 1 < count ? inside : 0, from + stride + d / 2);
      const BitVec low = (BitVec)_mm512_maskz_cvtepu16_epi32(0xffff, first);
      const BitVec high = (BitVec)_mm512_maskz_cvtepu16_epi32(0xffff, second);
      store(to + (d / kValueBlock * room + token / 2) * kValueBlock + d % kValueBlock,
            (Vec)(low | high << 16));
    }
}
#else
constexpr auto copy_values = copy_tokens<kValueBlock>;
#endif

// A copy of some neighbouring keys and their values, laid out for the two products.
struct KeyTile {
  Index first, count;  // of its keys, in the sequence
  Index room;          // for keys: an even number
  float* keys;         // [dim / kDimBlock][room][kDimBlock], and then the values

  static Index key_floats(const Attention& call, Index room) {
    return round_up(call.dim, kDimBlock) * room;
  }
  static Index floats(const Attention& call, Index room) {
    const Index value_dim = round_up(call.value_dim * kPerFloat, kValueBlock);
    return key_floats(call, room) + value_dim * room / kPerFloat;
  }

  // [value_dim * kPerFloat / kValueBlock][room / kPerFloat][kValueBlock]
  float* values(const Attention& call) const { return keys + key_floats(call, room); }
};

void fill_tile(const Attention& call, Index sample, Index key_head, const KeyTile& tile) {
  copy_tokens<kDimBlock>(call.key.token(sample, tile.first, key_head), call.key.token_stride,
                         tile.count, call.dim, tile.room, tile.keys);
  copy_values(call.value.token(sample, tile.first, key_head), call.value.token_stride, tile.count,
              call.value_dim, tile.room / kPerFloat, tile.values(call));
}

// Adds the keys of a tile that the panel sees to its running softmax.
void attend_tile(const Attention& call, QueryPanel& panel, const KeyTile& tile, float* scores,
                 Lookahead& next_keys, Lookahead& next_values) {
  const Index to = std::min(tile.first + tile.count, panel.end);
  Index from = std::max(tile.first, panel.begin);
  if (from >= to) return;
  from -= (from - tile.first) % kPerFloat;  // Pairs of values start at the tile's first key.
  const Index skipped = from - tile.first, keys = to - from;
  for (Index d = 0; d < call.dim; d += kDimBlock)
    multiply<kDimBlock, 1>(
        {tile.keys + d * tile.room + skipped * kDimBlock, panel.query + d * kPanel, kPanel, scores,
         keys, std::min<Index>(kDimBlock, call.dim - d), panel.vectors, d > 0},
        next_keys);
  if (from < panel.common_begin || to > panel.common_end) mask_scores(panel, scores, from, to);
  softmax_step(call, panel, scores, keys);
  if (kPerFloat == 2) pair_rows(scores, keys, panel.vectors);
  const Index value_dim = call.value_dim * kPerFloat;
  const float* values = tile.values(call) + skipped / kPerFloat * kValueBlock;
  for (Index d = 0; d < value_dim; d += kValueBlock)
    multiply<1, kValueBlock>(
        {values + d * tile.room / kPerFloat, scores, kPanel, panel.output + d * kPanel,
         std::min<Index>(kValueBlock, value_dim - d), ceil_div(keys, kPerFloat), panel.vectors, true},
        next_values);
}

// Up to kMaxPanels panels of neighbouring queries, in this thread's scratch memory.
struct PanelSpan {
  QueryPanel panels[kMaxPanels];
  Index panel_count;
  float* scores;  // [kKeyBlock][kPanel]

  QueryPanel* begin() { return panels; }
  QueryPanel* end() { return panels + panel_count; }
};

void open_span(const Attention& call, Index sample, Index head, Index first, Index count,
               PanelSpan& span) {
  const Index panel_floats = (call.dim + call.value_dim * kPerFloat) * kPanel;
  span.panel_count = ceil_div(count, kPanel);
  span.scores = scratch(Use::panel, kKeyBlock * kPanel + span.panel_count * panel_floats);
  for (Index i = 0; i < span.panel_count; ++i) {
    QueryPanel& panel = span.panels[i];
    panel.first = first + i * kPanel;
    panel.count = std::min<Index>(kPanel, count - i * kPanel);
    panel.query = span.scores + kKeyBlock * kPanel + i * panel_floats;
    panel.output = panel.query + call.dim * kPanel;
    open_panel(call, sample, head, panel);
  }
}

void attend_queries(const Attention& call, Index sample, Index head, Index first, Index count) {
  PanelSpan span;
  open_span(call, sample, head, first, count, span);
  Index begin = call.keys, end = 0;
  for (const QueryPanel& panel : span) {
    begin = std::min(begin, panel.begin);
    end = std::max(end, panel.end);
  }

  const Index key_head = head / (call.heads / call.key_heads);
  float* memory = scratch(Use::tiles, KeyTile::floats(call, kKeyBlock));
  for (Index block = begin; block < end; block += kKeyBlock) {
    const Index block_end = std::min(block + kKeyBlock, end);
    const KeyTile tile{block, block_end - block, kKeyBlock, memory};
    fill_tile(call, sample, key_head, tile);
    const Index next = std::min<Index>(kKeyBlock, end - block_end);
    Lookahead next_keys, next_values;
    if (next > 0) {
      next_keys = {call.key.token(sample, block_end, key_head), next, call.key.token_stride,
                   call.dim, 8};
      next_values = {call.value.token(sample, block_end, key_head), next, call.value.token_stride,
                     call.value_dim, 12};
    }
    for (QueryPanel& panel : span)
      attend_tile(call, panel, tile, span.scores, next_keys, next_values);
  }
  for (QueryPanel& panel : span) close_panel(call, sample, head, panel);
}

void attend(const Attention& call, int threads) {
  const Index heads = call.batch * call.heads;
  Index span = kMaxPanels * kPanel;
  while (span > kPanel && heads * ceil_div(call.queries, span) < 2 * threads) span /= 2;
  const Index spans = ceil_div(call.queries, span);
  parallel_for(heads * spans, threads, [&](Index task) {
    // Late queries usually see the most keys, so they go first.
    const Index first = (spans - 1 - task % spans) * span, head = task / spans;
    attend_queries(call, head / call.heads, head % call.heads, first,
                   std::min(span, call.queries - first));
  });
}
