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

static void announce(uint8_t action, void *address, size_t size) {
    Event event = {action, -1, (uintptr_t)address, 0, (int64_t)size, (int64_t)size};
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        event.pool_id = recorder->numpy_pool_id;
        if (event.pool_id >= 0) record_event(recorder, &event);
    }
}

static void *allocated(void *address, size_t size) {
    if (!installed) return address;
    if (!this_thread.muted) announce(address ? ACTION_ALLOCATE : ACTION_FAILURE, address, size);
    else if (address) int_map_put(&muted_blocks, (uintptr_t)address, 0, 0);
    return address;
}

static void freed(void *address, size_t size) {
    if (address && int_map_pop(&muted_blocks, (uintptr_t)address, 0) < 0) {
        announce(ACTION_FREE, address, size);
    }
}

#define WITH_GIL(statements)                                               \
    int had_gil = PyGILState_Check();                                      \
    PyGILState_STATE gil = had_gil ? PyGILState_LOCKED : PyGILState_Ensure(); \
    statements;                                                            \
    if (!had_gil) PyGILState_Release(gil)

static void *hooked_malloc(void *context, size_t size) {
    WITH_GIL(void *address = allocated(original.malloc(context, size), size));
    return address;
}

static void *hooked_calloc(void *context, size_t count, size_t size) {
    WITH_GIL(void *address = allocated(original.calloc(context, count, size), count * size));
    return address;
}

static void *reallocate(void *context, void *old, size_t size) {
    void *address = original.realloc(context, old, size);
    /* The old size is not passed. Analysis takes it from the block's allocation. */
    if (address) freed(old, 0);
    return allocated(address, size);
}

static void *hooked_realloc(void *context, void *old, size_t size) {
    WITH_GIL(void *address = reallocate(context, old, size));
    return address;
}

static void hooked_free(void *context, void *address, size_t size) {
    WITH_GIL(freed(address, size); original.free(context, address, size));
}

PyObject *watch_numpy(Recorder *recorder, PyObject *pool_id) {
    long id = PyLong_AsLong(pool_id);
    if (PyErr_Occurred()) return NULL;
    if (!installed) {
        if (_import_array() < 0) return NULL;
        PyDataMem_Handler *handler = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
        if (!handler) return NULL;
        if (handler->version != 1) {
            return PyErr_Format(PyExc_RuntimeError, "unknown handler version %d", handler->version);
        }
        installed = &handler->allocator;
        original = *installed;
        *installed = (PyDataMemAllocator){original.ctx, hooked_malloc, hooked_calloc,
                                          hooked_realloc, hooked_free};
    }
    recorder->numpy_pool_id = (int32_t)id;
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
    Py_RETURN_NONE;
}
