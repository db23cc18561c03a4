// out = x @ weight.T in floating point.
#pragma once

#include "product.h"

constexpr int64_t kDepthBlock = 768;  // in words: so much of a panel, and of the next, fits in L2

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

// `word` is where `block` starts in its panel. Between two blocks, the sums wait in `partial`.
template <class T, class Out, int Rows>
__attribute__((noinline)) void linear_tile(const Product& op, int64_t row, int64_t panel, int64_t word,
                                           const T* block, float* partial, Prefetch ahead) {
  constexpr int P = kPerWord<T>;
  const int64_t words = op.depth / P, steps = std::min(kDepthBlock, words - word);
  const T* x = static_cast<const T*>(op.x) + row * op.depth + word * P;
  Tile<T, Rows, kTileVectors> tile;
  word ? tile.load_from(partial, kTileColumns) : tile.clear();
  tile.accumulate(x, words, [&](int v) { return block + v * kLanes * P; }, kTileColumns, steps, ahead);
  word + steps < words ? tile.store_to(partial, kTileColumns) : finish<Out>(op, row, panel, tile.sums);
}

template <class T, class Weight, class Out>
void linear(const Product& op, int threads) {
  constexpr int P = kPerWord<T>;
  const int64_t panels = op.num_panels(), words = op.depth / P;
  const RowBlocks blocks(op.rows, threads);
  Tasks tasks(panels * blocks.count, threads);

#pragma omp parallel num_threads(threads)
  tasks.run([&](int64_t task) {
    static thread_local Scratch wide, sums;
    const int64_t panel = task % panels, begin = task / panels * blocks.size;
    const int64_t end = std::min(op.rows, begin + blocks.size);
    float* partial = sums.take<float>(blocks.size * kTileColumns);
    for (int64_t word = 0; word < words; word += kDepthBlock) {
      const int64_t steps = std::min(kDepthBlock, words - word), size = steps * P * kTileColumns;
      const Weight* packed = static_cast<const Weight*>(op.panels) + (panel * op.depth + word * P) * kTileColumns;
      const T* block;
      if constexpr (std::is_same_v<T, Weight>) {
        block = packed;
      } else {
        float* widened = wide.take<float>(size);
        widen(packed, widened, steps);
        block = widened;
      }
      Prefetch ahead(packed + size, size * sizeof(Weight), ceil_div(end - begin, kTileRows), steps);
      for (int64_t row = begin; row < end; row += kTileRows, ahead.skip(steps)) {
        with_constant<kTileRows>(end - row, [&](auto rows) {
          linear_tile<T, Out, rows>(op, row, panel, word, block, partial + (row - begin) * kTileColumns, ahead);
        });
      }
    }
  });
}
