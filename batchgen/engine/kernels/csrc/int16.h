// out = x @ weight.T in 16-bit integers, for x86. Sums are exact, so a row's result is the same in any batch.
//
// Fewer of a core's units can multiply than add. Winograd's identity trades half the multiplications for additions:
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
// where the last two terms belong to one row or one column alone, and are summed beforehand.
// The sums come out the same with and without it.
#pragma once

#include "product.h"
#include "rounding.h"

// A row of x or of the weight is a run of blocks. Each is its scale, its own term, and then its values.
struct ShortRow {
  static constexpr int64_t kBlock = 768, kHeader = 2, kBlockWords = kHeader + kBlock / 2;

  static int64_t words(int64_t depth) {
    return ceil_div(depth, kLanes) * kLanes / 2 + ceil_div(depth, kBlock) * kHeader;
  }

  static int32_t own_term(const int16_t* values, int64_t count) {
    __m256i sums{};
    for (const int16_t* at = values; at < values + count; at += kLanes) {
      const __m256i words = ONLY_AVX2 ? _mm256_set_m128i(__m128i{}, read<__m128i>(at)) : read<__m256i>(at);
      sums = _mm256_add_epi32(sums, _mm256_madd_epi16(words, _mm256_srli_epi64(words, 32)));
    }
    return int32_t(sums[0] + sums[1] + sums[2] + sums[3]);  // every second 32-bit lane is zero
  }

  template <class T>
  static void write(const T* x, int64_t depth, int32_t* to) {
    for (int64_t start = 0; start < depth; start += kBlock, to += kBlockWords) {
      const int64_t count = std::min(kBlock, depth - start);
      int16_t* values = reinterpret_cast<int16_t*>(to + kHeader);
      const float scale = round_to_shorts(x + start, count, values, INT16_MAX / 2);  // two are added
      std::memcpy(to, &scale, sizeof scale);
      to[1] = -own_term(values, count);
    }
  }
};

struct RoundRows {
  const void* x;  // [rows][depth]
  int32_t* out;   // [rows][ShortRow::words(depth)]
  int64_t rows, depth;
};

template <class T>
void round_rows(const RoundRows& op, int threads) {
  const int64_t depth = op.depth;
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < op.rows; ++row)
    ShortRow::write(static_cast<const T*>(op.x) + row * depth, depth, op.out + row * ShortRow::words(depth));
}

constexpr int kShortTileRows = ONLY_AVX2 ? 4 : 5;
constexpr int kFetches = ONLY_AVX2 ? 1 : 4;  // of the next panel, for every four words

// sums[v] += x0 * w[0][v] + x1 * w[1][v]. The first `Traded` vectors use the identity, and get the own terms too.
// In assembly, since a tile takes every register and a compiler's own order would spill some.
template <int Traded>
INLINE void add_two_words(Ints (&sums)[kTileVectors], Words x0, Words x1, const Words (&w)[2][kTileVectors]) {
  Words first, second;
#if ONLY_AVX2
  static_assert(Traded == kTileVectors);
  asm("vpaddw %7, %2, %4\n\tvpaddw %6, %3, %5\n\tvpaddw %9, %2, %2\n\tvpaddw %8, %3, %3\n\t"
      "vpmaddwd %4, %5, %4\n\tvpmaddwd %2, %3, %2\n\tvpaddd %4, %0, %0\n\tvpaddd %2, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "+x"(x0), "+x"(x1), "=&x"(first), "=&x"(second)
      : "x"(w[0][0]), "x"(w[1][0]), "x"(w[0][1]), "x"(w[1][1]));
#else
  UNROLL for (int v = Traded; v < kTileVectors; ++v) sums[v] = dot<int16_t>(sums[v], x0, w[0][v]);
  UNROLL for (int v = 0; v < Traded; ++v)
    asm("vpaddw %6, %3, %1\n\tvpaddw %5, %4, %2\n\tvpdpwssd %1, %2, %0"
        : "+v"(sums[v]), "=&v"(first), "=&v"(second)
        : "v"(x0), "v"(x1), "v"(w[0][v]), "v"(w[1][v]));
  UNROLL for (int v = Traded; v < kTileVectors; ++v) sums[v] = dot<int16_t>(sums[v], x1, w[1][v]);
#endif
}

// `word` is where the block starts in a row. Between two blocks, the sums wait in `partial`.
template <class Out, int Traded, int Rows>
__attribute__((noinline)) void int16_tile(const Product& op, int64_t row, int64_t panel, int64_t word, int64_t words,
                                          const int32_t* x, const int32_t* block, float* partial, Prefetch ahead) {
  const auto weights = [&](int64_t k, int v) { return read<Words>(block + k * kTileColumns + v * kLanes); };
  const auto given = [&](int r, int64_t k) { return read<uint32_t>(x + r * words + k) + Words{}; };
  const int64_t end = std::min(ShortRow::kBlockWords, words - word);
  Tile<int16_t, Rows, kTileVectors> whole;
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v)
    whole.sums[r][v] = v < Traded ? (Ints)(given(r, 1) + weights(1, v)) : Ints{};
  for (int64_t start = ShortRow::kHeader; start < end; start += 4) {  // a row is padded to a whole vector of floats
    UNROLL for (int n = 0; n < kFetches; ++n) ahead();
    UNROLL for (int64_t k = start; k < start + 4; k += 2) {
      Words w[2][kTileVectors];
      UNROLL for (int n = 0; n < 2; ++n) UNROLL for (int v = 0; v < kTileVectors; ++v) w[n][v] = weights(k + n, v);
      UNROLL for (int r = 0; r < Rows; ++r) add_two_words<Traded>(whole.sums[r], given(r, k), given(r, k + 1), w);
    }
  }
  Tile<float, Rows, kTileVectors> tile;
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v)
    tile.sums[r][v] = whole.as_floats(r, v) * (Floats)given(r, 0) * (Floats)weights(0, v);
  if (word) {
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v)
      tile.sums[r][v] += load(partial + r * kTileColumns + v * kLanes);
  }
  word + end < words ? tile.store_to(partial, kTileColumns) : finish<Out>(op, row, panel, tile.sums);
}

template <class T, class Out, int Traded>
void linear_int16(const Product& op, int threads) {
  static thread_local Scratch rounded;
  const int64_t words = ShortRow::words(op.depth), panels = op.num_panels();
  int32_t* x = rounded.take<int32_t>(op.rows * words);
  const RowBlocks blocks(op.rows, threads, kShortTileRows);
  Tasks tasks(panels * blocks.count, threads);

#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < op.rows; ++row)
      ShortRow::write(op.input_row<T>(row), op.depth, x + row * words);
    tasks.run([&](int64_t task) {
      static thread_local Scratch sums;
      const int64_t panel = task % panels, begin = task / panels * blocks.size;
      const int64_t end = std::min(op.rows, begin + blocks.size);
      float* partial = sums.take<float>(blocks.size * kTileColumns);
      for (int64_t word = 0; word < words; word += ShortRow::kBlockWords) {
        const int64_t length = std::min(ShortRow::kBlockWords, words - word), steps = length / 4 * kFetches;
        const int32_t* block = static_cast<const int32_t*>(op.panels) + (panel * words + word) * kTileColumns;
        const int64_t size = length * kTileColumns;
        Prefetch ahead(block + size, size * sizeof *block, ceil_div(end - begin, kShortTileRows), steps);
        for (int64_t row = begin; row < end; row += kShortTileRows, ahead.skip(steps)) {
          with_constant<kShortTileRows>(end - row, [&](auto rows) {
            float* waiting = partial + (row - begin) * kTileColumns;
            int16_tile<Out, Traded, rows>(op, row, panel, word, words, x + row * words + word, block, waiting, ahead);
          });
        }
      }
    });
  }
}
