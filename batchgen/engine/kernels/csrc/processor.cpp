// A library of its own, so that asking about the processor does not load an OpenMP runtime before torch's.

// How many of the wider x86 builds this processor can run: AVX2, AVX-512, AVX-512 BF16.
extern "C" int processor_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 1;
#if !defined(__clang__) && __GNUC__ < 11
  return 2;
#else
  return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
#endif
#else
  return 0;
#endif
}
