#include "intercept.h"

#include "compiled_functions.h"

/* An entry is never reused for another slot: a thread may still be inside it after restoring. */
static Intercept intercepts[MOST_HOOKS];
static int intercept_count;

PyObject *proceed(const Call *call) {
    const Intercept *it = call->intercept;
    if (it->kind == INTERCEPT_DEALLOC) {
        ((destructor)it->original)(call->self);
        Py_RETURN_NONE;
    }
    if (it->kind == INTERCEPT_INIT) {
        if (((initproc)it->original)(call->self, call->tuple, call->keywords) < 0) return NULL;
        Py_RETURN_NONE;
    }
    if (it->convention == METH_O) return ((PyCFunction)it->original)(call->self, call->first);
    return ((FastFunction)it->original)(call->self, call->args, call->count, call->keywords);
}

static PyObject *enter_fast(Intercept *it, PyObject *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *names) {
    PyObject *first = count || (names && PyTuple_GET_SIZE(names)) ? args[0] : NULL;
    return it->handler(&(Call){it, self, first, args, count, NULL, names});
}

static int enter_init(Intercept *it, PyObject *self, PyObject *tuple, PyObject *keywords) {
    Py_ssize_t count = PyTuple_GET_SIZE(tuple);
    PyObject *first = count ? PyTuple_GET_ITEM(tuple, 0) : NULL;
    PyObject *result = it->handler(&(Call){it, self, first, NULL, count, tuple, keywords});
    Py_XDECREF(result);
    return result ? 0 : -1;
}

#define DEFINE_ENTRANCES(i)                                                                    \
    static PyObject *fast_##i(PyObject *self, PyObject *const *args, Py_ssize_t count,         \
                              PyObject *names) {                                               \
        return enter_fast(&intercepts[i], self, args, count, names);                           \
    }                                                                                          \
    static PyObject *single_##i(PyObject *self, PyObject *argument) {                          \
        return enter_fast(&intercepts[i], self, &argument, 1, NULL);                           \
    }                                                                                          \
    static int init_##i(PyObject *self, PyObject *tuple, PyObject *keywords) {                 \
        return enter_init(&intercepts[i], self, tuple, keywords);                              \
    }                                                                                          \
    static void dealloc_##i(PyObject *self) {                                                  \
        Py_XDECREF(enter_fast(&intercepts[i], self, NULL, 0, NULL));                           \
    }
EACH_INDEX(DEFINE_ENTRANCES)

#define LIST_ENTRANCES(i) {fast_##i, single_##i, init_##i, dealloc_##i},
static const struct {
    void *fast, *single, *init, *dealloc;
} entrances[] = {EACH_INDEX(LIST_ENTRANCES)};

static void *entrance(int index) {
    const Intercept *it = &intercepts[index];
    if (it->kind == INTERCEPT_INIT) return entrances[index].init;
    if (it->kind == INTERCEPT_DEALLOC) return entrances[index].dealloc;
    return it->convention == METH_O ? entrances[index].single : entrances[index].fast;
}

int intercept(PyObject *target, InterceptKind kind, Handler handler) {
    Intercept found = {kind, 0, handler, target, NULL, NULL};
    if (kind == INTERCEPT_FUNCTION) {
        PyMethodDef *definition = definition_of(target);
        found.convention = definition ? definition->ml_flags : 0;
        if (found.convention == METH_O || found.convention == (METH_FASTCALL | METH_KEYWORDS)) {
            found.slot = (void **)&definition->ml_meth;
        }
    } else if (PyType_Check(target)) {
        PyTypeObject *type = (PyTypeObject *)target;
        if (kind == INTERCEPT_DEALLOC) found.slot = (void **)&type->tp_dealloc;
        else if (!type->tp_vectorcall) found.slot = (void **)&type->tp_init; /* else bypassed */
    }
    int index = 0;
    while (index < intercept_count && intercepts[index].slot != found.slot) index++;
    if (!found.slot || index == MOST_HOOKS) {
        PyErr_Format(PyExc_TypeError, "%R is compiled in a way that cannot be watched", target);
        return -1;
    }
    if (index == intercept_count) {
        found.original = *found.slot;
        intercepts[intercept_count++] = found;
        Py_INCREF(target);
    }
    *found.slot = entrance(index);
    return 0;
}

void restore_intercepts(void) {
    for (int index = 0; index < intercept_count; index++) {
        *intercepts[index].slot = intercepts[index].original;
    }
}
