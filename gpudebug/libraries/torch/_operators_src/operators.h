/* Checking PyTorch's operators: the part that a healthy one on the host never leaves.
 *
 * It links to nothing of PyTorch's, and reads tensors through their Python methods. Whatever it
 * cannot read, it leaves to Python. */
#pragma once

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL gpudebug_operators_array_api
#include <Python.h>
#include <numpy/arrayobject.h>

#include "mapped_log.h"
#include "tensor_rows.h"

enum { READINGS = 3, CHECKSUMMED_RUNS = 4, RATIONED_BYTES = 1 << 20, VAST_BYTES = 1 << 30 };

typedef struct {
    char *address;
    PyArray_Descr *dtype; /* the watch holds it */
    int ndim;
    npy_intp shape[MOST_AXES], strides[MOST_AXES]; /* in bytes */
    npy_intp nbytes, reach;                        /* of its items; from the first to past the last */
} Layout;

typedef struct {
    Layout layout;
    Statistics found;
    char has_checksum;
} Reading;

/* Stands for a storage. Once that is gone, it may come to stand for another with the same id. */
typedef struct {
    PyObject_HEAD
    PyObject *real; /* a weak reference */
    uint64_t stamp; /* changes with each write that we know of */
    long long counter; /* PyTorch's own, which tells of other writes; -1 if not known */
    int count;         /* of readings so far; the last few are kept */
    Reading readings[READINGS];
} Block;

/* One for each dispatch mode. */
typedef struct {
    PyObject_HEAD
    PyObject *blocks, *twins; /* by the id of a storage: its Block, and its `Storage` in Python */
    PyObject *dtypes;         /* NumPy's, by PyTorch's */
    PyTypeObject *tensor_type, *parameter_type;
    PyObject *measure_bfloat16; /* a function, and its arguments after the array */
    PyObject *recorder;
    Py_buffer counts;
    MappedLog rows;
    Py_ssize_t sweep_at;
    uint64_t stamps;
    long long origin_ns;
    char *spare; /* for the next copies of what an operator overwrites */
    size_t spare_bytes, most_copied_bytes;
} Watch;

/* An input or an output. It does not keep its tensor alive. */
typedef struct {
    PyObject *real;
    const void *tensor; /* only its id */
    Layout layout;
    Statistics found;
    Py_ssize_t copy_at; /* or -1 */
    char is_written;
} Seen;

extern StatisticsApi *statistics;
extern PyTypeObject BlockType, CheckType;

/* tensors.c. The functions that return int give 0 for what Python must look at, and set no error. */
enum { IS_OUTPUT = 1, IS_INDEXED = 2, WITH_CHECKSUM = 4 };
int intern_names(void);
Block *block_of(Watch *watch, PyObject *real);
void note_write(Watch *watch, Block *block);
void note_counter(Watch *watch, Block *block, long long counter);
int is_mapped(char *low, char *high);
int is_on_host(Watch *watch, PyObject *tensor);
int note_tensor_written(Watch *watch, PyObject *tensor);
int look(Watch *watch, PyObject *tensor, int how, Seen *seen);
PyObject *view_of(const Layout *layout, char *address);
PyObject *layout_tuple(const Layout *layout);

/* checks.c */
PyObject *begin_check(Watch *watch, PyObject *const *args, Py_ssize_t count);
