// Floats as 16-bit integers with a scale. x86 multiplies twice as many of these as floats, even with no bf16.
//
// A dot product is at most the product of two lengths. So vectors that are scaled to a length under the root
// of 2^31 cannot overflow a 32-bit sum. 768 values then have about a tenth of the rounding error of bf16.
#pragma once

#include <cmath>

#include "simd.h"

constexpr float kLongest = 46300.0f;  // leaves room for rounding up

// Writes `count` values and zeros up to a whole vector, none above `highest`. Returns their scale.
template <class T, class Short>
INLINE float round_to_shorts(const T* from, int64_t count, Short* to, float highest, float longest = kLongest) {
  Floats squares{}, peak{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats values = load(from + at, count - at);
    squares += values * values;
    peak = maximum(peak, magnitude(values));
  }
  // The length comes first, so that a NaN gets through to the scale.
  const float scale = std::max({std::sqrt(total(squares)) / longest, largest(peak) / highest, 1e-20f});
  const float inverse = 1.0f / scale;
  for (int64_t at = 0; at < count; at += kLanes) store(to + at, load(from + at, count - at) * inverse);
  return scale;
}
