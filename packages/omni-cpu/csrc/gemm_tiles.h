// The product of many rows.
//
// The input's rows lie along the vector lanes, and each weight is broadcast. So only the input is
// packed, which the prologue has to rewrite anyway, and the weights are read in the order in which
// they are stored. The sums come out transposed, and the epilogue turns them back.

constexpr int kTileVectors = 2;
constexpr int kPanelRows = kTileVectors * kLanes;  // of the input, packed as [word][kPanelRows]
constexpr int kTileOutputs = OMNI_REGISTERS == 32 ? 12 : 6;
constexpr int kUnrolledSteps = OMNI_REGISTERS == 32 ? 1 : kLineWords;
constexpr int kColumnUnit = 48;  // whole tiles, and whole cache lines

// A tile's weights for one slice of the words stay in the L1 cache. A block's sums, and that slice
// of its rows, stay in the L2 cache.
constexpr Index kSliceWords = 384;
constexpr Index kBlockRows = kLanes == 16 ? 256 : 128;
constexpr Index kBlockColumns = 192;
// The input is packed a pass at a time. A pass has as many blocks as fit in kPassWords, and at
// least one, which has fewer rows if it would be over kMostPassWords.
constexpr Index kPassWords = 2 << 20;
constexpr Index kMostPassWords = 4 << 20;

// The size that cuts `total` into the fewest and most even parts of up to `most`, in whole units.
constexpr Index even_part(Index total, Index most, Index unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

// Rows of weights that a tile fetches as it runs, for the tile after it.
struct Ahead {
  const std::uint8_t* address = nullptr;
  Index rows = 0, row_bytes = 0, bytes_per_line = 0;
};

// sums[output][row] (+)= weights[output][word] * panel[word][row]
template <class Arithmetic, int Vectors>
OMNI_NOINLINE void multiply_tile(const Word* weights, const Word* panel, Index words, Word* sums,
                                 bool accumulate, Ahead ahead) {
  using Sums = typename Arithmetic::Sums;
  Sums totals[kTileOutputs][Vectors];
  OMNI_UNROLL for (int o = 0; o < kTileOutputs; ++o)
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v) totals[o][v] = Sums{};
  for (Index line = 0; line < words / kLineWords; ++line) {
    for (Index row = 0; row < ahead.rows; ++row)
      __builtin_prefetch(ahead.address + row * ahead.row_bytes, 0, 2);
    ahead.address += ahead.bytes_per_line;
    if (line < kTileOutputs)  // The sums so far, which are needed at the end.
      for (Index i = 0; i < kPanelRows; i += kLineWords)
        __builtin_prefetch(sums + line * kPanelRows + i, 1);
    _Pragma("GCC unroll kUnrolledSteps") for (int step = 0; step < kLineWords; ++step) {
      IntVec inputs[Vectors];
      OMNI_UNROLL for (int v = 0; v < Vectors; ++v)
        inputs[v] = load_words(panel + step * kPanelRows + v * kLanes);
      OMNI_UNROLL for (int o = 0; o < kTileOutputs; ++o) {
        const IntVec weight = IntVec{} + weights[o * kSliceWords + step];
        OMNI_UNROLL for (int v = 0; v < Vectors; ++v)
          totals[o][v] = Arithmetic::multiply_add(totals[o][v], weight, inputs[v]);
      }
    }
    weights += kLineWords, panel += kLineWords * kPanelRows;
  }
  OMNI_UNROLL for (int o = 0; o < kTileOutputs; ++o)
    OMNI_UNROLL for (int v = 0; v < Vectors; ++v) {
      Word* to = sums + o * kPanelRows + v * kLanes;
      store_words(to, (IntVec)(accumulate ? (Sums)load_words(to) + totals[o][v] : totals[o][v]));
    }
}

// Some rows of the input, after the prologue.
struct PackedRows {
  Index first, count, words;
  Word* panels;  // [panel][word][kPanelRows]
  RowScale* scales;

  PackedRows part(Index offset, Index most) const {
    return {first + offset, std::min(most, count - offset), words, panels + offset * words,
            scales + offset};
  }
};

template <class Arithmetic>
void pack_input(const GemmInput& input, const PackedRows& packed, int threads) {
  const Index words = packed.words, pitch = words + kLineWords;  // so that rows share no cache set
  parallel_for(ceil_div(packed.count, kLanes), threads, [&](Index task) {
    Word* rows = scratch_words(Use::panel, kLanes * pitch);
    const Index first = task * kLanes;
    const Index count = std::min<Index>(kLanes, packed.count - first);
    for (Index i = 0; i < count; ++i)
      packed.scales[first + i] =
          prepare_row<Arithmetic>(input, packed.first + first + i, rows + i * pitch);
    std::fill(rows + count * pitch, rows + kLanes * pitch, 0);
    Word* to = packed.panels + first / kPanelRows * kPanelRows * words + first % kPanelRows;
    for (Index word = 0; word < words; word += kLanes)
      transpose_words(rows + word, pitch, to + word * kPanelRows, kPanelRows);
  });
}

// Writes a slice of a tile's weights as [kTileOutputs][kSliceWords]. Missing outputs are zero.
template <class Weights>
OMNI_NOINLINE void expand_weights(const WeightRows<Weights> matrix, Index first_output,
                                  Index outputs, Index first_word, Index words, Word* to) {
  const Index whole = std::clamp<Index>(matrix.whole_words() - first_word, 0, words);
  for (Index row = first_output; row < first_output + outputs; ++row, to += kSliceWords) {
    for (Index i = 0; i < whole; i += kLanes) store_words(to + i, matrix.read(row, first_word + i));
    for (Index i = whole; i < words; i += kLanes)
      store_words(to + i, matrix.read_tail(row, first_word + i));
  }
  std::fill_n(to, (kTileOutputs - outputs) * kSliceWords, 0);
}

// Lets an arithmetic change a tile's expanded weights, and then make up for that in the sums of
// every panel. Most need nothing.
template <class Arithmetic>
class TileCorrection {
 public:
  void prepare(Word* /*weights*/, Index /*words*/) {}
  void apply(const Word* /*inputs*/, Index /*input_stride*/, Word* /*sums*/, Index /*sum_stride*/,
             Index /*panels*/) const {}
};

// Writes one layer's sums as [panel][column][kPanelRows], with `panel_stride` words in a panel.
template <class Weights>
void multiply_block(const WeightRows<Weights>& matrix, const Columns& columns,
                    const PackedRows& rows, const Epilogue& epilogue, Word* sums,
                    Index panel_stride) {
  using Arithmetic = typename Weights::Arithmetic;
  alignas(64) Word weights[kTileOutputs * kSliceWords];
  TileCorrection<Arithmetic> correction;
  const Index input_stride = rows.words * kPanelRows;
  const Index panels = ceil_div(rows.count, kPanelRows);
  const Index tiles = ceil_div(columns.count, kTileOutputs);
  const Index slice = even_part(rows.words, kSliceWords, kLineWords);
  for (Index word = 0; word < rows.words; word += slice) {
    const Index words = std::min(slice, rows.words - word);
    const Word* inputs = rows.panels + word * kPanelRows;
    const bool is_last_slice = word + words == rows.words;
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index column = tile * kTileOutputs, output = columns.first + column;
      const Index outputs = std::min<Index>(kTileOutputs, columns.count - column);
      expand_weights(matrix, output, outputs, word, words, weights);
      correction.prepare(weights, words);

      // Next come the tile below, the next slice's first, or most likely the next block's first.
      const std::uint8_t* next = tile + 1 < tiles ? matrix.address(output + outputs, word)
                                 : !is_last_slice ? matrix.address(columns.first, word + words)
                                                  : matrix.address(output + outputs, 0);
      const Index share = ceil_div(kTileOutputs, panels);  // of its rows, for each panel to fetch
      for (Index panel = 0; panel < panels; ++panel) {
        const Ahead ahead{next + panel * share * matrix.row_bytes(),
                          std::min(share, kTileOutputs - panel * share), matrix.row_bytes(),
                          matrix.bytes_of(kLineWords)};
        const Index first_row = panel * kPanelRows;
        const Index row_count = std::min<Index>(kPanelRows, rows.count - first_row);
        for (Index row = tile; is_last_slice && row < row_count; row += tiles)
          epilogue.prefetch_row(rows.first + first_row + row);
        const auto multiply = row_count <= kLanes ? multiply_tile<Arithmetic, 1>
                                                  : multiply_tile<Arithmetic, kTileVectors>;
        multiply(weights, inputs + panel * input_stride, words,
                 sums + panel * panel_stride + column * kPanelRows, word > 0, ahead);
      }
      correction.apply(inputs, input_stride, sums + column * kPanelRows, panel_stride, panels);
    }
  }
}

// `sums` has the panels of multiply_block, in each of which a layer has `pitch` columns.
void finish_block(const Epilogue& epilogue, const PackedRows& rows, const Word* sums, Index layers,
                  Index pitch) {
  constexpr Index kRowWords = 2 * kBlockColumns + kLineWords;
  alignas(64) Word turned[kLanes][kRowWords];
  const Index width = layers * pitch;
  for (Index first = 0; first < rows.count; first += kLanes) {
    const Word* from = sums + first / kPanelRows * kPanelRows * width + first % kPanelRows;
    for (Index column = 0; column < width; column += kLanes)
      transpose_words(from + column * kPanelRows, kPanelRows, turned[0] + column, kRowWords);
    for (Index i = 0; i < std::min<Index>(kLanes, rows.count - first); ++i)
      epilogue.finish(rows.first + first + i, rows.scales[first + i], turned[i], turned[i] + pitch);
  }
}

template <class Weights>
void multiply_many_rows(const Gemm& call, int threads) {
  using Arithmetic = typename Weights::Arithmetic;
  const Index rows = call.input.rows, words = words_in_row<Arithmetic>(call.input.width);
  const Index most_rows = std::min(kBlockRows, kMostPassWords / words / kPanelRows * kPanelRows);
  const Index block_rows = even_part(rows, most_rows, kPanelRows);
  const Index pass_blocks =
      std::clamp<Index>(kPassWords / (block_rows * words), 1, ceil_div(rows, block_rows));
  const Index pass_rows = pass_blocks * block_rows, layers = layers_at_once(call);

  // Narrow blocks, if wide ones would not give each thread several.
  const Index share = ceil_div(output_width(call) * pass_blocks, threads > 1 ? 4 * threads : 1);
  const Index most_columns = std::min(kBlockColumns, round_up(share, kColumnUnit));
  const std::vector<Columns> pieces = cut_columns(call, most_columns, kColumnUnit);

  std::vector<RowScale> scales(pass_rows);
  Word* panels = scratch_words(Use::tiles, pass_rows * words);
  for (Index first = 0; first < rows; first += pass_rows) {
    const PackedRows pass{first, std::min(pass_rows, rows - first), words, panels, scales.data()};
    pack_input<Arithmetic>(call.input, pass, threads);
    const Index blocks = ceil_div(pass.count, block_rows), count = pieces.size();
    parallel_for(blocks * count, threads, [&](Index task) {
      const PackedRows block = pass.part(task / count * block_rows, block_rows);
      const Columns& columns = pieces[task % count];
      const Epilogue epilogue(call, columns);
      const Index pitch = round_up(columns.count, kColumnUnit);
      Word* sums = scratch_words(Use::panel, block_rows * layers * pitch);
      for (Index i = 0; i < layers; ++i)
        multiply_block(WeightRows<Weights>(call, call.layers[columns.layer + i]), columns, block,
                       epilogue, sums + i * pitch * kPanelRows, layers * pitch * kPanelRows);
      finish_block(epilogue, block, sums, layers, pitch);
    });
  }
}
