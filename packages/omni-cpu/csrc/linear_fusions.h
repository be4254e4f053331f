// The work around a `Linear`'s product: the norm before it, and the activation, gate and residual
// after it. Each row is handled alone, so it is rounded alike in any batch.

// Returns a row of the input after its norm, which is in this thread's scratch if there is one.
inline const float* normalized_row(const Linear& call, Index row) {
  const float* from = call.input.row(row);
  if (!call.norm) return from;
  const Index width = call.inputs;
  float* to = scratch(Use::pixels, width);
  if (call.norm->centered) {
    Vec total{};
    for (Index i = 0; i < width; i += kLanes) total += load(from + i, width - i);
    const float mean = sum(total) / width;
    for (Index i = 0; i < width; ++i) to[i] = from[i] - mean;
    from = to;
  }
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec x = load(from + i, width - i);
    squares += x * x;
  }
  const float inverse = 1 / std::sqrt(sum(squares) / width + call.norm->epsilon);
  const float *scale = call.norm->scale.of(row), *shift = call.norm->shift.of(row);
  for (Index i = 0; i < width; i += kLanes) {
    Vec x = load(from + i, width - i) * inverse;
    if (scale) x *= load(scale + i, width - i);
    if (shift) x += load(shift + i, width - i);
    store(to + i, x, width - i);
  }
  return to;
}

// Finishes `count` neighbouring outputs of a row, given their products with the biases added.
// `second` holds those of the second projection, and is read only by SwiGLU.
OMNI_INLINE void finish_outputs(const Linear& call, Index row, Index column, Index count,
                                const float* products, const float* second) {
  const float* gate = call.gate.of(row);
  const float* residual = call.residual.data ? call.residual.row(row) : nullptr;
  float* output = call.output + row * call.outputs;
  for (Index i = 0, left = count; left > 0; i += kLanes, left -= kLanes) {
    Vec x = load(products + i, left);
    switch (call.activation) {
      case Nonlinearity::none: break;
      case Nonlinearity::gelu: x = gelu(x); break;
      case Nonlinearity::gelu_tanh: x = gelu_tanh(x); break;
      case Nonlinearity::silu: x = silu(x); break;
      case Nonlinearity::swiglu: x = silu(x) * load(second + i, left); break;
    }
    if (gate) x *= load(gate + column + i, left);
    if (residual) x += load(residual + column + i, left);
    store(output + column + i, x, left);
  }
}
