// One layer's paged keys and values: their layout, and how a step's tokens get there.
#pragma once

#include "rowwise.h"
#include "tile.h"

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
  int64_t page_of(int64_t token) const { return page_table(token)[positions[token] / kPage]; }

  template <class A>
  const A* head_of(int64_t token, int64_t head) const {
    return static_cast<const A*>(qkv) + (token * (heads + 2 * kv_heads) + head) * dim;
  }
};

// One KV head's pages. Both layouts put the summed axis inside a word and the tile's columns along a vector.
// A page of integers ends with a float for each token, which is its scale.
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

// Calls `body(Dim)`. A `Dim` other than 0 promises that head size, all of it rotary, so that a head stays in registers.
template <class Body>
INLINE void with_head_size(const Attention& op, Body body) {
  if (op.dim == 64 && op.rotary_dim == 64) body(Constant<64>{});
  else if (op.dim == 128 && op.rotary_dim == 128) body(Constant<128>{});
  else body(Constant<0>{});
}

// Writes one head of `token`, normalised, rotated to its position and padded with zeros, to `to`.
template <class A, int Dim = 0, class T>
INLINE void rotate(const Attention& op, int64_t token, int64_t head, T* to) {
  const int64_t dim = Dim ? Dim : op.dim, rotary_dim = Dim ? Dim : op.rotary_dim;
  const A* x = op.head_of<A>(token, head);
  const float* norm = head < op.heads ? op.query_norm : op.key_norm;
  const float scale = norm ? inverse_rms(x, dim, op.epsilon) : 1.0f;
  const auto normalised = [&](int64_t d, int64_t left) {
    return norm ? load(x + d, left) * scale * load(norm + d, left) : load(x + d, left);
  };
  const float* rotation = op.rotation + token * rotary_dim;
  const int64_t half = rotary_dim / 2;
  for (int64_t d = 0; d < half; d += kLanes) {
    const int64_t left = half - d;
    const Floats first = normalised(d, left), second = normalised(half + d, left);
    const Floats cosine = load(rotation + d, left), sine = load(rotation + half + d, left);
    store(to + d, first * cosine - second * sine, left);
    store(to + half + d, second * cosine + first * sine, left);
  }
  for (int64_t d = rotary_dim; d < dim; d += kLanes) store(to + d, normalised(d, dim - d), dim - d);
  if (!Dim) std::fill(to + dim, to + op.padded_dim, T{});
}

// A token's slot is strewn over many cache lines, which a step that decodes finds in memory.
template <class T>
INLINE void fetch_slot(const Attention& op, int64_t token, int64_t head) {
  const int64_t page = op.page_of(token), slot = op.positions[token] % kPage;
  if (slot && op.owners[token] == op.owners[token - 1]) return;
  const HeadCache<T> cache(op, head);
  fetch_bytes(cache.key(page, 0, 0), cache.page_size() * sizeof(T));
  fetch_bytes(cache.value(page, slot / kPerWord<T> * kPerWord<T>, 0), op.padded_dim * 4);
  if constexpr (kScaled<T>) fetch_bytes(cache.value_scales(page), 1);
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
    for (int64_t slot = whole; slot < count; ++slot)
      for (int64_t d = 0; d < op.padded_dim; ++d) *cache.value(target, slot, d) = *cache.value(source, slot, d);
    if constexpr (kScaled<T>) {
      std::copy_n(cache.key_scales(source), count, cache.key_scales(target));
      std::copy_n(cache.value_scales(source), count, cache.value_scales(target));
    }
  }
}
