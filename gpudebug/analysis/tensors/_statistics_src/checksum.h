/* The checksum: each finite value times a weight that depends on its flat index, summed. Values that
 * change places change it, while rounding moves it only a little. It is stored, and statistics.cu
 * computes it too, so the weights must stay as docs/recording-format.md gives them.
 *
 * Included after loops.h. The including file defines ADD_CHECKSUM, the name of the entry point. */

typedef uint32_t FourIndices __attribute__((vector_size(16)));
typedef int32_t FourIntegers __attribute__((vector_size(16)));
typedef double FourDoubles __attribute__((vector_size(32)));
typedef int64_t FourMasks __attribute__((vector_size(32)));

/* A quadratic, so that a loop steps through its values with two additions. */
#define WEIGHT_BITS(index) ((index) * (0x9e3779bau * (index) + 0x6a09e667u))
#define IMAGINARY_OFFSET 0x3c6ef373u
#define LANES_AT_ONCE 16

/* Without `careful`, a value that is not finite spoils the result. */
#define WEIGHTED_SUM(name, type, careful)                                                     \
    static double name(const type *data, int count, uint32_t index, uint32_t step) {          \
        FourIndices bits[4], change[4];                                                       \
        FourDoubles sums[4] = {{0}};                                                          \
        uint32_t jump = LANES_AT_ONCE * step, done = 0;                                       \
        uint32_t curve = WEIGHT_BITS(2 * jump) - 2 * WEIGHT_BITS(jump);                       \
        for (uint32_t k = 0; k < 4; k++) {                                                    \
            FourIndices at = index + ((FourIndices){0, 1, 2, 3} + 4 * k) * step;              \
            bits[k] = WEIGHT_BITS(at), change[k] = WEIGHT_BITS(at + jump) - bits[k];          \
        }                                                                                     \
        for (; done + LANES_AT_ONCE <= (uint32_t)count; done += LANES_AT_ONCE)                \
            for (int k = 0; k < 4; k++) {                                                     \
                const type *from = data + done + 4 * k;                                       \
                FourDoubles x = {from[0], from[1], from[2], from[3]};                         \
                FourIntegers w = (FourIntegers)bits[k];                                       \
                if (careful) x = (FourDoubles)((FourMasks)x & (FourMasks)(x - x == 0));       \
                sums[k] += x * (FourDoubles){w[0], w[1], w[2], w[3]};                         \
                bits[k] += change[k], change[k] += curve;                                     \
            }                                                                                 \
        sums[0] += sums[1] + sums[2] + sums[3];                                               \
        double sum = sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3];                       \
        for (; done < (uint32_t)count; done++)                                                \
            if (isfinite(1.0 * data[done]))                                                   \
                sum += (double)data[done] * (int32_t)WEIGHT_BITS(index + done * step);        \
        return sum * 0x1p-31;                                                                 \
    }
WEIGHTED_SUM(weigh_finite_floats, float, 0)
WEIGHTED_SUM(weigh_finite_doubles, double, 0)
WEIGHTED_SUM(weigh_doubles, double, 1)
WEIGHTED_SUM(weigh_floats, float, 1)
WEIGHTED_SUM(weigh_integers, int32_t, 0)

/* Evaluates `value` for each `i` below `count`, and weighs it as a `Wide`. */
#define WEIGH_EACH(value, Wide, weigh, index)                                 \
    for (int done = 0; done < count; done += DOUBLES_PER_BLOCK) {             \
        Wide wide[DOUBLES_PER_BLOCK];                                         \
        int part = count - done;                                              \
        part = part < DOUBLES_PER_BLOCK ? part : DOUBLES_PER_BLOCK;           \
        for (int i = done; i < done + part; i++) wide[i - done] = (value);    \
        t->checksum += weigh(wide, part, (index) + done * step, step);        \
    }
#define ITEM(type, at) ((const type *)data)[at]
#define AS_INTEGERS(value) WEIGH_EACH(value, int32_t, weigh_integers, index)
#define AS_FLOATS(value) WEIGH_EACH(value, float, weigh_floats, index)
#define AS_DOUBLES(value) WEIGH_EACH(value, double, weigh_doubles, index)
#define AS_COMPLEX(type)          \
    AS_DOUBLES(ITEM(type, 2 * i)) \
    WEIGH_EACH(ITEM(type, 2 * i + 1), double, weigh_doubles, index + IMAGINARY_OFFSET)

void ADD_CHECKSUM(Totals *t, Kind kind, const void *data, int count, const float *table,
                  uint32_t index, uint32_t step) {
    if ((kind == FLOAT32 || kind == FLOAT64) && t->first_nan < 0 && t->first_inf < 0) {
        double sum = kind == FLOAT32 ? weigh_finite_floats(data, count, index, step)
                                     : weigh_finite_doubles(data, count, index, step);
        if (isfinite(sum)) {
            t->checksum += sum;
            return;
        }
    }
    switch (kind) {
    case BOOL: AS_INTEGERS(ITEM(uint8_t, i) != 0) break;
    case INT8: AS_INTEGERS(ITEM(int8_t, i)) break;
    case UINT8: AS_INTEGERS(ITEM(uint8_t, i)) break;
    case INT16: AS_INTEGERS(ITEM(int16_t, i)) break;
    case UINT16: AS_INTEGERS(ITEM(uint16_t, i)) break;
    case INT32: t->checksum += weigh_integers(data, count, index, step); break;
    case UINT32: AS_DOUBLES(ITEM(uint32_t, i)) break;
    case INT64: AS_DOUBLES(ITEM(int64_t, i)) break;
    case UINT64: AS_DOUBLES(ITEM(uint64_t, i)) break;
    case FLOAT16: AS_FLOATS(from_half(ITEM(uint16_t, i))) break;
    case BFLOAT16: AS_FLOATS(FROM_BFLOAT(ITEM(uint16_t, i))) break;
    case BYTE_CODED: AS_FLOATS(FROM_TABLE(ITEM(uint8_t, i))) break;
    case FLOAT32: t->checksum += weigh_floats(data, count, index, step); break;
    case FLOAT64: t->checksum += weigh_doubles(data, count, index, step); break;
    case LONGDOUBLE: AS_DOUBLES(ITEM(long double, i)) break;
    case COMPLEX64: AS_COMPLEX(float) break;
    case COMPLEX128: AS_COMPLEX(double) break;
    case CLONGDOUBLE: AS_COMPLEX(long double) break;
    case KIND_COUNT: break;
    }
}
