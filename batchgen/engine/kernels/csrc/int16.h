// out = x @ weight.T in 16-bit integers, for AVX2. Sums are exact, so a row's result is the same in any batch.
//
// Fewer of a core's units can multiply than add. Winograd's identity trades half the multiplications for additions:
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
// where the last two terms belong to one row or one column alone, and are summed beforehand.
#pragma once

#include "product.h"
#include "rounding.h"

// A row of x or of the weight is a run of blocks. Each is its scale, its own term, and then its values.
struct ShortRow {
  static constexpr int64_t kBlock = 768, kHeader = 2, kBlockWords = kHeader + kBlock / 2;

  static int64_t words(int64_t depth) {
    return ceil_div(depth, kLanes) * kLanes / 2 + ceil_div(depth, kBlock) * kHeader;
  }

  static void write(const float* x, int64_t depth, int32_t* to) {
    for (int64_t start = 0; start < depth; start += kBlock, to += kBlockWords) {
      const int64_t count = std::min(kBlock, depth - start);
      int16_t* values = reinterpret_cast<int16_t*>(to + kHeader);
      const float scale = round_to_shorts(x + start, count, values, INT16_MAX / 2);  // two are added
      __m128i own = _mm_setzero_si128();
      for (int64_t at = 0; at < count; at += kLanes) {
        const __m128i four_words = read<__m128i>(values + at);
        own = _mm_add_epi32(own, _mm_madd_epi16(four_words, _mm_srli_epi64(four_words, 32)));
      }
      std::memcpy(to, &scale, sizeof scale);
      to[1] = -(_mm_extract_epi32(own, 0) + _mm_extract_epi32(own, 2));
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
  for (int64_t row = 0; row < op.rows; ++row) {
    static thread_local Scratch scratch;
    float* wide = scratch.take<float>(depth + kLanes);
    for (int64_t at = 0; at < depth; at += kLanes)
      store(wide + at, load(static_cast<const T*>(op.x) + row * depth + at, depth - at));
    ShortRow::write(wide, depth, op.out + row * ShortRow::words(depth));
  }
}

constexpr int kShortTileRows = 4;

// `word` is where the block starts in a row. Between two blocks, the sums wait in `partial`.
template <int Rows>
__attribute__((noinline)) void int16_tile(const Product& op, int64_t row, int64_t panel, int64_t word, int64_t words,
                                          const int32_t* x, const int32_t* block, float* partial, Prefetch ahead) {
  typedef uint16_t Shorts __attribute__((vector_size(kLanes * 4)));
  const auto weights = [&](int64_t k, int v) { return read<Words>(block + k * kTileColumns + v * kLanes); };
  const auto given = [&](int r, int64_t k) { return read<uint32_t>(x + r * words + k) + Words{}; };
  const int64_t end = std::min(ShortRow::kBlockWords, words - word);
  Words sums[Rows][kTileVectors];
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v)
    sums[r][v] = given(r, 1) + weights(1, v);
  const auto add_two_words = [&](int64_t k) ALWAYS {
    const Shorts w[] = {(Shorts)weights(k, 0), (Shorts)weights(k + 1, 0), (Shorts)weights(k, 1),
                        (Shorts)weights(k + 1, 1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      Shorts x0 = (Shorts)given(r, k), x1 = (Shorts)given(r, k + 1), first, second;
      // In assembly, since this takes every register and a compiler's own order would spill some.
      asm("vpaddw %7, %2, %4\n\tvpaddw %6, %3, %5\n\tvpaddw %9, %2, %2\n\tvpaddw %8, %3, %3\n\t"
          "vpmaddwd %4, %5, %4\n\tvpmaddwd %2, %3, %2\n\tvpaddd %4, %0, %0\n\tvpaddd %2, %1, %1"
          : "+x"(sums[r][0]), "+x"(sums[r][1]), "+x"(x0), "+x"(x1), "=&x"(first), "=&x"(second)
          : "x"(w[0]), "x"(w[1]), "x"(w[2]), "x"(w[3]));
    }
  };
  for (int64_t k = ShortRow::kHeader; k < end; k += kLanes / 2) {  // a row is padded to a whole vector of floats
    ahead();
    add_two_words(k);
    add_two_words(k + 2);
  }
  Tile<float, Rows, kTileVectors> tile;
  word ? tile.load_from(partial, kTileColumns) : tile.clear();
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const Floats scaled = __builtin_convertvector((Ints)sums[r][v], Floats) * (Floats)given(r, 0);
    tile.sums[r][v] = multiply_add(scaled, (Floats)weights(0, v), tile.sums[r][v]);
  }
  word + end < words ? tile.store_to(partial, kTileColumns) : finish<float>(op, row, panel, tile.sums);
}

inline void linear_int16(const Product& op, int threads) {
  static thread_local Scratch rounded;
  const int64_t words = ShortRow::words(op.depth), panels = op.num_panels();
  int32_t* x = rounded.take<int32_t>(op.rows * words);
  const RowBlocks blocks(op.rows, threads, kShortTileRows);
  Tasks tasks(panels * blocks.count, threads);

#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < op.rows; ++row)
      ShortRow::write(static_cast<const float*>(op.x) + row * op.depth, op.depth, x + row * words);
    tasks.run([&](int64_t task) {
      static thread_local Scratch sums;
      const int64_t panel = task % panels, begin = task / panels * blocks.size;
      const int64_t end = std::min(op.rows, begin + blocks.size);
      float* partial = sums.take<float>(blocks.size * kTileColumns);
      for (int64_t word = 0; word < words; word += ShortRow::kBlockWords) {
        const int64_t length = std::min(ShortRow::kBlockWords, words - word), steps = length / (kLanes / 2);
        const int32_t* block = static_cast<const int32_t*>(op.panels) + (panel * words + word) * kTileColumns;
        const int64_t size = length * kTileColumns;
        Prefetch ahead(block + size, size * sizeof *block, ceil_div(end - begin, kShortTileRows), steps);
        for (int64_t row = begin; row < end; row += kShortTileRows, ahead.skip(steps)) {
          with_constant<kShortTileRows>(end - row, [&](auto rows) {
            float* waiting = partial + (row - begin) * kTileColumns;
            int16_tile<rows>(op, row, panel, word, words, x + row * words + word, block, waiting, ahead);
          });
        }
      }
    });
  }
}
