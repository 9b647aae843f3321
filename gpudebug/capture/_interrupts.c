/* Holds back signal handlers and asynchronous exceptions while our code runs on the user's thread.
 * capture/interrupts.py says why.
 *
 * Python has no switch for this. So each handler gets a stand-in, which `signal.signal` and
 * `signal.getsignal` never show, and ctypes' PyThreadState_SetAsyncExc gets one too. They stay for
 * good, and only pass calls on while nothing is held back. */
#include "interrupts_api.h"

#include <pthread.h>
#include <signal.h>

#include "int_map.h"
#include "system_clock.h"

#define PATIENCE_S 5

static __thread int depth;
static __thread double deadline_s; /* from then on, Ctrl-C is let through */
static IntMap holding_threads;     /* to the exception that waits for each, or 0 */
static PyObject *held_handlers[NSIG];
static int has_held_handlers, is_delivery_scheduled;
static unsigned long main_thread;

static double now_s(void) { return clock_ns(CLOCK_MONOTONIC_COARSE) * 1e-9; }

/* Signals. */

static int run_held_handlers(void) {
    for (int number = 1; has_held_handlers && number < NSIG; number++) {
        PyObject *handler = held_handlers[number];
        if (!handler) continue;
        held_handlers[number] = NULL;
        has_held_handlers--;
        PyObject *frame = (PyObject *)PyEval_GetFrame();
        PyObject *result = PyObject_CallFunction(handler, "iO", number, frame ? frame : Py_None);
        Py_DECREF(handler);
        if (!result) return -1;
        Py_DECREF(result);
    }
    return 0;
}

static int deliver_scheduled(void *unused);

/* Not by raising the signal again, which an event loop would see as a second one. */
static void schedule_delivery(void) {
    if (has_held_handlers && !is_delivery_scheduled) {
        is_delivery_scheduled = Py_AddPendingCall(deliver_scheduled, NULL) == 0;
    }
}

static int deliver_scheduled(void *unused) {
    is_delivery_scheduled = 0;
    if (depth || run_held_handlers() == 0) return 0;
    schedule_delivery();
    return -1;
}

static int deliver_before_blocking(void) {
    return is_delivery_scheduled ? Py_MakePendingCalls() : 0;
}

static PyObject *call_or_hold(PyObject *handler, PyObject *args) {
    int number;
    PyObject *frame;
    if (!depth) return PyObject_CallObject(handler, args);
    if (!PyArg_ParseTuple(args, "iO", &number, &frame)) return NULL;
    if (number < 1 || number >= NSIG) return PyErr_Format(PyExc_ValueError, "not a signal");
    has_held_handlers += !held_handlers[number];
    Py_XSETREF(held_handlers[number], Py_NewRef(handler));
    if (number != SIGINT || now_s() < deadline_s) Py_RETURN_NONE;
    deadline_s = now_s() + PATIENCE_S; /* for cleaning up */
    has_held_handlers--;
    Py_CLEAR(held_handlers[number]);
    return PyObject_CallObject(handler, args);
}

static PyMethodDef stand_in = {"signal_handler", call_or_hold, METH_VARARGS, NULL};

static int is_stand_in(PyObject *handler) {
    return PyCFunction_Check(handler) && ((PyCFunctionObject *)handler)->m_ml == &stand_in;
}

/* Consumes `handler`. */
static PyObject *users_own(PyObject *handler) {
    if (handler && is_stand_in(handler)) Py_SETREF(handler, Py_NewRef(PyCFunction_GET_SELF(handler)));
    return handler;
}

static PyObject *set_handler(PyObject *real_signal, PyObject *args) {
    PyObject *handler = PyTuple_GET_SIZE(args) == 2 ? PyTuple_GET_ITEM(args, 1) : Py_None;
    if (!PyCallable_Check(handler) || is_stand_in(handler)) {
        return users_own(PyObject_CallObject(real_signal, args));
    }
    return users_own(PyObject_CallFunction(real_signal, "ON", PyTuple_GET_ITEM(args, 0),
                                           PyCFunction_New(&stand_in, handler)));
}

static PyObject *get_handler(PyObject *real_getsignal, PyObject *args) {
    return users_own(PyObject_CallObject(real_getsignal, args));
}

static PyMethodDef signal_functions[] = {
    {"signal", set_handler, METH_VARARGS, NULL},
    {"getsignal", get_handler, METH_VARARGS, NULL},
};

/* Asynchronous exceptions. */

static int set_async_exception(unsigned long thread_id, PyObject *type) {
    int64_t waiting = int_map_get(&holding_threads, thread_id, 0);
    if (waiting < 0) return PyThreadState_SetAsyncExc(thread_id, type);
    if (int_map_put(&holding_threads, thread_id, 0, (intptr_t)type) < 0) return 0;
    Py_XINCREF(type);
    Py_XDECREF((PyObject *)(intptr_t)waiting);
    return 1;
}

static PyObject *take_async_exception(void) {
    int64_t waiting = int_map_pop(&holding_threads, PyThread_get_thread_ident(), 0);
    return waiting < 0 ? NULL : (PyObject *)(intptr_t)waiting;
}

/* Installing the stand-ins. */

static int replace_functions(PyObject *signals) {
    for (PyMethodDef *ours = signal_functions; ours < signal_functions + 2; ours++) {
        PyObject *real = PyObject_GetAttrString(signals, ours->ml_name);
        PyObject *function = real ? PyCFunction_New(ours, real) : NULL;
        int status = function ? PyObject_SetAttrString(signals, ours->ml_name, function) : -1;
        Py_XDECREF(function);
        Py_XDECREF(real);
        if (status < 0) return -1;
    }
    /* In place, because the user may have a reference to this function already. */
    PyObject *ctypes = PyImport_ImportModule("ctypes");
    PyObject *api = ctypes ? PyObject_GetAttrString(ctypes, "pythonapi") : NULL;
    PyObject *function = api ? PyObject_GetAttrString(api, "PyThreadState_SetAsyncExc") : NULL;
    Py_buffer pointer;
    if (function && PyObject_GetBuffer(function, &pointer, PyBUF_WRITABLE) == 0) {
        void **target = pointer.buf;
        if (*target == (void *)PyThreadState_SetAsyncExc) *target = (void *)set_async_exception;
        PyBuffer_Release(&pointer);
    }
    Py_XDECREF(function);
    Py_XDECREF(api);
    Py_XDECREF(ctypes);
    return PyErr_Occurred() ? -1 : 0;
}

/* Sets a handler again, so that it gets its stand-in. What C code has set for the signal stays. */
static int renew_handler(PyObject *signals, int number) {
    struct sigaction action;
    PyObject *result = PyObject_CallMethod(signals, "getsignal", "i", number);
    if (result && PyCallable_Check(result) && sigaction(number, NULL, &action) == 0) {
        Py_SETREF(result, PyObject_CallMethod(signals, "signal", "iO", number, result));
        sigaction(number, &action, NULL);
    }
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int has_functions, is_installed, is_install_scheduled;

/* Only the main thread can do this. A handler that raises meanwhile leaves it for the next time. */
static int install(void *unused) {
    is_install_scheduled = 0;
    if (is_installed) return 0;
    main_thread = PyThread_get_thread_ident();
    PyObject *signals = PyImport_ImportModule("_signal");
    int status = !signals ? -1 : has_functions ? 0 : replace_functions(signals);
    has_functions |= status == 0;
    for (int number = 1; status == 0 && number < NSIG; number++) {
        status = renew_handler(signals, number);
    }
    Py_XDECREF(signals);
    is_installed = status == 0;
    return status;
}

static int make_ready(void) {
    if (is_installed) return 0;
    if (!is_install_scheduled) is_install_scheduled = Py_AddPendingCall(install, NULL) == 0;
    return Py_MakePendingCalls(); /* in any other thread, this leaves it to the main one */
}

/* Holding back. */

static void hold_interrupts(void) {
    if (depth++) return;
    deadline_s = now_s() + PATIENCE_S;
    PyThreadState *thread = PyThreadState_Get();
    if (int_map_put(&holding_threads, thread->thread_id, 0, (intptr_t)thread->async_exc) == 0) {
        thread->async_exc = NULL;
    }
}

static void release_interrupts(void) {
    if (!depth || --depth) return;
    PyObject *type = take_async_exception();
    if (type) PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), type);
    Py_XDECREF(type);
    schedule_delivery();
}

static void enter_our_code(void) {
    hold_interrupts();
    PyThreadState_EnterTracing(PyThreadState_Get());
}

static void leave_our_code(void) {
    PyThreadState_LeaveTracing(PyThreadState_Get());
    release_interrupts();
}

/* A forked child has none of its parent's signals or other threads. */
static void after_fork_in_child(void) {
    main_thread = PyThread_get_thread_ident();
    memset(held_handlers, 0, sizeof held_handlers);
    has_held_handlers = 0;
    holding_threads = (IntMap){0};
}

/* For Python. These are described in _interrupts.pyi. They are in C so that no interrupt can come
 * between holding back and the promise to release. */

static PyObject *deliver(PyObject *module, PyObject *unused) {
    PyObject *type = take_async_exception();
    if (depth) int_map_put(&holding_threads, PyThread_get_thread_ident(), 0, 0);
    if (type) return PyErr_SetNone(type), Py_DECREF(type), NULL;
    if (PyThread_get_thread_ident() != main_thread) Py_RETURN_NONE;
    /* A handler may send another signal. Left for later, that one would arrive on Python 3.14
     * between `__enter__` and the body of a `with`, where no `__exit__` follows. */
    while (has_held_handlers) {
        if (run_held_handlers() < 0) return NULL;
    }
    Py_RETURN_NONE;
}

typedef struct {
    PyObject_HEAD
    double patience_s, outer_deadline_s;
} HeldBack;

static int held_back_init(HeldBack *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"patience_s", NULL};
    return PyArg_ParseTupleAndKeywords(args, keywords, "|d", names, &self->patience_s) ? 0 : -1;
}

static PyObject *held_back_enter(HeldBack *self, PyObject *unused) {
    if (make_ready() < 0) return NULL;
    hold_interrupts();
    self->outer_deadline_s = deadline_s;
    if (self->patience_s > 0) deadline_s = now_s() + self->patience_s;
    Py_RETURN_NONE;
}

static PyObject *held_back_exit(HeldBack *self, PyObject *exception) {
    if (self->patience_s > 0) deadline_s = Py_MAX(self->outer_deadline_s, now_s() + PATIENCE_S);
    release_interrupts();
    Py_RETURN_NONE;
}

static PyTypeObject HeldBackType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = INTERRUPTS_MODULE ".held_back",
    .tp_basicsize = sizeof(HeldBack),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)held_back_init,
    .tp_methods = (PyMethodDef[]){{"__enter__", (PyCFunction)held_back_enter, METH_NOARGS, NULL},
                                  {"__exit__", (PyCFunction)held_back_exit, METH_VARARGS, NULL},
                                  {NULL}},
};

static PyObject *call_uninterrupted(PyObject *module, PyObject *const *args, Py_ssize_t count,
                                    PyObject *keywords) {
    if (!count) return PyErr_Format(PyExc_TypeError, "nothing to call");
    if (make_ready() < 0) return NULL;
    enter_our_code();
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, count - 1, keywords);
    leave_our_code();
    return result;
}

static PyObject *as_method(PyObject *module, PyObject *function) {
    return PyInstanceMethod_New(function);
}

static PyMethodDef functions[] = {
    {"deliver", deliver, METH_NOARGS, NULL},
    {"call_uninterrupted", (PyCFunction)(void (*)(void))call_uninterrupted,
     METH_FASTCALL | METH_KEYWORDS, NULL},
    {"as_method", as_method, METH_O, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_interrupts", NULL, -1, functions};

PyMODINIT_FUNC PyInit__interrupts(void) {
    static InterruptsApi api = {enter_our_code, leave_our_code, deliver_before_blocking};
    if (pthread_atfork(NULL, NULL, after_fork_in_child)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (!module || export_api(module, INTERRUPTS_MODULE, &api) < 0 ||
        PyModule_AddType(module, &HeldBackType) < 0 || PyModule_AddIntMacro(module, PATIENCE_S) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
