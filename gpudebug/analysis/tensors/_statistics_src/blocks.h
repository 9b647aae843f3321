/* Adds one contiguous block of values to running totals. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define BLOCK_BYTES 16384

/* In the order of `_KINDS` in statistics.py. BYTE_CODED values are looked up in a table. */
typedef enum {
    BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64,
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, LONGDOUBLE, COMPLEX64, COMPLEX128, CLONGDOUBLE,
    BYTE_CODED, KIND_COUNT
} Kind;

static const int ITEMSIZES[KIND_COUNT] = {
    1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, sizeof(long double), 8, 16, 2 * sizeof(long double), 1,
};

typedef struct {
    double min, max;
    long double sum, squares; /* wide enough for the square of any double */
    long double checksum;
    long long count, nans, posinfs, neginfs, zeros, first_nan, first_inf;
} Totals;

#define NO_TOTALS {.min = INFINITY, .max = -INFINITY, .first_nan = -1, .first_inf = -1}

/* Narrow floats are widened to four bytes, and must still fit a block. */
static inline ptrdiff_t block_capacity(Kind kind, int itemsize) {
    int widened = kind == FLOAT16 || kind == BFLOAT16 || kind == BYTE_CODED;
    return BLOCK_BYTES / (widened ? 4 : itemsize);
}

typedef void AddBlock(Totals *totals, Kind kind, const void *data, int count, const float *table);
/* The values have the flat indices `index`, `index + step` and so on, modulo 2^32. */
typedef void AddChecksum(Totals *totals, Kind kind, const void *data, int count, const float *table,
                         uint32_t index, uint32_t step);
extern AddBlock *add_block;
extern AddChecksum *add_checksum;
void choose_loops(void);
