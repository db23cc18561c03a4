// What the matrix products have in common, whatever their arithmetic: the order of the work, and its end.
//
// A weight is packed once into panels of kTileColumns output columns. A task takes a block of rows past
// one panel, which stays in L2 meanwhile, and fetches the next panel from memory as it goes.
#pragma once

#include "rowwise.h"
#include "tasks.h"
#include "tile.h"

struct Product {
  const void* x;        // [rows][depth]
  const AddRmsNorm* norm;  // if not null, its result takes the place of x. For the kernels that call `input_row`
  const void* panels;   // [panels][depth in words][kTileColumns] words
  const float* bias;    // [panels * kTileColumns], as are the next two
  const float* scales;  // for int8
  const int32_t* sums;  // for int8: of each column's weights
  const float* factors;  // for int8: [depth]
  void* out;            // [rows][columns]
  const int32_t* order;  // for int4: the channel of x at each depth, or null
  int64_t rows, depth, columns;
  // With an activation, the left half of each panel is the gate of its right half, and `columns` counts pairs.
  Activation activation;
  int64_t group;  // for int4: the channels that share a scale

  int64_t panel_width() const { return activation == kNone ? kTileColumns : kTileColumns / 2; }
  int64_t num_panels() const { return ceil_div(columns, panel_width()); }

  // A row that is normalised here is rounded at once, and so never leaves L1.
  template <class T>
  const T* input_row(int64_t row) const {
    if (!norm) return static_cast<const T*>(x) + row * depth;
    static thread_local Scratch scratch;
    T* normalised = scratch.take<T>(depth);
    add_rms_norm_row(*norm, row, normalised);
    return normalised;
  }
};

struct RowBlocks {
  static constexpr int64_t kMost = 288, kFewest = 48;
  int64_t count, size;

  // Threads take rows of their own as long as there are enough, and beyond that panels of their own.
  RowBlocks(int64_t rows, int threads, int64_t tile_rows = kTileRows) {
    const int64_t sharing = std::clamp<int64_t>(rows / kFewest, 1, std::min(threads, 2));
    size = ceil_div(rows, ceil_div(rows, kMost * sharing) * sharing * tile_rows) * tile_rows;
    count = ceil_div(rows, size);
  }
};

// Adds the bias to a tile's sums, applies the gate if there is one, and stores the result.
template <class Out, int Rows>
INLINE void finish(const Product& op, int64_t row, int64_t panel, const Floats (&sums)[Rows][kTileVectors]) {
  constexpr int Half = kTileVectors / 2;
  const int64_t stride = op.columns, column = panel * op.panel_width(), left = stride - column;
  const float* bias = op.bias + panel * kTileColumns;
  const Activation activation = op.activation;
  Out* out = static_cast<Out*>(op.out) + row * stride + column;
  const auto value = [&](int r, int v) { return sums[r][v] + load(bias + v * kLanes); };
  if (activation == kNone) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) UNROLL for (int r = 0; r < Rows; ++r)
      if (v * kLanes < left) store(out + r * stride + v * kLanes, value(r, v), left - v * kLanes);
    return;
  }
  UNROLL for (int v = 0; v < Half; ++v) UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats gated = activate(value(r, v), activation) * value(r, v + Half);
    if (v * kLanes < left) store(out + r * stride + v * kLanes, gated, left - v * kLanes);
  }
}
