/* Puts a handler in front of a compiled function, or of a type's __init__ or deallocation.
 *
 * The C function pointer itself is replaced. So references that were taken earlier are covered,
 * in every thread, and no Python object changes its identity or its type. */
#pragma once

#include <Python.h>

typedef struct Intercept Intercept;

/* A call in any of the supported conventions. `first` is its first argument, or NULL. */
typedef struct {
    const Intercept *intercept;
    PyObject *self, *first;
    PyObject *const *args;
    Py_ssize_t count;
    PyObject *tuple, *keywords;
} Call;

typedef PyObject *(*Handler)(const Call *call);
typedef enum { INTERCEPT_FUNCTION, INTERCEPT_INIT, INTERCEPT_DEALLOC } InterceptKind;

struct Intercept {
    InterceptKind kind;
    int convention; /* a function's METH_ flags */
    Handler handler;
    PyObject *target;
    void **slot, *original;
};

int intercept(PyObject *target, InterceptKind kind, Handler handler);
void restore_intercepts(void);

/* Makes the original call. For __init__ and deallocation, success is None. */
PyObject *proceed(const Call *call);
