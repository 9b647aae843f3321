/* Finds every function that is alive.
 *
 * Each traced cell begins with this. `gc.get_objects()` would list all other objects too, which
 * takes three more passes over the heap. */
#define Py_BUILD_CORE_MODULE
#include "tracer.h"

#if PY_VERSION_HEX >= 0x030C0000
#define visit_objects PyUnstable_GC_VisitObjects
#else
#include <internal/pycore_interp.h>

static void visit_objects(int (*goes_on)(PyObject *, void *), void *argument) {
    for (int age = 0; age < NUM_GENERATIONS; age++) {
        PyGC_Head *ring = &PyInterpreterState_Get()->gc.generations[age].head;
        for (PyGC_Head *at = _PyGCHead_NEXT(ring); at != ring; at = _PyGCHead_NEXT(at))
            if (!goes_on((PyObject *)(at + 1), argument)) return;
    }
}
#endif

/* It runs no Python code and makes nothing that the collector tracks, so the ring stays whole. */
static int add_function(PyObject *object, void *functions) {
    return !PyFunction_Check(object) || PyList_Append(functions, object) == 0;
}

/* The list for a file's functions, or None if they are not wanted. A borrowed reference. */
static PyObject *list_for(PyObject *filename, PyObject *by_file, PyObject *is_wanted) {
    PyObject *list = PyDict_GetItemWithError(by_file, filename);
    if (list || PyErr_Occurred()) return list;
    PyObject *answer = PyObject_CallOneArg(is_wanted, filename);
    if (!answer) return NULL;
    list = answer == Py_True ? PyList_New(0) : Py_NewRef(Py_None);
    int has_failed = !list || PyDict_SetItem(by_file, filename, list) < 0;
    Py_DECREF(answer);
    Py_XDECREF(list);
    return has_failed ? NULL : list;
}

PyObject *py_functions_by_file(PyObject *module, PyObject *is_wanted) {
    PyObject *functions = PyList_New(0), *by_file = functions ? PyDict_New() : NULL;
    if (by_file) visit_objects(add_function, functions);
    if (PyErr_Occurred()) Py_CLEAR(by_file);
    for (Py_ssize_t i = 0; by_file && i < PyList_GET_SIZE(functions); i++) {
        PyObject *function = PyList_GET_ITEM(functions, i);
        PyObject *code = Py_NewRef(PyFunction_GET_CODE(function));
        PyObject *list = list_for(((PyCodeObject *)code)->co_filename, by_file, is_wanted);
        if (!list || (list != Py_None && PyList_Append(list, function) < 0)) Py_CLEAR(by_file);
        Py_DECREF(code);
    }
    Py_XDECREF(functions);
    return by_file;
}
