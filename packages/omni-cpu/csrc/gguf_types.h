// GGUF's block types: how a file stores each, and how the kernels want it laid out.
//
// In every type, a weight is scale * (code - zero) + minimum, and a group of 32 neighbouring weights
// (or each half of it) shares its scale and minimum. Codes are handled four at a time, as the bytes
// of a 32-bit quad, since that is what the processors' dot-product instructions take.
#pragma once

#include <cstring>
#include <stdexcept>

#include "kernels.h"

namespace omni::gguf {

using Half = std::uint16_t;  // the bits of a float16
using Quad = std::uint32_t;

constexpr int kGroup = 32;  // inputs
constexpr int kQuads = kGroup / 4;
constexpr int kPanel = 32;  // outputs that are interleaved

// The mask of the low bits of each byte.
constexpr Quad low_bits(int bits) { return 0x01010101u * ((1u << bits) - 1); }

inline Quad read_quad(const std::uint8_t* bytes) {
  Quad quad;
  std::memcpy(&quad, bytes, sizeof quad);
  return quad;
}

// Returns one field of bits from each of four bytes.
inline Quad read_fields(const std::uint8_t* bytes, int shift, int bits) {
  return read_quad(bytes) >> shift & low_bits(bits);
}

// The first 16 codes of a group are in the bytes' low nibbles, and the others in the high ones.
inline Quad read_nibbles(const std::uint8_t* bytes, int quad) {
  return read_fields(bytes + quad % 4 * 4, quad / 4 * 4, 4);
}

// Bit i of these four bytes is the fifth bit of code i. The product moves each to its own byte.
inline Quad read_fifth_bits(const std::uint8_t* bytes, int quad) {
  return ((read_quad(bytes) >> 4 * quad & 15) * 0x00204081u & low_bits(1)) << 4;
}

// Each type below is one block, byte for byte as a file has it. This describes it.
template <int Bits, int Zero, bool HasMinimum, int Groups = 1, int Parts = 1>
struct Block {
  static constexpr int kBits = Bits, kZero = Zero;
  static constexpr bool kHasMinimum = HasMinimum;
  static constexpr int kGroups = Groups;
  static constexpr int kParts = Parts;  // of a group, each with its own scale
  // The K types multiply the block's scale and minimum by small integers, for each part.
  static constexpr bool kHasFactors = Groups > 1;
};

struct Q8_0 : Block<8, 128, false> {
  Half scale;
  std::uint8_t signed_codes[32];

  Quad codes(int, int quad) const { return read_quad(signed_codes + 4 * quad) ^ 0x80808080u; }
};

struct Q4_0 : Block<4, 8, false> {
  Half scale;
  std::uint8_t nibbles[16];

  Quad codes(int, int quad) const { return read_nibbles(nibbles, quad); }
};

struct Q4_1 : Block<4, 0, true> {
  Half scale, minimum;
  std::uint8_t nibbles[16];

  Quad codes(int, int quad) const { return read_nibbles(nibbles, quad); }
};

struct Q5_0 : Block<5, 16, false> {
  Half scale;
  std::uint8_t fifth_bits[4], nibbles[16];

  Quad codes(int, int quad) const {
    return read_nibbles(nibbles, quad) | read_fifth_bits(fifth_bits, quad);
  }
};

struct Q5_1 : Block<5, 0, true> {
  Half scale, minimum;
  std::uint8_t fifth_bits[4], nibbles[16];

  Quad codes(int, int quad) const {
    return read_nibbles(nibbles, quad) | read_fifth_bits(fifth_bits, quad);
  }
};

// Six bits each. The last four groups have their low bits in `shared`, and their top two beside the
// first four groups'.
struct SixBitFactors {
  std::uint8_t scales[4], minimums[4], shared[4];

  int scale(int group) const { return read(scales, group, 0); }
  int minimum(int group) const { return -read(minimums, group, 4); }

 private:
  int read(const std::uint8_t* own, int group, int shift) const {
    if (group < 4) return own[group] & 63;
    return (shared[group - 4] >> shift & 15) | own[group - 4] >> 6 << 4;
  }
};

struct Q4_K : Block<4, 0, true, 8> {
  Half scale, minimum;
  SixBitFactors factors;
  std::uint8_t nibbles[4][32];

  Quad codes(int group, int quad) const {
    return read_fields(nibbles[group / 2] + 4 * quad, group % 2 * 4, 4);
  }
};

struct Q5_K : Block<5, 0, true, 8> {
  Half scale, minimum;
  SixBitFactors factors;
  std::uint8_t fifth_bits[32], nibbles[4][32];

  Quad codes(int group, int quad) const {
    return read_fields(nibbles[group / 2] + 4 * quad, group % 2 * 4, 4) |
           read_fields(fifth_bits + 4 * quad, group, 1) << 4;
  }
};

struct Q6_K : Block<6, 32, false, 8, 2> {
  std::uint8_t nibbles[2][2][32], top_bits[2][32];
  struct {
    std::int8_t scales[16];
    int scale(int part) const { return scales[part]; }
  } factors;
  Half scale;

  Quad codes(int group, int quad) const {
    return read_fields(nibbles[group / 4][group % 2] + 4 * quad, group / 2 % 2 * 4, 4) |
           read_fields(top_bits[group / 4] + 4 * quad, group % 4 * 2, 2) << 4;
  }
};

// One block of each of a panel's 32 outputs. The outputs lie along the vector lanes, so a product
// needs no sum across lanes, and a panel is one stream of whole cache lines. What a type lacks is an
// array of no elements.
template <class Type>
struct Interleaved {
  // A code is cut in two if its width does not divide a byte. A byte holds several codes' pieces.
  static constexpr int kLowBits = Type::kBits == 8 ? 8 : 4, kHighBits = Type::kBits - kLowBits;
  static constexpr int kFactors = Type::kHasFactors ? Type::kGroups * Type::kParts : 0;

  Half scale[kPanel];
  Half minimum[Type::kHasMinimum ? kPanel : 0];
  std::int8_t scale_factors[kFactors][kPanel];
  std::int8_t minimum_factors[Type::kHasMinimum ? kFactors : 0][kPanel];
  struct Group {
    Quad low[kLowBits][kPanel];    // Quad q is field q / kLowBits of low[q % kLowBits].
    Quad high[kHighBits][kPanel];  // And likewise here.
  } groups[Type::kGroups];
};

// Calls `visitor` with a block of the type, which serves to name it.
template <class Visitor>
auto visit(WeightType type, const Visitor& visitor) {
  switch (type) {
    case WeightType::q8_0: return visitor(Q8_0{});
    case WeightType::q4_0: return visitor(Q4_0{});
    case WeightType::q4_1: return visitor(Q4_1{});
    case WeightType::q5_0: return visitor(Q5_0{});
    case WeightType::q5_1: return visitor(Q5_1{});
    case WeightType::q4_k: return visitor(Q4_K{});
    case WeightType::q5_k: return visitor(Q5_K{});
    case WeightType::q6_k: return visitor(Q6_K{});
    default: throw std::invalid_argument("the weight's type is not one of GGUF's");
  }
}

}  // namespace omni::gguf
