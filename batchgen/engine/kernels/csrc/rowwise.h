// Kernels that treat each token on its own.
#pragma once

#include <cmath>

#include "simd.h"

constexpr int64_t kParallelElements = 1 << 14;  // below this, waking threads costs more than it saves

// x * sigmoid(exponent)
INLINE Floats times_sigmoid(Floats x, Floats exponent) {
  return x / (1.0f + power_of_two(-maximum(splat(-80.0f), exponent * kLog2E)));
}

INLINE Floats sigmoid(Floats x) { return times_sigmoid(splat(1.0f), x); }

template <class T>
INLINE float inverse_rms(const T* x, int64_t width, float epsilon) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats value = load(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  return 1.0f / std::sqrt(total(squares) / width + epsilon);
}

struct AddRmsNorm {
  const void* x;    // [rows][width]
  float* residual;  // [rows][width], gains x. If it is null, x alone is normalised
  const float* weight;
  void* out;  // [rows][width]
  int64_t rows, width;
  float epsilon;
};

template <class T>
void add_rms_norm_row(const AddRmsNorm& op, int64_t row, T* out) {
  const int64_t width = op.width;
  const T* x = static_cast<const T*>(op.x) + row * width;
  const auto write = [&, weight = op.weight](const auto* from, float scale) {
    for (int64_t i = 0; i < width; i += kLanes)
      store(out + i, load(from + i, width - i) * scale * load(weight + i, width - i), width - i);
  };
  if (!op.residual) return write(x, inverse_rms(x, width, op.epsilon));
  float* residual = op.residual + row * width;
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats sum = load(x + i, width - i) + load(residual + i, width - i);
    store(residual + i, sum, width - i);
    squares = multiply_add(sum, sum, squares);
  }
  write(residual, 1.0f / std::sqrt(total(squares) / width + op.epsilon));
}

template <class T>
void add_rms_norm(const AddRmsNorm& op, int threads) {
#pragma omp parallel for num_threads(threads) if (op.rows * op.width > kParallelElements)
  for (int64_t row = 0; row < op.rows; ++row) add_rms_norm_row(op, row, static_cast<T*>(op.out) + row * op.width);
}

enum Activation : int64_t { kNone = -1, kSilu, kGeluTanh, kSigmoid };

INLINE Floats activate(Floats x, Activation activation) {
  if (activation == kSilu) return times_sigmoid(x, x);
  if (activation == kSigmoid) return sigmoid(x);
  return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));  // (1 + tanh(y)) / 2 = sigmoid(2 y)
}

struct Gate {
  const void* x;  // [rows][2 * width]: the gate, then the value
  void* out;      // [rows][width]
  int64_t rows, width;
  Activation activation;
};

template <class T>
void gate(const Gate& op, int threads) {
  const int64_t width = op.width;
  const Activation activation = op.activation;
#pragma omp parallel for num_threads(threads) if (op.rows * width > kParallelElements)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* x = static_cast<const T*>(op.x) + row * 2 * width;
    T* out = static_cast<T*>(op.out) + row * width;
    for (int64_t i = 0; i < width; i += kLanes)
      store(out + i, activate(load(x + i, width - i), activation) * load(x + width + i, width - i), width - i);
  }
}
