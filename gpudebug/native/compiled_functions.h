/* For hooks that replace the C function pointer of a compiled function. */
#pragma once

#include <Python.h>

typedef PyObject *(*FastFunction)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

/* C has no closures, so each hook has an index, and functions of its own. */
enum { MOST_HOOKS = 32 };
#define EACH_INDEX(X)                                                                         \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)     \
    X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23) X(24) X(25) X(26) X(27) X(28) X(29) X(30) \
    X(31)

/* NULL unless it is a compiled function. */
static inline PyMethodDef *definition_of(PyObject *function) {
    if (Py_IS_TYPE(function, &PyMethodDescr_Type)) return ((PyMethodDescrObject *)function)->d_method;
    /* Cython's own function type begins with a PyCFunctionObject, unless built for the stable ABI. */
    const char *type = Py_TYPE(function)->tp_name;
    if (PyCFunction_Check(function) ||
        (strstr(type, "cython_function_or_method") && !strstr(type, "limited"))) {
        return ((PyCFunctionObject *)function)->m_ml;
    }
    return NULL;
}
