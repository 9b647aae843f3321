/* The Recorder type and the module. _recorder.pyi describes them; _recorder_src/ does the work. */

#include "_recorder_src/recorder.h"

#include <structmember.h>

#include "_recorder_src/transfers.h"
#include "recorder_api.h"

PyObject *open_recorders;
__thread ThreadState this_thread = {.call_id = -1};
int32_t next_pool_id;
pthread_mutex_t logs_lock = PTHREAD_MUTEX_INITIALIZER;
bool logs_are_shared;

static const long long LARGEST_BOUND = 1LL << 60;
static const char *LOG_NAMES[LOG_COUNT] = {"lanes", "stacks", "codes", "reserved", "transfers"};

/* Consumes both. An interrupt that lands in the observer is raised again in the user's code. */
void call_observer(PyObject *function, PyObject *args) {
    PyObject *result = function && args ? PyObject_CallObject(function, args) : NULL;
    if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        if (function && args) result = PyObject_CallObject(function, args);
        PyErr_SetInterrupt();
    }
    if (!result) PyErr_Clear();
    Py_XDECREF(result);
    Py_XDECREF(function);
    Py_XDECREF(args);
}

/* The caller frees it. NULL when out of memory. */
char *log_path(const Recorder *recorder, const char *name) {
    char *path;
    return asprintf(&path, "%s/%s.bin", recorder->folder, name) < 0 ? NULL : path;
}

/* Returns the path, which the caller frees, or NULL with an exception. */
static char *open_log(Recorder *recorder, MappedLog *log, const char *name) {
    char *path = log_path(recorder, name);
    if (!path) return (char *)PyErr_NoMemory();
    if (mapped_log_open(log, path) < 0) {
        PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
        free(path);
        return NULL;
    }
    log->budget = &recorder->budget;
    return path;
}

int open_event_log(Recorder *recorder, EventLog *log, const char *name) {
    return (log->path = open_log(recorder, &log->file, name)) ? 0 : -1;
}

static PyObject *recorder_close(Recorder *self, PyObject *unused) {
    Py_XDECREF(unwatch_cupy_transfers(self, NULL));
    Py_XDECREF(unwatch_torch_transfers(self, NULL));
    Py_XDECREF(unwatch_numpy(self, NULL));
    Py_XDECREF(unwatch_cupy(self, NULL));
    Py_XDECREF(unhook_torch(self, NULL));
    lock_logs();
    self->open = self->sink_count = 0;
    unlock_logs();
    for (int log = 0; log < LOG_COUNT; log++) mapped_log_close(&self->logs[log]);
    event_log_close(&self->events);
    event_log_close(&self->imported);
    IntMap *maps[] = {&self->lane_ids, &self->reserved_bytes, &self->muted_blocks, &self->failure_seqs,
                      &self->code_ids, &self->stack_ids,      &self->cupy_pool_ids};
    for (size_t i = 0; i < sizeof maps / sizeof *maps; i++) int_map_clear(maps[i]);
    for (Py_ssize_t i = 0; open_recorder(i); i++) {
        lock_logs();
        int failed = open_recorder(i) == self && PySequence_DelItem(open_recorders, i) < 0;
        unlock_logs();
        if (failed) return NULL;
    }
    Py_RETURN_NONE;
}

static void recorder_dealloc(Recorder *self) {
    Py_XDECREF(recorder_close(self, NULL));
    Py_XDECREF(self->boundary);
    release_codes(&self->codes);
    free(self->sinks);
    free(self->folder);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *recorder_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *folder;
    PyObject *boundary;
    if (!PyArg_ParseTuple(args, "yO", &folder, &boundary)) return NULL;
    Recorder *self = (Recorder *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    for (int log = 0; log < LOG_COUNT; log++) self->logs[log].fd = -1;
    self->events.file.fd = self->imported.file.fd = -1;
    self->budget.bound = LARGEST_BOUND;
    self->numpy_pool_id = self->leader_stack_id = -1;
    memset(self->torch_pool_ids, -1, sizeof self->torch_pool_ids);
    self->boundary = Py_NewRef(boundary);
    if (!(self->folder = strdup(folder))) PyErr_NoMemory();
    else open_event_log(self, &self->events, "events");
    for (int log = 0; log < LOG_COUNT && !PyErr_Occurred(); log++) {
        free(open_log(self, &self->logs[log], LOG_NAMES[log]));
    }
    self->origin_ns = monotonic_ns();
    lock_logs();
    self->open = !PyErr_Occurred() && PyList_Append(open_recorders, (PyObject *)self) == 0;
    unlock_logs();
    if (!self->open) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *recorder_record(Recorder *self, PyObject *args) {
    unsigned char action;
    int pool_id;
    unsigned long long address, stream;
    long long nbytes, requested;
    if (!PyArg_ParseTuple(args, "biKLLK", &action, &pool_id, &address, &nbytes, &requested, &stream)) {
        return NULL;
    }
    if (action < ACTION_ALLOCATE || action > ACTION_FAILURE) {
        return PyErr_Format(PyExc_ValueError, "%d is not an action", action);
    }
    record_unless_muted(self, &(Event){action, pool_id, address, stream, nbytes, requested});
    Py_RETURN_NONE;
}

static PyObject *recorder_record_reserved(Recorder *self, PyObject *args) {
    int pool_id;
    long long nbytes;
    if (!PyArg_ParseTuple(args, "iL", &pool_id, &nbytes)) return NULL;
    if (nbytes < 0) return PyErr_Format(PyExc_ValueError, "%lld is not a number of bytes", nbytes);
    record_reserved(self, pool_id, nbytes);
    Py_RETURN_NONE;
}

static PyObject *recorder_add_sink(Recorder *self, PyObject *args) {
    Sink sink;
    const char *suffix;
    if (!PyArg_ParseTuple(args, "iiy", &sink.fd, &sink.pool_id, &suffix)) return NULL;
    if (strlen(suffix) >= sizeof sink.suffix) return PyErr_Format(PyExc_ValueError, "long suffix");
    strcpy(sink.suffix, suffix);
    lock_logs();
    Sink *sinks = realloc(self->sinks, (size_t)(self->sink_count + 1) * sizeof sink);
    if (sinks) (self->sinks = sinks)[self->sink_count++] = sink;
    unlock_logs();
    return sinks ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *recorder_group_pool(Recorder *self, PyObject *args) {
    int firsts[GROUPINGS];
    if (!PyArg_ParseTuple(args, "iiii", &firsts[BY_POOL], &firsts[BY_LABEL], &firsts[BY_SPACE],
                          &firsts[BY_DEVICE])) {
        return NULL;
    }
    lock_logs();
    for (int by = BY_LABEL; by < GROUPINGS && self->open; by++) {
        remember(&self->events.group_of_pool, firsts[BY_POOL], by, (uint32_t)firsts[by]);
    }
    unlock_logs();
    Py_RETURN_NONE;
}

static PyObject *recorder_spend(Recorder *self, PyObject *args) {
    long long nbytes;
    int essential;
    if (!PyArg_ParseTuple(args, "Lp", &nbytes, &essential)) return NULL;
    if (nbytes < -self->budget.used) return PyErr_Format(PyExc_ValueError, "that much was not spent");
    return PyBool_FromLong(disk_budget_spend(&self->budget, nbytes, essential ? FOR_NOTES : FOR_BULK));
}

static PyObject *recorder_set_bound(Recorder *self, PyObject *argument) {
    long long bound;
    if (!PyArg_Parse(argument, "L", &bound)) return NULL;
    if (bound < 0 || bound > LARGEST_BOUND) {
        return PyErr_Format(PyExc_ValueError, "%lld is not a number of bytes on a disk", bound);
    }
    self->budget.bound = bound;
    Py_RETURN_NONE;
}

static PyMethodDef recorder_methods[] = {
    {"group_pool", (PyCFunction)recorder_group_pool, METH_VARARGS, NULL},
    {"spend", (PyCFunction)recorder_spend, METH_VARARGS, NULL},
    {"set_bound", (PyCFunction)recorder_set_bound, METH_O, NULL},
    {"watch_cupy_transfers", (PyCFunction)watch_cupy_transfers, METH_VARARGS, NULL},
    {"unwatch_cupy_transfers", (PyCFunction)unwatch_cupy_transfers, METH_NOARGS, NULL},
    {"watch_torch_transfers", (PyCFunction)watch_torch_transfers, METH_VARARGS, NULL},
    {"unwatch_torch_transfers", (PyCFunction)unwatch_torch_transfers, METH_NOARGS, NULL},
    {"import_events", (PyCFunction)import_events, METH_VARARGS, NULL},
    {"fold_imported", (PyCFunction)fold_imported, METH_NOARGS, NULL},
    {"record", (PyCFunction)recorder_record, METH_VARARGS, NULL},
    {"stack_id", (PyCFunction)given_stack_id, METH_VARARGS, NULL},
    {"record_sampled", (PyCFunction)record_sampled, METH_VARARGS, NULL},
    {"record_reserved", (PyCFunction)recorder_record_reserved, METH_VARARGS, NULL},
    {"add_sink", (PyCFunction)recorder_add_sink, METH_VARARGS, NULL},
    {"watch_numpy", (PyCFunction)watch_numpy, METH_O, NULL},
    {"unwatch_numpy", (PyCFunction)unwatch_numpy, METH_NOARGS, NULL},
    {"watch_cupy", (PyCFunction)watch_cupy, METH_VARARGS, NULL},
    {"unwatch_cupy", (PyCFunction)unwatch_cupy, METH_NOARGS, NULL},
    {"cupy_pool_id", (PyCFunction)cupy_pool_id, METH_VARARGS, NULL},
    {"hook_torch", (PyCFunction)hook_torch, METH_VARARGS, NULL},
    {"watch_torch", (PyCFunction)watch_torch, METH_VARARGS, NULL},
    {"adopt_torch_block", (PyCFunction)adopt_torch_block, METH_VARARGS, NULL},
    {"adopt_file_part", (PyCFunction)adopt_file_part, METH_VARARGS, NULL},
    {"unhook_torch", (PyCFunction)unhook_torch, METH_NOARGS, NULL},
    {"codes_since", (PyCFunction)codes_since, METH_O, NULL},
    {"close", (PyCFunction)recorder_close, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef recorder_members[] = {
    {"origin_ns", T_LONGLONG, offsetof(Recorder, origin_ns), READONLY, NULL},
    {"event_count", T_LONGLONG, offsetof(Recorder, event_count), READONLY, NULL},
    {"dropped", T_LONGLONG, offsetof(Recorder, dropped), READONLY, NULL},
    {"error", T_INT, offsetof(Recorder, error), READONLY, NULL},
    {"bound_bytes", T_LONGLONG, offsetof(Recorder, budget.bound), READONLY, NULL},
    {"used_bytes", T_LONGLONG, offsetof(Recorder, budget.used), READONLY, NULL},
    {"uncounted_file_bytes", T_LONGLONG, offsetof(Recorder, uncounted_file_bytes), READONLY, NULL},
    {"thinned_reserved", T_BOOL, offsetof(Recorder, thinned_reserved), READONLY, NULL},
    {"merged_lanes", T_BOOL, offsetof(Recorder, merged_lanes), READONLY, NULL},
    {"merged_transfers", T_BOOL, offsetof(Recorder, merged_transfers), READONLY, NULL},
    {"shortened_stacks", T_BOOL, offsetof(Recorder, shortened_stacks), READONLY, NULL},
    {"lost_frames", T_BOOL, offsetof(Recorder, lost_frames), READONLY, NULL},
    {"boundary", T_OBJECT, offsetof(Recorder, boundary), READONLY, NULL},
    {NULL},
};

PyTypeObject RecorderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpudebug.capture._recorder.Recorder",
    .tp_basicsize = sizeof(Recorder),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = recorder_new,
    .tp_dealloc = (destructor)recorder_dealloc,
    .tp_methods = recorder_methods,
    .tp_members = recorder_members,
};

/* Or the child could inherit the lock from a thread that it does not have. */
static void before_fork(void) { pthread_mutex_lock(&logs_lock); }

static void after_fork(void) { pthread_mutex_unlock(&logs_lock); }

/* The child shares its parent's mappings, so it must let go of them before anything allocates. */
static void after_fork_in_child(void) {
    after_fork();
    this_thread.thread_id = 0;
    Recorder *recorder;
    for (Py_ssize_t i = 0; Py_IsInitialized() && (recorder = open_recorder(i)); i++) {
        recorder->open = 0;
        mapped_log_abandon(&recorder->events.file);
        mapped_log_abandon(&recorder->imported.file);
        for (int log = 0; log < LOG_COUNT; log++) mapped_log_abandon(&recorder->logs[log]);
    }
}

static void mute(void) { this_thread.muted++; }

static void unmute(void) { this_thread.muted -= this_thread.muted > 0; }

static int32_t set_call(int32_t call_id) {
    int32_t previous = this_thread.call_id;
    this_thread.call_id = call_id;
    return previous;
}

static DiskBudget *budget_of(PyObject *recorder) {
    if (Py_IS_TYPE(recorder, &RecorderType)) return &((Recorder *)recorder)->budget;
    PyErr_Format(PyExc_TypeError, "expected a Recorder");
    return NULL;
}

static PyObject *py_mute(PyObject *module, PyObject *unused) {
    mute();
    Py_RETURN_NONE;
}

static PyObject *py_unmute(PyObject *module, PyObject *unused) {
    unmute();
    Py_RETURN_NONE;
}

static int is_muted(void) { return this_thread.muted != 0; }

static const int *muted_flag(void) { return &this_thread.muted; }

static PyObject *py_is_muted(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(is_muted());
}

static PyObject *py_set_call(PyObject *module, PyObject *argument) {
    int call_id;
    return PyArg_Parse(argument, "i", &call_id) ? PyLong_FromLong(set_call(call_id)) : NULL;
}

static PyObject *py_new_pool_id(PyObject *module, PyObject *unused) {
    return PyLong_FromLong(next_pool_id++);
}

/* A context manager in C: an interrupt cannot come between muting and the promise to unmute. */
static PyObject *muted_enter(PyObject *self, PyObject *unused) {
    return enter_own_allocator() < 0 ? NULL : py_mute(NULL, NULL);
}

static PyObject *muted_exit(PyObject *self, PyObject *exception) {
    unmute();
    return leave_own_allocator() < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef muted_methods[] = {
    {"__enter__", muted_enter, METH_NOARGS, NULL},
    {"__exit__", muted_exit, METH_VARARGS, NULL},
    {NULL},
};

static PyTypeObject MutedType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpudebug.capture._recorder.muted",
    .tp_basicsize = sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_methods = muted_methods,
};

static PyMethodDef functions[] = {
    {"mute", py_mute, METH_NOARGS, NULL},
    {"unmute", py_unmute, METH_NOARGS, NULL},
    {"is_muted", py_is_muted, METH_NOARGS, NULL},
    {"set_call", py_set_call, METH_O, NULL},
    {"is_in_numpy_block", is_in_numpy_block, METH_O, NULL},
    {"numpy_allocator_name", numpy_allocator_name, METH_NOARGS, NULL},
    {"torch_calls_seen", torch_calls_seen, METH_NOARGS, NULL},
    {"new_pool_id", py_new_pool_id, METH_NOARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_recorder", NULL, -1, functions};

PyMODINIT_FUNC PyInit__recorder(void) {
    static RecorderApi api = {set_call, mute, unmute, is_muted, budget_of, muted_flag};
    PyObject *module = PyModule_Create(&definition);
    int ready = module && (open_recorders = PyList_New(0)) &&
                PyModule_AddType(module, &RecorderType) == 0 &&
                PyModule_AddType(module, &RmmTapType) == 0 &&
                PyModule_AddType(module, &MutedType) == 0 &&
                add_padding(module) == 0 &&
                PyModule_AddIntMacro(module, OVER_BUDGET) == 0 &&
                export_api(module, RECORDER_MODULE, &api) == 0;
    if (ready && pthread_atfork(before_fork, after_fork, after_fork_in_child)) PyErr_NoMemory();
    if (PyErr_Occurred()) Py_CLEAR(module);
    return module;
}
