/* The loops for any processor, and the choice between them and faster ones. */
#define ADD_BLOCK add_block_portable
#define VECTOR_BYTES 16
#include "loops.h"

#define ADD_CHECKSUM add_checksum_portable
#include "checksum.h"

#include <stdlib.h>

AddBlock *add_block = add_block_portable;
AddChecksum *add_checksum = add_checksum_portable;

void choose_loops(void) {
#ifdef __x86_64__
    extern AddBlock add_block_avx2;
    extern AddChecksum add_checksum_avx2;
    /* The variable lets tests reach the portable loops. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        !getenv("GPUDEBUG_TEST_PORTABLE"))
        add_block = add_block_avx2, add_checksum = add_checksum_avx2;
#endif
}
