/* What runs for each of PyTorch's operators: a key for its stack, views of its tensors, and rows.
 *
 * It knows nothing of PyTorch. A tensor is a `Layout` of storages.py. */
#define PY_SSIZE_T_CLEAN
#define Py_BUILD_CORE_MODULE
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include "interpreter_frames.h"
#include "mapped_log.h"
#include "recorder_api.h"
#include "statistics_api.h"

enum { MOST_AXES = 6, ROW_INPUT = 1, ROW_OUTPUT = 2, BFLOAT16_TYPE = 255 };

/* As store/tensor_rows.py reads it. */
typedef struct {
    int64_t call_id, step, time_ns, shape[MOST_AXES];
    Statistics found;
    int32_t place, slot;
    uint8_t type, ndim, is_measured, note, device, io;
} Row;

typedef struct {
    PyObject_HEAD
    MappedLog log;
    PyObject *recorder; /* it owns the log's budget */
} Rows;

static RecorderApi *recorder_api;

static PyObject *first_argument(_PyInterpreterFrame *frame) {
#if PY_VERSION_HEX >= 0x030E0000
    PyObject *value = PyStackRef_AsPyObjectBorrow(frame->localsplus[0]);
#else
    PyObject *value = frame->localsplus[0];
#endif
    return value && PyCell_Check(value) ? PyCell_GET(value) : value;
}

static uint64_t mix(uint64_t key, const void *address) {
    key = (key ^ (uintptr_t)address) * 0x9E3779B97F4A7C15u;
    return key ^ key >> 29;
}

static PyObject *stack_key(PyObject *module, PyObject *method) {
    uint64_t key = 0;
    for (_PyInterpreterFrame *frame = TOP_FRAME(PyThreadState_Get()); frame; frame = frame->previous) {
        if (IS_ENTRY_FRAME(frame)) continue;
        key = mix(key, INSTRUCTION_OF(frame));
        if ((PyObject *)CODE_OF(frame) == method) key = mix(key, first_argument(frame));
    }
    return PyLong_FromUnsignedLongLong(key);
}

typedef struct {
    char *address;
    PyArray_Descr *dtype;
    int ndim;
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS]; /* in bytes */
} Layout;

static int parse_layout(PyObject *given, Layout *layout) {
    PyObject **items = PyTuple_Check(given) && PyTuple_GET_SIZE(given) == 4 ? &PyTuple_GET_ITEM(given, 0) : NULL;
    if (!items || !PyArray_DescrCheck(items[1]) || !PyTuple_Check(items[2]) || !PyTuple_Check(items[3]) ||
        PyTuple_GET_SIZE(items[2]) != PyTuple_GET_SIZE(items[3]) || PyTuple_GET_SIZE(items[2]) > NPY_MAXDIMS) {
        PyErr_SetString(PyExc_TypeError, "expected (address, dtype, shape, strides)");
        return -1;
    }
    layout->address = PyLong_AsVoidPtr(items[0]);
    layout->dtype = (PyArray_Descr *)items[1];
    layout->ndim = PyTuple_GET_SIZE(items[2]);
    for (int axis = 0; axis < layout->ndim; axis++) {
        layout->shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(items[2], axis));
        layout->strides[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(items[3], axis)) * PyDataType_ELSIZE(layout->dtype);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *host_view(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    static char nothing;
    Layout layout;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a layout and an address");
    char *end = PyLong_AsVoidPtr(args[1]);
    if (parse_layout(args[0], &layout) < 0) return NULL;
    npy_intp reach = PyDataType_ELSIZE(layout.dtype), is_empty = 0;
    for (int axis = 0; axis < layout.ndim; axis++) {
        reach += (layout.shape[axis] - 1) * layout.strides[axis];
        is_empty |= !layout.shape[axis];
    }
    if (!is_empty && (!layout.address || layout.address + reach > end)) Py_RETURN_NONE;
    Py_INCREF(layout.dtype);
    return PyArray_NewFromDescr(&PyArray_Type, layout.dtype, layout.ndim, layout.shape, layout.strides,
                                is_empty ? &nothing : layout.address, 0, NULL);
}

static int parse_statistics(PyObject *given, Statistics *found) {
    if (!PyTuple_Check(given) || PyTuple_GET_SIZE(given) != 11) {
        PyErr_SetString(PyExc_TypeError, "expected statistics");
        return -1;
    }
#define REAL(at) PyFloat_AsDouble(PyTuple_GET_ITEM(given, at))
#define COUNT(at) PyLong_AsLongLong(PyTuple_GET_ITEM(given, at))
    *found = (Statistics){REAL(0), REAL(1), REAL(2), REAL(3), COUNT(4), COUNT(5),
                          COUNT(6), COUNT(7), COUNT(8), COUNT(9), REAL(10)};
    return PyErr_Occurred() ? -1 : 0;
}

/* `seen` is a list of `Seen`. */
static int write_rows(Rows *rows, Row row, PyObject *seen, uint8_t io) {
    if (!PyList_Check(seen)) return PyErr_BadArgument() - 1;
    for (row.slot = 0; row.slot < PyList_GET_SIZE(seen); row.slot++) {
        Layout layout;
        PyObject *item = PyList_GET_ITEM(seen, row.slot);
        if (!PyTuple_Check(item) || PyTuple_GET_SIZE(item) != 3) return PyErr_BadArgument() - 1;
        if (parse_layout(PyTuple_GET_ITEM(item, 1), &layout) < 0) return -1;
        if (parse_statistics(PyTuple_GET_ITEM(item, 2), &row.found) < 0) return -1;
        if (layout.ndim > MOST_AXES) return PyErr_BadArgument() - 1;
        for (int axis = 0; axis < MOST_AXES; axis++) row.shape[axis] = axis < layout.ndim ? layout.shape[axis] : 0;
        row.type = PyTypeNum_ISUSERDEF(layout.dtype->type_num) ? BFLOAT16_TYPE : layout.dtype->type_num;
        row.ndim = layout.ndim;
        Row *stored = mapped_log_reserve(&rows->log, sizeof row);
        if (!stored) return 0;
        *stored = row;
        mapped_log_publish(&stored->io, io);
    }
    return 0;
}

static PyObject *rows_write(Rows *self, PyObject *args) {
    long long call_id, step, time_ns;
    int place;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "LLLiOO", &call_id, &step, &time_ns, &place, &inputs, &outputs)) return NULL;
    Row row = {call_id, step, time_ns, .place = place, .is_measured = 1};
    if (write_rows(self, row, inputs, ROW_INPUT) < 0 || write_rows(self, row, outputs, ROW_OUTPUT) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *rows_nbytes(Rows *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(self->log.length);
}

static PyObject *rows_close(Rows *self, PyObject *unused) {
    mapped_log_close(&self->log);
    Py_RETURN_NONE;
}

static PyObject *rows_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *path;
    PyObject *recorder;
    if (!PyArg_ParseTuple(args, "yO", &path, &recorder)) return NULL;
    DiskBudget *budget = recorder_api->budget_of(recorder);
    Rows *self = budget ? (Rows *)type->tp_alloc(type, 0) : NULL;
    if (!self) return NULL;
    if (mapped_log_open(&self->log, path) < 0) {
        PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
        Py_DECREF(self);
        return NULL;
    }
    self->log.budget = budget;
    self->recorder = Py_NewRef(recorder);
    return (PyObject *)self;
}

/* It leaves the file as it is, since this may be a forked child. */
static void rows_dealloc(Rows *self) {
    mapped_log_abandon(&self->log);
    Py_XDECREF(self->recorder);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef rows_methods[] = {
    {"write", (PyCFunction)rows_write, METH_VARARGS},
    {"nbytes", (PyCFunction)rows_nbytes, METH_NOARGS},
    {"close", (PyCFunction)rows_close, METH_NOARGS},
    {NULL},
};

static PyTypeObject RowsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "gpudebug.libraries.torch._operators.Rows",
    .tp_basicsize = sizeof(Rows),
    .tp_new = rows_new,
    .tp_dealloc = (destructor)rows_dealloc,
    .tp_methods = rows_methods,
};

static PyMethodDef functions[] = {
    {"stack_key", stack_key, METH_O},
    {"host_view", (PyCFunction)host_view, METH_FASTCALL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_operators", NULL, -1, functions};

PyMODINIT_FUNC PyInit__operators(void) {
    import_array();
    PyObject *recorder = PyImport_ImportModule("gpudebug.capture._recorder");
    Py_XDECREF(recorder);
    recorder_api = recorder ? PyCapsule_Import(RECORDER_API_NAME, 0) : NULL;
    PyObject *module = recorder_api ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddType(module, &RowsType) < 0) Py_CLEAR(module);
    return module;
}
