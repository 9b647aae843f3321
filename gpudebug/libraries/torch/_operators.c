/* What runs for each of PyTorch's operators. See _operators_src/operators.h and _operators.pyi. */
#define Py_BUILD_CORE_MODULE
#include "_operators_src/operators.h"

#include "interpreter_frames.h"
#include "recorder_api.h"

StatisticsApi *statistics;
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

static PyObject *watch_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Watch *watch = (Watch *)type->tp_alloc(type, 0);
    if (!watch) return NULL;
    watch->rows.fd = -1;
    PyObject *tensor, *parameter, *dtypes, *measure, *twins;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!nw*L", &PyType_Type, &tensor, &PyType_Type, &parameter, &PyDict_Type,
                          &dtypes, &PyTuple_Type, &measure, &PyDict_Type, &twins, &most, &watch->counts,
                          &watch->origin_ns) ||
        !(watch->blocks = PyDict_New())) {
        Py_DECREF(watch);
        return NULL;
    }
    watch->tensor_type = (PyTypeObject *)Py_NewRef(tensor);
    watch->parameter_type = (PyTypeObject *)Py_NewRef(parameter);
    watch->dtypes = Py_NewRef(dtypes), watch->twins = Py_NewRef(twins);
    watch->measure_bfloat16 = Py_NewRef(measure), watch->most_copied_bytes = most;
    return (PyObject *)watch;
}

/* It leaves the file as it is, since this may be a forked child. */
static void watch_dealloc(Watch *watch) {
    mapped_log_abandon(&watch->rows);
    free(watch->spare);
    if (watch->counts.obj) PyBuffer_Release(&watch->counts);
    PyObject *held[] = {watch->blocks, watch->twins, watch->dtypes, watch->measure_bfloat16, watch->recorder,
                        (PyObject *)watch->tensor_type, (PyObject *)watch->parameter_type};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(held); at++) Py_XDECREF(held[at]);
    Py_TYPE(watch)->tp_free(watch);
}

static PyObject *watch_open(Watch *watch, PyObject *args) {
    const char *path;
    PyObject *recorder;
    DiskBudget *budget = PyArg_ParseTuple(args, "yO", &path, &recorder) ? recorder_api->budget_of(recorder) : NULL;
    if (!budget) return NULL;
    if (mapped_log_open(&watch->rows, path) < 0) return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
    watch->rows.budget = budget;
    Py_XSETREF(watch->recorder, Py_NewRef(recorder)); /* it owns the budget */
    Py_RETURN_NONE;
}

static PyObject *watch_close(Watch *watch, PyObject *unused) {
    mapped_log_close(&watch->rows);
    free(watch->spare);
    watch->spare = NULL, watch->spare_bytes = watch->most_copied_bytes = 0;
    PyDict_Clear(watch->blocks);
    watch->rows.budget = NULL;
    Py_CLEAR(watch->recorder);
    Py_RETURN_NONE;
}

static PyObject *watch_listed_bytes(Watch *watch, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(watch->rows.length);
}

static PyObject *watch_stamp(Watch *watch, PyObject *args) {
    PyObject *real;
    long long counter = -1;
    Block *block = PyArg_ParseTuple(args, "O|L", &real, &counter) ? block_of(watch, real) : NULL;
    if (!block) return NULL;
    if (counter >= 0) note_counter(watch, block, counter);
    uint64_t stamp = block->stamp;
    Py_DECREF(block);
    return PyLong_FromUnsignedLongLong(stamp);
}

static PyObject *watch_note_write(Watch *watch, PyObject *real) {
    Block *block = block_of(watch, real);
    if (!block) return NULL;
    note_write(watch, block);
    Py_DECREF(block);
    Py_RETURN_NONE;
}

static PyMethodDef watch_methods[] = {
    {"begin", (PyCFunction)begin_check, METH_FASTCALL},
    {"stamp", (PyCFunction)watch_stamp, METH_VARARGS},
    {"note_write", (PyCFunction)watch_note_write, METH_O},
    {"open", (PyCFunction)watch_open, METH_VARARGS},
    {"close", (PyCFunction)watch_close, METH_NOARGS},
    {"listed_bytes", (PyCFunction)watch_listed_bytes, METH_NOARGS},
    {NULL},
};

static PyTypeObject WatchType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "gpudebug.libraries.torch._operators.Watch",
    .tp_basicsize = sizeof(Watch),
    .tp_new = watch_new,
    .tp_dealloc = (destructor)watch_dealloc,
    .tp_methods = watch_methods,
};

static PyObject *py_is_mapped(PyObject *module, PyObject *args) {
    unsigned long long low, high;
    if (!PyArg_ParseTuple(args, "KK", &low, &high)) return NULL;
    return PyBool_FromLong(is_mapped((char *)(uintptr_t)low, (char *)(uintptr_t)high));
}

static PyMethodDef functions[] = {
    {"stack_key", stack_key, METH_O},
    {"is_mapped", py_is_mapped, METH_VARARGS},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_operators", NULL, -1, functions};

PyMODINIT_FUNC PyInit__operators(void) {
    import_array();
    if (!(recorder_api = import_api(RECORDER_MODULE))) return NULL;
    if (!(statistics = import_api(STATISTICS_MODULE))) return NULL;
    if (intern_names() < 0 || PyType_Ready(&BlockType) < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &WatchType) < 0 || PyModule_AddType(module, &CheckType) < 0))
        Py_CLEAR(module);
    return module;
}
