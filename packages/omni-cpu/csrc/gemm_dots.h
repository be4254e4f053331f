// The product of a few rows, as in decoding. Its speed is that of reading the weights, so they go
// from memory straight to dot products along their rows.

constexpr Index kFewRows = kLanes == 16 ? 12 : 6;
constexpr int kDotRows = OMNI_REGISTERS == 32 ? 4 : 2;
// A core reads four distant parts of memory about half again as fast as one.
constexpr int kStreams = 4;
constexpr Index kBytesAhead = 2048;

template <int Distance, class Sums>
OMNI_INLINE Sums fold(Sums a, Sums b) {
  Vec low, high;
  exchange<Distance>((Vec)a, (Vec)b, low, high);
  return (Sums)low + (Sums)high;
}

// The first four lanes of the result are the totals of the four vectors.
template <class Sums>
OMNI_INLINE IntVec sum_lanes(const Sums (&four)[4]) {
  Sums sums = fold<1>(fold<1>(four[0], four[2]), fold<1>(four[1], four[3]));
  if constexpr (kLanes > 4) sums = fold<4>(sums, sums);
  if constexpr (kLanes > 8) sums = fold<8>(sums, sums);
  return (IntVec)sums;
}

// sums[row][column] for one column of each stream. `inputs` is [row][words].
template <class Weights, int Rows = kDotRows>
OMNI_INLINE void multiply_streams(const WeightRows<Weights>& matrix, Index first_output,
                                  const Index (&columns)[kStreams], const Word* inputs, Index rows,
                                  Index words, Word* sums) {
  if constexpr (Rows > 1)
    if (rows < Rows)
      return multiply_streams<Weights, Rows - 1>(matrix, first_output, columns, inputs, rows,
                                                 words, sums);
  using Arithmetic = typename Weights::Arithmetic;
  typename Arithmetic::Sums totals[Rows][kStreams] = {};
  const auto add = [&](int stream, Index word, IntVec weights) __attribute__((always_inline)) {
    OMNI_UNROLL for (int r = 0; r < Rows; ++r) {
      const IntVec input = load_words(inputs + r * words + word);
      totals[r][stream] = Arithmetic::multiply_add(totals[r][stream], weights, input);
    }
  };
  const Index whole = matrix.whole_words();
  // The tail goes first, since its calls would push the totals out of the registers.
  if (matrix.bytes_of(whole) < matrix.row_bytes()) {
    IntVec tails[kStreams];
    for (int s = 0; s < kStreams; ++s)
      tails[s] = matrix.read_tail(first_output + columns[s], whole);
    OMNI_UNROLL for (int s = 0; s < kStreams; ++s) add(s, whole, tails[s]);
  }
  for (Index word = 0; word < whole; word += kLanes)
    OMNI_UNROLL for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(matrix.address(first_output + columns[s], word) + kBytesAhead);
      add(s, word, matrix.read(first_output + columns[s], word));
    }
  OMNI_UNROLL for (int r = 0; r < Rows; ++r) {
    const IntVec four = sum_lanes(totals[r]);
    OMNI_UNROLL for (int s = 0; s < kStreams; ++s) sums[r * kMostColumns + columns[s]] = four[s];
  }
}

template <class Weights>
OMNI_NOINLINE void multiply_columns(const WeightRows<Weights> matrix, const Columns piece,
                                    const Word* inputs, Index rows, Index words, Word* sums) {
  const Index length = ceil_div(piece.count, kStreams);
  for (Index i = 0; i < length; ++i) {
    Index columns[kStreams];  // A stream that runs out repeats the last column.
    OMNI_UNROLL for (int s = 0; s < kStreams; ++s)
      columns[s] = std::min(s * length + i, piece.count - 1);
    for (Index row = 0; row < rows; row += kDotRows)
      multiply_streams(matrix, piece.first, columns, inputs + row * words, rows - row, words,
                       sums + row * kMostColumns);
  }
}

template <class Weights>
void multiply_few_rows(const Gemm& call, int threads) {
  using Arithmetic = typename Weights::Arithmetic;
  const Index rows = call.input.rows, words = words_in_row<Arithmetic>(call.input.width);
  RowScale scales[kFewRows];
  Word* inputs = scratch_words(Use::tiles, rows * words);
  parallel_for(rows, rows * call.input.width > 16384 ? threads : 1, [&](Index row) {
    scales[row] = prepare_row<Arithmetic>(call.input, row, inputs + row * words);
  });
  const Index share = round_up(ceil_div(output_width(call), 2 * threads), kLineWords);
  const std::vector<Columns> pieces = cut_columns(call, std::min(share, kMostColumns), kLineWords);
  parallel_for(pieces.size(), threads, [&](Index task) {
    const Columns& piece = pieces[task];
    alignas(64) Word sums[2][kFewRows][kMostColumns];
    for (Index i = 0; i < layers_at_once(call); ++i)
      multiply_columns(WeightRows<Weights>(call, call.layers[piece.layer + i]), piece, inputs, rows,
                       words, sums[i][0]);
    const Epilogue epilogue(call, piece);
    for (Index row = 0; row < rows; ++row)
      epilogue.finish(row, scales[row], sums[0][row], sums[1][row]);
  });
}
