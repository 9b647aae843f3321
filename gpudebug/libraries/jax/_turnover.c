/* Asks for a sample whenever a JAX array is made or dropped. _turnover.pyi describes it.
 *
 * Both happen deep inside JAX's C++, where an array may be half made and locks may be held. So
 * nothing is looked at here: the main thread takes the sample between two of its own steps. */

#include <Python.h>

#include "system_clock.h"

static PyTypeObject *watched;
static allocfunc original_alloc;
static destructor original_dealloc, python_dealloc;
static PyObject *take_sample; /* NULL while nothing is watched */
static int is_requested;
static double resting_until_s;

static double now_s(void) { return monotonic_ns() * 1e-9; }

static int run_sample(void *unused) {
    PyObject *function = Py_XNewRef(take_sample);
    PyObject *rest = function ? PyObject_CallNoArgs(function) : NULL;
    double rest_s = rest ? PyFloat_AsDouble(rest) : 0;
    resting_until_s = rest_s > 0 ? now_s() + rest_s : 0;
    Py_XDECREF(rest);
    Py_XDECREF(function);
    is_requested = 0; /* only now, as a sample makes and drops arrays itself */
    /* The stack or the memory may have run out, which must not reach the user's code. Ctrl-C must. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return PyErr_Occurred() ? -1 : 0;
}

static void request_sample(void) {
    if (is_requested || (resting_until_s && now_s() < resting_until_s)) return;
    is_requested = Py_AddPendingCall(run_sample, NULL) == 0;
}

static PyObject *hooked_alloc(PyTypeObject *type, Py_ssize_t count) {
    PyObject *array = original_alloc(type, count);
    request_sample();
    return array;
}

static void hooked_dealloc(PyObject *array) {
    original_dealloc(array);
    request_sample();
}

static PyObject *watch(PyObject *module, PyObject *args) {
    PyTypeObject *type;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &type, &function)) return NULL;
    if (!PyCallable_Check(function)) return PyErr_Format(PyExc_TypeError, "%R is no function", function);
    /* All classes that are written in Python share a deallocator, which would call ours again. */
    if (type->tp_dealloc == python_dealloc || !type->tp_alloc || (watched && watched != type)) {
        return PyErr_Format(PyExc_TypeError, "%R cannot be watched", type);
    }
    if (!watched) {
        watched = (PyTypeObject *)Py_NewRef(type);
        original_alloc = type->tp_alloc;
        original_dealloc = type->tp_dealloc;
    }
    type->tp_alloc = hooked_alloc;
    type->tp_dealloc = hooked_dealloc;
    resting_until_s = 0;
    Py_XSETREF(take_sample, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *unwatch(PyObject *module, PyObject *unused) {
    if (watched) {
        watched->tp_alloc = original_alloc;
        watched->tp_dealloc = original_dealloc;
    }
    Py_CLEAR(take_sample);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"watch", watch, METH_VARARGS, NULL},
    {"unwatch", unwatch, METH_NOARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_turnover", NULL, -1, functions};

PyMODINIT_FUNC PyInit__turnover(void) {
    PyObject *plain = PyObject_CallFunction((PyObject *)&PyType_Type, "s(){}", "plain");
    if (!plain) return NULL;
    python_dealloc = ((PyTypeObject *)plain)->tp_dealloc;
    Py_DECREF(plain);
    return PyModule_Create(&definition);
}
