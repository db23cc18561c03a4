// out = x @ weight.T for a weight of 4-bit values, each of which stands for value * scale + low of its group.
//
// A task widens one slab of a panel to bytes, which stay in L1 while its rows go past. x is rounded to 8 bits with a
// scale for each slab, so an outlier coarsens only its own. A slab's sum is an exact integer, and the slabs are added
// in order, so a row's result is the same in any batch.
//
// To scale the sums after every 32 channels would cost a third of a dot instruction's speed. So groups that are
// smaller than a slab are moved, as they are widened, onto 256 levels that span them all.
#pragma once

#include "int8.h"

constexpr int kSlab = 128;
// Narrow sums are widened after each part of a slab, since 16 bits hold only 16 products of 15 and 127. That
// multiplies by the part's step for nothing, so their values are not moved.
template <bool Dot>
constexpr int kSlabParts = kNarrow<Dot> ? 4 : 1;

// A column of the weight is a run of slabs, each made of these words:
//   a float scale and a float low
//   if there are several groups, each one's step and start among the 256 levels, in 256ths, as two 16-bit halves
//   the values, 8 to a word, whose byte n has channel n in its low half and channel n + 4 in its high half
struct SlabLayout {
  static constexpr int64_t kLevels = 2;
  int64_t groups, values, words;

  SlabLayout(int64_t group)
      : groups(kSlab / group), values(kLevels + (groups > 1 ? groups : 0)), words(values + kSlab / 8) {}
};

template <bool Dot>
struct InputSlab {
  int8_t values[kSlab];
  float scale, totals[kSlabParts<Dot>];
};

template <bool Dot>
struct WeightSlab {
  Ints values[kSlab / 4][kTileVectors];
  Floats scales[kTileVectors], lows[kSlabParts<Dot>][kTileVectors];
  Words steps[kSlabParts<Dot>][kTileVectors];  // for narrow sums
};

// Rounds one row into every `stride`-th slab.
template <bool Dot, class T>
void round_slabs(const T* x, const int32_t* order, int64_t depth, InputSlab<Dot>* out, int64_t stride) {
  constexpr int Part = kSlab / kSlabParts<Dot>;
  T gathered[kSlab];
  for (int64_t start = 0; start < depth; start += kSlab, out += stride) {
    const int64_t count = std::min<int64_t>(kSlab, depth - start);
    const T* given = order ? gathered : x + start;
    for (int64_t at = 0; order && at < count; ++at) gathered[at] = x[order[start + at]];
    Floats peak{}, spoiled{};  // the second is NaN if any value is not finite, and else zero
    for (int64_t at = 0; at < count; at += kLanes) {
      peak = maximum(peak, magnitude(load(given + at)));
      spoiled += load(given + at) * 0.0f;
    }
    out->scale = std::max(largest(peak), 1e-18f) / 127.0f;
    const float inverse = 1.0f / out->scale;
    for (int part = 0; part < kSlabParts<Dot>; ++part) {
      Floats sum = spoiled;
      for (int64_t at = part * Part; at < std::min<int64_t>(count, (part + 1) * Part); at += kLanes) {
        const Floats shifted = load(given + at) * inverse + 12582912.0f;  // the nearest integer is in the low bits
        const Bytes bytes = low_bytes((Ints)shifted);
        std::memcpy(out->values + at, &bytes, sizeof bytes);
        sum += shifted - 12582912.0f;
      }
      out->totals[part] = total(sum);
    }
  }
}

template <bool Dot>
void widen_slab(const int32_t* slab, const SlabLayout layout, WeightSlab<Dot>& out) {
  typedef uint16_t Shorts __attribute__((vector_size(kLanes * 4)));
  const bool several = layout.groups > 1;
  for (int v = 0; v < kTileVectors; ++v) {
    const auto word = [&](int64_t n) { return read<Words>(slab + n * kTileColumns + v * kLanes); };
    const auto twice = [](Words half) { return half << 16 | (half & 0xFFFFu); };
    const Floats scale = (Floats)word(0), low = (Floats)word(1);
    if (several && !kNarrow<Dot>) {
      constexpr int centre = kUnsigned<Dot> ? 0 : 128;
      out.scales[v] = scale;
      out.lows[0][v] = low + scale * float(centre);
      const int64_t words = kSlab / 8 / layout.groups;
      for (int64_t group = 0; group < layout.groups; ++group) {
        const Words pair = word(layout.kLevels + group);
        const Shorts step = (Shorts)twice(pair), start = (Shorts)twice(pair >> 16) + uint16_t(128 - centre * 256);
        for (int64_t n = group * words; n < (group + 1) * words; ++n) {
          const Shorts four = (Shorts)word(layout.values + n);
          const auto level = [&](int shift) { return (four >> shift & 15) * step + start; };
          out.values[2 * n][v] = (Ints)(level(0) >> 8 | (level(8) & 0xFF00));
          out.values[2 * n + 1][v] = (Ints)(level(4) >> 8 | (level(12) & 0xFF00));
        }
      }
      continue;
    }
    out.scales[v] = several ? scale / 256.0f : scale;
    UNROLL for (int part = 0; part < kSlabParts<Dot>; ++part) {
      const Words pair = several ? word(layout.kLevels + part * layout.groups / kSlabParts<Dot>) : Words{} + 1;
      out.steps[part][v] = twice(pair);
      out.lows[part][v] = low + out.scales[v] * __builtin_convertvector((Ints)(pair >> 16), Floats);
    }
    UNROLL for (int n = 0; n < kSlab / 8; ++n) {
      const Words eight = word(layout.values + n);
      out.values[2 * n][v] = (Ints)(eight & 0x0F0F0F0Fu);
      out.values[2 * n + 1][v] = (Ints)(eight >> 4 & 0x0F0F0F0Fu);
    }
  }
}

// Adds the products of a slab's first `count` channels to `partial`.
template <bool Dot, int Rows>
__attribute__((noinline)) void int4_tile(const InputSlab<Dot>* x, const WeightSlab<Dot>& weights, int64_t count,
                                         Floats (*__restrict partial)[kTileVectors]) {
  const auto add_four = [&](Ints(&to)[Rows][kTileVectors], int64_t k) ALWAYS {
    Ints w[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = weights.values[k][v];
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints four = read<int32_t>(x[r].values + 4 * k) + Ints{};
      UNROLL for (int v = 0; v < kTileVectors; ++v) to[r][v] = dot_bytes<Dot>(to[r][v], w[v], four);
    }
  };
  Ints sums[Rows][kTileVectors];
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = Ints{};
  if constexpr (kNarrow<Dot>) {
#if ONLY_AVX2
    for (int64_t part = 0; part * 32 < count; ++part) {
      Ints narrow[Rows][kTileVectors];
      UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v) narrow[r][v] = Ints{};
      UNROLL for (int k = 0; k < 8; ++k) add_four(narrow, 8 * part + k);
      asm("" : "+m"(sums));  // keeps them out of the registers, which the narrow ones need
      UNROLL for (int v = 0; v < kTileVectors; ++v) UNROLL for (int r = 0; r < Rows; ++r)
        sums[r][v] += (Ints)_mm256_madd_epi16((__m256i)narrow[r][v], (__m256i)weights.steps[part][v]);
    }
#endif
  } else {
    int64_t k = 0;
    do add_four(sums, k);
    while (++k < count / 4);
  }
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kTileVectors; ++v) {
    Floats sum = __builtin_convertvector(sums[r][v], Floats) * weights.scales[v];
    UNROLL for (int part = 0; part < kSlabParts<Dot>; ++part)
      sum = multiply_add(splat(x[r].totals[part]), weights.lows[part][v], sum);
    partial[r][v] = multiply_add(sum, splat(x[r].scale), partial[r][v]);
  }
}

// Takes `rows` rows past one panel. `x` is their first slab.
template <bool Dot>
__attribute__((noinline)) void int4_panel(const Product& op, int64_t panel, const InputSlab<Dot>* x, int64_t rows,
                                          Floats (*partial)[kTileVectors]) {
  const SlabLayout layout(op.group);
  const int64_t slabs = ceil_div(op.depth, kSlab), size = layout.words * kTileColumns;
  const int64_t lines = ceil_div(size * 4, 64 * ceil_div(rows, kTileRows));  // for each tile to fetch
  const int32_t* packed = static_cast<const int32_t*>(op.panels) + panel * slabs * size;
  WeightSlab<Dot> weights;
  std::memset(partial, 0, rows * sizeof *partial);
  for (int64_t start = 0; start < op.depth; start += kSlab, packed += size, x += op.rows) {
    widen_slab(packed, layout, weights);
    Prefetch ahead(packed + 2 * size, 64, 1, 1);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      for (int64_t line = 0; line < lines; ++line) ahead();
      with_constant<kTileRows>(rows - row, [&](auto some) {
        int4_tile<Dot, some>(x + row, weights, std::min<int64_t>(kSlab, op.depth - start), partial + row);
      });
    }
  }
}

template <class T, bool Dot>
void linear_int4(const Product& op, int threads) {
  static thread_local Scratch rounded;
  const int64_t panels = op.num_panels();
  InputSlab<Dot>* x = rounded.take<InputSlab<Dot>>(ceil_div(op.depth, kSlab) * op.rows);  // [slabs][rows]
  const RowBlocks blocks(op.rows, threads);
  Tasks tasks(panels * blocks.count, threads);

#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < op.rows; ++row)
      round_slabs(static_cast<const T*>(op.x) + row * op.depth, op.order, op.depth, x + row, op.rows);
    tasks.run([&](int64_t task) {
      static thread_local Scratch sums;
      const int64_t panel = task % panels, begin = task / panels * blocks.size;
      const int64_t rows = std::min(blocks.size, op.rows - begin);
      auto* partial = sums.take<Floats[1][kTileVectors]>(rows);
      int4_panel(op, panel, x + begin, rows, partial[0]);
      for (int64_t row = 0; row < rows; ++row) finish<T>(op, begin + row, panel, partial[row]);
    });
  }
}
