// Ways to turn a kIn x kIn patch into a kOut x kOut tile. Each gives its transforms along one axis.
//
// Winograd's F(m, 3) takes (m + 2)^2 multiplications for m^2 outputs in place of 9 m^2. The filter
// transform runs most often, so its constant factors are moved into the output transform.

template <int Size>
struct Direct {
  static constexpr bool kWinograd = false;
  static constexpr int kIn = Size, kOut = 1;

  static OMNI_INLINE void input(const Vec (&d)[kIn], Vec (&r)[kIn]) {
    OMNI_UNROLL for (int i = 0; i < kIn; ++i) r[i] = d[i];
  }
};

// Both Winograd schemes have the point -1 here. Doubled pixels cancel at it, so after an
// upsampling that row and that column need no multiplications.
constexpr int kCancelledPoint = 2;

// Points 0, 1, -1, 2, -2 and infinity.
struct Winograd4 {
  static constexpr bool kWinograd = true;
  static constexpr int kIn = 6, kOut = 4;
  static constexpr float kFilter[kIn][3] = {{1, 0, 0}, {1, 1, 1},  {1, -1, 1},
                                            {1, 2, 4}, {1, -2, 4}, {0, 0, 1}};

  static OMNI_INLINE void filter(Vec a, Vec b, Vec c, Vec (&r)[kIn]) {
    const Vec ones = a + c, twos = a + 4.0f * c;
    r[0] = a, r[1] = ones + b, r[2] = ones - b;
    r[3] = twos + 2.0f * b, r[4] = twos - 2.0f * b, r[5] = c;
  }

  static OMNI_INLINE void input(const Vec (&d)[kIn], Vec (&r)[kIn]) {
    const Vec even1 = d[4] - 4.0f * d[2], odd1 = d[3] - 4.0f * d[1];
    const Vec even2 = d[4] - d[2], odd2 = d[3] - d[1];
    r[0] = 4.0f * (d[0] - d[2]) + even2;
    r[1] = even1 + odd1, r[2] = even1 - odd1;
    r[3] = even2 + 2.0f * odd2, r[4] = even2 - 2.0f * odd2;
    r[5] = (d[5] - d[3]) - 4.0f * odd2;
  }

  static OMNI_INLINE void output(const Vec (&m)[kIn], Vec (&r)[kOut]) {
    const Vec even1 = (m[1] + m[2]) * (-1.0f / 6), odd1 = (m[1] - m[2]) * (-1.0f / 6);
    const Vec even2 = m[3] + m[4], odd2 = m[3] - m[4];
    r[0] = even1 + even2 * (1.0f / 24) + m[0] * 0.25f;
    r[1] = odd1 + odd2 * (1.0f / 12);
    r[2] = even1 + even2 * (1.0f / 6);
    r[3] = odd1 + odd2 * (1.0f / 3) + m[5];
  }
};

// Points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity.
struct Winograd6 {
  static constexpr bool kWinograd = true;
  static constexpr int kIn = 8, kOut = 6;
  static constexpr float kFilter[kIn][3] = {{1, 0, 0},  {1, 1, 1}, {1, -1, 1}, {1, 2, 4},
                                            {1, -2, 4}, {4, 2, 1}, {4, -2, 1}, {0, 0, 1}};

  static OMNI_INLINE void filter(Vec a, Vec b, Vec c, Vec (&r)[kIn]) {
    const Vec ones = a + c, twos = a + 4.0f * c, halves = 4.0f * a + c, twice = b + b;
    r[0] = a, r[1] = ones + b, r[2] = ones - b, r[3] = twos + twice;
    r[4] = twos - twice, r[5] = halves + twice, r[6] = halves - twice, r[7] = c;
  }

  static OMNI_INLINE void input(const Vec (&d)[kIn], Vec (&r)[kIn]) {
    const Vec even1 = d[2] + d[6] - 4.25f * d[4], odd1 = d[1] + d[5] - 4.25f * d[3];
    const Vec even2 = d[6] + 0.25f * d[2] - 1.25f * d[4];
    const Vec odd2 = 0.5f * d[1] - 2.5f * d[3] + 2.0f * d[5];
    const Vec even3 = d[6] + 4.0f * d[2] - 5.0f * d[4];
    const Vec odd3 = 2.0f * d[1] - 2.5f * d[3] + 0.5f * d[5];
    r[0] = d[0] - d[6] + 5.25f * (d[4] - d[2]);
    r[1] = even1 + odd1, r[2] = even1 - odd1;
    r[3] = even2 + odd2, r[4] = even2 - odd2;
    r[5] = even3 + odd3, r[6] = even3 - odd3;
    r[7] = d[7] - d[1] + 5.25f * (d[3] - d[5]);
  }

  static OMNI_INLINE void output(const Vec (&m)[kIn], Vec (&r)[kOut]) {
    const Vec even1 = (m[1] + m[2]) * (-2.0f / 9), odd1 = (m[1] - m[2]) * (-2.0f / 9);
    const Vec even2 = m[3] + m[4], odd2 = m[3] - m[4], even3 = m[5] + m[6], odd3 = m[5] - m[6];
    r[0] = even1 + even2 * (1.0f / 90) + even3 * (32.0f / 180) + m[0];
    r[1] = odd1 + odd2 * (2.0f / 90) + odd3 * (16.0f / 180);
    r[2] = even1 + even2 * (4.0f / 90) + even3 * (8.0f / 180);
    r[3] = odd1 + odd2 * (8.0f / 90) + odd3 * (4.0f / 180);
    r[4] = even1 + even2 * (16.0f / 90) + even3 * (2.0f / 180);
    r[5] = odd1 + odd2 * (32.0f / 90) + odd3 * (1.0f / 180) + m[7];
  }
};
