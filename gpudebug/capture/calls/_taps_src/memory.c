/* Where a NumPy array's bytes lie, and reading those that may be gone. See _taps.pyi. */
#include "tracer.h"

#include <fcntl.h>
#include <sys/syscall.h>

typedef struct {
    Py_ssize_t first, low, high;
} Span;

static Span span_of(PyArrayObject *array) {
    size_t first = (size_t)PyArray_DATA(array), low = first, high = first + PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp length = PyArray_DIM(array, axis), stride = PyArray_STRIDE(array, axis);
        if (!length) return (Span){first, first, first};
        *(stride < 0 ? &low : &high) += (size_t)(length - 1) * (size_t)stride;
    }
    return (Span){first, low, high};
}

/* The array that keeps all of this one's bytes alive, or NULL if they are borrowed. */
PyArrayObject *owner_of(PyArrayObject *array) {
    PyArrayObject *root = array;
    while (PyArray_BASE(root)) {
        if (!PyArray_Check(PyArray_BASE(root))) return NULL;
        root = (PyArrayObject *)PyArray_BASE(root);
    }
    if (!PyArray_CHKFLAGS(root, NPY_ARRAY_OWNDATA)) return NULL;
    if (root == array) return root;
    Span part = span_of(array), whole = span_of(root); /* `resize` may have moved the whole */
    return part.low == part.high || (whole.low <= part.low && part.high <= whole.high) ? root
                                                                                       : NULL;
}

static PyObject *py_is_owned(PyObject *module, PyObject *array) {
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "not an array");
    return PyBool_FromLong(owner_of((PyArrayObject *)array) != NULL);
}

static PyObject *py_span(PyObject *module, PyObject *array) {
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "not an array");
    Span span = span_of((PyArrayObject *)array);
    return Py_BuildValue("nnn", span.first, span.low, span.high);
}

static PyObject *py_memory(PyObject *module, PyObject *arguments) {
    Py_ssize_t low, high;
    if (!PyArg_ParseTuple(arguments, "nn", &low, &high)) return NULL;
    return PyMemoryView_FromMemory(high > low ? (char *)low : "", high > low ? high - low : 0,
                                   PyBUF_READ);
}

/* Where we would fault, the kernel returns an error. A pipe serves where process_vm_readv does
 * not: in sandboxes, and for memory that a driver has mapped. Returns an errno, or 0. */
static int copy_through_pipe(char *to, size_t from, size_t size) {
    int ends[2], error = 0;
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) return errno;
    for (size_t done = 0; done < size && !error;) {
        /* Not `write`, for which a sanitizer would check the memory itself. */
        ssize_t count = syscall(SYS_write, ends[1], from + done, size - done);
        if (count > 0) count = read(ends[0], to + done, count) == count ? count : -1;
        if (count > 0) done += count;
        else error = errno ? errno : EIO;
    }
    close(ends[0]);
    close(ends[1]);
    return error;
}

static PyObject *py_copy_memory(PyObject *module, PyObject *arguments) {
    Py_ssize_t from;
    Py_buffer to;
    if (!PyArg_ParseTuple(arguments, "nw*", &from, &to)) return NULL;
    int error = copy_through_pipe(to.buf, from, to.len);
    PyBuffer_Release(&to);
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

PyMethodDef memory_functions[] = {
    {"is_owned", py_is_owned, METH_O},
    {"span", py_span, METH_O},
    {"memory", py_memory, METH_VARARGS},
    {"copy_memory", py_copy_memory, METH_VARARGS},
    {NULL},
};
