// Attention of single tokens over a cache of blocks. A block's keys lie along the vector lanes.

constexpr int kBlockVectors = kBlockTokens / kLanes;
constexpr int kMostHeads = 4;

struct Visible {
  const std::int32_t* blocks;
  Index first, stop;  // positions
  Index origin() const { return first / kBlockTokens * kBlockTokens; }
};

OMNI_INLINE Index cached(const PagedAttention& call, Index block, Index head) {
  return (block * call.key_heads + head) * call.dim * kBlockTokens;
}

// Turns scores, in powers of two, into weights. Returns their sum.
OMNI_INLINE float exponentiate(float* scores, Index count) {
  Vec most = splat(-kInfinity), total{};
  for (Index i = 0; i < count; i += kLanes) most = max(most, load(scores + i));
  float top = most[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, most[lane]);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weight = exp2(load(scores + i) - top);
    store(scores + i, weight), total += weight;
  }
  return sum(total);
}

template <int Heads = kMostHeads>
void attend_heads(const PagedAttention& call, const Visible& seen, Index token, Index key_head,
                  Index head, Index heads) {
  if constexpr (Heads > 1)
    if (heads < Heads) return attend_heads<Heads - 1>(call, seen, token, key_head, head, heads);
  const Index dim = call.dim, origin = seen.origin();
  const Index width = round_up(seen.stop, kBlockTokens) - origin;
  float* scores = scratch(Use::panel, Heads * round_up(width, 1024));
  const float* query = call.query.token(0, token, head);

  for (Index at = 0; at < width; at += kBlockTokens) {
    const Index offset = cached(call, seen.blocks[(origin + at) / kBlockTokens], key_head);
    Vec sums[Heads][kBlockVectors] = {};
    for (Index d = 0; d < dim; ++d) {
      prefetch(call.value_cache + offset + d * kBlockTokens);
      OMNI_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        const Vec keys = load(call.key_cache + offset + d * kBlockTokens + v * kLanes);
        OMNI_UNROLL for (int h = 0; h < Heads; ++h)
          sums[h][v] += keys * query[h * call.query.head_stride + d];
      }
    }
    OMNI_UNROLL for (int h = 0; h < Heads; ++h)
      OMNI_UNROLL for (int v = 0; v < kBlockVectors; ++v)
        store(scores + h * width + at + v * kLanes, sums[h][v] * (call.scale * kLog2E));
  }

  float totals[Heads];
  for (int h = 0; h < Heads; ++h) {
    float* own = scores + h * width;  // A block's other slots may hold anything.
    std::fill(own, own + seen.first - origin, -kInfinity);
    std::fill(own + seen.stop - origin, own + width, -kInfinity);
    totals[h] = exponentiate(own, width);
  }

  for (Index d = 0; d < dim; d += kLine) {
    Vec sums[Heads][kLine / kLanes] = {};
    for (Index at = seen.first; at < seen.stop;) {
      const float* values = call.value_cache + cached(call, seen.blocks[at / kBlockTokens], key_head) +
                            at % kBlockTokens * dim + d;
      for (const Index end = std::min(round_up(at + 1, kBlockTokens), seen.stop); at < end;
           ++at, values += dim)
        OMNI_UNROLL for (int v = 0; v < kLine / kLanes; ++v)
          OMNI_UNROLL for (int h = 0; h < Heads; ++h)
            sums[h][v] += load(values + v * kLanes) * scores[h * width + at - origin];
    }
    OMNI_UNROLL for (int h = 0; h < Heads; ++h)
      OMNI_UNROLL for (int v = 0; v < kLine / kLanes; ++v)
        store(call.output + (token * call.heads + head + h) * dim + d + v * kLanes,
              sums[h][v] / totals[h]);
  }
}

void attend_paged(const PagedAttention& call, int threads) {
  const auto visible = [&](Index token) {
    const Index stop = call.positions[token] + Index{1};
    return Visible{call.blocks + call.sequences[token] * call.table_width,
                   call.window ? std::max<Index>(stop - call.window, 0) : 0, stop};
  };
  parallel_for(call.key_heads, call.tokens > 16 ? threads : 1, [&](Index head) {
    for (Index token = 0; token < call.tokens; ++token) {
      const Index position = call.positions[token], slot = position % kBlockTokens;
      const Index offset = cached(call, visible(token).blocks[position / kBlockTokens], head);
      const float* key = call.key.token(0, token, head);
      for (Index d = 0; d < call.dim; ++d) call.key_cache[offset + d * kBlockTokens + slot] = key[d];
      std::copy_n(call.value.token(0, token, head), call.dim,
                  call.value_cache + offset + slot * call.dim);
    }
  });
  const Index group = call.heads / call.key_heads;
  parallel_for(call.key_heads * call.tokens, threads, [&](Index task) {
    const Index key_head = task / call.tokens, token = task % call.tokens;
    for (Index h = 0; h < group; h += kMostHeads)
      attend_heads(call, visible(token), token, key_head, key_head * group + h, group - h);
  });
}
