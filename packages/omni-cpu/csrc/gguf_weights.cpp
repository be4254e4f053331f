#include "gguf_weights.h"

#include <algorithm>
#include <cmath>

#include "threads.h"

namespace omni::gguf {
namespace {

template <class Type>
Index blocks_in_row(Index inputs) {
  constexpr Index kWeights = Type::kGroups * kGroup;
  if (inputs <= 0 || inputs % kWeights) throw std::invalid_argument("a row must be whole blocks");
  return inputs / kWeights;
}

template <class Type>
void interleave_block(const Type block, int column, Interleaved<Type>& to) {
  constexpr int kLow = Interleaved<Type>::kLowBits, kHigh = Interleaved<Type>::kHighBits;
  to.scale[column] = block.scale;
  if constexpr (Type::kHasMinimum) to.minimum[column] = block.minimum;
  if constexpr (Type::kHasFactors)
    for (int part = 0; part < Interleaved<Type>::kFactors; ++part) {
      to.scale_factors[part][column] = block.factors.scale(part);
      if constexpr (Type::kHasMinimum) to.minimum_factors[part][column] = block.factors.minimum(part);
    }
  for (int group = 0; group < Type::kGroups; ++group) {
    Quad low[kQuads] = {}, high[kQuads] = {};
    for (int quad = 0; quad < kQuads; ++quad) {
      const Quad codes = block.codes(group, quad);
      low[quad % kLow] |= (codes & low_bits(kLow)) << quad / kLow * kLow;
      if constexpr (kHigh > 0)
        high[quad % kHigh] |= (codes >> kLow & low_bits(kHigh)) << quad / kHigh * kHigh;
    }
    for (int i = 0; i < kLow; ++i) to.groups[group].low[i][column] = low[i];
    for (int i = 0; i < kHigh; ++i) to.groups[group].high[i][column] = high[i];
  }
}

float widen(Half half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  float size = fraction ? NAN : INFINITY;
  if (exponent == 0) size = fraction * 0x1p-24f;
  else if (exponent < 31) size = (1024 + fraction) * 0x1p-25f * (1 << exponent);
  return half >> 15 ? -size : size;
}

// Every product here fits a float32 exactly, so the values are those of any other implementation.
template <class Type>
void dequantize_block(const Interleaved<Type>& block, int column, float* to) {
  constexpr int kLow = Interleaved<Type>::kLowBits, kHigh = Interleaved<Type>::kHighBits;
  const float block_scale = widen(block.scale[column]);
  float block_minimum = 0;
  if constexpr (Type::kHasMinimum) block_minimum = widen(block.minimum[column]);
  for (int group = 0; group < Type::kGroups; ++group)
    for (int quad = 0; quad < kQuads; ++quad) {
      float scale = block_scale, minimum = block_minimum;
      if constexpr (Type::kHasFactors) {
        scale *= block.scale_factors[(group * kQuads + quad) * Type::kParts / kQuads][column];
        if constexpr (Type::kHasMinimum) minimum *= block.minimum_factors[group][column];
      }
      const auto& own = block.groups[group];
      Quad codes = own.low[quad % kLow][column] >> quad / kLow * kLow & low_bits(kLow);
      if constexpr (kHigh > 0)
        codes |= (own.high[quad % kHigh][column] >> quad / kHigh * kHigh & low_bits(kHigh)) << kLow;
      for (int i = 0; i < 4; ++i)
        *to++ = scale * (static_cast<int>(codes >> 8 * i & 255) - Type::kZero) + minimum;
    }
}

}  // namespace

Index row_bytes(WeightType type, Index inputs) {
  return visit(type, [&](auto block) -> Index {
    return blocks_in_row<decltype(block)>(inputs) * sizeof block;
  });
}

Index panel_bytes(WeightType type, Index inputs) {
  return visit(type, [&](auto block) -> Index {
    return blocks_in_row<decltype(block)>(inputs) * sizeof(Interleaved<decltype(block)>);
  });
}

void interleave_panel(const Matrix& stored, Index panel, void* to) {
  visit(stored.type, [&](auto zeros) {
    using Type = decltype(zeros);
    const Index blocks = blocks_in_row<Type>(stored.inputs);
    const Index columns = std::min<Index>(kPanel, stored.outputs - panel * kPanel);
    const Type* from = static_cast<const Type*>(stored.data) + panel * kPanel * blocks;
    for (Index block = 0; block < blocks; ++block)
      for (int column = 0; column < kPanel; ++column)
        interleave_block(column < columns ? from[column * blocks + block] : zeros, column,
                         static_cast<Interleaved<Type>*>(to)[block]);
  });
}

void interleave(const Matrix& stored, void* to, int threads) {
  const Index bytes = panel_bytes(stored.type, stored.inputs);
  parallel_for((stored.outputs + kPanel - 1) / kPanel, threads, [&](Index panel) {
    interleave_panel(stored, panel, static_cast<char*>(to) + panel * bytes);
  });
}

Reads panels_read(const Linear& call) {
  Reads panels;
  for (const Projection& projection : call.projections) {
    const Matrix& weight = projection.weight;
    if (!weight.interleaved) return {};
    const Index bytes = panel_bytes(weight.type, weight.inputs);
    for (Index panel = 0; panel * kPanel < weight.outputs; ++panel)
      panels.push_back({static_cast<const char*>(weight.data) + panel * bytes, bytes});
  }
  if (call.activation != Nonlinearity::swiglu) return panels;
  Reads alternating;
  for (std::size_t i = 0, half = panels.size() / 2; i < half; ++i)
    alternating.insert(alternating.end(), {panels[i], panels[half + i]});
  return alternating;
}

void dequantize(const Matrix& interleaved, const std::int64_t* rows, Index count, float* to,
                int threads) {
  visit(interleaved.type, [&](auto type) {
    using Type = decltype(type);
    const Index blocks = blocks_in_row<Type>(interleaved.inputs);
    const auto* panels = static_cast<const Interleaved<Type>*>(interleaved.data);
    parallel_for(count, count > kPanel ? threads : 1, [&](Index i) {
      for (Index block = 0; block < blocks; ++block)
        dequantize_block(panels[rows[i] / kPanel * blocks + block], rows[i] % kPanel,
                         to + (i * blocks + block) * Type::kGroups * kGroup);
    });
  });
}

}  // namespace omni::gguf
