// What the compiler and its assembler are new enough for.
#pragma once

#if defined(__clang__)
#define HAS_AVX_VNNI (__clang_major__ >= 16)
#else
#define HAS_AVX_VNNI (__GNUC__ >= 11)
#endif
