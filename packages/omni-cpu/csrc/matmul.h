// C (+)= A B, where B and C are panels: matrices a few vectors wide. Both kernels spend their
// time here.

constexpr int kPanelVectors = OMNI_REGISTERS == 32 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes;  // floats in a row of B or C
constexpr int kTileRows = 6;

#ifdef OMNI_BFLOAT16_PAIRS
// Each float of A and B holds two bfloat16, for two steps along their common dimension.
constexpr int kPerFloat = 2;

OMNI_INLINE Vec multiply_add(Vec sums, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#else
constexpr int kPerFloat = 1;

OMNI_INLINE Vec multiply_add(Vec sums, Vec a, Vec b) { return sums + a * b; }
#endif

// Walks through memory that is needed soon, so that it arrives during the arithmetic.
struct Lookahead {
  const float* row = nullptr;
  Index rows = 0, row_stride = 0, row_length = 0;
  Index lines_per_step = 0, offset = 0;

  OMNI_INLINE void step() {
    for (Index i = 0; i < lines_per_step && rows > 0; ++i) {
      prefetch(row + offset);
      offset += kLine;
      if (offset >= row_length) offset = 0, row += row_stride, --rows;
    }
  }
};

template <int RowStride, int Rows, int Vectors>
OMNI_INLINE void add_outer_product(const float* a, const float* b, Vec (&sums)[Rows][Vectors]) {
  Vec row[Vectors];
  OMNI_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load(b + v * kLanes);
  OMNI_UNROLL for (int r = 0; r < Rows; ++r) {
    const Vec factor = splat(a[r * RowStride]);
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = multiply_add(sums[r][v], factor, row[v]);
  }
}

// A's element (row, k) is a[row * RowStride + k * KStride].
template <int RowStride, int KStride, int Rows, int Vectors>
OMNI_INLINE void multiply_tile(const float* a, const float* b, Index b_stride, Index depth,
                               float* c, bool accumulate) {
  Vec sums[Rows][Vectors];
  OMNI_UNROLL for (int r = 0; r < Rows; ++r)
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = accumulate ? load(c + r * kPanel + v * kLanes) : Vec{};
  Index k = 0;
  for (; k + 1 < depth; k += 2, a += 2 * KStride, b += 2 * b_stride) {
    if constexpr (KStride == 1) {  // Later tiles' rows, a little at each step.
      __builtin_prefetch(a + 4 * Rows * RowStride + k * (Rows - 1));
      __builtin_prefetch(c + Rows * kPanel + k * Rows * kPanel / RowStride);
    }
    add_outer_product<RowStride>(a, b, sums);
    add_outer_product<RowStride>(a + KStride, b + b_stride, sums);
  }
  if (k < depth) add_outer_product<RowStride>(a, b, sums);
  OMNI_UNROLL for (int r = 0; r < Rows; ++r)
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v) store(c + r * kPanel + v * kLanes, sums[r][v]);
}

struct Product {
  const float* a;
  const float* b;
  Index b_stride;
  float* c;
  Index rows, depth, vectors;
  bool accumulate;
};

template <int RowStride, int KStride, int Vectors = kPanelVectors, int Rows = kTileRows>
void multiply(Product p, Lookahead& lookahead) {
  if constexpr (Vectors > 1 && Rows == kTileRows)
    if (p.vectors < Vectors) return multiply<RowStride, KStride, Vectors - 1>(p, lookahead);
  // A last tile of one or two rows would wait on latency, so the last two tiles share the rows.
  for (; p.rows >= Rows && (Rows <= 4 || p.rows == Rows || p.rows > Rows + 2); p.rows -= Rows) {
    lookahead.step();
    multiply_tile<RowStride, KStride, Rows, Vectors>(p.a, p.b, p.b_stride, p.depth, p.c,
                                                     p.accumulate);
    p.a += Rows * RowStride;
    p.c += Rows * kPanel;
  }
  if constexpr (Rows > 1)
    if (p.rows > 0) multiply<RowStride, KStride, Vectors, Rows - 1>(p, lookahead);
}
