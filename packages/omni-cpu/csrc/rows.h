// The operators that work on each row alone: RMSNorm, RoPE and SwiGLU.

// Short work stays on the calling thread.
template <class Work>
void each_row(Index rows, Index width, int threads, const Work& work) {
  const Index per_task = ceil_div(8192, width);
  parallel_for(ceil_div(rows, per_task), threads, [&](Index task) {
    for (Index row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) work(row);
  });
}

OMNI_INLINE void normalize_row(const float* from, float* to, Index width, const float* weight,
                               float epsilon) {
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec x = load(from + i, width - i);
    squares += x * x;
  }
  const float scale = 1 / std::sqrt(sum(squares) / width + epsilon);
  for (Index i = 0; i < width; i += kLanes) {
    const Vec x = load(from + i, width - i) * scale;
    store(to + i, weight ? x * load(weight + i, width - i) : x, width - i);
  }
}

void rms_norm(const RmsNorm& call, int threads) {
  each_row(call.rows, call.width, threads, [&](Index row) {
    normalize_row(call.input.row(row), call.output + row * call.width, call.width, call.weight,
                  call.epsilon);
  });
}

void swiglu(const SwiGlu& call, int threads) {
  each_row(call.rows, call.width, threads, [&](Index row) {
    const float *input = call.input.row(row), *gate = call.gate.row(row);
    for (Index i = 0, left = call.width; left > 0; i += kLanes, left -= kLanes)
      store(call.output + row * call.width + i, load(input + i, left) * silu(load(gate + i, left)),
            left);
  });
}

OMNI_INLINE void rotate(float* __restrict x, const float* cos, const float* sin, Index pairs,
                        Index stride, Index gap) {
  for (Index pair = 0; pair < pairs; ++pair) {
    const Index i = pair * stride, j = i + gap;
    const float a = x[i], b = x[j];
    x[i] = a * cos[i] - b * sin[i], x[j] = b * cos[j] + a * sin[j];
  }
}

void rope(const Rope& call, int threads) {
  const Index dim = call.dim, pairs = call.rotated / 2;
  each_row(call.batch * call.tokens, call.heads * dim, threads, [&](Index row) {
    const Index sample = row / call.tokens, token = row % call.tokens;
    const float *cos = call.cos.token(sample, token, 0), *sin = call.sin.token(sample, token, 0);
    for (Index head = 0; head < call.heads; ++head) {
      const float* from = call.input.token(sample, token, head);
      float* to = call.output + (row * call.heads + head) * dim;
      if (call.norm) normalize_row(from, to, dim, call.weight, call.epsilon);
      else std::copy_n(from, dim, to);
      call.interleaved ? rotate(to, cos, sin, pairs, 2, 1) : rotate(to, cos, sin, pairs, 1, pairs);
    }
  });
}
