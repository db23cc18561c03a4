// Causal attention straight from the pages, with an online softmax over chunks of 64 positions.
//
// A task takes a block of neighbouring queries through the context together. Wherever they have the same
// pages, as rows under one prefix do, they fill register tiles together and read those pages once.
// Chunks are aligned to positions, so a query's arithmetic is the same in any company.
//
// With a cache of int16, each query, key and value has a scale, and so have a row's weights for one chunk.
#pragma once

#include <cmath>

#include "cache.h"
#include "tasks.h"
#include "tile.h"

constexpr int64_t kChunkPages = 4, kChunk = kChunkPages * kPage;
constexpr int64_t kBlockRows = 96;  // a row is one query head of one token
constexpr float kHeadroom = 12.0f;  // a softmax weight may be up to 2 to this power

template <class T>
class QueryBlock {
  static constexpr int P = kPerWord<T>;

 public:
  QueryBlock(const Attention& op, int64_t head, int64_t first, int64_t count)
      : op_(op), cache_(op, head), head_(head), first_(first), count_(count), group_(op.heads / op.kv_heads),
        dim_(op.padded_dim) {
    static thread_local Scratch queries, sums, masses, peaks, lengths, scales;
    const int64_t rows = count * group_;
    queries_ = queries.take<T>(rows * dim_);
    sums_ = sums.take<float>(rows * dim_);
    masses_ = masses.take<Floats>(rows);
    peaks_ = peaks.take<float>(rows);
    lengths_ = lengths.take<int32_t>(rows);
    query_scales_ = scales.take<float>(2 * rows);
    weight_scales_ = query_scales_ + rows;
    std::fill_n(sums_, rows * dim_, 0.0f);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t token = token_of(row / group_);
      query_scales_[row] = rotate_for_cache(op, token, head * group_ + row % group_, queries_ + row * dim_);
      masses_[row] = Floats{};
      peaks_[row] = -INFINITY;
      lengths_[row] = op.positions[token] + 1;
    }
  }

  void run() {
    const auto [shortest, longest] = std::minmax_element(lengths_, lengths_ + count_ * group_);
    const int64_t earliest = std::max<int64_t>(0, *shortest - op_.window) / kChunk * kChunk;
    for (int64_t start = earliest, stop = *longest; start < stop; start += kChunk) {
      for (int64_t begin = 0, end; begin < count_; begin = end) {
        end = begin + 1;
        if (!sees(begin, start)) continue;
        while (end < count_ && sees(end, start) && same_chunk(end - 1, end, start)) ++end;
        attend(begin * group_, end * group_, op_.page_table(token_of(begin)) + start / kPage, start);
      }
    }
    write_output();
  }

 private:
  int64_t token_of(int64_t query) const { return op_.queries[first_ + query]; }
  int64_t length_of(int64_t query) const { return lengths_[query * group_]; }

  bool sees(int64_t query, int64_t start) const {
    return start < length_of(query) && length_of(query) - op_.window < start + kChunk;
  }

  bool same_chunk(int64_t a, int64_t b, int64_t start) const {
    const int32_t* left = op_.page_table(token_of(a)) + start / kPage;
    const int32_t* right = op_.page_table(token_of(b)) + start / kPage;
    if (left == right) return true;
    return std::min(length_of(a), length_of(b)) >= start + kChunk && std::equal(left, left + kChunkPages, right);
  }

  // All scores come before all values, so that only the chunk's keys or its values need to fit in L1.
  void attend(int64_t begin, int64_t end, const int32_t* pages, int64_t start) {
    static thread_local Scratch scratch;
    T* weights = scratch.take<T>((end - begin) * kChunk);
    const auto each_tile = [&](auto body) {
      for (int64_t row = begin; row < end; row += kTileRows) {
        const int64_t rows = std::min<int64_t>(kTileRows, end - row);
        const int64_t span = std::min(kChunk, *std::max_element(lengths_ + row, lengths_ + row + rows) - start);
        const bool full = rows == kTileRows && span == kChunk;
        if (full && dim_ == 64) body(Constant<kTileRows>{}, Constant<64>{}, row, span);
        else if (full && dim_ == 128) body(Constant<kTileRows>{}, Constant<128>{}, row, span);
        else with_constant<kTileRows>(rows, [&](auto constant) { body(constant, Constant<0>{}, row, span); });
      }
    };
    // While the tiles go through one part of the cache, they share the fetching of the next.
    const int64_t reach = lengths_[begin] - start, tiles = ceil_div(end - begin, kTileRows);
    const int64_t page_size = cache_.page_size(), share = ceil_div(page_size * sizeof(T), tiles * 64) * 64;
    const auto fetch = [&](const T* first_page, int64_t from, int64_t row) {
      const int64_t low = (row - begin) / kTileRows * share, high = std::min<int64_t>(low + share, page_size * sizeof(T));
      for (int64_t at = from; at < std::min(reach, from + kChunk); at += kPage)
        for (int64_t byte = low; byte < high; byte += 64)
          __builtin_prefetch(reinterpret_cast<const char*>(first_page + pages[at / kPage] * page_size) + byte, 0, 2);
    };
    each_tile([&](auto rows, auto dim, int64_t row, int64_t span) {
      fetch(cache_.value(0, 0, 0), 0, row);
      alignas(64) float scores[kTileRows * kChunk];
      score<rows, dim>(row, pages, span, scores);
      for (int r = 0; r < rows; ++r) {
        const int64_t visible = lengths_[row + r] - start;
        T* to = weights + (row + r - begin) * kChunk;
        if (visible >= kChunk && visible <= op_.window) weigh<true>(row + r, scores + r * kChunk, visible, to);
        else weigh<false>(row + r, scores + r * kChunk, visible, to);
      }
      if constexpr (kScaled<T>) round_weights<rows, dim>(row, pages, span, scores, weights + (row - begin) * kChunk);
    });
    each_tile([&](auto rows, auto dim, int64_t row, int64_t span) {
      fetch(cache_.key(0, 0, 0), kChunk, row);
      add_values<rows, dim>(row, pages, span, weights + (row - begin) * kChunk);
    });
  }

  // A `Dim` other than 0 promises that head size and a whole chunk, which makes every loop's length a constant.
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

  // Turns one row's scores into softmax weights. They are relative to the row's peak, which is raised to the
  // highest score only once that is well above it, so that the sums seldom need rescaling.
  // For int16 they replace the scores, and `round_weights` takes them from there.
  template <bool Whole>
  INLINE void weigh(int64_t row, float* scores, int64_t visible, T* weights) {
    constexpr int Vectors = kChunk / kLanes;
    const int64_t expired = std::max<int64_t>(0, visible - op_.window);
    const auto hide = [&](int v, Floats values, float filler) {
      if constexpr (Whole) return values;
      const Ints position = lane_numbers() + v * kLanes;
      return (position >= int32_t(expired)) & (position < int32_t(visible)) ? values : splat(filler);
    };
    const float factor = kScaled<T> ? op_.scale * query_scales_[row] : op_.scale;
    float scale = factor * kLog2E;
    if (op_.softcap) {
      for (float* at = scores; at < scores + kChunk; at += kLanes)
        store(at, 2.0f * sigmoid(load(at) * (2.0f * factor / op_.softcap)) - 1.0f);  // tanh
      scale = op_.softcap * kLog2E;
    }
    Floats seen[Vectors], highest = splat(-INFINITY);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      seen[v] = hide(v, load(scores + v * kLanes), -INFINITY);
      highest = v ? maximum(highest, seen[v]) : seen[v];
    }
    if (__builtin_expect(any_above(highest * scale, peaks_[row] + kHeadroom), false)) {
      const float peak = largest(highest) * scale;
      const Floats shrink = power_of_two(splat(peaks_[row] - peak));
      float* sums = sums_ + row * dim_;
      for (int64_t d = 0; d < dim_; d += kLanes) store(sums + d, load(sums + d) * shrink);
      masses_[row] *= shrink;
      peaks_[row] = peak;
    }
    Floats mass = masses_[row];
    const Floats offset = splat(-peaks_[row]);
    UNROLL for (int v = 0; v < Vectors; ++v) {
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
        if constexpr (kScaled<T>) {
          UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < vectors; ++v) {
            float* sum = sums + r * dim + v * kLanes;
            store(sum, multiply_add(tile.as_floats(r, v), splat(weight_scales_[row + r]), load(sum)));
          }
        } else {
          tile.store_to(sums, dim);
        }
      });
    }
  }

  void write_output() const {
    for (int64_t row = 0; row < count_ * group_; ++row) {
      const int64_t query = first_ + row / group_, head = head_ * group_ + row % group_;
      auto* out = static_cast<Given<T>*>(op_.out) + (query * op_.heads + head) * op_.dim;
      const float sunk = op_.sinks ? std::exp2(op_.sinks[head] * kLog2E - peaks_[row]) : 0.0f;
      const float inverse = 1.0f / (total(masses_[row]) + sunk);
      for (int64_t d = 0; d < op_.dim; d += kLanes)
        store(out + d, load(sums_ + row * dim_ + d) * inverse, op_.dim - d);
    }
  }

  const Attention& op_;
  const HeadCache<T> cache_;
  const int64_t head_, first_, count_, group_, dim_;
  T* queries_;        // [rows][dim_], rotated
  float* sums_;       // [rows][dim_], the weighted values so far
  Floats* masses_;    // [rows], the weights so far, by lane
  float* peaks_;      // [rows]
  int32_t* lengths_;  // [rows], how many positions each may see
  float* query_scales_;   // [rows]
  float* weight_scales_;  // [rows], in the present chunk
};

template <class T>
void attention(const Attention& op, int threads) {
  // Blocks shrink when there would be too few to keep the threads evenly busy.
  const int64_t even = ceil_div(op.num_queries * op.kv_heads, 4 * threads);
  const int64_t block = std::max<int64_t>(1, std::min(kBlockRows * op.kv_heads / op.heads, even));
  const int64_t blocks = ceil_div(op.num_queries, block);
  Tasks tasks(op.kv_heads * blocks, threads);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (int64_t token = 0; token < op.tokens; ++token)
      for (int64_t head = 0; head < op.kv_heads; ++head) write_token<T>(op, token, head);
    if (op.num_copies) {
#pragma omp for schedule(static)
      for (int64_t head = 0; head < op.kv_heads; ++head) copy_pages<T>(op, head);
    }
    tasks.run([&](int64_t task) {
      const int64_t first = task / op.kv_heads * block;
      QueryBlock<T>(op, task % op.kv_heads, first, std::min(block, op.num_queries - first)).run();
    });
  }
}
