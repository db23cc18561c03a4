// Kernels that treat each token on its own.
#pragma once

#include <cmath>

#include "simd.h"

constexpr int64_t kParallelElements = 1 << 14;  // below this, waking threads costs more than it saves

struct AddRmsNorm {
  const void* x;    // [rows][width]
  float* residual;  // [rows][width], gains x
  const float* weight;
  void* out;  // [rows][width]
  int64_t rows, width;
  float epsilon;
};

template <class T>
void add_rms_norm(const AddRmsNorm& op, int threads) {
  const int64_t width = op.width;
#pragma omp parallel for num_threads(threads) if (op.rows * width > kParallelElements)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* x = static_cast<const T*>(op.x) + row * width;
    float* residual = op.residual + row * width;
    T* out = static_cast<T*>(op.out) + row * width;
    Floats squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats sum = load(x + i, width - i) + load(residual + i, width - i);
      store(residual + i, sum, width - i);
      squares = multiply_add(sum, sum, squares);
    }
    const float scale = 1.0f / std::sqrt(total(squares) / width + op.epsilon);
    for (int64_t i = 0; i < width; i += kLanes)
      store(out + i, load(residual + i, width - i) * scale * load(op.weight + i, width - i), width - i);
  }
}

struct SiluMul {
  const void* x;  // [rows][2 * width]: the gate, then the value
  void* out;      // [rows][width]
  int64_t rows, width;
};

template <class T>
void silu_mul(const SiluMul& op, int threads) {
  const int64_t width = op.width;
#pragma omp parallel for num_threads(threads) if (op.rows * width > kParallelElements)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* x = static_cast<const T*>(op.x) + row * 2 * width;
    T* out = static_cast<T*>(op.out) + row * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats gate = load(x + i, width - i);
      const Floats exponent = -maximum(splat(-80.0f), gate * kLog2E);
      store(out + i, gate / (1.0f + power_of_two(exponent)) * load(x + width + i, width - i), width - i);
    }
  }
}
