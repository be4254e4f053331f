// Linear layers, for weights read once from memory, where they lie, in float32 or a half of it.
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
OMNI_INLINE Vec half_step(const Float16* weight, int half) { return load(weight + half * kLanes); }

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

// One projection's share of a pass, which is some rows of the call.
struct Pass {
  const void* weight;
  const float* bias;
  float* output;  // of the first of those rows
  Index output_stride, inputs;
};

// to[step][row][kStep], in the order in which half_step gives the weights. The inputs that fill no
// step follow, row by row.
template <class Weight>
void pack_rows(const Linear& call, Index first, Index rows, float* to) {
  const Index left_over = call.inputs % kStep, whole = call.inputs - left_over;
  for (Index row = 0; row < rows; ++row) {
    const float* from = normalized_row(call, first + row);
    for (Index step = 0; step < whole / kStep; ++step, from += kStep) {
      float* target = to + (step * rows + row) * kStep;
      constexpr bool kIsBfloat16 = std::is_same_v<Weight, std::uint16_t>;
      OMNI_UNROLL for (int i = 0; i < kStep; ++i)
        target[i] = from[kIsBfloat16 ? i % kLanes * 2 + i / kLanes : i];
    }
    std::copy_n(from, left_over, to + whole * rows + row * left_over);
  }
}

// Outputs `out`, `out + gap` and so on.
template <class Weight, int Rows, int Outputs>
OMNI_INLINE void linear_tile(const Pass& pass, const float* packed, Index row, Index out,
                             Index gap) {
  const Index inputs = pass.inputs, whole = inputs / kStep * kStep;
  const Weight* weight = static_cast<const Weight*>(pass.weight) + out * inputs;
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
        pass.output[(row + r) * pass.output_stride + out + i % Outputs * gap] = totals[i];
  }
}

// Outputs [out, end) of each stream. With no gap, just those.
template <class Weight, int Rows = kMostRows>
OMNI_NOINLINE void linear_group(const Pass& pass, const float* packed, Index row, Index rows,
                                Index out, Index end, Index gap) {
  if constexpr (Rows > 1)
    if (rows < Rows) return linear_group<Weight, Rows - 1>(pass, packed, row, rows, out, end, gap);
  constexpr int kOutputs = Rows <= 2 || OMNI_REGISTERS > 16 ? 4 : 2;
  for (; out < end; ++out)
    if (!gap) linear_tile<Weight, Rows, 1>(pass, packed, row, out, 0);
    else
      for (Index stream = 0; stream < kStreams; stream += kOutputs)
        linear_tile<Weight, Rows, kOutputs>(pass, packed, row, out + stream * gap, gap);
}

// Adds the products of the inputs that fill no step, and the bias, to outputs [first, end).
template <class Weight>
OMNI_NOINLINE void complete_group(const Pass& pass, const float* packed, Index row, Index rows,
                                  Index first, Index end) {
  const Index left_over = pass.inputs % kStep, whole = pass.inputs - left_over;
  const Weight* weight = static_cast<const Weight*>(pass.weight) + whole;
  for (Index r = 0; r < rows; ++r) {
    float* output = pass.output + (row + r) * pass.output_stride;
    const float* input = packed + whole * rows + r * left_over;
    for (Index k = 0; k < left_over; ++k)
      for (Index out = first; out < end; ++out)
        output[out] += input[k] * widen(weight[out * pass.inputs + k]);
    if (pass.bias)
      for (Index out = first; out < end; ++out) output[out] += pass.bias[out];
  }
}

// The rows of a pass, packed in groups of at most kMostRows.
struct PackedRows {
  float* data;
  Index rows, width;

  Index groups() const { return ceil_div(rows, kMostRows); }
  Index start(Index group) const { return rows * group / groups(); }
  Index count(Index group) const { return start(group + 1) - start(group); }
  float* of(Index group) const { return data + start(group) * width; }
};

// The last task has the outputs that are left when they are divided among the streams.
Index linear_tasks(Index outputs) {
  return ceil_div(outputs / kStreams, kOutputsPerTask) + (outputs % kStreams > 0);
}

template <class Weight>
void linear_task(const Pass& pass, const PackedRows& packed, Index outputs, Index task) {
  Index gap = outputs / kStreams, out = task * kOutputsPerTask;
  Index end = std::min(out + kOutputsPerTask, gap);
  if (out >= gap) out = gap * kStreams, end = outputs, gap = 0;
  for (Index g = 0; g < packed.groups(); ++g) {
    linear_group<Weight>(pass, packed.of(g), packed.start(g), packed.count(g), out, end, gap);
    if (pass.bias || pass.inputs % kStep)
      for (Index stream = 0; stream < (gap ? kStreams : 1); ++stream)
        complete_group<Weight>(pass, packed.of(g), packed.start(g), packed.count(g),
                               out + stream * gap, end + stream * gap);
  }
}

template <class Weight>
void linear_as(const Linear& call, int threads) {
  const bool is_swiglu = call.activation == Nonlinearity::swiglu;
  const Index width = round_up(call.inputs, kLine), second_width = is_swiglu ? call.outputs : 0;
  const Index fitting = kFloatsPerPass / std::max(call.inputs, second_width / 8);
  const Index passes = ceil_div(call.rows, std::max<Index>(fitting, 4 * kMostRows));
  const Index per_pass = ceil_div(call.rows, passes);
  float* room = scratch(Use::tiles, per_pass * (width + second_width));
  float* second = room + per_pass * width;  // SwiGLU's second product has no place in the output.
  Index tasks = 0;
  for (const Projection& projection : call.projections)
    tasks += linear_tasks(projection.weight.outputs);

  for (Index first = 0; first < call.rows; first += per_pass) {
    const PackedRows packed{room, std::min(per_pass, call.rows - first), width};
    float* output = call.output + first * call.outputs;
    parallel_for(packed.groups(), packed.groups() > 2 ? threads : 1, [&](Index g) {
      pack_rows<Weight>(call, first + packed.start(g), packed.count(g), packed.of(g));
    });
    parallel_for(tasks, threads, [&](Index task) {
      const Projection* own = call.projections.data();
      float* target = output;
      for (; task >= linear_tasks(own->weight.outputs); ++own) {
        task -= linear_tasks(own->weight.outputs);
        target = is_swiglu ? second : target + own->weight.outputs;
      }
      const Pass pass{own->weight.data, own->bias, target, call.outputs, call.inputs};
      linear_task<Weight>(pass, packed, own->weight.outputs, task);
    });
    if (call.activation != Nonlinearity::none || call.gate.samples.data || call.residual.data)
      each_row(packed.rows, call.outputs, threads, [&](Index row) {
        finish_outputs(call, first + row, 0, call.outputs, output + row * call.outputs,
                       second + row * second_width);
      });
  }
}

void linear(const Linear& call, int threads) {
  switch (call.projections[0].weight.type) {
    case WeightType::bfloat16: return linear_as<std::uint16_t>(call, threads);
    case WeightType::float16: return linear_as<Float16>(call, threads);
    default: return linear_as<float>(call, threads);
  }
}
