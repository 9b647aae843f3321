/* Code that runs without taps: which call started it, and what it does outside the process. */
#include "tracer.h"

enum { MOST_LAZY_TYPES = 32, MOST_SCANNED_ITEMS = 32 };

/* Whether untraced code is handed an array or a library's object, be it inside a container. */
static int is_lent(PyObject *value, int depth) {
    int is_dict = PyDict_CheckExact(value);
    if (!is_dict && !PyList_CheckExact(value) && !PyTuple_CheckExact(value)) {
        return kind_of(value) >= KIND_LIBRARY;
    }
    int found = 0;
    Py_ssize_t position = 0;
    for (int i = 0; depth && !found && i < MOST_SCANNED_ITEMS; i++) {
        PyObject *item = NULL;
        if (is_dict) PyDict_Next(value, &position, NULL, &item);
        else if (i < PySequence_Fast_GET_SIZE(value)) item = PySequence_Fast_GET_ITEM(value, i);
        if (!item) break;
        found = is_lent(Py_NewRef(item), depth - 1);
        Py_DECREF(item);
    }
    return found;
}

static void enter_origin(int32_t origin) {
    state.origin = state.last_origin = origin;
    state.origin_frame = running_frame();
}

/* Arrays that are born from here until the call's `end` are put down to it. */
int note_origin(const Operation *operation) {
    uint64_t site = (uint64_t)operation->site + 1, target = (uint64_t)operation->callee.target + 2;
    int32_t origin = int_map_get(&state.origins, site, target);
    if (origin < 0) {
        int32_t place = site_constant(operation->site);
        if (place >= 0)
            origin = take_number(ask("origin", "(ii)", place, operation->callee.target));
        if (origin < 0) return tell(NULL);
        int_map_put(&state.origins, site, target, origin);
    }
    enter_origin(origin);
    return 0;
}

static int fingerprint_if_needed(void) {
    return state.used_since_untraced ? untraced_code_runs() : 0;
}

int before_untraced(const Operation *operation) {
    if (is_paused()) return 0;
    if (note_origin(operation) < 0) return -1;
    int given = 0;
    for (Py_ssize_t i = 0; i < operation->count; i++) {
        given = given || is_lent(operation->operands[i], 2);
    }
    if (given && tell(ask("lend", "(iN)", state.origin,
                          list_of(operation->operands, operation->count))) < 0) {
        return -1;
    }
    return fingerprint_if_needed();
}

/* The first item stands for a container. */
static int holds_float(PyObject *value, int depth) {
    if (PyFloat_Check(value) || PyComplex_Check(value)) return 1;
    PyObject *first = NULL;
    Py_ssize_t position = 0;
    if (PyDict_Check(value)) PyDict_Next(value, &position, NULL, &first);
    else if ((PyList_Check(value) || PyTuple_Check(value)) && PySequence_Fast_GET_SIZE(value)) {
        first = PySequence_Fast_GET_ITEM(value, 0);
    }
    return first && depth && holds_float(first, depth - 1);
}

/* A number leaves no snapshot to show that it came from a call that a replay lacks. */
int after_untraced(int32_t origin, PyObject *result) {
    if (!state.logging || !holds_float(result, 2) || is_paused()) return 0;
    return tell(ask("gave_number", "(i)", origin));
}

/* An iterator such as `map` calls its function whenever it is stepped, by whatever code. Once one
 * has been given a function without taps, each step of its type counts as untraced code. A subclass
 * may inherit the hook, so the originals are kept for good. */
static struct {
    PyTypeObject *type;
    iternextfunc original;
    int32_t origin;
    uint64_t session;
} lazy_types[MOST_LAZY_TYPES];

static PyObject *step_lazily(PyObject *iterator) {
    int i = 0;
    while (!PyObject_TypeCheck(iterator, lazy_types[i].type)) i++;
    if (lazy_types[i].session == state.session && current_call() < 0 && !is_paused()) {
        if (state.origin < 0 || state.origin_frame == running_frame()) {
            enter_origin(lazy_types[i].origin);
        }
        if (fingerprint_if_needed() < 0) return NULL;
    }
    return lazy_types[i].original(iterator);
}

static void watch_steps(PyTypeObject *type) {
    int i = 0;
    while (i < MOST_LAZY_TYPES && lazy_types[i].type && lazy_types[i].type != type) i++;
    if (i == MOST_LAZY_TYPES || !state.logging || state.origin < 0) return;
    if (!lazy_types[i].type) {
        lazy_types[i].type = (PyTypeObject *)Py_NewRef(type);
        lazy_types[i].original = type->tp_iternext;
    }
    lazy_types[i].origin = state.origin;
    lazy_types[i].session = state.session;
    if (type->tp_iternext != step_lazily && patch(&type->tp_iternext, step_lazily) < 0) {
        note_lack_of_memory();
    }
}

/* The type of iterator that the function makes, if it is one of Python's own. */
static PyTypeObject *lazy_type(PyObject *function) {
    if (PyCFunction_Check(function)) {
        int is_iter = strcmp(((PyCFunctionObject *)function)->m_ml->ml_name, "iter") == 0;
        return is_iter ? &PyCallIter_Type : NULL;
    }
    PyTypeObject *type = PyType_Check(function) ? (PyTypeObject *)function : NULL;
    int is_in_c = type && PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE);
    return is_in_c && type->tp_iternext ? type : NULL;
}

/* Python's own functions write to no array, but a function that they are given may: the first
 * argument of `map`, or the `key` of `sorted`. */
int before_pythons_own(const Operation *operation) {
    Py_ssize_t named = operation->keywords ? PyTuple_GET_SIZE(operation->keywords) : 0;
    for (Py_ssize_t i = 0; i < operation->count; i++) {
        PyObject *operand = operation->operands[i];
        if (!Py_TYPE(operand)->tp_call || PyType_Check(operand)) continue;
        PyTypeObject *lazy = lazy_type(operation->function);
        if ((!lazy && i < operation->count - named) || is_paused()) continue;
        Operation inner = *operation;
        if (resolve_callee(operand, &inner.callee) < 0) return -1;
        if (inner.callee.action == CALLEE_QUIET) continue;
        if (before_untraced(&inner) < 0) return -1;
        if (lazy) watch_steps(lazy);
    }
    return 0;
}

/* In C, because a hook cannot be removed, and every `id()` of the process comes through it. */
static int audited(const char *event, PyObject *arguments, void *unused) {
    static const char *families[] = {"open",    "os.",      "socket.",     "subprocess.",
                                     "shutil.", "sqlite3.", "webbrowser.", "builtins.input"};
    if (!state.active) return 0;
    if (strcmp(event, "exec") == 0 && !is_busy()) return tell(ask("executes", "(O)", arguments));
    if (!state.guarded_calls || is_busy()) return 0;
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        if (strncmp(event, families[i], strlen(families[i])) == 0) {
            return tell(ask("audited", "(sO)", event, arguments));
        }
    }
    return 0;
}

int listen_to_audits(void) {
    static int is_listening;
    if (is_listening) return 0;
    is_listening = 1;
    return PySys_AddAuditHook(audited, NULL);
}

static PyObject *py_last_origin(PyObject *module, PyObject *unused) {
    return PyLong_FromLong(state.last_origin);
}

PyMethodDef untraced_functions[] = {
    {"last_origin", py_last_origin, METH_NOARGS},
    {NULL},
};
