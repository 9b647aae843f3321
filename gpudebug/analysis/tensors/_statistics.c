/* Minimum, maximum, sums, counts and a checksum of an array, in one pass over its memory.
 *
 * The array is cut into blocks that fit the L1 cache. A block that is strided, byte-swapped or of
 * a type without a loop of its own is first converted on the stack. The loops assume that all is
 * finite, which their sums then confirm; only a block that is not takes the careful loop.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <fenv.h>

#include "_statistics_src/blocks.h"
#include "statistics_api.h"

#define RELEASE_GIL_FROM 65536
#define SHORT_ROW 32 /* out of order, each row has a checksum of its own, which would cost more */

static void gather(char *to, const char *from, npy_intp count, npy_intp stride, int itemsize) {
#define GATHER(size) \
    for (npy_intp i = 0; i < count; i++) memcpy(to + i * (size), from + i * stride, (size))
    if (stride == itemsize) return (void)memcpy(to, from, count * itemsize);
    switch (itemsize) {
    case 1: GATHER(1); break;
    case 2: GATHER(2); break;
    case 4: GATHER(4); break;
    case 8: GATHER(8); break;
    default: GATHER(itemsize);
    }
}

static void swap_bytes(char *data, npy_intp nbytes, int width) {
    for (char *item = data; item < data + nbytes; item += width)
        for (int low = 0, high = width - 1; low < high; low++, high--) {
            char byte = item[low];
            item[low] = item[high];
            item[high] = byte;
        }
}

typedef struct {
    int ndim; /* at least 1; the last axis is the innermost */
    npy_intp shape[NPY_MAXDIMS + 1], strides[NPY_MAXDIMS + 1];
    npy_intp steps[NPY_MAXDIMS + 1]; /* the strides of the flat index */
} Walk;

/* The array's axes, merged where they are contiguous; by falling stride if order is no matter. */
static void plan_walk(Walk *walk, PyArrayObject *array, int in_memory_order) {
    int axes[NPY_MAXDIMS], ndim = PyArray_NDIM(array);
    npy_intp *shape = PyArray_DIMS(array), *strides = PyArray_STRIDES(array);
    for (int axis = 0; axis < ndim; axis++) {
        int at = axis;
        for (; in_memory_order && at && labs(strides[axes[at - 1]]) < labs(strides[axis]); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    npy_intp steps[NPY_MAXDIMS];
    for (int axis = ndim - 1; axis >= 0; axis--)
        steps[axis] = axis == ndim - 1 ? 1 : steps[axis + 1] * shape[axis + 1];
    int last = 0;
    walk->shape[0] = walk->steps[0] = 1;
    walk->strides[0] = PyArray_ITEMSIZE(array);
    for (int i = 0; i < ndim; i++) {
        npy_intp length = shape[axes[i]], stride = strides[axes[i]], step = steps[axes[i]];
        if (length == 1) continue;
        if (walk->shape[last] == 1 ||
            (walk->strides[last] == length * stride && walk->steps[last] == length * step))
            walk->shape[last] *= length;
        else
            walk->shape[++last] = length;
        walk->strides[last] = stride, walk->steps[last] = step;
    }
    walk->ndim = last + 1;
}

static int is_in_order(const Walk *walk) {
    for (int axis = 1; axis < walk->ndim; axis++)
        if (walk->steps[axis - 1] < walk->steps[axis]) return 0;
    return 1;
}

/* With `until_found`, stops once it has met the kinds of non-finite value that those totals count. */
static void scan(PyArrayObject *array, const Walk *walk, Kind kind, const float *table,
                 int with_checksum, Totals *totals, const Totals *until_found) {
    _Alignas(64) char block[BLOCK_BYTES];
    int itemsize = PyArray_ITEMSIZE(array), inner = walk->ndim - 1;
    int swapped = PyArray_ISBYTESWAPPED(array), in_order = is_in_order(walk);
    npy_intp length = walk->shape[inner], stride = walk->strides[inner];
    npy_intp capacity = block_capacity(kind, itemsize), filled = 0;
    npy_intp position[NPY_MAXDIMS + 1] = {0};
    int direct = labs(stride) == itemsize && (stride > 0 || !until_found) && !swapped &&
                 PyArray_ISALIGNED(array) && (length >= 256 || inner == 0);
    const char *row = PyArray_BYTES(array);
    npy_intp row_index = 0, step = walk->steps[inner];
    if (direct && stride < 0) {
        row += (length - 1) * stride, stride = -stride;
        row_index += (length - 1) * step, step = -step;
    }

    for (npy_intp rows = PyArray_SIZE(array) / length; rows--;) {
        for (npy_intp done = 0; done < length;) {
            npy_intp count = Py_MIN(length - done, capacity - filled);
            const char *from = row + done * stride;
            uint32_t index = row_index + done * step;
            done += count;
            if (direct) {
                add_block(totals, kind, from, count, table);
                if (with_checksum) add_checksum(totals, kind, from, count, table, index, step);
            } else {
                char *to = block + filled * itemsize;
                gather(to, from, count, stride, itemsize);
                if (swapped) swap_bytes(to, count * itemsize, itemsize >> PyArray_ISCOMPLEX(array));
                if (with_checksum && !in_order) add_checksum(totals, kind, to, count, table, index, step);
                filled += count;
                if (filled < capacity && (rows || done < length)) continue;
                if (with_checksum && in_order)
                    add_checksum(totals, kind, block, filled, table, totals->count, 1);
                add_block(totals, kind, block, filled, table);
                filled = 0;
            }
            if (until_found && (totals->first_nan < 0) == (until_found->first_nan < 0) &&
                (totals->first_inf < 0) == (until_found->first_inf < 0))
                return;
        }
        for (int axis = inner - 1; axis >= 0; axis--) {
            row += walk->strides[axis], row_index += walk->steps[axis];
            if (++position[axis] < walk->shape[axis]) break;
            row -= walk->strides[axis] * walk->shape[axis];
            row_index -= walk->steps[axis] * walk->shape[axis];
            position[axis] = 0;
        }
    }
}

/* Setting them takes as long as a pass over a small array, and is rarely needed. */
static void restore_flags(const fexcept_t *flags) {
    fexcept_t now;
    fegetexceptflag(&now, FE_ALL_EXCEPT);
    if (memcmp(&now, flags, sizeof now)) fesetexceptflag(flags, FE_ALL_EXCEPT);
}

static void add_array(Totals *totals, PyArrayObject *array, Kind kind, const float *table,
                      int with_checksum) {
    Walk walk;
    fexcept_t flags; /* NumPy would report ours as the user's */
    fegetexceptflag(&flags, FE_ALL_EXCEPT);
    plan_walk(&walk, array, 1);
    if (walk.shape[walk.ndim - 1] < SHORT_ROW) plan_walk(&walk, array, 0);
    scan(array, &walk, kind, table, with_checksum, totals, NULL);
    if ((totals->first_nan >= 0 || totals->first_inf >= 0) && !PyArray_IS_C_CONTIGUOUS(array)) {
        Totals in_order = NO_TOTALS;
        plan_walk(&walk, array, 0);
        scan(array, &walk, kind, table, 0, &in_order, totals);
        totals->first_nan = in_order.first_nan;
        totals->first_inf = in_order.first_inf;
    }
    restore_flags(&flags);
}

static Statistics conclude(Totals t) {
    long long finite = t.count - t.nans - t.posinfs - t.neginfs;
    if (!finite) t.min = t.max = NAN;
    return (Statistics){t.min, t.max, finite ? (double)(t.sum / finite) : NAN,
                        finite || !t.count ? (double)sqrtl(t.squares) : NAN, t.nans, t.posinfs,
                        t.neginfs, t.zeros, t.first_nan, t.first_inf, (double)t.checksum};
}

static Statistics statistics_of(PyArrayObject *array, Kind kind, const float *table,
                                int with_checksum) {
    Totals t = NO_TOTALS;
    if (PyArray_SIZE(array) >= RELEASE_GIL_FROM) {
        Py_BEGIN_ALLOW_THREADS
        add_array(&t, array, kind, table, with_checksum);
        Py_END_ALLOW_THREADS
    } else if (PyArray_SIZE(array)) {
        add_array(&t, array, kind, table, with_checksum);
    }
    return conclude(t);
}

static const Kind KINDS[] = {
    [NPY_BOOL] = BOOL, [NPY_BYTE] = INT8, [NPY_UBYTE] = UINT8, [NPY_SHORT] = INT16,
    [NPY_USHORT] = UINT16, [NPY_INT] = INT32, [NPY_UINT] = UINT32,
    [NPY_LONG] = sizeof(long) == 8 ? INT64 : INT32, [NPY_ULONG] = sizeof(long) == 8 ? UINT64 : UINT32,
    [NPY_LONGLONG] = INT64, [NPY_ULONGLONG] = UINT64, [NPY_HALF] = FLOAT16, [NPY_FLOAT] = FLOAT32,
    [NPY_DOUBLE] = FLOAT64, [NPY_LONGDOUBLE] = LONGDOUBLE, [NPY_CFLOAT] = COMPLEX64,
    [NPY_CDOUBLE] = COMPLEX128, [NPY_CLONGDOUBLE] = CLONGDOUBLE,
};

static void of_array(PyObject *object, int with_checksum, Statistics *found) {
    PyArrayObject *array = (PyArrayObject *)object;
    *found = statistics_of(array, KINDS[PyArray_TYPE(array)], NULL, with_checksum);
}

static void of_number(const void *data, int type_number, Statistics *found) {
    Totals t = NO_TOTALS;
    fexcept_t flags;
    fegetexceptflag(&flags, FE_ALL_EXCEPT);
    add_block(&t, KINDS[type_number], data, 1, NULL);
    add_checksum(&t, KINDS[type_number], data, 1, NULL, 0, 1);
    *found = conclude(t);
    restore_flags(&flags);
}

static PyObject *measure(PyObject *module, PyObject *args) {
    PyArrayObject *array;
    int kind;
    const char *table;
    Py_ssize_t table_bytes;
    if (!PyArg_ParseTuple(args, "O!iy#", &PyArray_Type, &array, &kind, &table, &table_bytes))
        return NULL;
    if (kind < 0 || kind >= KIND_COUNT || PyArray_ITEMSIZE(array) != ITEMSIZES[kind] ||
        (kind == BYTE_CODED && table_bytes != 256 * sizeof(float)))
        return PyErr_Format(PyExc_ValueError, "kind %d does not fit this array", kind);

    Statistics s = statistics_of(array, kind, (const float *)table, 1);
    return tuple_of_statistics(&s);
}

static PyMethodDef methods[] = {{"measure", measure, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_statistics", NULL, -1, methods};

PyMODINIT_FUNC PyInit__statistics(void) {
    import_array();
    choose_loops();
    static StatisticsApi api = {of_array, of_number};
    PyObject *module = PyModule_Create(&definition);
    if (module && export_api(module, STATISTICS_MODULE, &api) < 0) Py_CLEAR(module);
    return module;
}
