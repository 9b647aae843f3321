/* The loops for x86 processors with AVX2. */
#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,popcnt")
#endif

#include "narrow_avx2.h"

#define ADD_BLOCK add_block_avx2
#define VECTOR_BYTES 32
#include "loops.h"

#define ADD_CHECKSUM add_checksum_avx2
#include "checksum.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
