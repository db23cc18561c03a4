// One layer's paged keys and values: their layout, and how a step's tokens get there.
#pragma once

#include "rounding.h"
#include "rowwise.h"

constexpr int64_t kPage = 16;  // tokens

struct Attention {
  const void* qkv;           // [tokens][(heads + 2 * kv_heads) * dim]
  void* out;                 // [num_queries][heads * dim]
  void* keys;                // [kv_heads][pages][padded_dim in words][kPage] words
  void* values;              // [kv_heads][pages][kPage in words][padded_dim] words
  const float* rotation;     // [tokens][rotary_dim]: the cosines, then the sines
  const int32_t* positions;  // [tokens]
  const int32_t* owners;     // [tokens]: the token's row of page_tables
  const int32_t* page_tables;
  const int32_t* copies;   // [num_copies][source page, target page, tokens]
  const int32_t* queries;  // [num_queries]: the tokens whose output is wanted, ascending
  const float* query_norm;  // [dim], or null
  const float* key_norm;    // [dim], or null
  const float* sinks;       // [heads], or null
  int64_t tokens, num_queries, num_copies, table_width, rotary_dim, pages, heads, kv_heads, dim, padded_dim, window;
  float scale, softcap, epsilon;  // a softcap of zero is none

  const int32_t* page_table(int64_t token) const { return page_tables + owners[token] * table_width; }
};

// The type of the activations beside a cache of T.
template <class T>
using Given = std::conditional_t<kScaled<T>, float, T>;

// One KV head's pages. Both layouts put the summed axis inside a word and the tile's columns along a vector.
// A page of int16 ends with a float for each token, which is its scale.
template <class T>
class HeadCache {
  static constexpr int P = kPerWord<T>;

 public:
  HeadCache(const Attention& op, int64_t head)
      : dim_(op.padded_dim),
        keys_(static_cast<T*>(op.keys) + head * op.pages * page_size()),
        values_(static_cast<T*>(op.values) + head * op.pages * page_size()) {}

  int64_t page_size() const { return kPage * (dim_ + kScaled<T> * P); }

  T* key(int64_t page, int64_t slot, int64_t d) const {
    return keys_ + page * page_size() + (d / P * kPage + slot) * P + d % P;
  }
  T* value(int64_t page, int64_t slot, int64_t d) const {
    return values_ + page * page_size() + (slot / P * dim_ + d) * P + slot % P;
  }
  float* key_scales(int64_t page) const { return reinterpret_cast<float*>(key(page, 0, 0) + kPage * dim_); }
  float* value_scales(int64_t page) const { return reinterpret_cast<float*>(value(page, 0, 0) + kPage * dim_); }

 private:
  int64_t dim_;
  T* keys_;
  T* values_;
};

// Writes one head of `token`, normalised, rotated to its position and padded with zeros, to `to`.
template <class T>
INLINE void rotate(const Attention& op, int64_t token, int64_t head, T* to) {
  const T* x = static_cast<const T*>(op.qkv) + (token * (op.heads + 2 * op.kv_heads) + head) * op.dim;
  const float* norm = head < op.heads ? op.query_norm : op.key_norm;
  const float scale = norm ? inverse_rms(x, op.dim, op.epsilon) : 1.0f;
  const auto normalised = [&](int64_t d, int64_t left) {
    return norm ? load(x + d, left) * scale * load(norm + d, left) : load(x + d, left);
  };
  const float* rotation = op.rotation + token * op.rotary_dim;
  const int64_t half = op.rotary_dim / 2;
  for (int64_t d = 0; d < half; d += kLanes) {
    const int64_t left = half - d;
    const Floats first = normalised(d, left), second = normalised(half + d, left);
    const Floats cosine = load(rotation + d, left), sine = load(rotation + half + d, left);
    store(to + d, first * cosine - second * sine, left);
    store(to + half + d, second * cosine + first * sine, left);
  }
  for (int64_t d = op.rotary_dim; d < op.dim; d += kLanes) store(to + d, normalised(d, op.dim - d), op.dim - d);
  std::fill(to + op.dim, to + op.padded_dim, T{});
}

// The same in the cache's type. Returns the scale.
template <class T>
INLINE float rotate_for_cache(const Attention& op, int64_t token, int64_t head, T* to) {
  if constexpr (kScaled<T>) {
    static thread_local Scratch scratch;
    float* rotated = scratch.take<float>(op.padded_dim);
    rotate(op, token, head, rotated);
    return round_to_shorts(rotated, op.padded_dim, to, INT16_MAX);
  } else {
    rotate(op, token, head, to);
    return 1.0f;
  }
}

template <class T>
void write_token(const Attention& op, int64_t token, int64_t head) {
  constexpr int P = kPerWord<T>;
  static thread_local Scratch scratch;
  const HeadCache<T> cache(op, head);
  const int64_t page = op.page_table(token)[op.positions[token] / kPage], slot = op.positions[token] % kPage;
  const int64_t dim = op.dim, padded_dim = op.padded_dim;

  T* staged = scratch.take<T>(padded_dim);
  const float key_scale = rotate_for_cache(op, token, op.heads + head, staged);
  T* key = cache.key(page, slot, 0);
  for (int64_t d = 0; d < padded_dim; d += P) std::memcpy(key + d * kPage, staged + d, 4);

  const int64_t value_head = op.heads + op.kv_heads + head;
  const auto* values = static_cast<const Given<T>*>(op.qkv) + (token * (op.heads + 2 * op.kv_heads) + value_head) * dim;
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

// In order, because one copy's target may be the next one's source.
template <class T>
void copy_pages(const Attention& op, int64_t head) {
  constexpr int P = kPerWord<T>;
  const HeadCache<T> cache(op, head);
  for (const int32_t* copy = op.copies; copy < op.copies + 3 * op.num_copies; copy += 3) {
    const int64_t source = copy[0], target = copy[1], count = copy[2], whole = count / P * P;
    for (int64_t d = 0; d < op.padded_dim; d += P)
      std::copy_n(cache.key(source, 0, d), count * P, cache.key(target, 0, d));
    std::copy_n(cache.value(source, 0, 0), whole * op.padded_dim, cache.value(target, 0, 0));
    if (whole < count)
      for (int64_t d = 0; d < op.padded_dim; ++d) *cache.value(target, whole, d) = *cache.value(source, whole, d);
    if constexpr (kScaled<T>) {
      std::copy_n(cache.key_scales(source), count, cache.key_scales(target));
      std::copy_n(cache.value_scales(source), count, cache.value_scales(target));
    }
  }
}
