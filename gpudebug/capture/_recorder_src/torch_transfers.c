/* Diverts PyTorch's calls of CUDA's copies and waits.
 *
 * As in torch_hooks.c, they come in any thread and mostly without the GIL, so these hooks work only
 * while those have the logs under their lock. */

#include "transfers.h"

#include "symbol_slots.h"

enum { COPY, COPY_ASYNC, STREAM_WAIT, EVENT_WAIT, DEVICE_WAIT, FUNCTION_COUNT };
enum { LIBRARY_COUNT = 3 };

static Diversion diversions[LIBRARY_COUNT][FUNCTION_COUNT];

static int finished(Transfer transfer, int status) {
    if (!transfer.kind || this_thread.muted) return status;
    if (status) transfer.nbytes = 0;
    pthread_mutex_lock(&logs_lock);
    if (logs_are_shared) record_transfer(BY_TORCH, transfer, PyGILState_GetThisThreadState());
    pthread_mutex_unlock(&logs_lock);
    return status;
}

#define DEFINE_HOOK(library, index, parameters, arguments, kind, nbytes, stream)                      \
    static int hook_##library##_##index parameters {                                                  \
        Transfer transfer = {kind, nbytes, stream, monotonic_ns()};                                   \
        typeof(&hook_##library##_##index) original = diversions[library][index].original;             \
        return finished(transfer, original arguments);                                                \
    }

/* Each library has hooks of its own, since another tool may have diverted only one of them. */
#define DEFINE_HOOKS(library)                                                                         \
    DEFINE_HOOK(library, COPY, (void *to, const void *from, size_t size, int direction),              \
                (to, from, size, direction), kind_of_copy(direction), size, NO_STREAM)                \
    DEFINE_HOOK(library, COPY_ASYNC, (void *to, const void *from, size_t size, int direction, void *on), \
                (to, from, size, direction, on), kind_of_copy(direction), size, (uintptr_t)on)        \
    DEFINE_HOOK(library, STREAM_WAIT, (void *on), (on), WAIT, 0, (uintptr_t)on)                       \
    DEFINE_HOOK(library, EVENT_WAIT, (void *event), (event), WAIT, 0, NO_STREAM)                      \
    DEFINE_HOOK(library, DEVICE_WAIT, (void), (), WAIT, 0, NO_STREAM)
DEFINE_HOOKS(0)
DEFINE_HOOKS(1)
DEFINE_HOOKS(2)

#define DIVERSION(symbol, hook) {symbol, hook, .has_versions = true}
#define DIVERSIONS(library)                                             \
    {DIVERSION("cudaMemcpy", hook_##library##_COPY),                    \
     DIVERSION("cudaMemcpyAsync", hook_##library##_COPY_ASYNC),         \
     DIVERSION("cudaStreamSynchronize", hook_##library##_STREAM_WAIT),  \
     DIVERSION("cudaEventSynchronize", hook_##library##_EVENT_WAIT),    \
     DIVERSION("cudaDeviceSynchronize", hook_##library##_DEVICE_WAIT)}

static Diversion diversions[LIBRARY_COUNT][FUNCTION_COUNT] = {DIVERSIONS(0), DIVERSIONS(1), DIVERSIONS(2)};

PyObject *watch_torch_transfers(Recorder *recorder, PyObject *args) {
    const char *names[LIBRARY_COUNT];
    if (!PyArg_ParseTuple(args, "sss", &names[0], &names[1], &names[2])) return NULL;
    if (!recorder->open) return PyErr_Format(PyExc_ValueError, "the recorder is closed");
    if (!logs_are_shared) return PyErr_Format(PyExc_LookupError, "that needs the hook on its CPU tensors");
    if (!divert(&diversions[0][COPY_ASYNC], names[0]) || !divert(&diversions[0][STREAM_WAIT], names[0])) {
        Py_XDECREF(unwatch_torch_transfers(recorder, NULL));
        return PyErr_Format(PyExc_LookupError, "%s does not call CUDA's runtime through the linker", names[0]);
    }
    for (int library = 0; library < LIBRARY_COUNT; library++) {
        for (int i = 0; i < FUNCTION_COUNT; i++) divert(&diversions[library][i], names[library]);
    }
    set_watches_transfers(recorder, BY_TORCH, true);
    Py_RETURN_NONE;
}

PyObject *unwatch_torch_transfers(Recorder *recorder, PyObject *unused) {
    if (set_watches_transfers(recorder, BY_TORCH, false)) Py_RETURN_NONE;
    for (int library = 0; library < LIBRARY_COUNT; library++) {
        for (int i = 0; i < FUNCTION_COUNT; i++) undivert(&diversions[library][i]);
    }
    Py_RETURN_NONE;
}
