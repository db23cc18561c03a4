// Attention on a cache of float32, bf16 or int16.
//
// With int16, each query, key and value has a scale, and so have a row's softmax weights for one chunk.
#pragma once

#include "query_block.h"
#include "rounding.h"

template <class T, class A = std::conditional_t<kScaled<T>, float, T>>
class WideBlock : public QueryBlock<T, A> {
  static constexpr int P = kPerWord<T>;
  using Base = QueryBlock<T, A>;
  using Base::op_, Base::cache_, Base::dim_, Base::queries_, Base::sums_, Base::masses_, Base::lengths_, Base::peaks_,
      Base::query_scales_, Base::weight_scales_;

 public:
  using Base::Base;

  static void write_token(const Attention& op, int64_t token, int64_t head) {
    static thread_local Scratch scratch;
    const HeadCache<T> cache(op, head);
    const int64_t page = op.page_of(token), slot = op.positions[token] % kPage;
    const int64_t dim = op.dim, padded_dim = op.padded_dim;

    T* staged = scratch.take<T>(padded_dim);
    const float key_scale = rotate_for_cache(op, token, op.heads + head, staged);
    T* key = cache.key(page, slot, 0);
    for (int64_t d = 0; d < padded_dim; d += P) std::memcpy(key + d * kPage, staged + d, 4);

    const A* values = op.head_of<A>(token, op.heads + op.kv_heads + head);
    const T* given = staged;
    if constexpr (kScaled<T>) {
      cache.key_scales(page)[slot] = key_scale;
      // These are summed over tokens and not along themselves, so any length will do.
      cache.value_scales(page)[slot] = round_to_shorts(values, dim, staged, INT16_MAX, INFINITY);
    } else {
      given = values;
    }
    T* value = cache.value(page, slot, 0);
    for (int64_t d = 0; d < dim; ++d) value[d * P] = given[d];
    for (int64_t d = dim; d < padded_dim; ++d) value[d * P] = T{};

    // The other half of a last token's word is multiplied by zero, which a stale NaN would survive.
    const bool last = token + 1 == op.tokens || op.owners[token + 1] != op.owners[token];
    if (P == 2 && slot % 2 == 0 && last)
      for (int64_t d = 0; d < padded_dim; ++d) value[d * P + 1] = T{};
  }

  void run() {
    this->each_query([&](int64_t row, int64_t token, int64_t head) {
      query_scales_[row] = rotate_for_cache(op_, token, head, queries_ + row * dim_);
    });
    this->each_chunk([&](int64_t begin, int64_t end, const int32_t* pages, int64_t start) { attend(begin, end, pages, start); });
    this->write_output();
  }

 private:
  // `rotate` in the cache's type. Returns the scale.
  static INLINE float rotate_for_cache(const Attention& op, int64_t token, int64_t head, T* to) {
    if constexpr (kScaled<T>) {
      static thread_local Scratch scratch;
      float* rotated = scratch.take<float>(op.padded_dim);
      rotate<A>(op, token, head, rotated);
      return round_to_shorts(rotated, op.padded_dim, to, INT16_MAX);
    } else {
      rotate<A>(op, token, head, to);
      return 1.0f;
    }
  }

  // All scores come before all values, so that only the chunk's keys or its values need to fit in L1.
  void attend(int64_t begin, int64_t end, const int32_t* pages, int64_t start) {
    static thread_local Scratch scratch;
    T* weights = scratch.take<T>((end - begin) * kChunk);
    const auto fetch = this->fetcher(begin, end, pages, start);
    this->each_tile(begin, end, start, [&](auto rows, auto dim, int64_t row, int64_t span) {
      fetch(cache_.value(0, 0, 0), 0, row);
      alignas(64) float scores[kTileRows * kChunk];
      score<rows, dim>(row, pages, span, scores);
      for (int r = 0; r < rows; ++r) {
        const int64_t visible = lengths_[row + r] - start;
        T* to = weights + (row + r - begin) * kChunk;
        if (this->sees_all(visible)) weigh<true>(row + r, scores + r * kChunk, visible, to);
        else weigh<false>(row + r, scores + r * kChunk, visible, to);
      }
      if constexpr (kScaled<T>) round_weights<rows, dim>(row, pages, span, scores, weights + (row - begin) * kChunk);
    });
    this->each_tile(begin, end, start, [&](auto rows, auto dim, int64_t row, int64_t span) {
      fetch(cache_.key(0, 0, 0), kChunk, row);
      add_values<rows, dim>(row, pages, span, weights + (row - begin) * kChunk);
    });
  }

  template <int Rows, int Dim>
  __attribute__((noinline)) void score(int64_t row, const int32_t* pages, int64_t span, float* scores) const {
    const int64_t dim = Dim ? Dim : dim_;
    span = Dim ? kChunk : span;
    for (int64_t column = 0; column < span; column += kTileColumns) {
      with_constant<kTileVectors>(ceil_div(span - column, kLanes), [&](auto vectors) ALWAYS {
        const T* keys[vectors];
        for (int v = 0; v < vectors; ++v)
          keys[v] = cache_.key(pages[(column + v * kLanes) / kPage], (column + v * kLanes) % kPage, 0);
        Tile<T, Rows, vectors> tile;
        tile.clear();
        tile.accumulate(queries_ + row * dim, dim / P, [&](int v) { return keys[v]; }, kPage, dim / P);
        if constexpr (kScaled<T>) {
          UNROLL for (int v = 0; v < vectors; ++v) {
            const int64_t at = column + v * kLanes;
            const Floats scales = load(cache_.key_scales(pages[at / kPage]) + at % kPage);
            UNROLL for (int r = 0; r < Rows; ++r) store(scores + r * kChunk + at, tile.as_floats(r, v) * scales);
          }
        } else {
          tile.store_to(scores + column, kChunk);
        }
      });
    }
  }

  // Turns one row's scores into softmax weights. For int16 they replace the scores, and `round_weights` takes them
  // from there.
  template <bool Whole>
  INLINE void weigh(int64_t row, float* scores, int64_t visible, T* weights) {
    const auto hide = [&](int v, Floats values, float filler) { return this->template hide<Whole>(visible, v, values, filler); };
    const float factor = kScaled<T> ? op_.scale * query_scales_[row] : op_.scale;
    float scale = factor * kLog2E;
    if (op_.softcap) {
      for (float* at = scores; at < scores + kChunk; at += kLanes)
        store(at, 2.0f * sigmoid(load(at) * (2.0f * factor / op_.softcap)) - 1.0f);  // tanh
      scale = op_.softcap * kLog2E;
    }
    Floats seen[kChunkVectors], highest = splat(-INFINITY);
    UNROLL for (int v = 0; v < kChunkVectors; ++v) {
      seen[v] = hide(v, load(scores + v * kLanes), -INFINITY);
      highest = v ? maximum(highest, seen[v]) : seen[v];
    }
    if (__builtin_expect(any_above(highest * scale, peaks_[row] + kHeadroom), false))
      this->raise_peak(row, largest(highest) * scale);
    Floats mass = masses_[row];
    const Floats offset = splat(-peaks_[row]);
    UNROLL for (int v = 0; v < kChunkVectors; ++v) {
      const Floats weight = hide(v, power_of_two_for<T>(multiply_add(seen[v], splat(scale), offset)), 0.0f);
      mass += weight;
      if constexpr (kScaled<T>) store(scores + v * kLanes, weight);
      else store(weights + v * kLanes, weight);
    }
    masses_[row] = mass;
  }

  // The weights take on the values' scales. A row's then add up to 2^15, so that its sums stay near 2^30 at most.
  template <int Rows, int Dim>
  INLINE void round_weights(int64_t row, const int32_t* pages, int64_t span, float* weights, T* rounded) {
    span = Dim ? kChunk : span;
    Floats sums[Rows] = {};
    for (int64_t at = 0; at < span; at += kLanes) {
      const Floats scales = load(cache_.value_scales(pages[at / kPage]) + at % kPage);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats weight = load(weights + r * kChunk + at);
        const Floats scaled = weight != 0.0f ? weight * scales : weight;  // an unused slot may hold a NaN
        store(weights + r * kChunk + at, scaled);
        sums[r] += scaled;
      }
    }
    float inverses[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) {
      weight_scales_[row + r] = std::max(total(sums[r]) * (1.0f / INT16_MAX), 1e-37f);
      inverses[r] = 1.0f / weight_scales_[row + r];
    }
    for (int64_t at = 0; at < span; at += kLanes) {
      UNROLL for (int r = 0; r < Rows; ++r)
        store(rounded + r * kChunk + at, load(weights + r * kChunk + at) * inverses[r]);
    }
  }

  template <int Rows, int Dim>
  __attribute__((noinline)) void add_values(int64_t row, const int32_t* pages, int64_t span, const T* weights) {
    const int64_t dim = Dim ? Dim : dim_;
    span = Dim ? kChunk : span;
    for (int64_t d = 0; d < dim; d += kTileColumns) {
      with_constant<kTileVectors>((dim - d) / kLanes, [&](auto vectors) ALWAYS {
        Tile<T, Rows, vectors> tile;
        float* sums = sums_ + row * dim + d;
        if constexpr (kScaled<T>) tile.clear();
        else tile.load_from(sums, dim);
        for (int64_t at = 0; at < span; at += kPage) {
          const T* values = cache_.value(pages[at / kPage], 0, d);
          const int64_t steps = ceil_div(Dim ? kPage : std::min(kPage, span - at), P);
          tile.accumulate(weights + at, kChunk / P, [&](int v) { return values + v * kLanes * P; }, dim, steps);
        }
        if constexpr (kScaled<T>) tile.add_to(sums, dim, weight_scales_ + row);
        else tile.store_to(sums, dim);
      });
    }
  }
};
