/* Finds every function that is alive, but for those that `gc.freeze()` has set aside.
 *
 * Each traced cell begins with this. `gc.get_objects()` would list all other objects too, which
 * takes three more passes over the heap. */
#define Py_BUILD_CORE_MODULE
#include "tracer.h"

#if PY_VERSION_HEX >= 0x030C0000
#define visit_objects PyUnstable_GC_VisitObjects
#else
#include <internal/pycore_interp.h>

#define AHEAD_BYTES 1024

/* Nearly every step misses the cache. So it walks from both ends, which wait at the same time, and
 * fetches what lies ahead: objects that were made in turn are often neighbours. */
static void visit_ring(PyGC_Head *ring, int (*goes_on)(PyObject *, void *), void *argument) {
    for (PyGC_Head *front = ring, *back = ring; (front = _PyGCHead_NEXT(front)) != back;) {
        __builtin_prefetch((void *)((uintptr_t)front + AHEAD_BYTES));
        if (!goes_on((PyObject *)(front + 1), argument)) return;
        if ((back = _PyGCHead_PREV(back)) == front) return;
        __builtin_prefetch((void *)((uintptr_t)back - AHEAD_BYTES));
        if (!goes_on((PyObject *)(back + 1), argument)) return;
    }
}

static void visit_objects(int (*goes_on)(PyObject *, void *), void *argument) {
    struct _gc_runtime_state *collector = &PyInterpreterState_Get()->gc;
    for (int age = 0; age < NUM_GENERATIONS; age++)
        visit_ring(&collector->generations[age].head, goes_on, argument);
}
#endif

/* It runs no Python code and makes nothing that the collector tracks, so the ring stays whole. */
static int add_function(PyObject *object, void *functions) {
    return !PyFunction_Check(object) || PyList_Append(functions, object) == 0;
}

/* The list for a file's functions, or None if they are not wanted. A borrowed reference.
 * `known` has the answer for each file so far, and `by_file` only the lists. */
static PyObject *list_for(PyObject *filename, PyObject *known, PyObject *by_file,
                          PyObject *is_wanted) {
    PyObject *list = PyDict_GetItemWithError(known, filename);
    if (list || PyErr_Occurred()) return list;
    PyObject *answer = PyObject_CallOneArg(is_wanted, filename);
    if (!answer) return NULL;
    list = answer == Py_True ? PyList_New(0) : Py_NewRef(Py_None);
    int has_failed = !list || PyDict_SetItem(known, filename, list) < 0 ||
                     (list != Py_None && PyDict_SetItem(by_file, filename, list) < 0);
    Py_DECREF(answer);
    Py_XDECREF(list);
    return has_failed ? NULL : list;
}

PyObject *py_functions_by_file(PyObject *module, PyObject *is_wanted) {
    PyObject *functions = PyList_New(0), *known = functions ? PyDict_New() : NULL;
    PyObject *by_file = known ? PyDict_New() : NULL;
    if (by_file) visit_objects(add_function, functions);
    if (PyErr_Occurred()) Py_CLEAR(by_file);
    for (Py_ssize_t i = 0; by_file && i < PyList_GET_SIZE(functions); i++) {
        PyObject *function = PyList_GET_ITEM(functions, i);
        PyObject *code = Py_NewRef(PyFunction_GET_CODE(function));
        PyObject *list = list_for(((PyCodeObject *)code)->co_filename, known, by_file, is_wanted);
        if (!list || (list != Py_None && PyList_Append(list, function) < 0)) Py_CLEAR(by_file);
        Py_DECREF(code);
    }
    Py_XDECREF(known);
    Py_XDECREF(functions);
    return by_file;
}
