// The vector type of the instruction set being compiled for, and the few operations that differ by set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "toolchain.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define UNROLL _Pragma("GCC unroll 16")

// A register tile is kTileRows by kTileVectors accumulators: as many as fit beside the operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif
#if defined(__AVX2__)
#define HAS_INT16 1  // see rounding.h. On AVX-512, only a processor with VNNI may call those kernels
#else
#define HAS_INT16 0
#endif
#if defined(__AVX2__) && !defined(__AVX512F__)
#define ONLY_AVX2 1
#else
#define ONLY_AVX2 0
#endif
constexpr int kTileRows = 6;
constexpr int kTileColumns = kLanes * kTileVectors;

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

struct bf16 {
  uint16_t bits;
};

// Products work on 32-bit words. A word is one float, or the two bf16, two int16 or four bytes that are neighbours in the sum.
template <class T>
constexpr int kPerWord = 4 / sizeof(T);

template <class T>
constexpr bool kScaled = std::is_integral_v<T>;
template <class T>
using Sums = std::conditional_t<kScaled<T>, Ints, Floats>;

template <class V>
INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7FFFFFFFu); }
INLINE Floats low_halves(Words words) { return (Floats)(words << 16); }
INLINE Floats high_halves(Words words) { return (Floats)(words & 0xFFFF0000u); }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const bf16* from) {
#if defined(__AVX512F__)
  return low_halves((Words)_mm512_cvtepu16_epi32(read<__m256i>(from)));
#else
  return low_halves(__builtin_convertvector(read<Halves>(from), Words));
#endif
}

// Not by memcpy, for which GCC takes a tile's registers through the stack.
typedef float LooseFloats __attribute__((vector_size(kLanes * 4), aligned(4), may_alias));
INLINE void store(float* to, Floats values) { *reinterpret_cast<LooseFloats*>(to) = values; }
INLINE void store(bf16* to, Floats values) {
#if defined(__AVX512BF16__)
  const __m256bh halves = _mm512_cvtneps_pbh(values);
#else
  const Words bits = (Words)values;
  const Words rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;  // to nearest, ties to even
  const Halves halves = __builtin_convertvector(rounded, Halves);
#endif
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
}

#if HAS_INT16
INLINE void store(int16_t* to, Floats values) {
#if ONLY_AVX2
  const __m256i wide = _mm256_cvtps_epi32(values);
  const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
  const __m256i narrow = _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(values));
#endif
  std::memcpy(to, &narrow, sizeof narrow);
}

INLINE Ints nearest_integers(Floats values) {
#if ONLY_AVX2
  return (Ints)_mm256_cvtps_epi32(values);
#else
  return (Ints)_mm512_cvtps_epi32(values);
#endif
}

INLINE bool any_nan(Floats values) {
#if ONLY_AVX2
  return _mm256_movemask_ps((__m256)(values != values));
#else
  return _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
#endif
}

// Each lane's low byte becomes byte number `part` of a word. Another thread may be writing the word's others.
INLINE void store_in_words(int8_t* words, int part, Ints values) {
#if ONLY_AVX2
  UNROLL for (int lane = 0; lane < kLanes; ++lane) words[4 * lane + part] = values[lane];
#else
  _mm512_mask_storeu_epi8(words, 0x1111111111111111ULL << part, (__m512i)(values << 8 * part));
#endif
}

// sum + the four products of each lane's bytes. In assembly, so that one build serves processors with and without VNNI.
INLINE Ints vnni_bytes(Ints sum, Words unsigned_bytes, Words signed_bytes) {
#if !ONLY_AVX2
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#elif HAS_AVX_VNNI  // without it, no processor is said to have the instruction
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "xm"(signed_bytes));
#endif
  return sum;
}
#endif

// The same for the end of a row, where `count` may be less than a vector. Missing lanes read as zero.
template <class T>
INLINE Floats load(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return load(padded);
}

template <class T>
INLINE void store(T* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  T padded[kLanes];
  store(padded, values);
  std::copy_n(padded, count, to);
}

// Spelled out, with contraction switched off, so that every tile shape rounds alike.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// sum + a * b, lane by lane, where each lane of a and b is one word of T. Of bytes, b is of T and a has the other sign.
template <class T>
INLINE Sums<T> dot(Sums<T> sum, Words a, Words b) {
  if constexpr (std::is_same_v<T, float>) {
    return multiply_add((Floats)a, (Floats)b, sum);
#if HAS_INT16
  } else if constexpr (sizeof(T) == 1) {
    return std::is_signed_v<T> ? vnni_bytes(sum, a, b) : vnni_bytes(sum, b, a);
#endif
#if defined(__AVX512F__)
  } else if constexpr (kScaled<T>) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // in assembly, since the build does not assume VNNI
    return sum;
#elif HAS_INT16
  } else if constexpr (kScaled<T>) {
    sum += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    asm("" : "+x"(sum));  // or GCC regroups the additions of an unrolled loop, and runs out of registers
    return sum;
#endif
  } else {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum = multiply_add(high_halves(a), high_halves(b), sum);
    return multiply_add(low_halves(a), low_halves(b), sum);
#endif
  }
}

INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE float largest(Floats values) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(values);
#elif defined(__AVX2__)
  __m128 best = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  best = _mm_max_ps(best, _mm_movehl_ps(best, best));
  return std::max(best[0], best[1]);
#else
  float best = values[0];
  for (int lane = 1; lane < kLanes; ++lane) best = std::max(best, values[lane]);
  return best;
#endif
}

INLINE bool any_above(Floats values, float bound) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, splat(bound), _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(values > bound));
#else
  return largest(values) > bound;
#endif
}

INLINE float total(Floats values) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(values);
#elif defined(__AVX2__)
  __m128 sum = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
#else
  float sum = values[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += values[lane];
  return sum;
#endif
}

INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

// 2^x for x up to 126, to about 2e-7. The floor on x keeps later products clear of slow denormals.
INLINE Floats power_of_two(Floats x) {
  x = maximum(splat(-80.0f), x);
  const Floats shifted = x + 12582912.0f;  // 1.5 * 2^23 leaves the nearest integer in the low bits
  const Floats fraction = x - (shifted - 12582912.0f);
  Floats series = splat(1.5403530e-4f);  // ln(2)^n / n!, from n = 6 down
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.0f})
    series = multiply_add(series, fraction, splat(term));
  return (Floats)((Words)series + ((Words)shifted << 23));
}

// The same for a result that is stored as T. For 16 bits, a cubic that is right to 1e-4 is good enough.
template <class T>
INLINE Floats power_of_two_for(Floats x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) {
    x = maximum(splat(-80.0f), x);
    const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Floats series = splat(0.0780245f);
    for (float term : {0.2260672f, 0.6958335f, 0.9999252f}) series = multiply_add(series, fraction, splat(term));
    return _mm512_scalef_ps(series, x);
  }
#endif
  if constexpr (kScaled<T>) {
    x = maximum(splat(-80.0f), x);
    const Floats shifted = x + 12582912.0f, fraction = x - (shifted - 12582912.0f);
    Floats series = splat(0.0551717f);
    for (float term : {0.2426111f, 0.6932610f, 0.9999281f}) series = multiply_add(series, fraction, splat(term));
    return (Floats)((Words)series + ((Words)shifted << 23));
  }
  return power_of_two(x);
}

constexpr float kLog2E = 1.44269504f;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

INLINE void fetch_bytes(const void* from, int64_t count) {
  for (int64_t byte = 0; byte < count; byte += 64) __builtin_prefetch(static_cast<const char*>(from) + byte, 0, 2);
}

// Working memory for one thread, aligned to cache lines and kept between calls.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    const size_t needed = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines_.size() < needed) lines_.resize(needed);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};
