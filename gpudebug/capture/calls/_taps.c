/* The taps that rewritten code calls. expressions.py and statements.py show where each goes.
 *
 * A tap hands back the value that it was given, so the operation itself still runs in the user's
 * frame. While nothing is being traced that is all that it does. */
#define IMPORTS_NUMPY
#include "_taps_src/checks.h"

#include <pthread.h>

#define TAP(name) \
    static PyObject *tap_##name(PyObject *module, PyObject *const *args, Py_ssize_t count)

/* A tap that needs so many arguments, of which the first may have to be a site or a key. Code that
 * was tapped in another process has other sites, so they are checked while tracing is on. */
#define CHECKED_TAP(name, least, numbers_per_site)                                                 \
    static inline PyObject *run_##name(PyObject *module, PyObject *const *args, Py_ssize_t count); \
    TAP(name) {                                                                                    \
        int fits =                                                                                 \
            count >= (least) && (!(numbers_per_site) || !state.active ||                           \
                                 is_number_below(args[0], site_count * (numbers_per_site)));       \
        return fits ? run_##name(module, args, count) : refuse(#name);                             \
    }                                                                                              \
    static inline PyObject *run_##name(PyObject *module, PyObject *const *args, Py_ssize_t count)
#define SITE_TAP(name) CHECKED_TAP(name, 2, 1)

State state = {.log.fd = -1};
Site *sites;
static int32_t site_capacity, site_count;

/* Sites and keys are small enough for one digit, which saves a call into Python. */
enum { MOST_SITES = (1 << PyLong_SHIFT) / MOST_KEPT };

static inline int32_t site_of(PyObject *number) {
#if PY_VERSION_HEX >= 0x030C0000
    return (int32_t)PyUnstable_Long_CompactValue((PyLongObject *)number);
#else
    return (int32_t)(Py_SIZE(number) * ((PyLongObject *)number)->ob_digit[0]);
#endif
}

static inline int is_number_below(PyObject *number, int32_t limit) {
    if (!PyLong_CheckExact(number)) return 0;
#if PY_VERSION_HEX >= 0x030C0000
    if (!PyUnstable_Long_IsCompact((PyLongObject *)number)) return 0;
#else
    if ((size_t)Py_SIZE(number) > 1) return 0;
#endif
    return (uint32_t)site_of(number) < (uint32_t)limit;
}

static PyObject *refuse(const char *tap) {
    return PyErr_Format(PyExc_TypeError, "the tap '%s' got an unknown site or the wrong operands",
                        tap);
}

/* Operands wait here from their evaluation to their operation, while the interpreter's stack owns
 * them. One that an exception strands is replaced before it could be read. */
typedef struct {
    uint64_t frame;
    int64_t key;
    PyObject *operand;
} Kept;

/* The latest few are in `recent`. One that is pushed out of there moves to `older`. */
enum { RECENT_OPERANDS = 61 };
static Kept recent[RECENT_OPERANDS];
static PyObject **older;
static int32_t older_capacity, older_used, older_free = -1;

static void keep_longer(Kept kept) {
    int32_t slot = int_map_get(&state.kept, kept.frame, kept.key);
    if (slot < 0) {
        if ((slot = older_free) >= 0) older_free = (int32_t)(intptr_t)older[slot];
        else if (reserve_slot(&older, &older_capacity, older_used, sizeof *older) == 0)
            slot = older_used++;
        if (int_map_put(&state.kept, kept.frame, kept.key, slot) < 0) return note_lack_of_memory();
    }
    older[slot] = kept.operand;
}

void keep_operand(int64_t key, PyObject *operand) {
    Kept *kept = &recent[(uint64_t)key % RECENT_OPERANDS];
    if (kept->operand) keep_longer(*kept);
    *kept = (Kept){running_frame(), key, operand};
}

static PyObject *take_operand(int64_t key) {
    uint64_t frame = running_frame();
    Kept *kept = &recent[(uint64_t)key % RECENT_OPERANDS];
    PyObject *operand = kept->operand;
    if (operand && kept->frame == frame && kept->key == key) return kept->operand = NULL, operand;
    int32_t slot = int_map_pop(&state.kept, frame, key);
    if (slot < 0) return NULL;
    operand = older[slot];
    older[slot] = (PyObject *)(intptr_t)older_free;
    older_free = slot;
    return operand;
}

static inline int is_inert(PyObject *value) {
    PyTypeObject *type = Py_TYPE(value);
    return type == &PyLong_Type || type == &PyFloat_Type || type == &PyUnicode_Type ||
           type == &PyBool_Type || type == &PyComplex_Type || value == Py_None;
}

/* A name without a value is left for the user's code to miss, in its own time. */
static int is_inert_global(PyObject *name) {
    PyObject *globals = PyEval_GetGlobals();
    PyObject *value = globals ? PyDict_GetItem(globals, name) : NULL;
    return value && is_inert(value);
}

static PyObject *are_inert(PyObject *names, PyObject *const *values, Py_ssize_t count) {
    if (!PyTuple_CheckExact(names)) return refuse("plain");
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!is_inert(values[i])) Py_RETURN_FALSE;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++) {
        if (!is_inert_global(PyTuple_GET_ITEM(names, i))) Py_RETURN_FALSE;
    }
    Py_RETURN_TRUE;
}

/* These two start with the names of globals that cannot be read early. */
CHECKED_TAP(plain, 1, 0) {
    return state.active ? are_inert(args[0], args + 1, count - 1) : Py_NewRef(Py_True);
}

CHECKED_TAP(quiet, 2, 0) {
    if (!state.active) Py_RETURN_TRUE;
    Callee callee;
    if (resolve_callee(args[1], &callee) < 0) return NULL;
    if (callee.action != CALLEE_QUIET && callee.action != CALLEE_IF_GIVEN_ARRAYS) Py_RETURN_FALSE;
    if (args[1] == checking.print && checking.checker) Py_RETURN_FALSE;
    return are_inert(args[0], args + 2, count - 2);
}

static PyObject *tap_is_ndarray(PyObject *module, PyObject *value) {
    return PyBool_FromLong(PyArray_CheckExact(value));
}

CHECKED_TAP(keep, 2, MOST_KEPT) {
    if (state.active) keep_operand(site_of(args[0]), args[1]);
    return Py_NewRef(args[1]);
}

static inline int begin_site(int32_t site, PyObject *const *operands, Py_ssize_t count) {
    if (checking.open) check_drop_own();
    if (sites[site].form == SITE_CALL) {
        return begin_call(site, operands[0], operands + 1, count - 1, sites[site].keywords);
    }
    if (is_inert(operands[0]) && is_inert(operands[count - 1])) return 0;
    return begin_operator(site, operands, count);
}

SITE_TAP(begin) {
    if (!state.active) return Py_NewRef(args[1]);
    int32_t site = site_of(args[0]);
    int earlier = sites[site].kept, complete = 1, status = 0;
    if (earlier) {
        if (earlier + count - 1 > MOST_KEPT) return refuse("begin");
        PyObject *operands[MOST_KEPT];
        for (int i = 0; i < earlier; i++) {
            complete &= (operands[i] = take_operand((int64_t)site * MOST_KEPT + i)) != NULL;
        }
        for (Py_ssize_t i = 1; i < count; i++) operands[earlier + i - 1] = args[i];
        if (complete) status = begin_site(site, operands, earlier + count - 1);
    } else {
        status = begin_site(site, args + 1, count - 1);
    }
    return status < 0 ? NULL : Py_NewRef(args[1]);
}

/* For `name += value`, where the value has to be handed back but is the second operand. */
CHECKED_TAP(begin_swapped, 3, 1) {
    int failed =
        state.active && begin_operator(site_of(args[0]), (PyObject *[]){args[2], args[1]}, 2) < 0;
    return failed ? NULL : Py_NewRef(args[1]);
}

static PyObject *tap_end(PyObject *module, PyObject *result) {
    int32_t ended = state.origin >= 0 && state.origin_frame == running_frame() ? state.origin : -1;
    if (ended >= 0) state.origin = -1;
    if ((state.open_calls || checking.open) && end_if_open(result) < 0) return NULL;
    return ended >= 0 && after_untraced(ended, result) < 0 ? NULL : Py_NewRef(result);
}

SITE_TAP(bind) {
    Tracked *entry = state.logging && !is_inert(args[1]) ? find_tracked(args[1]) : NULL;
    if (entry) {
        int32_t record[] = {entry->id, is_paused() ? -1 : site_constant(site_of(args[0]))};
        if (record[1] < 0) return PyErr_Occurred() ? NULL : Py_NewRef(args[1]);
        write_record(RECORD_BIND, record, sizeof record);
        int is_local = sites[site_of(args[0])].target > 0;
        if (is_local && (entry = find_tracked(args[1]))) entry->is_local = 1;
    }
    return Py_NewRef(args[1]);
}

SITE_TAP(load) {
    if (!state.active || kind_of(args[1]) < KIND_SCALAR) return Py_NewRef(args[1]);
    return new_place(site_of(args[0]), args[1], 0);
}

SITE_TAP(store) {
    if (!state.active || kind_of(args[1]) < KIND_FOREIGN) return Py_NewRef(args[1]);
    return new_place(site_of(args[0]), args[1], 0);
}

SITE_TAP(update) {
    return state.active ? new_place(site_of(args[0]), args[1], 1) : Py_NewRef(args[1]);
}

SITE_TAP(truth) {
    PyObject *value = args[1];
    if (PyBool_Check(value) || !state.active || kind_of(value) != KIND_LIBRARY) {
        return Py_NewRef(value);
    }
    int began = begin_access(site_of(args[0]), "truth", NULL, &value, 1);
    if (began < 0) return NULL;
    int truth = PyObject_IsTrue(value);
    return conclude(began, truth < 0 ? NULL : PyBool_FromLong(truth));
}

/* A third argument is the function that gets the iterable, if that is meant to be `zip`. */
SITE_TAP(iterate) {
    PyObject *value = args[1];
    int kind = state.active ? kind_of(value) : KIND_PLAIN;
    int is_iterable = Py_TYPE(value)->tp_iter || PySequence_Check(value);
    int is_wanted =
        count < 3 || args[2] == (PyObject *)&PyZip_Type || args[2] == (PyObject *)&PyEnum_Type;
    if ((kind < KIND_LIBRARY && kind != KIND_FOREIGN) || !is_iterable || !is_wanted ||
        (is_paused() && !is_checking())) {
        return Py_NewRef(value);
    }
    return new_iterator(site_of(args[0]), value);
}

SITE_TAP(spread) {
    Callee callee = {CALLEE_QUIET};
    if (state.active && resolve_callee(args[1], &callee) < 0) return NULL;
    int is_lazy = callee.special && PyType_Check(args[1]) && ((PyTypeObject *)args[1])->tp_iternext;
    int is_watched = is_lazy || (args[1] == checking.print && is_checking());
    if (callee.action == CALLEE_QUIET && !is_watched) return Py_NewRef(args[1]);
    return new_callable(site_of(args[0]), args[1], 0);
}

static PyObject *answer_or(PyObject *answer, PyObject *value) {
    return answer || PyErr_Occurred() ? answer : Py_NewRef(value);
}

SITE_TAP(context) {
    int is_traced = state.active && (kind_of(args[1]) == KIND_LIBRARY || find_tracked(args[1]));
    if (!is_traced || is_paused()) return Py_NewRef(args[1]);
    return answer_or(ask("context", "(OO)", args[0], args[1]), args[1]);
}

static PyObject *tap_adopt(PyObject *module, PyObject *function) {
    int status = state.active ? swap_code(function) : 1;
    if (status) return status < 0 ? NULL : Py_NewRef(function);
    return answer_or(ask("adopt_function", "(O)", function), function);
}

CHECKED_TAP(settling, 2, 0) {
    if (state.open_calls) settle(args[1] == Py_None ? NULL : args[1]);
    if (checking.open) check_settle();
    Py_RETURN_NONE;
}

/* In a handler, or in a `finally` block. */
TAP(settled) {
    if (state.open_calls) {
        PyObject *error = PyErr_GetHandledException();
        settle(error);
        Py_XDECREF(error);
    }
    if (checking.open) check_settle();
    return Py_NewRef(count ? args[0] : Py_None);
}

int caller_is_tapped(void) {
    PyFrameObject *running = PyEval_GetFrame(), *caller = running ? PyFrame_GetBack(running) : NULL;
    if (!caller) return 0;
    PyCodeObject *code = PyFrame_GetCode(caller);
    int found = 0;
    for (Py_ssize_t i = 0; !found && i < PyTuple_GET_SIZE(code->co_names); i++) {
        PyObject *name = PyTuple_GET_ITEM(code->co_names, i);
        found = PyUnicode_GET_LENGTH(name) && PyUnicode_READ_CHAR(name, 0) == '@';
    }
    Py_DECREF(code);
    Py_DECREF(caller);
    return found;
}

/* A function is about to return this value. */
static PyObject *tap_returning(PyObject *module, PyObject *value) {
    return checking.open && check_leaving(value) < 0 ? NULL : Py_NewRef(value);
}

/* A function returns or yields, perhaps to untraced code. */
TAP(leave) {
    int is_unseen = state.used_since_untraced && !is_paused() && !caller_is_tapped();
    if (is_unseen && untraced_code_runs() < 0) return NULL;
    if (checking.checker && check_leaving(count ? args[0] : NULL) < 0) return NULL;
    return Py_NewRef(count ? args[0] : Py_None);
}

CHECKED_TAP(leaving, 2, 0) {
    if (state.open_calls || checking.open) Py_DECREF(run_settling(module, args, count));
    return tap_leave(module, NULL, 0);
}

/* The rest is for the tracer, and described in _taps.pyi. */

static PyObject *py_add_site(PyObject *module, PyObject *arguments) {
    Site site = {0};
    if (!PyArg_ParseTuple(arguments, "iiO!O", &site.form, &site.kept, &PyTuple_Type, &site.keywords,
                          &site.info)) {
        return NULL;
    }
    if (site.kept < 0 || site.kept >= MOST_KEPT) {
        return PyErr_Format(PyExc_ValueError, "%d operands cannot be kept", site.kept);
    }
    if (site_count == MOST_SITES) return PyErr_Format(PyExc_ValueError, "too much code to tap");
    if (reserve_slot(&sites, &site_capacity, site_count, sizeof site) < 0) return PyErr_NoMemory();
    site.keywords = PyTuple_GET_SIZE(site.keywords) ? Py_NewRef(site.keywords) : NULL;
    Py_INCREF(site.info);
    sites[site_count] = site;
    return PyLong_FromLong(site_count++);
}

static PyObject *py_start(PyObject *module, PyObject *arguments) {
    PyObject *tracer, *recorder;
    const char *path;
    long long origin_ns;
    int max_calls;
    if (!PyArg_ParseTuple(arguments, "OOyLi", &tracer, &recorder, &path, &origin_ns, &max_calls)) {
        return NULL;
    }
    if (state.tracer) return PyErr_Format(PyExc_RuntimeError, "calls are already being traced");
    if (!state.recorder && !(state.recorder = import_api(RECORDER_MODULE))) return NULL;
    if (listen_to_audits() < 0) return NULL;
    DiskBudget *budget = state.recorder->budget_of(recorder); /* the tracer keeps it alive */
    if (!budget || !(state.pins = PyList_New(0))) return NULL;
    if (mapped_log_open(&state.log, path) < 0) {
        PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
        Py_CLEAR(state.pins);
        return NULL;
    }
    state.log.budget = budget;
    state.tracer = Py_NewRef(tracer);
    state.session++;
    state.origin_ns = origin_ns;
    state.max_calls = max_calls;
    state.call_count = state.used_since_untraced = 0;
    state.origin = state.last_origin = -1;
    state.active = state.logging = 1;
    Py_RETURN_NONE;
}

static PyObject *py_halt(PyObject *module, PyObject *unused) {
    state.logging = 0;
    state.active &= checking.checker || checking.inspector;
    Py_RETURN_NONE;
}

static PyObject *py_close_log(PyObject *module, PyObject *unused) {
    mapped_log_close(&state.log);
    int error = state.log.error;
    state.log.error = 0;
    return PyLong_FromLong(error);
}

static PyObject *py_stop(PyObject *module, PyObject *unused) {
    state.active = state.logging = 0;
    stop_inspecting();
    stop_checking();
    clear_blocks();
    clear_calls();
    mapped_log_close(&state.log);
    clear_objects();
    int_map_clear(&state.kinds);
    int_map_clear(&state.callees);
    state.callee_count = 0;
    int_map_clear(&state.constants);
    int_map_clear(&state.kept);
    int_map_clear(&state.origins);
    memset(state.recent_kinds, 0, sizeof state.recent_kinds);
    memset(recent, 0, sizeof recent);
    older_used = 0;
    older_free = -1;
    Py_CLEAR(state.tracer);
    Py_CLEAR(state.pins);
    Py_RETURN_NONE;
}

static PyObject *py_write(PyObject *module, PyObject *arguments) {
    unsigned char kind;
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "by#", &kind, &data, &size)) return NULL;
    if (!kind || size > UINT32_MAX) {
        return PyErr_Format(PyExc_ValueError, "a record needs a kind, and must be under 4 GiB");
    }
    write_record(kind, data, (size_t)size);
    Py_RETURN_NONE;
}

static PyObject *py_remember_constant(PyObject *module, PyObject *arguments) {
    PyObject *value;
    int index;
    if (!PyArg_ParseTuple(arguments, "Oi", &value, &index)) return NULL;
    if (!state.pins) Py_RETURN_NONE;
    if (PyList_Append(state.pins, value) < 0) return NULL;
    int_map_put(&state.constants, address(value), 0, index);
    Py_RETURN_NONE;
}

static PyObject *py_set_device_array_type(PyObject *module, PyObject *type) {
    if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "not a type");
    Py_XSETREF(state.device_array_type, (PyTypeObject *)Py_NewRef(type));
    Py_RETURN_NONE;
}

static PyObject *py_call_count(PyObject *module, PyObject *unused) {
    return PyLong_FromLong(state.call_count);
}

static PyObject *py_current_call(PyObject *module, PyObject *unused) {
    return PyLong_FromLong(current_call());
}

static PyObject *py_close_open_call(PyObject *module, PyObject *error) {
    settle(error == Py_None ? NULL : error);
    Py_RETURN_NONE;
}

static PyObject *py_untraced_code_runs(PyObject *module, PyObject *unused) {
    return untraced_code_runs() < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_traced_callable(PyObject *module, PyObject *arguments) {
    PyObject *function;
    int site, is_exit;
    if (!PyArg_ParseTuple(arguments, "iOp", &site, &function, &is_exit)) return NULL;
    if (site < 0 || site >= site_count) return PyErr_Format(PyExc_ValueError, "unknown site");
    return new_callable(site, function, is_exit);
}

static void leave_parent_alone(void) {
    state.active = state.logging = 0;
    mapped_log_abandon(&state.log);
    mapped_log_abandon(&checking.rows);
}

#define FAST_TAP(name) {#name, (PyCFunction)(void (*)(void))tap_##name, METH_FASTCALL}

static PyMethodDef taps[] = {
    FAST_TAP(plain),
    FAST_TAP(quiet),
    FAST_TAP(keep),
    FAST_TAP(begin),
    FAST_TAP(begin_swapped),
    FAST_TAP(bind),
    FAST_TAP(load),
    FAST_TAP(store),
    FAST_TAP(update),
    FAST_TAP(truth),
    FAST_TAP(iterate),
    FAST_TAP(spread),
    FAST_TAP(context),
    FAST_TAP(settling),
    FAST_TAP(settled),
    FAST_TAP(leave),
    FAST_TAP(leaving),
    {"end", tap_end, METH_O},
    {"returning", tap_returning, METH_O},
    {"is_ndarray", tap_is_ndarray, METH_O},
    {"adopt", tap_adopt, METH_O},
    {NULL},
};

static PyMethodDef functions[] = {
    {"add_site", py_add_site, METH_VARARGS},
    {"start", py_start, METH_VARARGS},
    {"halt", py_halt, METH_NOARGS},
    {"close_log", py_close_log, METH_NOARGS},
    {"stop", py_stop, METH_NOARGS},
    {"write", py_write, METH_VARARGS},
    {"remember_constant", py_remember_constant, METH_VARARGS},
    {"set_device_array_type", py_set_device_array_type, METH_O},
    {"call_count", py_call_count, METH_NOARGS},
    {"current_call", py_current_call, METH_NOARGS},
    {"close_open_call", py_close_open_call, METH_O},
    {"untraced_code_runs", py_untraced_code_runs, METH_NOARGS},
    {"traced_callable", py_traced_callable, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_taps", NULL, -1, functions};

static PyObject *taps_by_name(void) {
    PyObject *by_name = PyDict_New();
    for (PyMethodDef *tap = taps; by_name && tap->ml_name; tap++) {
        PyObject *function = PyCFunction_New(tap, NULL);
        if (!function || PyDict_SetItemString(by_name, tap->ml_name, function) < 0)
            Py_CLEAR(by_name);
        Py_XDECREF(function);
    }
    return by_name;
}

PyMODINIT_FUNC PyInit__taps(void) {
    import_array();
    if (!(state.interrupts = import_api(INTERRUPTS_MODULE)) || prepare_proxies() < 0) return NULL;
    if (pthread_atfork(NULL, NULL, leave_parent_alone)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition), *by_name = module ? taps_by_name() : NULL;
    if (!by_name || PyModule_AddObjectRef(module, "TAPS", by_name) < 0 ||
        PyModule_AddIntMacro(module, MOST_KEPT) < 0 ||
        PyModule_AddIntMacro(module, LANE_BYTES) < 0 ||
        PyModule_AddIntMacro(module, LANE_CLAIMS_BYTES) < 0 ||
        PyModule_AddFunctions(module, object_functions) < 0 ||
        PyModule_AddFunctions(module, memory_functions) < 0 ||
        PyModule_AddFunctions(module, check_functions) < 0 ||
        PyModule_AddFunctions(module, inspection_functions) < 0 ||
        PyModule_AddFunctions(module, block_functions) < 0 ||
        PyModule_AddFunctions(module, lane_functions) < 0 ||
        PyModule_AddFunctions(module, range_functions) < 0 ||
        PyModule_AddFunctions(module, untraced_functions) < 0 ||
        PyModule_AddFunctions(module, function_functions) < 0) {
        Py_CLEAR(module);
    }
    Py_XDECREF(by_name);
    return module;
}
