// Attention on a cache of 8-bit integers, for x86 with VNNI.
//
// Each query, key and value has a scale, and so have a row's softmax weights for one chunk. Queries and keys are
// first rotated by a Hadamard matrix, which keeps their product and spreads their few large channels.
// A value's scale is stored as its logarithm, which is added to the score. So the weight that is rounded to 8 bits
// is the one that multiplies the integers, and a token with a large weight and a small value costs the others nothing.
//
// The instruction takes one operand unsigned. For the scores that is the key, plus 128, and then it is the weight.
#pragma once

#include "int8.h"
#include "query_block.h"

// Of a Hadamard rotation's blocks: the greatest power of two that divides a head's.
constexpr int64_t spread_size(int64_t count) { return count & -count; }

INLINE void spread(float* x, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes) store(x + at, butterflies<1>(load(x + at)));
  for (int64_t distance = kLanes; distance < spread_size(count); distance *= 2) {
    for (int64_t at = 0; at < count; at += kLanes) {
      if (at & distance) continue;
      const Floats first = load(x + at), second = load(x + at + distance);
      store(x + at, first + second);
      store(x + at + distance, first - second);
    }
  }
}

// Calls `take(at, integers)` for each vector of `padded` values, of which `count` are given. Returns their scale.
template <class T, class Take>
INLINE float round_to_bytes(const T* from, int64_t count, int64_t padded, Take take) {
  const auto given = [&](int64_t at) { return at < count ? load(from + at, count - at) : Floats{}; };
  Floats peak = splat(1e-9f), spoiled{};  // the second is NaN if any value is not finite, and else zero
  for (int64_t at = 0; at < padded; at += kLanes) {
    peak = maximum(peak, magnitude(given(at)));
    spoiled = multiply_add(given(at), Floats{}, spoiled);
  }
  const float top = any_nan(spoiled) ? NAN : largest(peak), inverse = 127.0f / top;
  for (int64_t at = 0; at < padded; at += kLanes) take(at, nearest_integers(given(at) * inverse));
  return top * (1.0f / 127.0f);
}

// 255 * 2^x for x up to 0, to 0.2%, which is the rounding of the largest weight.
INLINE Floats byte_weight(Floats x) {
#if defined(__AVX512F__)
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats series = multiply_add(fraction, splat(255 * 0.3371894f), splat(255 * 0.6576363f));
  return _mm512_scalef_ps(multiply_add(series, fraction, splat(255 * 1.0017247f)), x);
#else
  return power_of_two_for<int16_t>(x) * 255.0f;
#endif
}

// Four vectors of integers from 0 to 255, as one of bytes in the same order.
INLINE Words packed_bytes(const Ints* x) {
  constexpr int Parts = kLanes / 4;  // packing keeps to 128-bit parts, and so leaves the words transposed
  const Ints order = lane_numbers() % Parts * 4 + lane_numbers() / Parts;
#if defined(__AVX512F__)
  const auto pair = [&](int v) { return _mm512_packs_epi32((__m512i)x[v], (__m512i)x[v + 1]); };
  return (Words)_mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(pair(0), pair(2)));
#else
  const auto pair = [&](int v) { return _mm256_packs_epi32((__m256i)x[v], (__m256i)x[v + 1]); };
  return (Words)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(pair(0), pair(2)), (__m256i)order);
#endif
}

template <class A>
class ByteBlock : public QueryBlock<int8_t, A> {
  using Base = QueryBlock<int8_t, A>;
  using Base::op_, Base::cache_, Base::dim_, Base::queries_, Base::sums_, Base::masses_, Base::lengths_, Base::peaks_,
      Base::query_scales_, Base::weight_scales_;

 public:
  using Base::Base;

  static void write_token(const Attention& op, int64_t token, int64_t head) {
    const HeadCache<int8_t> cache(op, head);
    const int64_t page = op.page_of(token), slot = op.positions[token] % kPage;
    int8_t *key = cache.key(page, slot, 0), *words = cache.value(page, slot / 4 * 4, 0);
    with_head_size(op, [&](auto dim) {
      const int64_t padded = dim ? dim : op.padded_dim;
      cache.key_scales(page)[slot] = round_head<dim>(op, token, op.heads + head, [&](int64_t d, Ints integers) {
        const Bytes bytes = low_bytes(integers + 128);
        UNROLL for (int n = 0; n < kLanes; n += 4)
          std::memcpy(key + (d + n) * kPage, reinterpret_cast<const char*>(&bytes) + n, 4);
      }) / spread_size(padded);  // by which the two rotations together multiply a score
      const A* value = op.head_of<A>(token, op.heads + op.kv_heads + head);
      const auto put = [&](int64_t d, Ints integers) { store_in_words(words + 4 * d, slot % 4, integers); };
      cache.value_scales(page)[slot] = std::log2(round_to_bytes(value, dim ? dim : op.dim, padded, put));
    });
  }

  void run() {
    static thread_local Scratch offsets, weights, masses;
    offsets_ = offsets.take<int32_t>(this->rows_);
    weights_ = weights.take<uint8_t>(this->rows_ * kChunk);
    chunk_masses_ = masses.take<Floats>(this->rows_);
    with_head_size(op_, [&](auto dim) {
      this->each_query([&](int64_t row, int64_t token, int64_t head) ALWAYS {
        Ints sum{};
        int8_t* query = queries_ + row * dim_;
        query_scales_[row] = op_.scale * kLog2E * round_head<dim>(op_, token, head, [&](int64_t d, Ints integers) {
          const Bytes bytes = low_bytes(integers);
          std::memcpy(query + d, &bytes, sizeof bytes);
          sum += integers;
        });
        offsets_[row] = -128 * int32_t(total(__builtin_convertvector(sum, Floats)));
      });
    });
    this->each_chunk([&](int64_t begin, int64_t end, const int32_t* pages, int64_t start) { attend(begin, end, pages, start); });
    this->write_output();
  }

 private:
  // A query or a key, as `round_to_bytes` gives it.
  template <int Dim, class Take>
  static INLINE float round_head(const Attention& op, int64_t token, int64_t head, Take take) {
    static thread_local Scratch scratch;
    alignas(64) float fixed[Dim + 1];
    const int64_t padded = Dim ? Dim : op.padded_dim;
    float* rotated = Dim ? fixed : scratch.take<float>(padded);
    rotate<A, Dim>(op, token, head, rotated);
    spread(rotated, padded);
    return round_to_bytes(rotated, padded, padded, take);
  }

  void attend(int64_t begin, int64_t end, const int32_t* pages, int64_t start) {
    const auto fetch = this->fetcher(begin, end, pages, start);
    fetch(cache_.value(0, 0, 0), 0, begin);
    const auto [shortest, longest] = this->reach_of(begin, end, start);
    const bool whole = this->sees_all(shortest) && this->sees_all(longest) && !op_.softcap;
    UNROLL for (int v = 0; v < kChunkVectors; ++v) {
      const int64_t at = v * kLanes, page = pages[at < longest ? at / kPage : 0];
      key_scales_[v] = load(cache_.key_scales(page) + at % kPage);
      value_logs_[v] = load(cache_.value_scales(page) + at % kPage);
      value_inverses_[v] = power_of_two(-value_logs_[v]);
    }
    this->each_tile(begin, end, start, [&](auto rows, auto dim, int64_t row, int64_t span) {
      if (row > begin) fetch(cache_.value(0, 0, 0), 0, row);
      Ints scores[kTileRows][kChunkVectors];
      score<rows, dim>(row, pages, span, scores);
      whole ? weigh<true>(row, rows, start, scores) : weigh<false>(row, rows, start, scores);
    });
    relate_to_peaks(begin, end);
    this->each_tile(begin, end, start, [&](auto rows, auto dim, int64_t row, int64_t span) {
      fetch(cache_.key(0, 0, 0), kChunk, row);
      add_values<rows, dim>(row, pages, span);
    });
  }

  template <int Rows, int Dim>
  __attribute__((noinline)) void score(int64_t row, const int32_t* pages, int64_t span, Ints (*scores)[kChunkVectors]) const {
    const int64_t dim = Dim ? Dim : dim_;
    span = Dim ? kChunk : span;
    for (int64_t column = 0; column < span; column += kTileColumns) {
      with_constant<kTileVectors>(ceil_div(span - column, kLanes), [&](auto vectors) ALWAYS {
        const int8_t* keys[vectors];
        for (int v = 0; v < vectors; ++v)
          keys[v] = cache_.key(pages[(column + v * kLanes) / kPage], (column + v * kLanes) % kPage, 0);
        Tile<uint8_t, Rows, vectors> tile;
        UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < vectors; ++v)
          tile.sums[r][v] = offsets_[row + r] + Ints{};
        tile.accumulate(reinterpret_cast<const uint8_t*>(queries_) + row * dim, dim / 4, [&](int v) { return keys[v]; }, kPage, dim / 4);
        UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < vectors; ++v)
          scores[r][column / kLanes + v] = tile.sums[r][v];
      });
    }
  }

  // Turns scores into weights of which a row's largest is 255, and leaves that one's exponent in `weight_scales_`.
  // The two loops are apart so that no row has to wait for its own maximum.
  template <bool Whole>
  __attribute__((noinline)) void weigh(int64_t first, int64_t rows, int64_t start, const Ints (*scores)[kChunkVectors]) {
    Floats exponents[kTileRows][kChunkVectors];
    float* tops = weight_scales_ + first;
    for (int64_t r = 0; r < rows; ++r) {
      const Floats scale = splat(query_scales_[first + r]);
      Floats highest;
      UNROLL for (int v = 0; v < kChunkVectors; ++v) {
        const Floats product = __builtin_convertvector(scores[r][v], Floats) * key_scales_[v];
        Floats exponent = multiply_add(product, scale, value_logs_[v]);
        if (const float cap = op_.softcap * kLog2E; !Whole && cap)
          exponent = cap * (2.0f * sigmoid(product * scale * (2.0f / cap)) - 1.0f) + value_logs_[v];  // tanh
        exponents[r][v] = exponent = this->template hide<Whole>(lengths_[first + r] - start, v, exponent, -INFINITY);
        highest = v ? maximum(highest, exponent) : exponent;
      }
      tops[r] = largest(highest);
    }
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t row = first + r, visible = lengths_[row] - start;
      Ints rounded[kChunkVectors];
      Floats mass{};
      UNROLL for (int v = 0; v < kChunkVectors; ++v) {
        const Floats weight = this->template hide<Whole>(visible, v, byte_weight(exponents[r][v] - tops[r]), 0.0f);
        mass = multiply_add(weight, this->template hide<Whole>(visible, v, value_inverses_[v], 0.0f), mass);
        rounded[v] = nearest_integers(weight);
      }
      chunk_masses_[row] = mass;
      UNROLL for (int v = 0; v < kChunkVectors; v += 4)
        store(reinterpret_cast<float*>(weights_ + row * kChunk + v * kLanes), (Floats)packed_bytes(rounded + v));
    }
  }

  // From the exponent of each row's largest weight to the scale of its weights.
  void relate_to_peaks(int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kLanes) {
      const auto distances = [&] {
        return lane_numbers() < int32_t(end - first) ? load(weight_scales_ + first) - load(peaks_ + first) : Floats{};
      };
      if (const Floats rises = distances(); any_above(rises, kHeadroom)) {
        for (int lane = 0; lane < kLanes; ++lane)
          if (rises[lane] > kHeadroom) this->raise_peak(first + lane, weight_scales_[first + lane]);
      }
      store(weight_scales_ + first, power_of_two(distances()) * (1.0f / 255));
    }
  }

  template <int Rows, int Dim>
  __attribute__((noinline)) void add_values(int64_t row, const int32_t* pages, int64_t span) {
    const int64_t dim = Dim ? Dim : dim_;
    span = Dim ? kChunk : span;
    const int8_t* weights = reinterpret_cast<const int8_t*>(weights_) + row * kChunk;
    for (int64_t d = 0; d < dim; d += kTileColumns) {
      with_constant<kTileVectors>((dim - d) / kLanes, [&](auto vectors) ALWAYS {
        Tile<int8_t, Rows, vectors> tile;
        tile.clear();
        for (int64_t at = 0; at < span; at += kPage) {
          const int8_t* values = cache_.value(pages[at / kPage], 0, d);
          tile.accumulate(weights + at, kChunk / 4, [&](int v) { return values + v * kLanes * 4; }, dim, kPage / 4);
        }
        tile.add_to(sums_ + row * dim + d, dim, weight_scales_ + row);
      });
    }
    UNROLL for (int r = 0; r < Rows; ++r)
      masses_[row + r] = multiply_add(chunk_masses_[row + r], splat(weight_scales_[row + r]), masses_[row + r]);
  }

  Floats key_scales_[kChunkVectors], value_logs_[kChunkVectors], value_inverses_[kChunkVectors];  // of the chunk
  int32_t* offsets_;      // [rows], which take the keys' 128 out of the scores
  uint8_t* weights_;      // [rows][kChunk]
  Floats* chunk_masses_;  // [rows], before their scale
};
