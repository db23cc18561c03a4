// out = x @ weight.T in 8-bit integers, with one scale for each token and one for each output column.
//
// A few channels of x are far larger than the rest, and would leave those only a few levels. Two changes that
// keep the product deal with them. Each channel of x is multiplied by a factor, and the weight's is divided.
// Then both are rotated by a Hadamard matrix, 64 channels at a time, which spreads what outliers remain.
// Integer sums are exact, so a row's result is the same in any batch.
#pragma once

#include "product.h"

constexpr int64_t kRotation = 64;

struct Quantize {
  const void* x;         // [rows][depth]
  const float* factors;  // [depth]
  int8_t* out;           // [rows][depth rounded up to kRotation]
  float* scales;         // [rows]
  int64_t rows, depth;
};

// With no dot instruction, AVX2 adds up its products in 16 bits, and widens them once for each span of channels.
// A span has two such sums: one of the first two channels in every four, and one of the others.
template <bool Dot>
constexpr bool kNarrow = ONLY_AVX2 && !Dot;
constexpr int64_t kSpan = 32;
// The greatest lengths of a sum's two operands. Rounding adds at most 2 to each, and 202 * 162 fits in 16 bits.
constexpr float kLongestInput = 200.0f, kLongestWeight = 160.0f;

// x86's byte products take one operand unsigned. So x gets 128 added, and the sums get it taken out.
#if defined(__AVX2__)
template <bool Dot>
constexpr bool kUnsigned = Dot || kNarrow<Dot>;
#else
template <bool Dot>
constexpr bool kUnsigned = false;
#endif

typedef int8_t Bytes __attribute__((vector_size(kLanes)));

// Spelled out, since GCC would take the lanes one at a time.
INLINE Bytes low_bytes(Ints values) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)values);
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0C080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(4LL << 32));
  return read<Bytes>(&joined);
#else
  return __builtin_convertvector(__builtin_convertvector(values, Halves), Bytes);
#endif
}

template <int Distance>
INLINE Floats partners(Floats x) {
#if defined(__clang__)
  Floats swapped;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = x[lane ^ Distance];
  return swapped;
#else  // GCC would move the lanes one at a time
  return __builtin_shuffle(x, lane_numbers() ^ Distance);
#endif
}

template <int Distance>
INLINE Floats butterflies(Floats x) {
  if constexpr (Distance < kLanes) {
    Floats sign;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) sign[lane] = lane & Distance ? -1.0f : 1.0f;
    return butterflies<2 * Distance>(multiply_add(x, sign, partners<Distance>(x)));
  } else {
    return x;
  }
}

// The least scale at which no 16-bit sum can overflow, whatever the other operand.
template <bool Weight>
INLINE float narrow_scale(const float* x, int64_t count) {
  Floats longest{}, pairs{};
  for (int64_t start = 0; start < count; start += kSpan) {
    Floats squares{};
    UNROLL for (int64_t at = 0; at < kSpan; at += kLanes) {
      const Floats values = load(x + start + at);
      squares = multiply_add(values, values, squares);
      // Two neighbours' products with up to 255 are added in an instruction that saturates.
      if constexpr (Weight) pairs = maximum(pairs, magnitude(values) + partners<1>(magnitude(values)));
    }
    squares += partners<1>(squares);
    longest = maximum(longest, squares + partners<kLanes / 2>(squares));
  }
  return std::max(std::sqrt(largest(longest)) / (Weight ? kLongestWeight : kLongestInput), largest(pairs) / 127.0f);
}

// Rotates and rounds one row, and returns its scale. The rotation is not normalised: it multiplies by 8.
template <bool Dot, bool Weight, class T>
float quantize_row(const T* x, const float* factors, int64_t depth, int8_t* out) {
  constexpr int Vectors = kRotation / kLanes;
  static thread_local Scratch scratch;
  const int64_t padded = ceil_div(depth, kRotation) * kRotation;
  float* rotated = scratch.take<float>(padded);
  Floats peak{}, spoiled{};  // the second is NaN if any value is not finite, and else zero
  for (int64_t start = 0; start < padded; start += kRotation) {
    Floats block[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const int64_t at = start + v * kLanes;
      block[v] = butterflies<1>(at < depth ? load(x + at, depth - at) * load(factors + at, depth - at) : Floats{});
    }
    UNROLL for (int distance = 1; distance < Vectors; distance *= 2) UNROLL for (int v = 0; v < Vectors; ++v) {
      if (v & distance) continue;
      const Floats first = block[v], second = block[v + distance];
      block[v] = first + second;
      block[v + distance] = first - second;
    }
    spoiled += block[0] * 0.0f;  // each rotated value depends on all 64
    UNROLL for (int v = 0; v < Vectors; ++v) {
      peak = maximum(peak, magnitude(block[v]));
      // Dealt out so that a span has channels of several rotations, of which few are large.
      const int64_t place = kNarrow<Dot> ? (v * padded + start) / kRotation * kLanes : start + v * kLanes;
      store(rotated + place, block[v]);
    }
  }
  float scale = std::max(largest(peak), 1e-18f) / 127.0f;
  if constexpr (kNarrow<Dot>) scale = std::max(scale, narrow_scale<Weight>(rotated, padded));
  const float inverse = 1.0f / scale;
  const int8_t flip = kUnsigned<Dot> && !Weight ? -128 : 0;
  for (int64_t at = 0; at < padded; at += kLanes) {
    const Ints rounded = (Ints)(load(rotated + at) * inverse + 12582912.0f);  // in the low bits
    const Bytes bytes = low_bytes(rounded) ^ flip;
    std::memcpy(out + at, &bytes, sizeof bytes);
  }
  return scale + spoiled[0];
}

template <class T, bool Dot>
void quantize(const Quantize& op, int threads) {
  const int64_t padded = ceil_div(op.depth, kRotation) * kRotation;
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* given = static_cast<const T*>(op.x) + row * op.depth;
    op.scales[row] = quantize_row<Dot, true>(given, op.factors, op.depth, op.out + row * padded);
  }
}

// sum + the four products of each lane's bytes. The dot instructions are in assembly, so that one build
// serves processors with and without them.
template <bool Dot>
INLINE Ints dot_bytes(Ints sum, Ints x, Ints weights) {
#if defined(__AVX512F__)
  if constexpr (Dot) return vnni_bytes(sum, (Words)x, (Words)weights);
  const __m512i a = (__m512i)x, b = (__m512i)weights;
  const __m512i signed_b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), _mm512_setzero_si512(), b);
  return sum + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(a), signed_b), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  if constexpr (Dot) return vnni_bytes(sum, (Words)x, (Words)weights);
  // Into the two halves of each lane, which `add_spans` widens.
  sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)x, (__m256i)weights));
  asm("" : "+x"(sum));  // as in `dot`
  return sum;
#elif defined(__aarch64__)
  if constexpr (Dot) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(weights));
    return sum;
  }
  const int8x16_t a = (int8x16_t)x, b = (int8x16_t)weights;
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
  return sum + (Ints)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#else
  const auto halves = [](Ints bytes, bool odd) {
    typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
    return (Shorts)(odd ? (Words)bytes : (Words)bytes << 8) >> 8;
  };
  const Words pairs = (Words)(halves(x, false) * halves(weights, false) + halves(x, true) * halves(weights, true));
  return sum + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}

// Four channels of a tile.
template <bool Dot, int Rows>
INLINE void add_products(Ints (&sums)[Rows][kTileVectors], const int8_t* x, int64_t stride, const int8_t* weights) {
  Ints b[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) b[v] = read<Ints>(weights + v * kLanes * 4);
  UNROLL for (int r = 0; r < Rows; ++r) {
    const Ints word = read<int32_t>(x + r * stride) + Ints{};
    UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = dot_bytes<Dot>(sums[r][v], word, b[v]);
  }
}

#if ONLY_AVX2
// Where a panel's 16-bit sums start in each span, so that x's 128 cancels out. They may wrap on the way.
inline void find_starts(const int8_t* weights, int64_t padded, Ints* starts) {
  for (int64_t span = 0; span < padded; span += kSpan, starts += kTileVectors) {
    constexpr int8_t offset[4] = {-128, -128, -128, -128};
    Ints sums[1][kTileVectors] = {};
    UNROLL for (int64_t k = 0; k < kSpan; k += 4) add_products<false>(sums, offset, 0, weights + (span + k) * kTileColumns);
    UNROLL for (int v = 0; v < kTileVectors; ++v) starts[v] = (Ints)_mm256_sub_epi16(__m256i{}, (__m256i)sums[0][v]);
  }
}

template <int Rows>
INLINE void add_spans(Ints (&sums)[Rows][kTileVectors], const int8_t* x, int64_t padded, const int8_t* weights,
                      const Ints* starts, Prefetch ahead) {
  for (int64_t span = 0; span < padded; span += kSpan, starts += kTileVectors) {
    Ints narrow[Rows][kTileVectors];
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v) narrow[r][v] = starts[v];
    ahead();
    UNROLL for (int64_t k = span; k < span + kSpan; k += 4)
      add_products<false>(narrow, x + k, padded, weights + k * kTileColumns);
    asm("" : "+m"(sums));  // keeps them out of the registers, which the narrow ones need
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v)
      sums[r][v] += (Ints)_mm256_madd_epi16((__m256i)narrow[r][v], _mm256_set1_epi16(1));
  }
}
#endif

template <class Out, bool Dot, int Rows>
__attribute__((noinline)) void int8_tile(const Product& op, int64_t row, int64_t panel, const int8_t* x,
                                         const float* x_scales, int64_t padded, const Ints* starts, Prefetch ahead) {
  const int64_t column = panel * kTileColumns;
  const int8_t* weights = static_cast<const int8_t*>(op.panels) + column * padded;
  Ints sums[Rows][kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const Ints offset = Dot && kUnsigned<Dot> ? read<Ints>(op.sums + column + v * kLanes) * -128 : Ints{};
    UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = offset;
  }
  if constexpr (kNarrow<Dot>) {
#if ONLY_AVX2
    add_spans(sums, x, padded, weights, starts, ahead);
#endif
  } else {
    for (int64_t k = 0; k < padded; k += 4) {
      ahead();
      add_products<Dot>(sums, x + k, padded, weights + k * kTileColumns);
    }
  }
  Floats products[Rows][kTileVectors];
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v)
    products[r][v] = __builtin_convertvector(sums[r][v], Floats) * x_scales[r] * load(op.scales + column + v * kLanes);
  finish<Out>(op, row, panel, products);
}

template <class T, class Out, bool Dot>
void linear_int8(const Product& op, int threads) {
  static thread_local Scratch bytes, floats;
  const int64_t padded = ceil_div(op.depth, kRotation) * kRotation, panels = op.num_panels();
  const int64_t panel_bytes = padded * kTileColumns;
  int8_t* x = bytes.take<int8_t>(op.rows * padded);
  float* x_scales = floats.take<float>(op.rows);
  const RowBlocks blocks(op.rows, threads);
  Tasks tasks(panels * blocks.count, threads);

#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < op.rows; ++row)
      x_scales[row] = quantize_row<Dot, false>(op.input_row<T>(row), op.factors, op.depth, x + row * padded);
    tasks.run([&](int64_t task) {
      const int64_t panel = task % panels, begin = task / panels * blocks.size;
      const int64_t end = std::min(op.rows, begin + blocks.size);
      const int8_t* next = static_cast<const int8_t*>(op.panels) + (panel + 1) * panel_bytes;
      Ints* starts = nullptr;
#if ONLY_AVX2
      static thread_local Scratch scratch;
      if constexpr (kNarrow<Dot>)
        find_starts(next - panel_bytes, padded, starts = scratch.take<Ints>(padded / kSpan * kTileVectors));
#endif
      const int64_t steps = padded / (kNarrow<Dot> ? kSpan : 4);
      Prefetch ahead(next, panel_bytes, ceil_div(end - begin, kTileRows), steps);
      for (int64_t row = begin; row < end; row += kTileRows, ahead.skip(steps)) {
        with_constant<kTileRows>(end - row, [&](auto rows) {
          int8_tile<Out, Dot, rows>(op, row, panel, x + row * padded, x_scales + row, padded, starts, ahead);
        });
      }
    });
  }
}
