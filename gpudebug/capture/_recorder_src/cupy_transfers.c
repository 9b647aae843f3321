/* Sees CuPy's copies and waits where they all pass: at the functions of its `runtime` module.
 *
 * CuPy has CUDA's runtime linked in, so the linker has no slot for those calls. But each of its
 * compiled modules keeps the addresses of these functions in variables of its own, which it filled
 * from `runtime.__pyx_capi__` at its import. We find those variables by their value. Calls from
 * Python take another way, through each function's PyMethodDef. The GIL is held on both. */

#include "transfers.h"

#include <link.h>

#include "compiled_functions.h"

enum { COPY, COPY_ASYNC, STREAM_WAIT, EVENT_WAIT, DEVICE_WAIT, COPY_2D, COPY_2D_ASYNC, FUNCTION_COUNT };
enum { COMPILED_COUNT = COPY_2D }; /* CuPy itself calls none of the rest */
enum { MOST_PARAMETERS = 8 };

/* Every calling convention has at most four arguments, each in a register of its own. */
typedef PyObject *(*Method)(PyObject *self, void *args, Py_ssize_t count, PyObject *names);

typedef struct {
    const char *name, *signature;
    const char *parameters[MOST_PARAMETERS];
    void *hook;
    Method method_hook;
    /* These stay valid for good: a thread may be inside a hook when it is taken out. */
    void *original;
    Method original_method;
    PyMethodDef *definition;
    PyObject *python_function;
} Function;

static Function functions[FUNCTION_COUNT];
static PyObject *hooked_folder; /* bytes; NULL unless the hooks are in */

#define ORIGINAL(index, hook) ((typeof(&hook))functions[index].original)

/* A call that fails has still blocked its thread, but has copied nothing. */
static PyObject *finished(Transfer transfer, PyObject *result) {
    if (!transfer.kind || this_thread.muted) return result;
    if (!result) transfer.nbytes = 0;
    lock_logs();
    record_transfer(BY_CUPY, transfer, PyThreadState_Get());
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) keep_codes(&recorder->codes);
    unlock_logs();
    return result;
}

static Transfer starting(TransferKind kind, int64_t nbytes, uint64_t stream) {
    return (Transfer){kind, nbytes, stream, kind ? monotonic_ns() : 0};
}

static PyObject *copy(intptr_t to, intptr_t from, size_t size, int direction, int flag) {
    Transfer transfer = starting(kind_of_copy(direction), size, NO_STREAM);
    return finished(transfer, ORIGINAL(COPY, copy)(to, from, size, direction, flag));
}

static PyObject *copy_async(intptr_t to, intptr_t from, size_t size, int direction, intptr_t stream, int flag) {
    Transfer transfer = starting(kind_of_copy(direction), size, stream);
    return finished(transfer, ORIGINAL(COPY_ASYNC, copy_async)(to, from, size, direction, stream, flag));
}

static PyObject *stream_wait(intptr_t stream, int flag) {
    Transfer transfer = starting(WAIT, 0, stream);
    return finished(transfer, ORIGINAL(STREAM_WAIT, stream_wait)(stream, flag));
}

static PyObject *event_wait(intptr_t event, int flag) {
    Transfer transfer = starting(WAIT, 0, NO_STREAM);
    return finished(transfer, ORIGINAL(EVENT_WAIT, event_wait)(event, flag));
}

static PyObject *device_wait(int flag) {
    Transfer transfer = starting(WAIT, 0, NO_STREAM);
    return finished(transfer, ORIGINAL(DEVICE_WAIT, device_wait)(flag));
}

/* Borrowed, or NULL. Every function with parameters that we read has several. */
static PyObject *argument_of(const Function *function, const char *name, void *args, Py_ssize_t count,
                             PyObject *names) {
    Py_ssize_t place = 0;
    while (strcmp(function->parameters[place], name)) place++;
    if (function->definition->ml_flags & METH_VARARGS) {
        if (place < PyTuple_GET_SIZE(args)) return PyTuple_GET_ITEM(args, place);
        return count ? PyDict_GetItemString((PyObject *)count, name) : NULL;
    }
    PyObject *const *values = args;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        if (!PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, i), name)) return values[count + i];
    }
    return place < count ? values[place] : NULL;
}

/* 0 for what is no integer: the function itself then complains. */
static uint64_t number_of(PyObject *argument) {
    long long value = argument ? PyLong_AsLongLong(argument) : 0;
    if (value == -1) PyErr_Clear();
    return value < 0 ? 0 : value;
}

static PyObject *call_from_python(int index, PyObject *self, void *args, Py_ssize_t count, PyObject *names) {
    const Function *function = &functions[index];
    TransferKind kind = WAIT;
    uint64_t nbytes = 0;
#define NUMBER(name) number_of(argument_of(function, name, args, count, names))
    if (function->parameters[0] && !this_thread.muted) {
        kind = kind_of_copy(NUMBER("kind"));
        nbytes = index < COPY_2D ? NUMBER("size") : NUMBER("width") * NUMBER("height");
    }
#undef NUMBER
    Transfer transfer = starting(kind, nbytes, NO_STREAM);
    return finished(transfer, function->original_method(self, args, count, names));
}

#define DEFINE_METHOD(index)                                                                         \
    static PyObject *method_##index(PyObject *self, void *args, Py_ssize_t count, PyObject *names) { \
        return call_from_python(index, self, args, count, names);                                    \
    }
DEFINE_METHOD(COPY)
DEFINE_METHOD(COPY_ASYNC)
DEFINE_METHOD(STREAM_WAIT)
DEFINE_METHOD(EVENT_WAIT)
DEFINE_METHOD(DEVICE_WAIT)
DEFINE_METHOD(COPY_2D)
DEFINE_METHOD(COPY_2D_ASYNC)

#define SIGNATURE(types) "PyObject *(" types "int __pyx_skip_dispatch)"
#define OF_A_COPY {"dst", "src", "size", "kind"}
#define OF_A_2D_COPY {"dst", "dpitch", "src", "spitch", "width", "height", "kind"}

static Function functions[FUNCTION_COUNT] = {
    [COPY] = {"memcpy", SIGNATURE("intptr_t, intptr_t, size_t, int, "), OF_A_COPY, copy, method_COPY},
    [COPY_ASYNC] = {"memcpyAsync", SIGNATURE("intptr_t, intptr_t, size_t, int, intptr_t, "), OF_A_COPY,
                    copy_async, method_COPY_ASYNC},
    [STREAM_WAIT] = {"streamSynchronize", SIGNATURE("intptr_t, "), {NULL}, stream_wait, method_STREAM_WAIT},
    [EVENT_WAIT] = {"eventSynchronize", SIGNATURE("intptr_t, "), {NULL}, event_wait, method_EVENT_WAIT},
    [DEVICE_WAIT] = {"deviceSynchronize", SIGNATURE(""), {NULL}, device_wait, method_DEVICE_WAIT},
    [COPY_2D] = {"memcpy2D", NULL, OF_A_2D_COPY, NULL, method_COPY_2D},
    [COPY_2D_ASYNC] = {"memcpy2DAsync", NULL, OF_A_2D_COPY, NULL, method_COPY_2D_ASYNC},
};

typedef struct {
    const char *folder;
    uintptr_t from[COMPILED_COUNT], to[COMPILED_COUNT], lowest, highest;
    int found[COMPILED_COUNT];
} Swap;

/* The variables start out as zeros, so they lie in the part of a segment that is not in the file. */
static int swap_in_library(struct dl_phdr_info *info, size_t size, void *data) {
    Swap *swap = data;
    if (strncmp(info->dlpi_name, swap->folder, strlen(swap->folder))) return 0;
    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_W)) continue;
        uintptr_t start = info->dlpi_addr + part->p_vaddr, lowest = swap->lowest, span = swap->highest - lowest;
        uintptr_t *word = (uintptr_t *)((start + part->p_filesz + sizeof *word - 1) & -sizeof *word);
        for (; (uintptr_t)(word + 1) <= start + part->p_memsz; word++) {
            for (int i = 0; *word - lowest <= span && i < COMPILED_COUNT; i++) {
                if (*word != swap->from[i]) continue;
                *word = swap->to[i];
                swap->found[i]++;
                break;
            }
        }
    }
    return 0;
}

/* Puts the hooks in, or takes them out. Returns the name of one that no module has, or NULL. */
static const char *swap_all(bool hooking) {
    Swap swap = {PyBytes_AS_STRING(hooked_folder), .lowest = UINTPTR_MAX};
    for (int i = 0; i < COMPILED_COUNT; i++) {
        swap.from[i] = (uintptr_t)(hooking ? functions[i].original : functions[i].hook);
        swap.to[i] = (uintptr_t)(hooking ? functions[i].hook : functions[i].original);
        swap.lowest = Py_MIN(swap.lowest, swap.from[i]);
        swap.highest = Py_MAX(swap.highest, swap.from[i]);
    }
    dl_iterate_phdr(swap_in_library, &swap);
    for (Function *function = functions; function < functions + FUNCTION_COUNT; function++) {
        if (!function->definition) continue;
        void **slot = (void **)&function->definition->ml_meth;
        if (hooking) function->original_method = *slot;
        *slot = hooking ? function->method_hook : function->original_method;
    }
    for (int i = 0; i < COMPILED_COUNT; i++) {
        if (!swap.found[i]) return functions[i].name;
    }
    return NULL;
}

static bool can_read_arguments(const Function *function, const PyMethodDef *definition) {
    int flags = definition->ml_flags;
    if (flags == (METH_FASTCALL | METH_KEYWORDS) || flags == (METH_VARARGS | METH_KEYWORDS)) return true;
    return !function->parameters[0] && (flags == METH_NOARGS || flags == METH_O);
}

static int find_functions(PyObject *capsules, PyObject *names) {
    for (Function *function = functions; function < functions + FUNCTION_COUNT; function++) {
        if (function->signature) {
            PyObject *capsule = PyDict_GetItemString(capsules, function->name);
            if (!capsule || !PyCapsule_IsValid(capsule, function->signature)) {
                PyErr_Format(PyExc_LookupError, "its %s is not the function that we know", function->name);
                return -1;
            }
            function->original = PyCapsule_GetPointer(capsule, function->signature);
        }
        /* Other code may have wrapped it. Then it is seen only if we have met it before. */
        PyObject *python_function = PyDict_GetItemString(names, function->name);
        PyMethodDef *definition = python_function ? definition_of(python_function) : NULL;
        if (!function->definition && definition && can_read_arguments(function, definition)) {
            function->definition = definition;
            function->python_function = Py_NewRef(python_function);
        }
    }
    return 0;
}

static void unhook(void) {
    if (hooked_folder) swap_all(false);
    Py_CLEAR(hooked_folder);
}

PyObject *watch_cupy_transfers(Recorder *recorder, PyObject *args) {
    PyObject *folder, *capsules, *names;
    if (!PyArg_ParseTuple(args, "SO!O!", &folder, &PyDict_Type, &capsules, &PyDict_Type, &names)) return NULL;
    if (!recorder->open) return PyErr_Format(PyExc_ValueError, "the recorder is closed");
    if (!PyBytes_GET_SIZE(folder)) return PyErr_Format(PyExc_ValueError, "the folder has no name");
    if (!hooked_folder) {
        if (find_functions(capsules, names) < 0) return NULL;
        hooked_folder = Py_NewRef(folder);
        const char *missing = swap_all(true);
        if (missing) {
            unhook();
            return PyErr_Format(PyExc_LookupError, "none of its modules calls %s by its address", missing);
        }
    }
    set_watches_transfers(recorder, BY_CUPY, true);
    PyObject *unseen = PyList_New(0);
    for (int i = 0; unseen && i < FUNCTION_COUNT; i++) {
        if (functions[i].definition) continue;
        PyObject *name = PyUnicode_FromString(functions[i].name);
        if (!name || PyList_Append(unseen, name) < 0) Py_CLEAR(unseen);
        Py_XDECREF(name);
    }
    return unseen;
}

PyObject *unwatch_cupy_transfers(Recorder *recorder, PyObject *unused) {
    if (!set_watches_transfers(recorder, BY_CUPY, false)) unhook();
    Py_RETURN_NONE;
}
