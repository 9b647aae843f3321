/* The L2 norm and the largest magnitude of float32 values in host memory, in one pass.
 *
 * PyTorch needs two operators for these, and a tensor for each result, which together take several
 * times as long as the pass itself.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define BLOCK 4096 /* values whose squares are summed in float32 */
#define AHEAD 512  /* values; the processor's own prefetching stops at the end of each page */
#define RELEASE_GIL_FROM (1 << 20)
#define INFINITY_BITS 0x7f800000

typedef struct {
    double squares;
    int32_t peak; /* the bits of a magnitude, which as integers put NaN above inf */
} Size;

static Size add_exactly(Size size, const char *data, Py_ssize_t start, Py_ssize_t end) {
    double sums[4] = {size.squares};
    for (Py_ssize_t at = start; at < end; at++) {
        float value;
        int32_t bits;
        memcpy(&value, data + at * sizeof value, sizeof value);
        memcpy(&bits, &value, sizeof bits);
        sums[at % 4] += (double)value * value;
        size.peak = Py_MAX(size.peak, bits & INT32_MAX);
    }
    size.squares = sums[0] + sums[1] + sums[2] + sums[3];
    return size;
}

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) static Size scan_avx2(const char *data, Py_ssize_t count) {
    Size size = {0, 0};
    Py_ssize_t at = 0;
    __m256i peaks = _mm256_setzero_si256(), magnitude = _mm256_set1_epi32(INT32_MAX);
    while (at + 64 <= count) {
        __m256 sums[8] = {0};
        for (Py_ssize_t end = Py_MIN(count, at + BLOCK); at + 64 <= end; at += 64) {
            for (int part = 0; part < 8; part++) {
                const char *from = data + (at + 8 * part) * sizeof(float);
                if (part % 2 == 0) __builtin_prefetch((void *)((uintptr_t)from + 4 * AHEAD));
                __m256 values = _mm256_loadu_ps((const float *)from);
                sums[part] = _mm256_fmadd_ps(values, values, sums[part]);
                peaks = _mm256_max_epi32(peaks, _mm256_castps_si256(values) & magnitude);
            }
        }
        for (int part = 1; part < 8; part++) sums[0] += sums[part];
        for (int lane = 0; lane < 8; lane++) size.squares += sums[0][lane];
    }
    int32_t lanes[8];
    memcpy(lanes, &peaks, sizeof lanes);
    for (int lane = 0; lane < 8; lane++) size.peak = Py_MAX(size.peak, lanes[lane]);
    return add_exactly(size, data, at, count);
}
#endif

static Size size_of(const char *data, Py_ssize_t count) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        Size size = scan_avx2(data, count);
        int has_overflowed = isinf(size.squares) && size.peak < INFINITY_BITS;
        int has_underflowed = size.peak && size.squares < 1e-30;
        if (!has_overflowed && !has_underflowed) return size;
    }
#endif
    return add_exactly((Size){0, 0}, data, 0, count);
}

static PyObject *measure(PyObject *module, PyObject *const *args, Py_ssize_t arg_count) {
    if (arg_count != 2) return PyErr_Format(PyExc_TypeError, "it takes an address and a count");
    const char *data = PyLong_AsVoidPtr(args[0]);
    Py_ssize_t count = PyErr_Occurred() ? 0 : PyLong_AsSsize_t(args[1]);
    if (PyErr_Occurred()) return NULL;
    if (!data || count < 0) return PyErr_Format(PyExc_ValueError, "there is nothing to measure");

    Size size;
    if (count >= RELEASE_GIL_FROM) {
        Py_BEGIN_ALLOW_THREADS
        size = size_of(data, count);
        Py_END_ALLOW_THREADS
    } else {
        size = size_of(data, count);
    }
    float peak;
    memcpy(&peak, &size.peak, sizeof peak);
    return Py_BuildValue("dd", sqrt(size.squares), (double)peak);
}

static PyMethodDef methods[] = {{"measure", (PyCFunction)(void *)measure, METH_FASTCALL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_sizes", NULL, -1, methods};

PyMODINIT_FUNC PyInit__sizes(void) { return PyModule_Create(&definition); }
