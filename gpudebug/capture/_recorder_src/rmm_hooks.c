/* The two callbacks of an RMM CallbackMemoryResource that forwards to the user's resource.
 *
 * They are in C so that no Python code runs inside RMM's C++, which would turn an interrupt into a
 * RuntimeError. libraries/rmm/taps.py installs them. */

#include "recorder.h"

#include <structmember.h>
#include <unwind.h>

enum { MAX_FRAMES_TO_CALLER = 16 };

typedef struct {
    PyObject_HEAD
    PyObject *upstream;   /* None once retired with no block left */
    PyObject *pool_size;  /* gives the reserved bytes, or is None */
    PyObject *listeners;  /* a list of (recorder, pool id, anything) */
    PyObject *on_failure; /* (tap, bytes, stream, exception) */
    PyObject *on_revival; /* gives an upstream, should a retired tap be used again */
    IntMap owed_blocks;   /* the addresses that will be freed through this tap */
    long long running_allocations;
    char retired;
} RmmTap;

/* RMM's `allocate` for PyTorch, or 0. Its blocks are freed through whatever is current by then. */
static uintptr_t torch_allocate;

static _Unwind_Reason_Code look_at_frame(struct _Unwind_Context *frame, void *argument) {
    int *frames_left = argument;
    if (_Unwind_GetRegionStart(frame) == torch_allocate) *frames_left = -1;
    return *frames_left > 0 && --*frames_left ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static int called_for_torch(void) {
    int frames_left = MAX_FRAMES_TO_CALLER;
    if (torch_allocate) _Unwind_Backtrace(look_at_frame, &frames_left);
    return frames_left < 0;
}

static uint64_t stream_handle(PyObject *stream) {
    PyObject *protocol = PyObject_CallMethod(stream, "__cuda_stream__", NULL);
    unsigned long long version, handle = 0;
    if (!protocol || !PyArg_ParseTuple(protocol, "KK", &version, &handle)) PyErr_Clear();
    Py_XDECREF(protocol);
    return handle;
}

static void announce(RmmTap *tap, uint8_t action, PyObject *address, PyObject *size, PyObject *stream) {
    if (!PyList_GET_SIZE(tap->listeners)) return;
    long long nbytes, reserved = -1;
    unsigned long long pointer;
    if (!PyArg_Parse(size, "L", &nbytes) || !PyArg_Parse(address, "K", &pointer)) {
        PyErr_Clear(); /* RMM refuses these itself */
        return;
    }
    Event event = {action, -1, pointer, stream_handle(stream), nbytes, nbytes};
    if (action == ACTION_ALLOCATE && tap->pool_size != Py_None) {
        PyObject *result = PyObject_CallNoArgs(tap->pool_size);
        reserved = result ? PyLong_AsLongLong(result) : -1;
        Py_XDECREF(result);
        PyErr_Clear();
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tap->listeners); i++) {
        Recorder *recorder;
        PyObject *rest;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(tap->listeners, i), "O!iO", &RecorderType, &recorder,
                              &event.pool_id, &rest)) {
            break;
        }
        if (reserved >= 0) record_reserved(recorder, event.pool_id, reserved);
        record_unless_muted(recorder, &event);
    }
    PyErr_Clear();
}

static void let_go_if_done(RmmTap *tap) {
    if (tap->retired && !tap->owed_blocks.count && !tap->running_allocations) {
        /* Dropping a resource lets other threads run, so the tap is in order before that. */
        PyObject *upstream = tap->upstream, *pool_size = tap->pool_size;
        tap->upstream = Py_NewRef(Py_None);
        tap->pool_size = Py_NewRef(Py_None);
        int_map_clear(&tap->owed_blocks);
        Py_DECREF(pool_size);
        Py_DECREF(upstream);
    }
}

/* A new reference. */
static PyObject *upstream_of(RmmTap *tap) {
    return tap->upstream == Py_None ? PyObject_CallNoArgs(tap->on_revival) : Py_NewRef(tap->upstream);
}

static uint64_t as_address(PyObject *number) {
    return PyLong_Check(number) ? PyLong_AsUnsignedLongLongMask(number) : 0;
}

static PyObject *tap_allocate(RmmTap *tap, PyObject *args) {
    PyObject *size, *stream, *upstream;
    if (!PyArg_ParseTuple(args, "OO", &size, &stream) || !(upstream = upstream_of(tap))) return NULL;
    /* Counted first: the call lets other threads run, which could free the last block. */
    tap->running_allocations++;
    if (tap->upstream == Py_None) Py_SETREF(tap->upstream, Py_NewRef(upstream));
    Py_DECREF(upstream);
    PyObject *address = PyObject_CallMethod(tap->upstream, "allocate", "OO", size, stream);
    if (address) {
        int is_owed = as_address(address) && !called_for_torch();
        /* With no room to remember the block, the count stays up and the resource is kept. */
        if (!is_owed || int_map_put(&tap->owed_blocks, as_address(address), 0, 0) == 0) {
            tap->running_allocations--;
        }
        announce(tap, ACTION_ALLOCATE, address, size, stream);
        return address;
    }
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    call_observer(Py_NewRef(tap->on_failure),
                  Py_BuildValue("(OOKO)", tap, size, stream_handle(stream), error));
    tap->running_allocations--;
    let_go_if_done(tap);
    PyErr_Restore(type, error, traceback);
    return NULL;
}

static PyObject *tap_deallocate(RmmTap *tap, PyObject *args) {
    PyObject *address, *size, *stream;
    if (!PyArg_ParseTuple(args, "OOO", &address, &size, &stream)) return NULL;
    /* C++ destructors run while an exception unwinds. RMM leaves the callback's error set. */
    PyObject *type, *pending, *traceback;
    PyErr_Fetch(&type, &pending, &traceback);
    announce(tap, ACTION_FREE, address, size, stream);
    PyObject *upstream = upstream_of(tap), *result = NULL;
    /* Before the call, during which another thread may be given the same address. */
    int_map_pop(&tap->owed_blocks, as_address(address), 0);
    if (upstream) result = PyObject_CallMethod(upstream, "deallocate", "OOO", address, size, stream);
    Py_XDECREF(upstream);
    if (result) let_go_if_done(tap);
    if (!type) return result;
    Py_XDECREF(result);
    PyErr_Restore(type, pending, traceback);
    return NULL;
}

static PyObject *tap_disown(RmmTap *tap, PyObject *address) {
    int_map_pop(&tap->owed_blocks, as_address(address), 0);
    Py_RETURN_NONE;
}

static PyObject *tap_retire(PyObject *unused, PyObject *resource) {
    Py_INCREF(resource); /* for good */
    PyObject *tap = PyObject_GetAttrString(resource, "tap");
    if (!tap) return NULL;
    if (!PyObject_TypeCheck(tap, &RmmTapType)) {
        Py_DECREF(tap);
        return PyErr_Format(PyExc_TypeError, "the resource's tap is no RmmTap");
    }
    ((RmmTap *)tap)->retired = 1;
    let_go_if_done((RmmTap *)tap);
    Py_DECREF(tap);
    Py_RETURN_NONE;
}

static PyObject *set_torch_allocate(PyObject *unused, PyObject *address) {
    torch_allocate = as_address(address);
    Py_RETURN_NONE;
}

static void tap_dealloc(RmmTap *tap) {
    PyObject *held[] = {tap->upstream, tap->pool_size, tap->listeners, tap->on_failure, tap->on_revival};
    int_map_clear(&tap->owed_blocks);
    Py_TYPE(tap)->tp_free(tap);
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_XDECREF(held[i]);
}

static PyObject *tap_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *upstream, *pool_size, *on_failure, *on_revival;
    if (!PyArg_ParseTuple(args, "OOOO", &upstream, &pool_size, &on_failure, &on_revival)) return NULL;
    RmmTap *tap = (RmmTap *)type->tp_alloc(type, 0);
    if (!tap || !(tap->listeners = PyList_New(0))) {
        Py_XDECREF(tap);
        return NULL;
    }
    tap->upstream = Py_NewRef(upstream);
    tap->pool_size = Py_NewRef(pool_size);
    tap->on_failure = Py_NewRef(on_failure);
    tap->on_revival = Py_NewRef(on_revival);
    return (PyObject *)tap;
}

static PyMethodDef methods[] = {
    {"allocate", (PyCFunction)tap_allocate, METH_VARARGS, NULL},
    {"deallocate", (PyCFunction)tap_deallocate, METH_VARARGS, NULL},
    {"disown", (PyCFunction)tap_disown, METH_O, NULL},
    {"retire", tap_retire, METH_O | METH_STATIC, NULL},
    {"set_torch_allocate", set_torch_allocate, METH_O | METH_STATIC, NULL},
    {NULL},
};

static PyMemberDef members[] = {
    {"upstream", T_OBJECT, offsetof(RmmTap, upstream), READONLY, NULL},
    {"retired", T_BOOL, offsetof(RmmTap, retired), READONLY, NULL},
    {"listeners", T_OBJECT, offsetof(RmmTap, listeners), READONLY, NULL},
    {NULL},
};

PyTypeObject RmmTapType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpudebug.capture._recorder.RmmTap",
    .tp_basicsize = sizeof(RmmTap),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = tap_new,
    .tp_dealloc = (destructor)tap_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
