/* The two callbacks of an RMM CallbackMemoryResource that forwards to the user's resource.
 *
 * They are in C so that no Python code runs inside RMM's C++, which would turn an interrupt into a
 * RuntimeError. capture/rmm_taps.py installs them. */

#include "recorder.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *upstream;   /* None once retired with no block left */
    PyObject *pool_size;  /* gives the reserved bytes, or is None */
    PyObject *listeners;  /* a list of (recorder, pool id, anything) */
    PyObject *on_failure; /* (tap, bytes, stream, exception) */
    PyObject *on_revival; /* gives an upstream, should a retired tap be asked to allocate */
    long long live_blocks;
    char retired;
} RmmTap;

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
    if (tap->retired && !tap->live_blocks) {
        Py_SETREF(tap->pool_size, Py_NewRef(Py_None));
        Py_SETREF(tap->upstream, Py_NewRef(Py_None));
    }
}

static PyObject *tap_allocate(RmmTap *tap, PyObject *args) {
    PyObject *size, *stream;
    if (!PyArg_ParseTuple(args, "OO", &size, &stream)) return NULL;
    if (tap->upstream == Py_None) {
        PyObject *upstream = PyObject_CallNoArgs(tap->on_revival);
        if (!upstream) return NULL;
        Py_SETREF(tap->upstream, upstream);
    }
    /* Counted first: the call lets other threads run, which could free the last block. */
    tap->live_blocks++;
    PyObject *address = PyObject_CallMethod(tap->upstream, "allocate", "OO", size, stream);
    if (address) {
        announce(tap, ACTION_ALLOCATE, address, size, stream);
        return address;
    }
    tap->live_blocks--;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    call_observer(Py_NewRef(tap->on_failure),
                  Py_BuildValue("(OOKO)", tap, size, stream_handle(stream), error));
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
    PyObject *result = PyObject_CallMethod(tap->upstream, "deallocate", "OOO", address, size, stream);
    tap->live_blocks -= tap->live_blocks > 0;
    if (result) let_go_if_done(tap);
    if (!type) return result;
    Py_XDECREF(result);
    PyErr_Restore(type, pending, traceback);
    return NULL;
}

static PyObject *tap_retire(RmmTap *tap, PyObject *unused) {
    tap->retired = 1;
    let_go_if_done(tap);
    Py_RETURN_NONE;
}

/* RMM keeps bare pointers to the callbacks for as long as it likes, so a tap is never freed. */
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
    return Py_NewRef(tap);
}

static PyMethodDef methods[] = {
    {"allocate", (PyCFunction)tap_allocate, METH_VARARGS, NULL},
    {"deallocate", (PyCFunction)tap_deallocate, METH_VARARGS, NULL},
    {"retire", (PyCFunction)tap_retire, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef members[] = {
    {"upstream", T_OBJECT, offsetof(RmmTap, upstream), READONLY, NULL},
    {"listeners", T_OBJECT, offsetof(RmmTap, listeners), READONLY, NULL},
    {NULL},
};

PyTypeObject RmmTapType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpudebug.capture._recorder.RmmTap",
    .tp_basicsize = sizeof(RmmTap),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = tap_new,
    .tp_methods = methods,
    .tp_members = members,
};
