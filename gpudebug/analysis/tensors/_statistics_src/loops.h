/* The loops, compiled once per instruction set. The including file defines ADD_BLOCK, the name of
 * the entry point, and VECTOR_BYTES. */
#include <float.h>

#include "blocks.h"

#define VECTOR(type) type __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias))
typedef VECTOR(float) Floats;
typedef VECTOR(double) Doubles;
typedef VECTOR(int32_t) FloatMask;
typedef VECTOR(int64_t) DoubleMask;

#define SELECT(mask, a, b) \
    ((__typeof__(a))(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b))))

/* Compilers do not find these instructions in SELECT. */
#if defined(__x86_64__) && VECTOR_BYTES == 32
#define MIN_float(a, b) _mm256_min_ps(a, b)
#define MAX_float(a, b) _mm256_max_ps(a, b)
#define MIN_double(a, b) _mm256_min_pd(a, b)
#define MAX_double(a, b) _mm256_max_pd(a, b)
#else
#define MIN_float(a, b) SELECT((a) < (b), a, b)
#define MAX_float(a, b) SELECT((a) > (b), a, b)
#define MIN_double MIN_float
#define MAX_double MAX_float
#endif

static inline void add_range(Totals *t, double low, double high) {
    t->min = low < t->min ? low : t->min;
    t->max = high > t->max ? high : t->max;
}

static void add_value(Totals *t, long double x) {
    if (isnan(x)) {
        if (!t->nans++) t->first_nan = t->count;
    } else if (isinf(x)) {
        if (t->first_inf < 0) t->first_inf = t->count;
        x > 0 ? t->posinfs++ : t->neginfs++;
    } else {
        add_range(t, x, x);
        t->sum += x;
        t->squares += x * x;
        t->zeros += x == 0;
    }
    t->count++;
}

/* Each returns 0, having added nothing, if the squares left the range of `type`; the first also
 * if a value is not finite. `count` is a multiple of STEP(type). */
#define STEP(type) (2 * VECTOR_BYTES / (int)sizeof(type))

#define FLOAT_LOOPS(type, Vector, Mask, largest)                                              \
    static int add_finite_##type(Totals *t, const type *data, int count) {                    \
        const Vector *v = (const Vector *)data, zero = {0};                                   \
        Vector low = v[0], high = v[0], sum[2] = {zero, zero}, squares[2] = {zero, zero};     \
        Mask zeros = {0};                                                                     \
        for (int i = 0; i < count / STEP(type); i++, v += 2) {                                \
            Vector a = v[0], b = v[1];                                                        \
            __builtin_prefetch((const char *)v + 2048);                                       \
            low = MIN_##type(low, MIN_##type(a, b));                                          \
            high = MAX_##type(high, MAX_##type(a, b));                                        \
            sum[0] += a, sum[1] += b;                                                         \
            squares[0] += a * a, squares[1] += b * b;                                         \
            zeros -= (Mask)(a == zero) + (Mask)(b == zero);                                   \
        }                                                                                     \
        return add_lanes_##type(t, low, high, sum, squares, zeros, count);                    \
    }                                                                                         \
                                                                                              \
    static int add_mixed_##type(Totals *t, const type *data, int count) {                     \
        const Vector *v = (const Vector *)data, zero = {0}, most = zero + largest;            \
        Vector low = most, high = -most, sum[2] = {zero, zero}, squares[2] = {zero, zero};    \
        Mask zeros = {0}, finites = {0}, posinfs = {0}, neginfs = {0};                        \
        for (int i = 0; i < count / STEP(type); i++)                                          \
            for (int half = 0; half < 2; half++) {                                            \
                __builtin_prefetch((const char *)v + 2048);                                   \
                Vector a = *v++;                                                              \
                Mask above = (Mask)(a > most), below = (Mask)(a < -most);                     \
                Mask finite = (Mask)(a == a) & ~(above | below);                              \
                Vector kept = (Vector)((Mask)a & finite);                                     \
                Vector or_nan = (Vector)((Mask)a | ~finite); /* MIN and MAX skip a first NaN */ \
                low = MIN_##type(or_nan, low);                                                \
                high = MAX_##type(or_nan, high);                                              \
                sum[half] += kept, squares[half] += kept * kept;                              \
                zeros -= (Mask)(a == zero), finites -= finite;                                \
                posinfs -= above, neginfs -= below;                                           \
            }                                                                                 \
        long long start = t->count, nans = count, infs = 0;                                   \
        if (!add_lanes_##type(t, low, high, sum, squares, zeros, count)) return 0;            \
        for (int lane = 0; lane < STEP(type) / 2; lane++) {                                   \
            t->posinfs += posinfs[lane], t->neginfs += neginfs[lane];                         \
            infs += posinfs[lane] + neginfs[lane], nans -= finites[lane];                     \
        }                                                                                     \
        t->nans += nans -= infs;                                                              \
        for (int i = 0; nans && t->first_nan < 0 && i < count; i++)                           \
            if (isnan(data[i])) t->first_nan = start + i;                                     \
        for (int i = 0; infs && t->first_inf < 0 && i < count; i++)                           \
            if (isinf(data[i])) t->first_inf = start + i;                                     \
        return 1;                                                                             \
    }                                                                                         \
                                                                                              \
    static int add_vectors_##type(Totals *t, const type *data, int count) {                   \
        int seen_nonfinite = t->first_nan >= 0 || t->first_inf >= 0;                          \
        return !count || (!seen_nonfinite && add_finite_##type(t, data, count)) ||            \
               add_mixed_##type(t, data, count);                                              \
    }

#define ADD_LANES(type, Vector, Mask, tiny)                                                   \
    static inline int add_lanes_##type(Totals *t, Vector low, Vector high, Vector *sum,       \
                                       Vector *squares, Mask zeros, int count) {              \
        double all_sum = 0, all_squares = 0;                                                  \
        type least = low[0], most = high[0];                                                  \
        long long all_zeros = 0;                                                              \
        for (int lane = 0; lane < STEP(type) / 2; lane++) {                                   \
            all_sum += (double)sum[0][lane] + sum[1][lane];                                   \
            all_squares += (double)squares[0][lane] + squares[1][lane];                       \
            least = low[lane] < least ? low[lane] : least;                                    \
            most = high[lane] > most ? high[lane] : most;                                     \
            all_zeros += zeros[lane];                                                         \
        }                                                                                     \
        int underflowed = all_squares < tiny && (least < 0 || most > 0);                      \
        if (!isfinite(all_squares) || underflowed) return 0;                                  \
        if (least <= most) add_range(t, least, most);                                         \
        t->sum += all_sum, t->squares += all_squares;                                         \
        t->zeros += all_zeros, t->count += count;                                             \
        return 1;                                                                             \
    }

ADD_LANES(float, Floats, FloatMask, 1e-28)
ADD_LANES(double, Doubles, DoubleMask, 1e-280)
FLOAT_LOOPS(float, Floats, FloatMask, FLT_MAX)
FLOAT_LOOPS(double, Doubles, DoubleMask, DBL_MAX)

#define DOUBLES_PER_BLOCK (BLOCK_BYTES / (int)sizeof(double))

/* Diffusion and decay leave whole blocks whose squares underflow. Scaling those up is exact. */
static int add_tiny_doubles(Totals *t, const double *data, int count) {
    double scaled[DOUBLES_PER_BLOCK];
    Totals part = NO_TOTALS;
    for (int i = 0; i < count; i++) scaled[i] = data[i] * 0x1p640;
    if (!add_finite_double(&part, scaled, count)) return 0;
    add_range(t, part.min * 0x1p-640, part.max * 0x1p-640);
    t->sum += part.sum * 0x1p-640L, t->squares += part.squares * 0x1p-640L * 0x1p-640L;
    t->zeros += part.zeros, t->count += count;
    return 1;
}

static void add_doubles(Totals *t, const double *data, int count) {
    int whole = count - count % STEP(double);
    int is_added = add_vectors_double(t, data, whole) || add_tiny_doubles(t, data, whole);
    for (int i = is_added ? whole : 0; i < count; i++) add_value(t, data[i]);
}

#define ADD_AS_DOUBLES(t, data, count)                                        \
    for (int done = 0; done < (count); done += DOUBLES_PER_BLOCK) {           \
        double wide[DOUBLES_PER_BLOCK];                                       \
        int part = (count) - done;                                            \
        part = part < DOUBLES_PER_BLOCK ? part : DOUBLES_PER_BLOCK;           \
        for (int i = 0; i < part; i++) wide[i] = (data)[done + i];            \
        add_doubles(t, wide, part);                                           \
    }

static void add_floats(Totals *t, const float *data, int count) {
    int whole = count - count % STEP(float);
    if (add_vectors_float(t, data, whole)) data += whole, count -= whole;
    ADD_AS_DOUBLES(t, data, count)
}

#ifndef ADD_NARROW_VECTORS
#define ADD_NARROW_VECTORS(t, data, count, is_signed) 0
#endif

/* Exact sums: `Sum` and `Squares` hold those of a whole block. */
#define INTEGER_LOOP(name, type, Sum, Squares)                                \
    static void name(Totals *t, const type *data, int count) {                \
        int done = ADD_NARROW_VECTORS(t, data, count, (type)-1 < 0);          \
        if (done == count) return;                                            \
        data += done, count -= done;                                          \
        type low = data[0], high = low;                                       \
        Sum sum = 0;                                                          \
        Squares squares = 0;                                                  \
        uint16_t zeros = 0;                                                   \
        for (int i = 0; i < count; i++) {                                     \
            type x = data[i];                                                 \
            low = x < low ? x : low;                                          \
            high = x > high ? x : high;                                       \
            sum += x, squares += (Sum)x * x, zeros += x == 0;                 \
        }                                                                     \
        add_range(t, low, high);                                              \
        t->sum += sum, t->squares += squares;                                 \
        t->zeros += zeros, t->count += count;                                 \
    }
INTEGER_LOOP(add_int8, int8_t, int32_t, int32_t)
INTEGER_LOOP(add_uint8, uint8_t, int32_t, int32_t)
INTEGER_LOOP(add_int16, int16_t, int32_t, int64_t)
INTEGER_LOOP(add_uint16, uint16_t, uint32_t, uint64_t)

#define INT32_LOOP(name, type)                                                \
    static void name(Totals *t, const type *data, int count) {                \
        int taken = ADD_NARROW_VECTORS(t, data, count, (type)-1 < 0);         \
        ADD_AS_DOUBLES(t, data + taken, count - taken)                        \
    }
INT32_LOOP(add_int32, int32_t)
INT32_LOOP(add_uint32, uint32_t)

static void add_bools(Totals *t, const uint8_t *data, int count) {
    uint16_t zeros = 0;
    for (int i = 0; i < count; i++) zeros += !data[i];
    add_range(t, !zeros, zeros < count);
    t->sum += count - zeros, t->squares += count - zeros;
    t->zeros += zeros, t->count += count;
}

/* AVX2 cannot convert 64-bit integers, but small ones can be added to the bits of 1.5 * 2^52. */
static int add_small_int64(Totals *t, const uint64_t *data, int count, uint64_t offset) {
    double wide[DOUBLES_PER_BLOCK];
    uint64_t spread = 0;
    for (int i = 0; i < count; i++) {
        union { uint64_t bits; double value; } x = {data[i] + 0x4338000000000000};
        wide[i] = x.value - 0x1.8p52;
        spread |= data[i] + offset;
    }
    if (spread >> 51) return 0;
    add_doubles(t, wide, count);
    return 1;
}

static inline float from_bits(uint32_t bits) {
    return (union { uint32_t bits; float value; }){bits}.value;
}

static inline float from_half(uint16_t half) {
    uint32_t magnitude = half & 0x7fff, sign = (uint32_t)(half & 0x8000) << 16;
    union { float value; uint32_t bits; } subnormal = {(int32_t)magnitude * 0x1p-24f};
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    uint32_t is_subnormal = -(uint32_t)(magnitude < 0x400);
    return from_bits(sign | (subnormal.bits & is_subnormal) | (normal & ~is_subnormal));
}

/* A complex number is NaN if either part is, even beside an infinite one. */
static void add_complex(Totals *t, long double real, long double imaginary) {
    add_value(t, isnan(real) || isnan(imaginary) ? NAN : hypotl(real, imaginary));
}

#define COMPLEX_LOOP(name, type)                                              \
    static void name(Totals *t, const type *data, int count) {                \
        double wide[DOUBLES_PER_BLOCK];                                       \
        int64_t out_of_range = 0;                                             \
        for (int i = 0; i < count; i++) {                                     \
            double real = data[2 * i], imaginary = data[2 * i + 1];           \
            double square = real * real + imaginary * imaginary;              \
            wide[i] = square;                                                 \
            out_of_range |= (square > DBL_MAX) |                              \
                            ((square < 1e-290) & ((real != 0) | (imaginary != 0))); \
        }                                                                     \
        if (out_of_range) {                                                   \
            for (int i = 0; i < count; i++) add_complex(t, data[2 * i], data[2 * i + 1]); \
            return;                                                           \
        }                                                                     \
        take_roots(wide, count);                                              \
        add_doubles(t, wide, count);                                          \
    }

static inline void take_roots(double *data, int count) {
    int i = 0;
#if defined(__x86_64__) && VECTOR_BYTES == 32 /* sqrt() sets errno, so it is not vectorised */
    for (; i + 4 <= count; i += 4)
        *(Doubles *)(data + i) = _mm256_sqrt_pd(*(Doubles *)(data + i));
#endif
    for (; i < count; i++) data[i] = sqrt(data[i]);
}

COMPLEX_LOOP(add_complex64, float)
COMPLEX_LOOP(add_complex128, double)

#define ADD_AS_FLOATS(type, convert)                                                  \
    {                                                                                 \
        float wide[BLOCK_BYTES / sizeof(float)];                                      \
        for (int i = 0; i < count; i++) wide[i] = convert(((const type *)data)[i]);   \
        add_floats(t, wide, count);                                                   \
    }
#define FROM_BFLOAT(bits) from_bits((uint32_t)(bits) << 16)
#define FROM_TABLE(code) table[code]

void ADD_BLOCK(Totals *t, Kind kind, const void *data, int count, const float *table) {
    const long double *longs = data;
    switch (kind) {
    case BOOL: add_bools(t, data, count); break;
    case INT8: add_int8(t, data, count); break;
    case UINT8: add_uint8(t, data, count); break;
    case INT16: add_int16(t, data, count); break;
    case UINT16: add_uint16(t, data, count); break;
    case INT32: add_int32(t, data, count); break;
    case UINT32: add_uint32(t, data, count); break;
    case INT64:
        if (!add_small_int64(t, data, count, 1ull << 50))
            ADD_AS_DOUBLES(t, (const int64_t *)data, count)
        break;
    case UINT64:
        if (!add_small_int64(t, data, count, 0)) ADD_AS_DOUBLES(t, (const uint64_t *)data, count)
        break;
    case FLOAT16: ADD_AS_FLOATS(uint16_t, from_half) break;
    case BFLOAT16: ADD_AS_FLOATS(uint16_t, FROM_BFLOAT) break;
    case BYTE_CODED: ADD_AS_FLOATS(uint8_t, FROM_TABLE) break;
    case FLOAT32: add_floats(t, data, count); break;
    case FLOAT64: add_doubles(t, data, count); break;
    case COMPLEX64: add_complex64(t, data, count); break;
    case COMPLEX128: add_complex128(t, data, count); break;
    case LONGDOUBLE:
        for (int i = 0; i < count; i++) add_value(t, longs[i]);
        break;
    case CLONGDOUBLE:
        for (int i = 0; i < count; i++) add_complex(t, longs[2 * i], longs[2 * i + 1]);
        break;
    case KIND_COUNT: break;
    }
}
