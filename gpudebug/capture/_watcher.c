/* Keeps, in mapped files, the stack that a thread is running and the memory that the process has.
 * _watcher.pyi describes the module. */

#include "_watcher_src/watcher.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>

enum { MAX_WATCHES = 64, COST_SHARE = 200 }; /* sampling takes at most 1/200 of a core */
static const int64_t SHORTEST_PAUSE_NS = 20000000;

typedef struct {
    Page *page; /* NULL if this watch is free */
    PyThreadState *thread;
    const void *boundary; /* only compared */
    int64_t origin_ns;
    Ticker sampler;
} Watch;

static Watch watches[MAX_WATCHES];
static int watch_count, is_writing_last;

static Walk fill(const Watch *watch, Slot *slot, PyThreadState *thread, const void *boundary, int cause) {
    int64_t time_ns = monotonic_ns() - watch->origin_ns;
    __atomic_store_n(&slot->time_ns, 0, __ATOMIC_SEQ_CST);
    Walk walk = TORN;
    for (int attempt = 0; attempt < 4 && walk == TORN; attempt++) {
        walk = copy_stack(thread, boundary, slot, NULL, NULL);
    }
    if (walk != INSIDE) slot->length = 0;
    slot->cause = cause;
    if (walk == INSIDE || cause != CAUSE_SAMPLE) {
        __atomic_store_n(&slot->time_ns, time_ns, __ATOMIC_RELEASE);
    }
    return walk;
}

static void *sample(void *argument) {
    Watch *watch = argument;
    Page *page = watch->page;
    int turn = 0;
    pthread_mutex_lock(&watch->sampler.lock);
    while (pause_ticker(&watch->sampler, page->pause_ns)) {
        int64_t began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        page->alive_ns = monotonic_ns() - watch->origin_ns;
        turn ^= fill(watch, &page->samples[turn], watch->thread, watch->boundary, CAUSE_SAMPLE) == INSIDE;
        int64_t affordable_ns = (clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns) * COST_SHARE;
        page->pause_ns = Py_MIN(Py_MAX(SHORTEST_PAUSE_NS, affordable_ns), SECOND_NS / 4);
    }
    pthread_mutex_unlock(&watch->sampler.lock);
    return NULL;
}

/* A fault is the doing of the thread that meets it, unless that is a library's own, with no Python
 * in it. Any thread may get a signal from outside. */
static void write_last(int cause) {
    if (__atomic_exchange_n(&is_writing_last, 1, __ATOMIC_SEQ_CST)) {
        /* Threads often fault together, and this one would end the process before the first is done. */
        for (int i = 0; i < 100 && __atomic_load_n(&is_writing_last, __ATOMIC_SEQ_CST); i++) {
            nanosleep(&(struct timespec){0, 1000000}, NULL);
        }
        return;
    }
    int is_own_doing = cause != SIGTERM && cause != SIGHUP && cause != SIGQUIT && cause != SIGXCPU;
    PyThreadState *own = is_own_doing && Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    for (Watch *watch = watches; watch < watches + MAX_WATCHES; watch++) {
        Page *page = __atomic_load_n(&watch->page, __ATOMIC_SEQ_CST);
        if (!page) continue;
        if (!cause) {
            page->last.time_ns = 0;
        } else if (!own || own == watch->thread || fill(watch, &page->last, own, NULL, cause) != INSIDE) {
            fill(watch, &page->last, watch->thread, watch->boundary, cause);
        }
    }
    __atomic_store_n(&is_writing_last, 0, __ATOMIC_SEQ_CST);
}

static void write_at_exit(void) {
    if (watch_count) write_last(CAUSE_EXIT);
}

static PyObject *start(PyObject *module, PyObject *args) {
    int descriptor, index = 0;
    long long origin_ns;
    PyObject *boundary;
    if (!PyArg_ParseTuple(args, "iLO", &descriptor, &origin_ns, &boundary)) return NULL;
    while (index < MAX_WATCHES && watches[index].page) index++;
    if (index == MAX_WATCHES) {
        errno = EMFILE;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    if ((errno = posix_fallocate(descriptor, 0, sizeof(Page)))) return PyErr_SetFromErrno(PyExc_OSError);
    Page *page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (page == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    page->pause_ns = SHORTEST_PAUSE_NS;
    Watch *watch = &watches[index];
    *watch = (Watch){NULL, PyThreadState_Get(), boundary == Py_None ? NULL : boundary, origin_ns};
    __atomic_store_n(&watch->page, page, __ATOMIC_SEQ_CST);
    int error = start_ticker(&watch->sampler, sample, watch);
    if (error) {
        watch->page = NULL;
        munmap(page, sizeof *page);
        errno = error;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    ensure_signal_stack();
    if (!watch_count++) catch_fatal_signals(write_last);
    return PyLong_FromLong(index);
}

static PyObject *stop(PyObject *module, PyObject *argument) {
    int index;
    if (!PyArg_Parse(argument, "i", &index)) return NULL;
    if (index < 0 || index >= MAX_WATCHES || !watches[index].page) Py_RETURN_NONE;
    Watch *watch = &watches[index];
    stop_ticker(&watch->sampler);
    Page *page = __atomic_exchange_n(&watch->page, NULL, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&is_writing_last, __ATOMIC_SEQ_CST)) munmap(page, sizeof *page);
    if (!--watch_count) release_fatal_signals();
    Py_RETURN_NONE;
}

/* A child's death is not its parent's. */
static void after_fork_in_child(void) {
    for (int index = 0; index < MAX_WATCHES; index++) watches[index].page = NULL;
    if (watch_count) release_fatal_signals();
    watch_count = is_writing_last = 0;
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS, NULL},
    {"stop", stop, METH_O, NULL},
    {"this_thread", this_thread, METH_NOARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_watcher", NULL, -1, functions};

PyMODINIT_FUNC PyInit__watcher(void) {
    if (pthread_atfork(NULL, NULL, after_fork_in_child) || atexit(write_at_exit)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "FILE_BYTES", sizeof(Page)) < 0) Py_CLEAR(module);
    if (module && PyModule_AddType(module, &MeterType) < 0) Py_CLEAR(module);
    return module;
}
