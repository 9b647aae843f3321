/* Takes NumPy arrays as C arrays, once their layout, item type and length have been checked.
 *
 * The first refusal sets the exception and `failed`, and later calls do nothing. So a function
 * takes all of its arrays, looks at `failed` once, and leaves through `release_arrays`. */
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

enum { MOST_ARRAYS = 16, ANY_LENGTH = -1 };

typedef struct {
    PyObject *const *given; /* they are taken in order */
    Py_buffer views[MOST_ARRAYS];
    int count;
    bool failed;
    Py_ssize_t length; /* in rows, of the array that was taken last */
} Arrays;

/* The type of an array's items, and the size of what the C code reads as one row. */
typedef struct {
    const char *name, *formats; /* the letters of the buffer protocol that stand for the type */
    Py_ssize_t item_size, row_size;
} Items;

#define UINT8S ((Items){"uint8", "B", 1, 1})
#define INT32S ((Items){"int32", "il", 4, 4})
#define INT64S INT64_ROWS(int64_t)
#define UINT64S UINT64_ROWS(uint64_t)
#define FLOAT64S ((Items){"float64", "d", 8, 8})
#define INT64_ROWS(Row) ((Items){"int64", "lq", 8, sizeof(Row)})
#define UINT64_ROWS(Row) ((Items){"uint64", "LQ", 8, sizeof(Row)})
#define RECORDS(Row) ((Items){#Row, "T", sizeof(Row), sizeof(Row)})

/* Whether 0 <= index < length. */
static inline bool is_within(int64_t index, int64_t length) {
    return __builtin_expect((uint64_t)index < (uint64_t)length, 1);
}

/* Raises a ValueError unless the condition holds. It needs the GIL. */
static inline bool require(Arrays *arrays, bool condition, const char *problem) {
    if (!condition && !arrays->failed) {
        PyErr_SetString(PyExc_ValueError, problem);
        arrays->failed = true;
    }
    return !arrays->failed;
}

static inline void start_arrays(Arrays *arrays, PyObject *const *given) {
    arrays->given = given;
    arrays->count = arrays->length = arrays->failed = 0;
}

/* Starts on a tuple that must hold this many arrays. */
static inline void expect_arrays(Arrays *arrays, PyObject *tuple, int count) {
    start_arrays(arrays, PySequence_Fast_ITEMS(tuple));
    arrays->failed = PyTuple_GET_SIZE(tuple) != count || count > MOST_ARRAYS;
    if (arrays->failed) PyErr_Format(PyExc_TypeError, "expected %d arrays", count);
}

static inline void *take_array(Arrays *arrays, const char *name, Items items, Py_ssize_t length,
                               bool writes) {
    if (arrays->failed) return NULL;
    Py_buffer *view = &arrays->views[arrays->count];
    arrays->failed = true;
    if (PyObject_GetBuffer(arrays->given[arrays->count], view, PyBUF_RECORDS_RO) < 0) return NULL;
    arrays->count++;
    const char *format = view->format ? view->format : "B";
    format += strspn(format, PY_LITTLE_ENDIAN ? "@=<" : "@=>");
    bool is_aligned = !view->len || (uintptr_t)view->buf % Py_MIN(items.item_size, 8) == 0;
    if (view->itemsize != items.item_size || !*format || !strchr(items.formats, *format)) {
        PyErr_Format(PyExc_TypeError, "%s must be an array of %s", name, items.name);
    } else if (!PyBuffer_IsContiguous(view, 'C') || !is_aligned) {
        PyErr_Format(PyExc_ValueError, "%s must be contiguous and aligned", name);
    } else if (writes && view->readonly) {
        PyErr_Format(PyExc_ValueError, "%s must be writable", name);
    } else if (view->len % items.row_size) {
        PyErr_Format(PyExc_ValueError, "%s ends in the middle of a row", name);
    } else if (length != ANY_LENGTH && view->len / items.row_size != length) {
        PyErr_Format(PyExc_ValueError, "%s has length %zd, not %zd", name,
                     view->len / items.row_size, length);
    } else {
        arrays->failed = false;
        arrays->length = view->len / items.row_size;
        return view->buf;
    }
    return NULL;
}

static inline const void *take_input(Arrays *arrays, const char *name, Items items,
                                     Py_ssize_t length) {
    return take_array(arrays, name, items, length, false);
}

static inline void *take_output(Arrays *arrays, const char *name, Items items, Py_ssize_t length) {
    return take_array(arrays, name, items, length, true);
}

/* The length of a table of this shape. If there can be no such table, a length that none has. */
static inline Py_ssize_t table_length(int64_t rows, int64_t columns) {
    Py_ssize_t length;
    bool impossible = rows < 0 || columns < 0 || __builtin_mul_overflow(rows, columns, &length);
    return impossible ? PY_SSIZE_T_MAX : length;
}

/* Returns None, or NULL after a failure. */
static inline PyObject *release_arrays(Arrays *arrays) {
    while (arrays->count) PyBuffer_Release(&arrays->views[--arrays->count]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
