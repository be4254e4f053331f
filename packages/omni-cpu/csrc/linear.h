// Linear layers, for weights read once from memory, where they lie, in float32 or bfloat16.
//
// Each output is summed in one order whatever the number of rows, so a request is rounded alike
// alone, in a batch, and however its prompt was cut.

constexpr int kStep = 2 * kLanes;  // weights in one vector of bfloat16
constexpr int kMostRows = 6;
// A core reads four distant parts of memory about half again as fast as one.
constexpr Index kStreams = 4;
constexpr Index kOutputsPerTask = 8;  // of each stream
constexpr Index kAhead = 1024;        // weights
constexpr Index kFloatsPerPass = 64 * 1024;  // of input, to stay in the L2 cache

typedef std::uint32_t UnalignedBits __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));

// A bfloat16 is the top of a float, so the even and the odd ones each take one instruction.
OMNI_INLINE Vec half_step(const std::uint16_t* weight, int half) {
  const BitVec pairs = *reinterpret_cast<const UnalignedBits*>(weight);
  return (Vec)(half ? pairs & 0xffff0000u : pairs << 16);
}
OMNI_INLINE Vec half_step(const float* weight, int half) { return load(weight + half * kLanes); }

OMNI_INLINE float widen(float weight) { return weight; }
OMNI_INLINE float widen(std::uint16_t weight) {
  const std::uint32_t bits = std::uint32_t{weight} << 16;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// Otherwise the compiler loads it again for each product.
OMNI_INLINE Vec in_register(Vec x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

typedef float Quad __attribute__((vector_size(16)));

OMNI_INLINE Vec fold(Vec a, Vec b) {
  exchange<1>(a, b, a, b);
  return a + b;
}

OMNI_INLINE Quad sum_each(const Vec (&four)[4]) {
  const Vec folded = fold(fold(four[0], four[2]), fold(four[1], four[3]));
  Quad parts[kLanes / 4];
  __builtin_memcpy(parts, &folded, sizeof folded);
  OMNI_UNROLL for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

// to[step][row][kStep], in the order in which half_step gives the weights.
template <class Weight>
void pack_rows(const Linear& call, Index first, Index rows, float* to) {
  for (Index row = 0; row < rows; ++row) {
    const float* from = call.input.row(first + row);
    for (Index step = 0; step < call.inputs / kStep; ++step, from += kStep) {
      float* target = to + (step * rows + row) * kStep;
      OMNI_UNROLL for (int i = 0; i < kStep; ++i)
        target[i] = from[sizeof(Weight) == 4 ? i : i % kLanes * 2 + i / kLanes];
    }
  }
}

// Outputs `out`, `out + gap` and so on.
template <class Weight, int Rows, int Outputs>
OMNI_INLINE void linear_tile(const Linear& call, const float* packed, Index row, Index out,
                             Index gap) {
  const Index inputs = call.inputs, whole = inputs / kStep * kStep;
  const Weight* weight = static_cast<const Weight*>(call.weight) + out * inputs;
  Vec sums[Rows][Outputs] = {};
  for (Index k = 0; k < whole; k += kStep, packed += Rows * kStep) {
    OMNI_UNROLL for (int half = 0; half < 2; ++half) {
      Vec weights[Outputs];
      OMNI_UNROLL for (int o = 0; o < Outputs; ++o) {
        const Weight* own = weight + o * gap * inputs + k;
        weights[o] = half_step(own, half);
        if (Rows > 2 && half) __builtin_prefetch(own + kAhead, 0, 2);
      }
      OMNI_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec x = in_register(load(packed + r * kStep + half * kLanes));
        OMNI_UNROLL for (int o = 0; o < Outputs; ++o) sums[r][o] += x * weights[o];
      }
      asm volatile("" ::: "memory");  // Reloading the weights is cheaper than spilling a sum.
    }
  }
  OMNI_UNROLL for (int first = 0; first < Rows * Outputs; first += 4) {
    Vec four[4];
    OMNI_UNROLL for (int i = 0; i < 4; ++i)
      four[i] = sums[std::min((first + i) / Outputs, Rows - 1)][i % Outputs];
    const Quad totals = sum_each(four);
    OMNI_UNROLL for (int i = 0; i < 4; ++i)
      if (const int r = (first + i) / Outputs; r < Rows)
        call.output[(row + r) * call.outputs + out + i % Outputs * gap] = totals[i];
  }
}

// Outputs [out, end) of each stream. With no gap, just those.
template <class Weight, int Rows = kMostRows>
OMNI_NOINLINE void linear_group(const Linear& call, const float* packed, Index row, Index rows,
                                Index out, Index end, Index gap) {
  if constexpr (Rows > 1)
    if (rows < Rows) return linear_group<Weight, Rows - 1>(call, packed, row, rows, out, end, gap);
  constexpr int kOutputs = Rows <= 2 || OMNI_REGISTERS > 16 ? 4 : 2;
  for (; out < end; ++out)
    if (!gap) linear_tile<Weight, Rows, 1>(call, packed, row, out, 0);
    else
      for (Index stream = 0; stream < kStreams; stream += kOutputs)
        linear_tile<Weight, Rows, kOutputs>(call, packed, row, out + stream * gap, gap);
}

// The inputs that fill no step, the bias and the residual.
template <class Weight>
OMNI_NOINLINE void finish_row(const Linear& call, Index row, Index first, Index end) {
  float* output = call.output + row * call.outputs;
  const Weight* weight = static_cast<const Weight*>(call.weight);
  for (Index k = call.inputs / kStep * kStep; k < call.inputs; ++k)
    for (Index out = first; out < end; ++out)
      output[out] += call.input.row(row)[k] * widen(weight[out * call.inputs + k]);
  for (const float* added : {call.bias, call.residual.data ? call.residual.row(row) : nullptr})
    if (added)
      for (Index out = first; out < end; ++out) output[out] += added[out];
}

template <class Weight>
void linear_as(const Linear& call, int threads) {
  const Index most = std::max<Index>(kFloatsPerPass / call.inputs, 4 * kMostRows);
  const Index per_pass = ceil_div(call.rows, ceil_div(call.rows, most));
  const Index width = round_up(call.inputs, kLine);
  float* packed = scratch(Use::tiles, per_pass * width);
  for (Index first = 0; first < call.rows; first += per_pass) {
    const Index rows = std::min(per_pass, call.rows - first), groups = ceil_div(rows, kMostRows);
    const auto edge = [&](Index group) { return rows * group / groups; };
    parallel_for(groups, groups > 2 ? threads : 1, [&](Index g) {
      pack_rows<Weight>(call, first + edge(g), edge(g + 1) - edge(g), packed + edge(g) * width);
    });
    const auto compute = [&](Index out, Index end, Index gap) {
      for (Index g = 0; g < groups; ++g)
        linear_group<Weight>(call, packed + edge(g) * width, first + edge(g),
                             edge(g + 1) - edge(g), out, end, gap);
      if (call.bias || call.residual.data || call.inputs % kStep)
        for (Index row = first; row < first + rows; ++row)
          for (Index stream = 0; stream < (gap ? kStreams : 1); ++stream)
            finish_row<Weight>(call, row, out + stream * gap, end + stream * gap);
    };
    const Index gap = call.outputs / kStreams;
    parallel_for(ceil_div(gap, kOutputsPerTask), threads, [&](Index task) {
      compute(task * kOutputsPerTask, std::min((task + 1) * kOutputsPerTask, gap), gap);
    });
    compute(gap * kStreams, call.outputs, 0);
  }
}

void linear(const Linear& call, int threads) {
  call.bfloat16 ? linear_as<std::uint16_t>(call, threads) : linear_as<float>(call, threads);
}
