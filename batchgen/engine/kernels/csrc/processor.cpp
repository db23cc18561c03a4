// A library of its own, so that asking about the processor does not load an OpenMP runtime before torch's.
#include <cstring>

#include "toolchain.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Whether this processor can run one of the instruction sets that builds.py names.
extern "C" int processor_has(const char* name) {
  const auto is = [&](const char* other) { return std::strcmp(name, other) == 0; };
#if defined(__x86_64__)
  unsigned extended = 0, unused;  // older compilers cannot be asked about the two features in this leaf
  __get_cpuid_count(7, 1, &extended, &unused, &unused, &unused);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool avx512_bf16 = avx512_vnni && (extended >> 5 & 1);
  if (is("avx2")) return avx2;
  if (is("avx2_vnni")) return avx2 && HAS_AVX_VNNI && (extended >> 4 & 1);
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return avx512_vnni;
  if (is("avx512_bf16")) return avx512_bf16;
  if (is("avx512_zen")) return avx512_bf16 && __builtin_cpu_is("amd");
#elif defined(__aarch64__) && defined(__linux__)
  if (is("neon_dot")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return is("baseline");
}
