// Attention over a cache of blocks. A block's keys lie along the vector lanes.
//
// Queries that read the same keys are taken together: a token's heads that share a key head, and in
// a prefill its neighbours' too. Each query's sums are taken in one order, in which the keys that
// only its neighbours see add zeros, so it is rounded alike however its prompt was cut.

constexpr Index kMostQueries = 2 * kTileRows;
constexpr Index kPanelKeys = std::max<Index>(kPanel, kBlockTokens);
static_assert(kPanelKeys % kBlockTokens == 0 && kPanelKeys % kPanel == 0);

// Neighbouring queries of one sequence, numbered by token and then by head within a key head.
struct QuerySpan {
  Index first, count;
  bool is_cold;  // No other span brings its keys into the caches.
};

// Whether a token's queries can share a span with those of the token before it.
bool follows(const PagedAttention& call, Index token) {
  const Index sequence = call.sequences[token], previous = call.sequences[token - 1];
  const Index position = call.positions[token];
  if (call.key.data) return sequence == previous && position - 1 == call.positions[token - 1];
  // Sequences that only read may have the same keys, as the beams of one search do.
  const std::int32_t* blocks = call.blocks + sequence * call.table_width;
  return position == call.positions[token - 1] &&
         std::equal(blocks, blocks + position / kBlockTokens + 1,
                    call.blocks + previous * call.table_width);
}

std::vector<QuerySpan> query_spans(const PagedAttention& call) {
  const Index group = call.heads / call.key_heads;
  std::vector<QuerySpan> spans;
  for (Index token = 0, end; token < call.tokens; token = end) {
    for (end = token + 1; end < call.tokens && follows(call, end);) ++end;
    for (Index first = token * group; first < end * group; first += kMostQueries) {
      const bool is_cold = call.key.data ? end == token + 1 : first == token * group;
      spans.push_back({first, std::min(kMostQueries, end * group - first), is_cold});
    }
  }
  return spans;
}

// Where a key head's block that holds this position of a token's sequence starts, in either cache.
OMNI_INLINE Index block_offset(const PagedAttention& call, Index token, Index key_head,
                               Index position) {
  const Index block = call.blocks[call.sequences[token] * call.table_width + position / kBlockTokens];
  return (block * call.key_heads + key_head) * call.dim * kBlockTokens;
}

void cache_token(const PagedAttention& call, Index token, Index key_head) {
  const Index position = call.positions[token], slot = position % kBlockTokens;
  const Index offset = block_offset(call, token, key_head, position);
  const float* key = call.key.token(0, token, key_head);
  float* keys = static_cast<float*>(call.key_cache) + offset;
  for (Index d = 0; d < call.dim; ++d) keys[d * kBlockTokens + slot] = key[d];
  std::copy_n(call.value.token(0, token, key_head), call.dim,
              static_cast<float*>(call.value_cache) + offset + slot * call.dim);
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

// The attention of one span's queries, for one key head. The caches hold `Item`.
template <class Item>
class SpanAttention {
 public:
  SpanAttention(const PagedAttention& call, const QuerySpan& span, Index key_head)
      : call_(call), span_(span), key_head_(key_head),
        keys_(static_cast<const Item*>(call.key_cache)),
        values_(static_cast<const Item*>(call.value_cache)) {
    const Index group = call.heads / call.key_heads;
    token_ = span.first / group;
    for (Index q = 0, token = token_, member = span.first % group; q < span.count; ++q) {
      const Index head = key_head * group + member, stop = call.positions[token] + Index{1};
      queries_[q] = {call.query.token(0, token, head),
                     call.output + (token * call.heads + head) * call.dim,
                     call.window ? std::max<Index>(stop - call.window, 0) : 0, stop, 0};
      if (++member == group) member = 0, ++token;
    }
    origin_ = queries_[0].first / kBlockTokens * kBlockTokens;
    stop_ = queries_[span.count - 1].stop;
    // The extra line keeps the rows of scores from sharing the sets of the L1 cache.
    stride_ = round_up(stop_ - origin_, kPanelKeys) + kLine;
    scores_ = scratch(Use::panel, round_up(span.count * stride_, 1024));
  }

  void run() {
    for (Index at = origin_; at < stop_; at += kPanel)
      for (Index q = 0; q < span_.count; q += kTileRows) score_keys(q, at);
    const Index width = round_up(stop_, kBlockTokens) - origin_;
    for (Index q = 0; q < span_.count; ++q) {
      float* own = scores_ + q * stride_;  // A block's other slots may hold anything.
      std::fill(own, own + (queries_[q].first - origin_), -kInfinity);
      std::fill(own + (queries_[q].stop - origin_), own + width, -kInfinity);
      queries_[q].total = exponentiate(own, width);
    }
    for (Index q = 0; q < span_.count; q += kTileRows) {
      Index d = 0;
      for (; d + kPanel <= call_.dim; d += kPanel) mix_values<kPanelVectors>(q, d);
      for (; d < call_.dim; d += kLanes) mix_values<1>(q, d);
    }
  }

 private:
  struct Query {
    const float* input;
    float* output;
    Index first, stop;  // the positions that it sees
    float total;        // of its weights
  };

  // A position past the last stands for the last, whose block is known to be in the table.
  OMNI_INLINE Index offset_of(Index position) const {
    return block_offset(call_, token_, key_head_, std::min(position, stop_ - 1));
  }

  // Scores a panel of keys, from position `at`, for a tile of queries from `q`.
  template <int Rows = kTileRows>
  OMNI_NOINLINE void score_keys(Index q, Index at) const {
    if constexpr (Rows > 1)
      if (span_.count - q < Rows) return score_keys<Rows - 1>(q, at);
    const Item *keys[kPanelVectors], *values[kPanelVectors], *next_keys[kPanelVectors];
    OMNI_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Index position = at + v * kLanes, offset = offset_of(position);
      keys[v] = keys_ + offset + position % kBlockTokens;
      values[v] = values_ + offset;
      next_keys[v] = keys_ + offset_of(position + kPanelKeys);
    }
    Vec sums[Rows][kPanelVectors] = {};
    const auto add_dimension = [&](Index d) __attribute__((always_inline)) {
      Vec row[kPanelVectors];
      OMNI_UNROLL for (int v = 0; v < kPanelVectors; ++v) row[v] = load(keys[v] + d * kBlockTokens);
      OMNI_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(queries_[q + r].input[d]);
        OMNI_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += factor * row[v];
      }
    };
    if (span_.is_cold && q == 0)
      for (Index d = 0; d < call_.dim; ++d) {
        OMNI_UNROLL for (int v = 0; v < kPanelVectors; v += kBlockTokens / kLanes)
          prefetch(values[v] + d * kLine), prefetch(next_keys[v] + d * kLine);
        add_dimension(d);
      }
    else
      for (Index d = 0; d < call_.dim; ++d) add_dimension(d);
    const float scale = call_.scale * kLog2E;
    OMNI_UNROLL for (int r = 0; r < Rows; ++r)
      OMNI_UNROLL for (int v = 0; v < kPanelVectors; ++v)
        store(scores_ + (q + r) * stride_ + (at - origin_) + v * kLanes, sums[r][v] * scale);
  }

  // Computes some vectors of the output, from dimension `d`, for a tile of queries from `q`.
  template <int Vectors, int Rows = kTileRows>
  OMNI_NOINLINE void mix_values(Index q, Index d) const {
    if constexpr (Rows > 1)
      if (span_.count - q < Rows) return mix_values<Vectors, Rows - 1>(q, d);
    const Index dim = call_.dim, stride = stride_, stop = queries_[q + Rows - 1].stop;
    Vec sums[Rows][Vectors] = {};
    Index at = queries_[q].first;
    const float* weights = scores_ + q * stride + (at - origin_);
    while (at < stop) {
      const Item* values = values_ + offset_of(at) + at % kBlockTokens * dim + d;
      const Index end = std::min(round_up(at + 1, kBlockTokens), stop);
      for (; at < end; ++at, ++weights, values += dim) {
        Vec row[Vectors];
        OMNI_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load(values + v * kLanes);
        OMNI_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec weight = splat(weights[r * stride]);
          OMNI_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += weight * row[v];
        }
      }
    }
    OMNI_UNROLL for (int r = 0; r < Rows; ++r) {
      const Query& query = queries_[q + r];
      const float inverse = 1 / query.total;
      OMNI_UNROLL for (int v = 0; v < Vectors; ++v)
        store(query.output + d + v * kLanes, sums[r][v] * inverse);
    }
  }

  const PagedAttention& call_;
  const QuerySpan span_;
  const Index key_head_;
  const Item *keys_, *values_;
  Query queries_[kMostQueries];
  Index token_;         // the first one
  Index origin_, stop_;  // the positions that have scores
  float* scores_;       // [queries][stride_]
  Index stride_;
};

void attend_paged(const PagedAttention& call, int threads) {
  const std::vector<QuerySpan> spans = query_spans(call);
  const Index count = spans.size(), group = call.heads / call.key_heads;
  const auto attend_span = [&](Index task) {
    const QuerySpan& span = spans[task % count];
    if (call.is_cache_float16) SpanAttention<Float16>(call, span, task / count).run();
    else SpanAttention<float>(call, span, task / count).run();
  };
  if (!call.key.data) return parallel_for(call.key_heads * count, threads, attend_span);
  if (call.tokens == 1 && count == 1)  // No task reads what another writes.
    return parallel_for(call.key_heads, threads, [&call, span = spans[0]](Index key_head) {
      cache_token(call, 0, key_head);
      SpanAttention<float>(call, span, key_head).run();
    });
  // Both passes have the same tasks, so a thread mostly reads the keys that it wrote.
  parallel_for(call.key_heads * count, threads, [&](Index task) {
    const QuerySpan& span = spans[task % count];
    const Index end = ceil_div(span.first + span.count, group);
    for (Index token = ceil_div(span.first, group); token < end; ++token)
      cache_token(call, token, task / count);
  });
  parallel_for(call.key_heads * count, threads, attend_span);
}
