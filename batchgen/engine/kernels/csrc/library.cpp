// The C interface that native.py loads. It is compiled once for each instruction set, and uses neither
// Python's nor torch's ABI. OpenMP resolves to the runtime that torch loaded, so they share one thread pool.
#include "attention.h"
#include "int4.h"
#include "int8.h"
#include "linear.h"
#include "recurrence.h"
#include "rowwise.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int lanes() { return kLanes; }
EXPORT int tile_columns() { return kTileColumns; }

struct Calls {
  const struct {
    void (*kernel)(const void*, int);
    const void* arguments;
  }* calls;
  int64_t count;
};

EXPORT void run_calls(const Calls* op, int threads) {
  for (int64_t n = 0; n < op->count; ++n) op->calls[n].kernel(op->calls[n].arguments, threads);
}

#define KERNEL(name, Arguments, ...) \
  EXPORT void name(const Arguments* op, int threads) { __VA_ARGS__(*op, threads); }

KERNEL(quantize_float32, Quantize, quantize<float, false>)
KERNEL(quantize_bfloat16, Quantize, quantize<bf16, false>)
KERNEL(quantize_dot_float32, Quantize, quantize<float, true>)
KERNEL(quantize_dot_bfloat16, Quantize, quantize<bf16, true>)
KERNEL(linear_int8_float32_float32, Product, linear_int8<float, float, false>)
KERNEL(linear_int8_bfloat16_float32, Product, linear_int8<bf16, float, false>)
KERNEL(linear_int8_bfloat16_bfloat16, Product, linear_int8<bf16, bf16, false>)
KERNEL(linear_int8_dot_float32_float32, Product, linear_int8<float, float, true>)
KERNEL(linear_int8_dot_bfloat16_float32, Product, linear_int8<bf16, float, true>)
KERNEL(linear_int8_dot_bfloat16_bfloat16, Product, linear_int8<bf16, bf16, true>)
KERNEL(linear_int4_float32, Product, linear_int4<float, false>)
KERNEL(linear_int4_bfloat16, Product, linear_int4<bf16, false>)
KERNEL(linear_int4_dot_float32, Product, linear_int4<float, true>)
KERNEL(linear_int4_dot_bfloat16, Product, linear_int4<bf16, true>)
KERNEL(linear_float32_float32_float32, Product, linear<float, float, float>)
KERNEL(linear_float32_bfloat16_float32, Product, linear<float, bf16, float>)
KERNEL(linear_bfloat16_bfloat16_float32, Product, linear<bf16, bf16, float>)
KERNEL(linear_bfloat16_bfloat16_bfloat16, Product, linear<bf16, bf16, bf16>)
KERNEL(add_rms_norm_float32, AddRmsNorm, add_rms_norm<float>)
KERNEL(add_rms_norm_bfloat16, AddRmsNorm, add_rms_norm<bf16>)
KERNEL(gate_float32, Gate, gate<float>)
KERNEL(gate_bfloat16, Gate, gate<bf16>)
KERNEL(recurrence_float32, Recurrence, recurrence<float>)
KERNEL(recurrence_bfloat16, Recurrence, recurrence<bf16>)
KERNEL(attention_float32, Attention, attention<WideBlock<float>>)
KERNEL(attention_bfloat16, Attention, attention<WideBlock<bf16>>)

#if HAS_INT16
#include "attention_int8.h"
#include "int16.h"

KERNEL(attention_int8_float32, Attention, attention<ByteBlock<float>>)
KERNEL(attention_int8_bfloat16, Attention, attention<ByteBlock<bf16>>)
KERNEL(round_rows_float32, RoundRows, round_rows<float>)
KERNEL(round_rows_bfloat16, RoundRows, round_rows<bf16>)
#if !defined(__AVX512BF16__)
// Intel's two 512-bit units both multiply, so there is nothing to trade.
KERNEL(linear_int16_float32_float32, Product, linear_int16<float, float, ONLY_AVX2 ? kTileVectors : 0>)
KERNEL(attention_int16, Attention, attention<WideBlock<int16_t>>)
#endif
#if !ONLY_AVX2
// AMD has two more units that only add. Trading three vectors would fill all four, but measures slower.
KERNEL(linear_int16_bfloat16_float32, Product, linear_int16<bf16, float, 2>)
KERNEL(linear_int16_bfloat16_bfloat16, Product, linear_int16<bf16, bf16, 2>)
#endif
#endif
