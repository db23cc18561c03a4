// The register tile behind all three matrix products: linear layers, attention scores and attention values.
//
// Each accumulator lane adds its terms in order, whatever the tile's shape. So a row's result does not
// depend on which rows share its tile.
#pragma once

#include "simd.h"

// Spreads the fetching of `bytes` evenly over the steps of some tiles, at most a cache line a step.
struct Prefetch {
  uintptr_t at, pace;

  Prefetch(const void* from, int64_t bytes, int64_t tiles, int64_t steps)
      : at(reinterpret_cast<uintptr_t>(from)), pace(std::min<int64_t>(64, ceil_div(bytes, tiles * steps))) {}

  INLINE void skip(int64_t steps) { at += pace * steps; }
  INLINE void operator()() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += pace;
  }
};

struct NoPrefetch {
  INLINE void operator()() {}
};

template <class T, int Rows, int Vectors>
struct Tile {
  Sums<T> sums[Rows][Vectors];

  INLINE void clear() {
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Sums<T>{};
  }

  INLINE void load_from(const float* from, int64_t stride) {
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = load(from + r * stride + v * kLanes);
  }

  INLINE void store_to(float* to, int64_t stride) const {
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v)
      store(to + r * stride + v * kLanes, sums[r][v]);
  }

  INLINE Floats as_floats(int r, int v) const { return __builtin_convertvector(sums[r][v], Floats); }

  INLINE void add_to(float* to, int64_t stride, const float* row_scales) const {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(row_scales[r]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        float* sum = to + r * stride + v * kLanes;
        store(sum, multiply_add(as_floats(r, v), scale, load(sum)));
      }
    }
  }

  // sums[r][v] += a[r][k] * column(v)[k] for k below `steps`. Steps and strides count words.
  template <class Column, class Ahead = NoPrefetch>
  INLINE void accumulate(const T* a, int64_t a_stride, Column column, int64_t b_stride, int64_t steps,
                         Ahead ahead = {}) {
    constexpr int P = kPerWord<T>;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < steps; ++k) {
      ahead();
      Words b[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) b[v] = read<Words>(column(v) + k * b_stride * P);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Words word = read<uint32_t>(a + (r * a_stride + k) * P) + Words{};
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot<T>(sums[r][v], word, b[v]);
      }
    }
  }
};

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls `body` with min(count, Max) as a compile-time constant.
template <int Max, class Body>
INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(Constant<Max>{});
}
