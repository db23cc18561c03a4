// The gated delta rule: a short causal convolution, a recurrent state for each value head, and a gated norm.
//
// Tokens go through the state one at a time, so a sequence's bits do not depend on how it is cut into spans.
#pragma once

#include <cmath>

#include "rowwise.h"
#include "tile.h"

struct Recurrence {
  const void* x;             // [tokens][queries, keys, values, output gates, write strengths, decays]
  void* out;                 // [tokens][value_heads * value_dim]
  float* states;             // [slots][value_heads][state_size()]
  const int32_t* spans;      // [num_spans][first token, end token, source slot, target slot]
  const float* convolution;  // [taps][channels()]
  const float* decay_rate;   // [value_heads]
  const float* decay_bias;   // [value_heads]
  const float* norm;         // [value_dim]
  int64_t num_spans, key_heads, value_heads, key_dim, value_dim, padded_value_dim, taps;
  float epsilon;

  int64_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int64_t row_width() const { return channels() + value_heads * (value_dim + 2); }
  int64_t head_channels() const { return 2 * key_dim + value_dim; }
  // The matrix [key_dim][padded_value_dim], then the convolution's past inputs [taps - 1][head_channels()].
  int64_t state_size() const { return key_dim * padded_value_dim + (taps - 1) * head_channels(); }
};

template <class T>
class DeltaHead {
 public:
  DeltaHead(const Recurrence& op, int64_t head) : op_(op), head_(head) {
    static thread_local Scratch scratch;
    query_ = scratch.take<float>(2 * (op.key_dim + op.padded_value_dim));
    key_ = query_ + op.key_dim;
    value_ = key_ + op.key_dim;
    result_ = value_ + op.padded_value_dim;
    std::fill_n(value_, op.padded_value_dim, 0.0f);
  }

  void run(const int32_t* span) {
    const int64_t source = span[2], target = span[3];
    if (source < 0) std::fill_n(state(target), op_.state_size(), 0.0f);
    else if (source != target) std::copy_n(state(source), op_.state_size(), state(target));
    for (int64_t token = span[0]; token < span[1]; ++token) step(token, state(target));
  }

 private:
  float* state(int64_t slot) const { return op_.states + (slot * op_.value_heads + head_) * op_.state_size(); }

  void step(int64_t token, float* matrix) {
    const int64_t key_dim = op_.key_dim, value_dim = op_.value_dim, keys = op_.key_heads * key_dim;
    const int64_t key_head = head_ / (op_.value_heads / op_.key_heads);
    const T* row = static_cast<const T*>(op_.x) + token * op_.row_width();
    float* past = matrix + key_dim * op_.padded_value_dim;
    convolve(row, key_head * key_dim, key_dim, past, query_);
    convolve(row, keys + key_head * key_dim, key_dim, past + key_dim, key_);
    convolve(row, 2 * keys + head_ * value_dim, value_dim, past + 2 * key_dim, value_);
    scale_to(query_, 1.0f / std::sqrt(float(key_dim)));
    scale_to(key_, 1.0f);

    const T* controls = row + op_.channels() + op_.value_heads * value_dim + head_;
    const float strength = 1.0f / (1.0f + std::exp(-load(controls, 1)[0]));
    const float pace = load(controls + op_.value_heads, 1)[0] + op_.decay_bias[head_];
    const float fading = op_.decay_rate[head_] * (pace > 20.0f ? pace : std::log1p(std::exp(pace)));
    const float kept = fading > 40.0f ? 0.0f : std::exp(-fading);  // the cut keeps clear of slow denormals
    for (int64_t column = 0; column < op_.padded_value_dim; column += 4 * kLanes)
      with_constant<4>((op_.padded_value_dim - column) / kLanes,
                       [&](auto vectors) { update<vectors>(matrix, column, kept, strength); });

    const T* gate = row + op_.channels() + head_ * value_dim;
    T* out = static_cast<T*>(op_.out) + (token * op_.value_heads + head_) * value_dim;
    const float scale = inverse_rms(result_, value_dim, op_.epsilon);
    for (int64_t d = 0; d < value_dim; d += kLanes) {
      const int64_t left = value_dim - d;
      const Floats normalised = load(result_ + d) * scale * load(op_.norm + d, left);
      store(out + d, normalised * activate(load(gate + d, left), kSilu), left);
    }
  }

  // Writes `count` channels from `first` on to `to`, and moves their past inputs along by one token.
  void convolve(const T* row, int64_t first, int64_t count, float* past, float* to) const {
    const int64_t stride = op_.head_channels(), channels = op_.channels();
    for (int64_t d = 0; d < count; d += kLanes) {
      const int64_t left = count - d;
      const float* weights = op_.convolution + first + d;
      Floats newer = load(row + first + d, left);
      Floats sum = newer * load(weights + (op_.taps - 1) * channels, left);
      for (int64_t tap = op_.taps - 2; tap >= 0; --tap) {
        const Floats older = load(past + tap * stride + d, left);
        store(past + tap * stride + d, newer, left);
        sum = multiply_add(older, load(weights + tap * channels, left), sum);
        newer = older;
      }
      store(to + d, activate(sum, kSilu), left);
    }
  }

  void scale_to(float* vector, float length) const {
    const int64_t dim = op_.key_dim;
    const float scale = length * inverse_rms(vector, dim, 1e-6f / dim) / std::sqrt(float(dim));
    for (int64_t d = 0; d < dim; d += kLanes) store(vector + d, load(vector + d, dim - d) * scale, dim - d);
  }

  // Fades some columns of the state, corrects what they recall for the key, and reads them with the query.
  template <int Vectors>
  INLINE void update(float* matrix, int64_t column, float kept, float strength) const {
    const int64_t stride = op_.padded_value_dim, rows = op_.key_dim;
    float* block = matrix + column;
    Floats change[Vectors] = {}, answer[Vectors] = {};
    for (int64_t i = 0; i < rows; ++i)
      UNROLL for (int v = 0; v < Vectors; ++v)
        change[v] = multiply_add(splat(key_[i]), load(block + i * stride + v * kLanes), change[v]);
    UNROLL for (int v = 0; v < Vectors; ++v)
      change[v] = (load(value_ + column + v * kLanes) - change[v] * kept) * strength;
    for (int64_t i = 0; i < rows; ++i) {
      const Floats key = splat(key_[i]), query = splat(query_[i]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        float* at = block + i * stride + v * kLanes;
        const Floats updated = multiply_add(key, change[v], load(at) * kept);
        store(at, updated);
        answer[v] = multiply_add(query, updated, answer[v]);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) store(result_ + column + v * kLanes, answer[v]);
  }

  const Recurrence& op_;
  const int64_t head_;
  float *query_, *key_, *value_, *result_;
};

// A head takes the spans in order, because one span's target may be a later one's source.
template <class T>
void recurrence(const Recurrence& op, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t head = 0; head < op.value_heads; ++head) {
    DeltaHead<T> worker(op, head);
    for (int64_t span = 0; span < op.num_spans; ++span) worker.run(op.spans + 4 * span);
  }
}
