/* Stand-ins that live only on the interpreter's stack, where the user's code cannot see them.
 * Being written in C, they add no frame to a traceback. */
#include "tracer.h"

typedef struct {
    PyObject_HEAD
    PyObject *object, *iterator;
    int32_t site;
    int augmented, is_exit;
    Py_ssize_t position, length;
} Proxy;

static PyTypeObject PlaceType, IteratorType, CallableType;

/* Looked up once: the frame that steps an iterator may have other builtins, or none. */
static PyObject *builtin_iter, *builtin_next;

static PyObject *spare; /* most proxies die before the next is made */

static PyObject *new_proxy(PyTypeObject *type, int32_t site, PyObject *object) {
    Proxy *self = spare ? (Proxy *)PyObject_Init(spare, type) : PyObject_GC_New(Proxy, type);
    spare = NULL;
    if (!self) return NULL;
    self->object = Py_NewRef(object);
    self->iterator = NULL;
    self->site = site;
    self->augmented = self->is_exit = 0;
    self->position = self->length = 0;
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

static int proxy_traverse(Proxy *self, visitproc visit, void *arg) {
    Py_VISIT(self->object);
    Py_VISIT(self->iterator);
    return 0;
}

static void proxy_dealloc(Proxy *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->iterator);
    Py_XDECREF(self->object);
    if (spare) PyObject_GC_Del(self);
    else spare = (PyObject *)self;
}

#define PROXY_TYPE(name)                                                                      \
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "gpudebug." name, .tp_basicsize = sizeof(Proxy), \
                                .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,          \
                                .tp_dealloc = (destructor)proxy_dealloc,                      \
                                .tp_traverse = (traverseproc)proxy_traverse

/* A place is the `x` of `x[i]` or `x.name`. In `x[i] += y` it also hands the item to the
 * operator, whose site is the next one, and sees the operator's result. */

PyObject *new_place(int32_t site, PyObject *object, int augmented) {
    PyObject *place = new_proxy(&PlaceType, site, object);
    if (place) ((Proxy *)place)->augmented = augmented;
    return place;
}

static PyObject *loaded(Proxy *self, PyObject *value) {
    if (value && self->augmented && state.active) {
        keep_operand(((int64_t)self->site + 1) * MOST_KEPT, value);
    }
    return value;
}

static int stored(int began, int status) {
    PyObject *done = conclude(began, status < 0 ? NULL : Py_NewRef(Py_None));
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static PyObject *place_getitem(Proxy *self, PyObject *key) {
    int began = begin_access(self->site, "getitem", NULL, (PyObject *[]){self->object, key}, 2);
    return began < 0 ? NULL : loaded(self, conclude(began, PyObject_GetItem(self->object, key)));
}

static int place_setitem(Proxy *self, PyObject *key, PyObject *value) {
    if (self->augmented && end_if_open(value) < 0) return -1;
    PyObject *operands[] = {self->object, key, value};
    int began =
        begin_access(self->site, value ? "setitem" : "delitem", NULL, operands, 2 + !!value);
    if (began < 0) return -1;
    return stored(began, value ? PyObject_SetItem(self->object, key, value)
                               : PyObject_DelItem(self->object, key));
}

static PyObject *place_getattr(Proxy *self, PyObject *name) {
    int is_traced = kind_of(self->object) >= KIND_SCALAR;
    PyObject *member = is_traced ? _PyType_Lookup(Py_TYPE(self->object), name) : NULL;
    int is_method = member && PyType_HasFeature(Py_TYPE(member), Py_TPFLAGS_METHOD_DESCRIPTOR);
    int began =
        is_method || !is_traced ? 0 : begin_access(self->site, "getattr", name, &self->object, 1);
    return began < 0 ? NULL : loaded(self, conclude(began, PyObject_GetAttr(self->object, name)));
}

static int place_setattr(Proxy *self, PyObject *name, PyObject *value) {
    if (self->augmented && end_if_open(value) < 0) return -1;
    PyObject *operands[] = {self->object, value};
    if (kind_of(self->object) < KIND_FOREIGN) return PyObject_SetAttr(self->object, name, value);
    int began = value ? begin_access(self->site, "setattr", name, operands, 2) : 0;
    return began < 0 ? -1 : stored(began, PyObject_SetAttr(self->object, name, value));
}

static PyTypeObject PlaceType = {
    PROXY_TYPE("Place"),
    .tp_getattro = (getattrofunc)place_getattr,
    .tp_setattro = (setattrofunc)place_setattr,
    .tp_as_mapping =
        &(PyMappingMethods){NULL, (binaryfunc)place_getitem, (objobjargproc)place_setitem},
};

/* An iterator logs each step over an array as indexing, and over other objects as `next`. */

PyObject *new_iterator(int32_t site, PyObject *iterable) {
    return new_proxy(&IteratorType, site, iterable);
}

/* Not before Python asks: `zip` does so only once it has all its arguments. */
static PyObject *iterator_start(Proxy *self) {
    if (self->iterator) return Py_NewRef(self);
    PyObject *iterable = self->object;
    Py_ssize_t length = -1;
    int began = 0;
    if (state.active && kind_of(iterable) >= KIND_LIBRARY) {
        PyObject *answer = ask("indexed_length", "(O)", iterable);
        read_answer(answer, "n", &length);
        Py_XDECREF(answer);
        if (!PyErr_Occurred() && length < 0)
            began = begin_call(self->site, builtin_iter, &iterable, 1, NULL);
        if (PyErr_Occurred()) return NULL;
    }
    PyObject *iterator = conclude(began, PyObject_GetIter(iterable));
    if (!iterator) return NULL;
    self->iterator = iterator;
    self->length = length;
    if (length < 0) Py_SETREF(self->object, Py_NewRef(iterator));
    return Py_NewRef(self);
}

static PyObject *iterator_next(Proxy *self) {
    if (!self->iterator) return PyErr_Format(PyExc_TypeError, "iteration has not begun");
    int began = 0;
    if (state.active && self->length < 0) {
        began = begin_call(self->site, builtin_next, (PyObject *[]){self->iterator, Py_None}, 2,
                           NULL);
    } else if (state.active && self->position < self->length) {
        PyObject *index = PyLong_FromSsize_t(self->position++);
        if (!index) return NULL;
        began = begin_access(self->site, "getitem", NULL, (PyObject *[]){self->object, index}, 2);
        Py_DECREF(index);
    }
    if (began < 0) return NULL;
    if (state.interrupts->deliver_before_blocking() < 0) return conclude(began, NULL);
    PyObject *item = PyIter_Next(self->iterator);
    if (item || PyErr_Occurred()) return conclude(began, item);
    Py_XDECREF(conclude(began, Py_NewRef(Py_None)));
    Py_SETREF(self->object, Py_NewRef(self->iterator)); /* as an exhausted iterator lets go */
    return NULL;
}

static PyTypeObject IteratorType = {
    PROXY_TYPE("Iterator"),
    .tp_iter = (getiterfunc)iterator_start,
    .tp_iternext = (iternextfunc)iterator_next,
};

/* A callable sees the arguments of `f(*args, **kwargs)` once Python has spread them. */

PyObject *new_callable(int32_t site, PyObject *function, int is_exit) {
    PyObject *callable = new_proxy(&CallableType, site, function);
    if (callable) ((Proxy *)callable)->is_exit = is_exit;
    return callable;
}

static PyObject *callable_call(Proxy *self, PyObject *arguments, PyObject *keywords) {
    PyObject *operands = PySequence_List(arguments), *names = NULL;
    int began = operands ? 0 : -1;
    if (operands && keywords && PyDict_GET_SIZE(keywords)) {
        PyObject *values = PyDict_Values(keywords);
        names = values ? PySequence_Tuple(keywords) : NULL;
        began = names ? PyList_SetSlice(operands, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, values) : -1;
        Py_XDECREF(values);
    }
    /* A replay leaves a `with` block the ordinary way, whatever ended the original. */
    for (Py_ssize_t i = 0; began == 0 && self->is_exit && i < PyList_GET_SIZE(operands); i++) {
        PyList_SetItem(operands, i, Py_NewRef(Py_None));
    }
    if (began == 0 && state.active && (!keywords || PyArg_ValidateKeywordArguments(keywords))) {
        began = begin_call(self->site, self->object, PySequence_Fast_ITEMS(operands),
                           PyList_GET_SIZE(operands), names);
    }
    Py_XDECREF(operands);
    Py_XDECREF(names);
    if (PyErr_Occurred()) return NULL;
    if (state.interrupts->deliver_before_blocking() < 0) return conclude(began, NULL);
    return conclude(began, PyObject_Call(self->object, arguments, keywords));
}

/* Python's message about a bad `*args` names the function. */
static PyObject *callable_getattr(Proxy *self, PyObject *name) {
    return PyObject_GetAttr(self->object, name);
}

static PyObject *callable_str(Proxy *self) { return PyObject_Str(self->object); }

static PyTypeObject CallableType = {
    PROXY_TYPE("Callable"),
    .tp_str = (reprfunc)callable_str,
    .tp_call = (ternaryfunc)callable_call,
    .tp_getattro = (getattrofunc)callable_getattr,
};

int prepare_proxies(void) {
    PyObject *builtins = PyImport_ImportModule("builtins");
    int ready = builtins && (builtin_iter = PyObject_GetAttrString(builtins, "iter")) &&
                (builtin_next = PyObject_GetAttrString(builtins, "next")) &&
                PyType_Ready(&PlaceType) == 0 && PyType_Ready(&IteratorType) == 0 &&
                PyType_Ready(&CallableType) == 0;
    Py_XDECREF(builtins);
    return ready ? 0 : -1;
}
