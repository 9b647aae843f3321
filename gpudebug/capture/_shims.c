/* Runs Python hooks around compiled functions, getters and slots. See _shims.pyi.
 *
 * As in _recorder_src/intercept.c, the C function pointer itself is replaced, so no Python object
 * changes. A hook has returned before the original runs, so it is in no stack or traceback. */

#include <Python.h>

#include "compiled_functions.h"
#include "recorder_api.h"

typedef enum { UNARY, GETTER, SINGLE, FAST, TERNARY, CONVENTIONS } Convention;

typedef struct {
    void **slot, *original;
    Convention convention;
    PyObject *hook; /* NULL once it is removed */
    int even_if_muted;
} Shim;

/* An entry is never reused for another slot: a subclass may have inherited its entrance. */
static Shim shims[MOST_HOOKS];
static int shim_count;
static RecorderApi *recorder;

/* What to call with the result, or None. NULL if the hook raised. */
static PyObject *before(const Shim *shim, PyObject *self, PyObject *args, PyObject *keywords) {
    if (!shim->hook || (recorder->is_muted() && !shim->even_if_muted)) Py_RETURN_NONE;
    PyObject *hook = Py_NewRef(shim->hook), *frame = (PyObject *)PyEval_GetFrame();
    PyObject *then = PyObject_CallFunctionObjArgs(hook, frame ? frame : Py_None,
                                                  self ? self : Py_None, args ? args : Py_None,
                                                  keywords ? keywords : Py_None, NULL);
    Py_DECREF(hook);
    return then;
}

/* Consumes both. */
static PyObject *after(PyObject *then, PyObject *result) {
    if (result && then != Py_None) Py_SETREF(result, PyObject_CallOneArg(then, result));
    Py_DECREF(then);
    return result;
}

#define AROUND(i, args, keywords, Type, ...)                               \
    PyObject *then = before(&shims[i], self, args, keywords);              \
    return then ? after(then, ((Type)shims[i].original)(__VA_ARGS__)) : NULL

#define DEFINE_ENTRANCES(i)                                                                        \
    static PyObject *unary_##i(PyObject *self) { AROUND(i, NULL, NULL, unaryfunc, self); }         \
    static PyObject *getter_##i(PyObject *self, void *closure) {                                   \
        AROUND(i, NULL, NULL, getter, self, closure);                                              \
    }                                                                                              \
    static PyObject *single_##i(PyObject *self, PyObject *argument) {                              \
        AROUND(i, NULL, NULL, PyCFunction, self, argument);                                        \
    }                                                                                              \
    static PyObject *fast_##i(PyObject *self, PyObject *const *args, Py_ssize_t n, PyObject *kw) { \
        AROUND(i, NULL, NULL, FastFunction, self, args, n, kw);                                    \
    }                                                                                              \
    static PyObject *ternary_##i(PyObject *self, PyObject *args, PyObject *keywords) {             \
        AROUND(i, args, keywords, ternaryfunc, self, args, keywords);                              \
    }
EACH_INDEX(DEFINE_ENTRANCES)

#define LIST_ENTRANCES(i) {unary_##i, getter_##i, single_##i, fast_##i, ternary_##i},
static void *const entrances[][CONVENTIONS] = {EACH_INDEX(LIST_ENTRANCES)};

static Shim slot_of_type(PyTypeObject *type, const char *name) {
    if (!strcmp(name, "__repr__")) return (Shim){(void **)&type->tp_repr, NULL, UNARY};
    if (!strcmp(name, "__str__")) return (Shim){(void **)&type->tp_str, NULL, UNARY};
    if (!strcmp(name, "__int__") && type->tp_as_number) {
        return (Shim){(void **)&type->tp_as_number->nb_int, NULL, UNARY};
    }
    if (!strcmp(name, "__call__") && !(type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL)) {
        return (Shim){(void **)&type->tp_call, NULL, TERNARY};
    }
    return (Shim){0};
}

/* Cython 0.29, which built CuPy 13, puts a method beside some slots. */
static int stands_for_slot(PyObject *member) {
    if (!Py_IS_TYPE(member, &PyMethodDescr_Type)) return Py_IS_TYPE(member, &PyWrapperDescr_Type);
    return ((PyMethodDescrObject *)member)->d_method->ml_flags & METH_COEXIST;
}

static Shim slot_of_member(PyObject *member) {
    if (Py_IS_TYPE(member, &PyGetSetDescr_Type)) {
        return (Shim){(void **)&((PyGetSetDescrObject *)member)->d_getset->get, NULL, GETTER};
    }
    PyMethodDef *definition = definition_of(member);
    void **slot = definition ? (void **)&definition->ml_meth : NULL;
    switch (definition ? definition->ml_flags : 0) {
    case METH_NOARGS:
    case METH_O: return (Shim){slot, NULL, SINGLE};
    case METH_FASTCALL | METH_KEYWORDS: return (Shim){slot, NULL, FAST};
    case METH_VARARGS | METH_KEYWORDS: return (Shim){slot, NULL, TERNARY};
    default: return (Shim){0};
    }
}

static PyObject *py_add(PyObject *module, PyObject *args) {
    PyObject *owner, *hook;
    const char *name;
    int even_if_muted = 0;
    if (!PyArg_ParseTuple(args, "OsO|p", &owner, &name, &hook, &even_if_muted)) return NULL;
    if (!PyCallable_Check(hook)) return PyErr_Format(PyExc_TypeError, "a hook must be callable");
    PyObject *member = PyObject_GetAttrString(owner, name);
    if (!member) return NULL;
    int is_slot = PyType_Check(owner) && stands_for_slot(member);
    Shim found = is_slot ? slot_of_type((PyTypeObject *)owner, name) : slot_of_member(member);
    Py_DECREF(member);
    int index = 0;
    while (index < shim_count && shims[index].slot != found.slot) index++;
    if (!found.slot || !*found.slot || index == MOST_HOOKS) {
        return PyErr_Format(PyExc_TypeError, "%s is compiled in a way that cannot be watched", name);
    }
    Shim *shim = &shims[index];
    if (index == shim_count) *shim = found, shim_count++, Py_INCREF(owner);
    if (shim->hook) return PyErr_Format(PyExc_ValueError, "%s has a hook already", name);
    void *entrance = entrances[index][shim->convention];
    if (*shim->slot != entrance) shim->original = *shim->slot;
    *shim->slot = entrance;
    shim->hook = Py_NewRef(hook), shim->even_if_muted = even_if_muted;
    return PyLong_FromLong(index);
}

static PyObject *py_remove(PyObject *module, PyObject *number) {
    int index;
    if (!PyArg_Parse(number, "i", &index)) return NULL;
    if (index < 0 || index >= shim_count) return PyErr_Format(PyExc_IndexError, "no such shim");
    Shim *shim = &shims[index];
    if (*shim->slot == entrances[index][shim->convention]) *shim->slot = shim->original;
    Py_CLEAR(shim->hook);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"add", py_add, METH_VARARGS},
    {"remove", py_remove, METH_O},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_shims", NULL, -1, functions};

PyMODINIT_FUNC PyInit__shims(void) {
    if (!(recorder = import_api(RECORDER_MODULE))) return NULL;
    return PyModule_Create(&definition);
}
