/* Loops for 8-, 16- and 32-bit integers, whose widening sums compilers vectorise poorly. Flipping the
 * top bit turns one signedness into the other; `shift` is what that adds to each value. */
#include <immintrin.h>

#include "blocks.h"

#define LANES(type, vector) \
    ((union { __m256i all; type lane[32 / sizeof(type)]; }){vector}).lane

static void add_shifted(Totals *t, int count, int64_t shift, int low, int high, int64_t sum,
                        int64_t squares, int zeros) {
    t->min = fmin(t->min, low - shift), t->max = fmax(t->max, high - shift);
    t->sum += sum - count * shift;
    t->squares += squares - 2 * shift * sum + count * shift * shift;
    t->zeros += zeros, t->count += count;
}

static inline __m256i load(const void *data, int vector) {
    __builtin_prefetch((const __m256i *)data + vector + 64);
    return _mm256_loadu_si256((const __m256i *)data + vector);
}

/* Each returns how many values it took from the start of `data`. */
static int add_8_bit_vectors(Totals *t, const void *data, int count, int is_signed) {
    const __m256i zero = _mm256_setzero_si256(), flip = _mm256_set1_epi8(is_signed ? -128 : 0);
    __m256i low = _mm256_set1_epi8(-1), high = zero, sum = zero, squares = zero;
    int zeros = 0, vectors = count / 32;
    for (int i = 0; i < vectors; i++) {
        __m256i raw = load(data, i), x = raw ^ flip;
        __m256i a = _mm256_unpacklo_epi8(x, zero), b = _mm256_unpackhi_epi8(x, zero);
        low = _mm256_min_epu8(low, x), high = _mm256_max_epu8(high, x);
        sum = _mm256_add_epi64(sum, _mm256_sad_epu8(x, zero));
        a = _mm256_add_epi32(_mm256_madd_epi16(a, a), _mm256_madd_epi16(b, b));
        squares = _mm256_add_epi32(squares, a);
        zeros += __builtin_popcount(_mm256_movemask_epi8(_mm256_cmpeq_epi8(raw, zero)));
    }
    uint8_t least = 255, most = 0;
    int64_t all_sum = 0, all_squares = 0;
    for (int i = 0; i < 32; i++) {
        least = LANES(uint8_t, low)[i] < least ? LANES(uint8_t, low)[i] : least;
        most = LANES(uint8_t, high)[i] > most ? LANES(uint8_t, high)[i] : most;
    }
    for (int i = 0; i < 4; i++) all_sum += LANES(int64_t, sum)[i];
    for (int i = 0; i < 8; i++) all_squares += LANES(int32_t, squares)[i];
    if (vectors)
        add_shifted(t, vectors * 32, is_signed ? 128 : 0, least, most, all_sum, all_squares, zeros);
    return vectors * 32;
}

static int add_16_bit_vectors(Totals *t, const void *data, int count, int is_signed) {
    const __m256i zero = _mm256_setzero_si256(), flip = _mm256_set1_epi16(is_signed ? 0 : -32768);
    __m256i low = _mm256_set1_epi16(32767), high = _mm256_set1_epi16(-32768);
    __m256i sum = zero, squares = zero, zeros = zero;
    int vectors = count / 16;
    for (int i = 0; i < vectors; i++) {
        __m256i raw = load(data, i), x = raw ^ flip;
        __m256i pairs = _mm256_madd_epi16(x, x); /* up to 2^31, so unsigned */
        low = _mm256_min_epi16(low, x), high = _mm256_max_epi16(high, x);
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(x, _mm256_set1_epi16(1)));
        squares += _mm256_srli_epi64(pairs, 32) + _mm256_blend_epi32(pairs, zero, 0xaa);
        zeros = _mm256_sub_epi16(zeros, _mm256_cmpeq_epi16(raw, zero));
    }
    int16_t least = 32767, most = -32768, all_zeros = 0;
    int64_t all_sum = 0, all_squares = 0;
    for (int i = 0; i < 16; i++) {
        least = LANES(int16_t, low)[i] < least ? LANES(int16_t, low)[i] : least;
        most = LANES(int16_t, high)[i] > most ? LANES(int16_t, high)[i] : most;
        all_zeros += LANES(int16_t, zeros)[i];
    }
    for (int i = 0; i < 8; i++) all_sum += LANES(int32_t, sum)[i];
    for (int i = 0; i < 4; i++) all_squares += LANES(int64_t, squares)[i];
    if (vectors)
        add_shifted(t, vectors * 16, is_signed ? 0 : -32768, least, most, all_sum, all_squares,
                    all_zeros);
    return vectors * 16;
}

static inline int add_32_bit_vectors(Totals *t, const void *data, int count, int is_signed) {
    const __m256i flip = _mm256_set1_epi32(is_signed ? 0 : INT32_MIN);
    const double shift = is_signed ? 0 : INT32_MIN;
    __m256i low = _mm256_set1_epi32(INT32_MAX), high = _mm256_set1_epi32(INT32_MIN), zeros = {0};
    __m256d sum = {0}, squares[2] = {{0}, {0}};
    int vectors = count / 8;
    for (int i = 0; i < vectors; i++) {
        __m256i raw = load(data, i), x = raw ^ flip;
        __m256d a = _mm256_cvtepi32_pd(_mm256_castsi256_si128(x)) - shift;
        __m256d b = _mm256_cvtepi32_pd(_mm256_extracti128_si256(x, 1)) - shift;
        low = _mm256_min_epi32(low, x), high = _mm256_max_epi32(high, x);
        sum += a + b, squares[0] += a * a, squares[1] += b * b;
        zeros = _mm256_sub_epi32(zeros, _mm256_cmpeq_epi32(raw, _mm256_setzero_si256()));
    }
    int32_t least = INT32_MAX, most = INT32_MIN;
    for (int i = 0; i < 8; i++) {
        least = LANES(int32_t, low)[i] < least ? LANES(int32_t, low)[i] : least;
        most = LANES(int32_t, high)[i] > most ? LANES(int32_t, high)[i] : most;
        t->zeros += LANES(int32_t, zeros)[i];
    }
    if (vectors) t->min = fmin(t->min, least - shift), t->max = fmax(t->max, most - shift);
    squares[0] += squares[1];
    t->sum += sum[0] + sum[1] + sum[2] + sum[3];
    t->squares += squares[0][0] + squares[0][1] + squares[0][2] + squares[0][3];
    t->count += vectors * 8;
    return vectors * 8;
}

#define ADD_NARROW_VECTORS(t, data, count, is_signed) \
    (sizeof *(data) == 1   ? add_8_bit_vectors        \
     : sizeof *(data) == 2 ? add_16_bit_vectors       \
                           : add_32_bit_vectors)(t, data, count, is_signed)
