/* Swaps the functions inside NumPy's default data allocator.
 *
 * PyDataMem_SetHandler would be the official way, but it holds for one context only and does not
 * see the frees of older arrays. NumPy may call without the GIL, so each hook takes it. */

#include "recorder.h"

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

static PyDataMemAllocator *installed, original;
static IntMap muted_blocks;
/* Their sizes. Another library may take one over without a copy, and must not count it again. */
static IntMap large_blocks;
enum { LARGE_BYTES = 64 << 10 };

static inline void announce(ThreadState *thread, uint8_t action, void *address, size_t size) {
    Event event = {action, -1, (uintptr_t)address, 0, (int64_t)size, (int64_t)size};
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        event.pool_id = recorder->numpy_pool_id;
        if (event.pool_id >= 0) record_event_of(thread, recorder, &event);
    }
}

static inline void *allocated(ThreadState *thread, void *address, size_t size) {
    if (!installed) return address;
    if (!thread->muted) {
        announce(thread, address ? ACTION_ALLOCATE : ACTION_FAILURE, address, size);
        if (address && size >= LARGE_BYTES) int_map_put(&large_blocks, (uintptr_t)address, 0, size);
    } else if (address) {
        remember(&muted_blocks, (uintptr_t)address, 0, 0);
    }
    return address;
}

static inline void freed(ThreadState *thread, void *address, size_t size) {
    if (address && int_map_pop(&muted_blocks, (uintptr_t)address, 0) < 0) {
        int_map_pop(&large_blocks, (uintptr_t)address, 0);
        announce(thread, ACTION_FREE, address, size);
    }
}

#if PY_VERSION_HEX < 0x030D0000
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

/* Quicker than PyGILState_Check. The id tells a state from a later one at the same address. */
static inline bool has_gil(ThreadState *thread) {
    PyThreadState *running = PyThreadState_GetUnchecked();
    if (running && running == thread->python && running->thread_id == thread->python_id) return true;
    if (!PyGILState_Check()) return false;
    thread->python = PyGILState_GetThisThreadState();
    thread->python_id = PyThread_get_thread_ident();
    return true;
}

/* The empty `asm` keeps the compiler from looking the thread's variables up again at each use. */
#define WITH_GIL(statements)                                                  \
    ThreadState *thread = &this_thread;                                       \
    __asm__("" : "+r"(thread));                                               \
    bool had_gil = has_gil(thread);                                           \
    PyGILState_STATE gil = had_gil ? PyGILState_LOCKED : PyGILState_Ensure(); \
    statements;                                                               \
    if (!had_gil) PyGILState_Release(gil)

static void *hooked_malloc(void *context, size_t size) {
    WITH_GIL(void *address = allocated(thread, original.malloc(context, size), size));
    return address;
}

static void *hooked_calloc(void *context, size_t count, size_t size) {
    WITH_GIL(void *address = allocated(thread, original.calloc(context, count, size), count * size));
    return address;
}

static void *reallocate(ThreadState *thread, void *context, void *old, size_t size) {
    void *address = original.realloc(context, old, size);
    /* The old size is not passed. Analysis takes it from the block's allocation. */
    if (address) freed(thread, old, 0);
    return allocated(thread, address, size);
}

static void *hooked_realloc(void *context, void *old, size_t size) {
    WITH_GIL(void *address = reallocate(thread, context, old, size));
    return address;
}

static void hooked_free(void *context, void *address, size_t size) {
    WITH_GIL(freed(thread, address, size); original.free(context, address, size));
}

static PyDataMem_Handler *default_handler(void) {
    if (!PyArray_API && _import_array() < 0) return NULL;
    PyDataMem_Handler *handler = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!handler || handler->version == 1) return handler;
    PyErr_Format(PyExc_RuntimeError, "NumPy's allocator has the unknown version %d", handler->version);
    return NULL;
}

/* An array is freed by the handler that made it. So those of our tables and widgets get an unhooked
 * copy of the default, and do not show up as older blocks when they die during a later recording. */
static __thread int own_depth;
static __thread PyObject *users_handler;

int enter_own_allocator(void) {
    static PyDataMem_Handler own = {.name = "gpudebug", .version = 1};
    static PyObject *capsule;
    if (!capsule) {
        PyDataMem_Handler *handler = default_handler();
        if (!handler) return -1;
        own.allocator = installed ? original : handler->allocator;
        if (!(capsule = PyCapsule_New(&own, "mem_handler", NULL))) return -1;
    }
    if (!own_depth && !(users_handler = PyDataMem_SetHandler(capsule))) return -1;
    own_depth++;
    return 0;
}

int leave_own_allocator(void) {
    if (!own_depth || --own_depth) return 0;
    PyObject *own = PyDataMem_SetHandler(users_handler);
    Py_CLEAR(users_handler);
    Py_XDECREF(own);
    return own ? 0 : -1;
}

PyObject *is_in_numpy_block(PyObject *module, PyObject *argument) {
    unsigned long long address = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    for (size_t i = 0; large_blocks.count && i <= large_blocks.mask; i++) {
        const IntMapSlot *block = &large_blocks.slots[i];
        if (block->filled_value && address - block->a < block->filled_value - 1) Py_RETURN_TRUE;
    }
    Py_RETURN_FALSE;
}

PyObject *numpy_allocator_name(PyObject *module, PyObject *unused) {
    if (enter_own_allocator() < 0) return NULL;
    PyDataMem_Handler *handler = PyCapsule_GetPointer(users_handler, "mem_handler");
    PyObject *name = handler ? PyUnicode_FromString(handler->name) : NULL;
    if (leave_own_allocator() < 0) Py_CLEAR(name);
    return name;
}

PyObject *watch_numpy(Recorder *recorder, PyObject *pool_id) {
    int id;
    if (!PyArg_Parse(pool_id, "i", &id)) return NULL;
    if (!installed) {
        PyDataMem_Handler *handler = default_handler();
        if (!handler) return NULL;
        installed = &handler->allocator;
        original = *installed;
        *installed = (PyDataMemAllocator){original.ctx, hooked_malloc, hooked_calloc,
                                          hooked_realloc, hooked_free};
    }
    recorder->numpy_pool_id = id;
    Py_RETURN_NONE;
}

PyObject *unwatch_numpy(Recorder *recorder, PyObject *unused) {
    recorder->numpy_pool_id = -1;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (recorder->numpy_pool_id >= 0) Py_RETURN_NONE;
    }
    if (installed) *installed = original;
    installed = NULL;
    int_map_clear(&muted_blocks);
    int_map_clear(&large_blocks);
    Py_RETURN_NONE;
}
