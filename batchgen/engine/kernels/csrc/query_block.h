// Causal attention straight from the pages, with an online softmax over chunks of 64 positions. This file has
// the order of the work, and attention.h and attention_int8.h have the arithmetic.
//
// A task takes a block of neighbouring queries through the context together. Wherever they have the same
// pages, as one prompt's tokens and rows under one prefix do, they fill register tiles together and read those
// pages once. Chunks are aligned to positions, so a query's arithmetic is the same in any company.
#pragma once

#include <cmath>

#include "cache.h"
#include "tasks.h"
#include "tile.h"

constexpr int64_t kChunkPages = 4, kChunk = kChunkPages * kPage;
constexpr int kChunkVectors = kChunk / kLanes;
constexpr int64_t kBlockRows = 96;  // a row is one query head of one token
constexpr float kHeadroom = 12.0f;  // a softmax weight may be up to 2 to this power

// The cache is of T, and the activations are of A.
template <class T, class A>
class QueryBlock {
 public:
  using Cached = T;

  QueryBlock(const Attention& op, int64_t head, int64_t first, int64_t count)
      : op_(op), cache_(op, head), head_(head), first_(first), count_(count), group_(op.heads / op.kv_heads),
        rows_(count * group_), dim_(op.padded_dim) {
    static thread_local Scratch queries, sums, masses, floats, lengths;
    queries_ = queries.take<T>(rows_ * dim_);
    sums_ = sums.take<float>(rows_ * dim_);
    masses_ = masses.take<Floats>(rows_);
    lengths_ = lengths.take<int32_t>(rows_);
    peaks_ = floats.take<float>(3 * (rows_ + kLanes));
    query_scales_ = peaks_ + rows_ + kLanes;
    weight_scales_ = query_scales_ + rows_ + kLanes;
    std::fill_n(sums_, rows_ * dim_, 0.0f);
    std::fill_n(masses_, rows_, Floats{});
    std::fill_n(peaks_, rows_, -INFINITY);
    for (int64_t query = 0; query < count; ++query)
      std::fill_n(lengths_ + query * group_, group_, op.positions[token_of(query)] + 1);
  }

 protected:
  // Calls `prepare(row, token, head)` for each row. The queries are strewn over memory, so it fetches ahead.
  template <class Prepare>
  INLINE void each_query(Prepare prepare) const {
    for (int64_t query = 0; query < count_; ++query) {
      if (query + 2 < count_) fetch_bytes(op_.head_of<A>(token_of(query + 2), head_ * group_), group_ * op_.dim * sizeof(A));
      for (int64_t n = 0; n < group_; ++n) prepare(query * group_ + n, token_of(query), head_ * group_ + n);
    }
  }

  // Calls `attend(begin, end, pages, start)` for each chunk and each run of rows that have its pages in common.
  template <class Attend>
  INLINE void each_chunk(Attend attend) const {
    const auto [shortest, longest] = reach_of(0, rows_, 0);
    for (int64_t start = std::max<int64_t>(0, shortest - op_.window) / kChunk * kChunk; start < longest; start += kChunk) {
      for (int64_t begin = 0, end; begin < count_; begin = end) {
        end = begin + 1;
        if (!sees(begin, start)) continue;
        while (end < count_ && sees(end, start) && same_chunk(end - 1, end, start)) ++end;
        attend(begin * group_, end * group_, op_.page_table(token_of(begin)) + start / kPage, start);
      }
    }
  }

  // Calls `body(Rows, Dim, row, span)`, where `span` is how much of the chunk the tile sees. A `Dim` other than 0
  // promises that head size and a whole chunk, which makes every loop's length a constant.
  template <class Body>
  INLINE void each_tile(int64_t begin, int64_t end, int64_t start, Body body) const {
    for (int64_t row = begin; row < end; row += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, end - row);
      const int64_t span = lengths_[row] - start >= kChunk ? kChunk : std::min(kChunk, reach_of(row, row + rows, start).second);
      const bool full = rows == kTileRows && span == kChunk;
      if (full && dim_ == 64) body(Constant<kTileRows>{}, Constant<64>{}, row, span);
      else if (full && dim_ == 128) body(Constant<kTileRows>{}, Constant<128>{}, row, span);
      else with_constant<kTileRows>(rows, [&](auto constant) { body(constant, Constant<0>{}, row, span); });
    }
  }

  // The least and the greatest number of positions from `start` on that some rows may see.
  INLINE std::pair<int64_t, int64_t> reach_of(int64_t begin, int64_t end, int64_t start) const {
    int32_t shortest = INT32_MAX, longest = 0;
    for (int64_t row = begin; row < end; ++row) {
      shortest = std::min(shortest, lengths_[row]);
      longest = std::max(longest, lengths_[row]);
    }
    return {shortest - start, longest - start};
  }

  // While a run's tiles go through one part of the cache, they share the fetching of the next. The result is
  // called with the first page of the keys or of the values, the chunk's distance from this one, and a tile's row.
  INLINE auto fetcher(int64_t begin, int64_t end, const int32_t* pages, int64_t start) const {
    const int64_t reach = lengths_[begin] - start, bytes = cache_.page_size() * sizeof(T);
    const int64_t share = ceil_div(bytes, ceil_div(end - begin, kTileRows) * 64) * 64;
    return [=](const T* first_page, int64_t from, int64_t row) {
      const int64_t low = (row - begin) / kTileRows * share;
      for (int64_t at = from; at < std::min(reach, from + kChunk); at += kPage)
        fetch_bytes(reinterpret_cast<const char*>(first_page) + pages[at / kPage] * bytes + low, std::min(share, bytes - low));
    };
  }

  bool sees_all(int64_t visible) const { return visible >= kChunk && visible <= op_.window; }

  // Vector `v` of a chunk, with `filler` at the positions that a row may not see.
  template <bool Whole>
  INLINE Floats hide(int64_t visible, int v, Floats values, float filler) const {
    if constexpr (Whole) return values;
    const Ints position = lane_numbers() + v * kLanes;
    const int32_t expired = std::max<int64_t>(0, visible - op_.window);
    return (position >= expired) & (position < int32_t(visible)) ? values : splat(filler);
  }

  // Weights are relative to the row's peak, which is raised to the highest score only once that is well above it,
  // so that the sums seldom need rescaling.
  INLINE void raise_peak(int64_t row, float peak) {
    if (peaks_[row] > -INFINITY) {
      const Floats shrink = power_of_two(splat(peaks_[row] - peak));
      float* sums = sums_ + row * dim_;
      for (int64_t d = 0; d < dim_; d += kLanes) store(sums + d, load(sums + d) * shrink);
      masses_[row] *= shrink;
    }
    peaks_[row] = peak;
  }

  void write_output() const {
    for (int64_t query = 0, row = 0; query < count_; ++query) {
      for (int64_t head = head_ * group_; head < (head_ + 1) * group_; ++head, ++row) {
        A* out = static_cast<A*>(op_.out) + ((first_ + query) * op_.heads + head) * op_.dim;
        const float sunk = op_.sinks ? std::exp2(op_.sinks[head] * kLog2E - peaks_[row]) : 0.0f;
        const float inverse = 1.0f / (total(masses_[row]) + sunk);
        for (int64_t d = 0; d < op_.dim; d += kLanes)
          store(out + d, load(sums_ + row * dim_ + d) * inverse, op_.dim - d);
      }
    }
  }

  const Attention& op_;
  const HeadCache<T> cache_;
  const int64_t head_, first_, count_, group_, rows_, dim_;
  T* queries_;            // [rows][dim_], rotated
  float* sums_;           // [rows][dim_], the weighted values so far
  Floats* masses_;        // [rows], the weights so far, by lane
  int32_t* lengths_;      // [rows], how many positions each may see
  float* peaks_;          // [rows], and room for one more vector, as the next two have
  float* query_scales_;   // [rows]
  float* weight_scales_;  // [rows], in the present chunk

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
};

template <class Block>
void attention(const Attention& op, int threads) {
  using T = typename Block::Cached;
  // Blocks shrink when there would be too few to keep the threads evenly busy.
  const int64_t even = ceil_div(op.num_queries * op.kv_heads, 4 * threads);
  const int64_t block = std::max<int64_t>(1, std::min(kBlockRows * op.kv_heads / op.heads, even));
  const int64_t blocks = ceil_div(op.num_queries, block);
  Tasks tasks(op.kv_heads * blocks, threads);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (int64_t token = 0; token < op.tokens; ++token) {
      for (int64_t head = 0; head < op.kv_heads; ++head) {
        if (token + 1 < op.tokens) fetch_slot<T>(op, token + 1, head);
        Block::write_token(op, token, head);
      }
    }
    if (op.num_copies) {
#pragma omp for schedule(static)
      for (int64_t head = 0; head < op.kv_heads; ++head) copy_pages<T>(op, head);
    }
    tasks.run([&](int64_t task) {
      const int64_t first = task / op.kv_heads * block;
      Block(op, task % op.kv_heads, first, std::min(block, op.num_queries - first)).run();
    });
  }
}
