// out = x @ weight.T, with the weight packed once into panels of kTileColumns output columns.
#pragma once

#include "tile.h"

struct Linear {
  const void* x;       // [rows][depth]
  const void* panels;  // [ceil(columns / kTileColumns)][depth in words][kTileColumns] words
  float* out;          // [rows][ceil(columns / kTileColumns) * kTileColumns]
  int64_t rows, depth, columns;
};

constexpr int64_t kDepthBlock = 768;  // in words: a block of a panel stays in L2 while all rows pass it
constexpr int64_t kRowBlock = 192;

// Float32 runs keep a bf16 checkpoint's weights as they are, which halves memory and loses nothing.
inline void widen(const bf16* from, float* to, int64_t depth) {
  for (int64_t k = 0; k < depth; k += 2, from += 2 * kTileColumns, to += 2 * kTileColumns) {
    UNROLL for (int column = 0; column < kTileColumns; column += kLanes) {
      const Words pairs = read<Words>(from + 2 * column);
      store(to + column, low_halves(pairs));
      store(to + kTileColumns + column, high_halves(pairs));
    }
  }
}

template <class T, int Rows>
__attribute__((noinline)) void linear_tile(const T* x, int64_t x_stride, const T* block, int64_t steps,
                                           float* out, int64_t out_stride, bool first) {
  Tile<T, Rows, kTileVectors> tile;
  first ? tile.clear() : tile.load_from(out, out_stride);
  tile.accumulate(x, x_stride, [&](int v) { return block + v * kLanes * kPerWord<T>; }, kTileColumns, steps);
  tile.store_to(out, out_stride);
}

template <class T, class Weight>
void linear(const Linear& op, int threads) {
  constexpr int P = kPerWord<T>;
  const int64_t panels = ceil_div(op.columns, kTileColumns), width = panels * kTileColumns;
  const int64_t words = op.depth / P, blocks = ceil_div(op.rows, kRowBlock);
  const int64_t block_rows = ceil_div(op.rows, blocks * kTileRows) * kTileRows;

#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t task = 0; task < panels * blocks; ++task) {
    static thread_local Scratch scratch;
    const int64_t panel = task % panels, begin = task / panels * block_rows;
    const int64_t end = std::min(op.rows, begin + block_rows);
    for (int64_t word = 0; word < words; word += kDepthBlock) {
      const int64_t steps = std::min(kDepthBlock, words - word);
      const Weight* packed = static_cast<const Weight*>(op.panels) + (panel * op.depth + word * P) * kTileColumns;
      const T* block;
      if constexpr (std::is_same_v<T, Weight>) {
        block = packed;
      } else {
        float* widened = scratch.take<float>(steps * kTileColumns);
        widen(packed, widened, steps);
        block = widened;
      }
      for (int64_t row = begin; row < end; row += kTileRows) {
        const T* x = static_cast<const T*>(op.x) + row * op.depth + word * P;
        float* out = op.out + row * width + panel * kTileColumns;
        with_constant<kTileRows>(end - row, [&](auto rows) {
          linear_tile<T, rows>(x, words, block, steps, out, width, word == 0);
        });
      }
    }
  }
}
