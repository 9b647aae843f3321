/* The Meter type, and the thread that samples the host.
 *
 * The resident size is cheap to read, so the thread does that often. Only when it has moved does it
 * look at the stack and ask malloc, which has to walk its free lists. Each of those has a budget. */

#include "meter.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "recorder_api.h"

enum { STEP_BYTES = 512 << 10, LEAP_BYTES = 8 << 20, COST_SHARE = 200 };
static const int64_t MILLISECOND_NS = 1000000, BUSY_PAUSE_NS = 2000000, IDLE_PAUSE_NS = 5000000;
static const int64_t MOST_CREDIT_NS = 20000000, MOST_DEBT_NS = 40000000;
static const Place NOWHERE = {NO_TEXT, 0, NO_TEXT, NO_TEXT, NO_TEXT, 0};

typedef struct {
    int64_t credit_ns, cost_ns, time_ns; /* as of the last use */
    int64_t resident, highest;           /* at the last use, and at any */
} Budget;

typedef struct {
    PyObject_HEAD
    Series *series; /* NULL once it is closed */
    size_t file_bytes;
    pid_t pid;
    int64_t origin_ns;
    Lookout lookout;
    Place place;
    int status; /* -1 unless it follows the host, as the rest does */
    int counts_malloc, is_importing;
    Ticker ticker;
    Figures now, base; /* `base` is the start, plus what imports took */
    Figures grown;
    int64_t written_bytes;
    Budget stacks, counts;
} Meter;

/* A leap may go into debt. A new high always passes if it is cheap, since there are few of those. */
static int affords(Budget *budget, int64_t resident) {
    int64_t now_ns = monotonic_ns();
    budget->credit_ns = Py_MIN(budget->credit_ns + (now_ns - budget->time_ns) / COST_SHARE, MOST_CREDIT_NS);
    budget->time_ns = now_ns;
    int is_high = resident >= budget->highest + LEAP_BYTES / 4 && budget->cost_ns < MILLISECOND_NS;
    int is_leap = resident >= budget->resident + LEAP_BYTES && budget->credit_ns > -MOST_DEBT_NS;
    return is_high || is_leap || budget->credit_ns > 0;
}

static void charge(Budget *budget, int64_t resident, int64_t began_ns) {
    budget->cost_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns;
    budget->credit_ns -= budget->cost_ns;
    budget->resident = resident;
    budget->highest = Py_MAX(budget->highest, resident);
}

static Figures less(Figures a, Figures b) {
    return (Figures){a.resident - b.resident, a.allocated - b.allocated, a.reserved - b.reserved,
                     a.python - b.python};
}

static int has_moved(const Meter *self) {
    return llabs(self->now.resident - self->written_bytes) >= STEP_BYTES;
}

static void look_at_stack(Meter *self) {
    int64_t began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    find_place(&self->lookout, self->series, &self->place);
    charge(&self->stacks, self->now.resident, began_ns);
}

static void count(Meter *self) {
    int64_t began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    read_allocators(self->counts_malloc, &self->now);
    charge(&self->counts, self->now.resident, began_ns);
}

/* The figures in `now` were read since `began_ns`. During an import, growth stands still. */
static void write_host(Meter *self, int64_t began_ns, int flags) {
    int64_t time_ns = monotonic_ns();
    if (!self->is_importing) self->grown = less(self->now, self->base);
    Sample sample = {time_ns - self->origin_ns, time_ns - began_ns, self->now.resident, self->grown,
                     self->place};
    sample.place.flags = flags & EXACT ? flags : flags | self->place.flags;
    append_sample(self->series, &sample);
    self->written_bytes = self->now.resident;
}

static void *follow(void *argument) {
    Meter *self = argument;
    pthread_mutex_lock(&self->ticker.lock);
    for (int idle_turns = 0; pause_ticker(&self->ticker, idle_turns < 25 ? BUSY_PAUSE_NS : IDLE_PAUSE_NS);) {
        int64_t began_ns = monotonic_ns();
        if (!read_resident(self->status, &self->now) || !has_moved(self)) {
            idle_turns += idle_turns < 25;
            continue;
        }
        idle_turns = 0;
        int flags = is_own_work(&self->lookout) ? OWN : 0;
        if (!self->is_importing && affords(&self->stacks, self->now.resident)) look_at_stack(self);
        if (!self->is_importing && affords(&self->counts, self->now.resident)) {
            count(self);
            flags |= COUNTED;
        }
        write_host(self, began_ns, flags);
    }
    pthread_mutex_unlock(&self->ticker.lock);
    return NULL;
}

/* A forked child leaves its parent's file, and the thread that it does not have, alone. */
static int is_open(const Meter *self) { return self->series && self->pid == getpid(); }

static int follows_host(const Meter *self) { return is_open(self) && self->status >= 0; }

static PyObject *meter_close(Meter *self, PyObject *unused) {
    if (follows_host(self)) stop_ticker(&self->ticker);
    if (self->status >= 0) {
        stop_counting_arenas();
        if (is_open(self)) close(self->status);
    }
    if (self->series) munmap(self->series, self->file_bytes);
    self->series = NULL;
    self->status = -1;
    Py_RETURN_NONE;
}

static void meter_dealloc(Meter *self) {
    Py_XDECREF(meter_close(self, NULL));
    Py_XDECREF(self->lookout.user_prefixes);
    Py_XDECREF(self->lookout.library_prefixes);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *meter_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int descriptor, file_bytes;
    long long origin_ns;
    unsigned long long thread, muted;
    PyObject *boundary, *user, *library;
    if (!PyArg_ParseTuple(args, "iiL(KK)OSS", &descriptor, &file_bytes, &origin_ns, &thread, &muted,
                          &boundary, &user, &library)) {
        return NULL;
    }
    if (file_bytes < LEAST_FILE_BYTES || file_bytes > MOST_FILE_BYTES || origin_ns < 0) {
        return PyErr_Format(PyExc_ValueError, "the file's size or the origin is out of range");
    }
    if ((errno = posix_fallocate(descriptor, 0, file_bytes))) return PyErr_SetFromErrno(PyExc_OSError);
    Meter *self = (Meter *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->status = -1;
    Series *series = mmap(NULL, (size_t)file_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (series == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    lay_out(self->series = series, self->file_bytes = (size_t)file_bytes);
    self->pid = getpid();
    self->origin_ns = origin_ns;
    self->place = NOWHERE;
    /* The two addresses are only ever read by the system, so they need not be valid. */
    self->lookout = (Lookout){(PyThreadState *)(uintptr_t)thread, (const int *)(uintptr_t)muted,
                              boundary == Py_None ? NULL : boundary, Py_NewRef(user), Py_NewRef(library)};
    return (PyObject *)self;
}

static PyObject *meter_follow_host(Meter *self, PyObject *args) {
    int status;
    if (!PyArg_ParseTuple(args, "ip", &status, &self->counts_malloc)) return NULL;
    if (!is_open(self) || self->status >= 0) return PyErr_Format(PyExc_ValueError, "the meter is in use");
    int64_t began_ns = monotonic_ns();
    int error = ENOTSUP;
    start_counting_arenas();
    if (read_resident(status, &self->now)) {
        self->stacks = self->counts = (Budget){MOST_CREDIT_NS, 0, began_ns};
        count(self);
        self->base = self->now;
        write_host(self, began_ns, COUNTED | EXACT);
        self->status = status;
        error = start_ticker(&self->ticker, follow, self);
    }
    if (!error) Py_RETURN_NONE;
    self->status = -1;
    stop_counting_arenas();
    close(status);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *meter_sample_host(Meter *self, PyObject *unused) {
    if (!follows_host(self)) Py_RETURN_NONE;
    pthread_mutex_lock(&self->ticker.lock);
    int64_t began_ns = monotonic_ns();
    if (read_resident(self->status, &self->now)) {
        count(self);
        write_host(self, began_ns, COUNTED | EXACT);
    }
    pthread_mutex_unlock(&self->ticker.lock);
    Py_RETURN_NONE;
}

static PyObject *meter_set_importing(Meter *self, PyObject *argument) {
    int is_importing = PyObject_IsTrue(argument);
    if (is_importing < 0) return NULL;
    if (!follows_host(self) || is_importing == self->is_importing) Py_RETURN_NONE;
    pthread_mutex_lock(&self->ticker.lock);
    int64_t began_ns = monotonic_ns();
    read_resident(self->status, &self->now);
    read_allocators(self->counts_malloc, &self->now);
    if (is_importing) self->grown = less(self->now, self->base);
    else self->base = less(self->now, self->grown);
    if (has_moved(self)) write_host(self, began_ns, COUNTED | (is_own_work(&self->lookout) ? OWN : 0));
    self->is_importing = is_importing;
    pthread_mutex_unlock(&self->ticker.lock);
    Py_RETURN_NONE;
}

static PyObject *meter_add(Meter *self, PyObject *args) {
    long long nbytes, span_ns;
    int is_running;
    if (!PyArg_ParseTuple(args, "LLp", &nbytes, &span_ns, &is_running)) return NULL;
    if (nbytes < 0 || nbytes >> 48 || self->status >= 0) {
        return PyErr_Format(PyExc_ValueError, "that is not a size, or the meter follows the host");
    }
    if (!is_open(self)) Py_RETURN_NONE;
    if (!self->series->state) self->base.resident = nbytes;
    if (is_running) find_place(&self->lookout, self->series, &self->place);
    else self->place = NOWHERE;
    append_sample(self->series, &(Sample){monotonic_ns() - self->origin_ns, span_ns, nbytes,
                                          {nbytes - self->base.resident}, self->place});
    Py_RETURN_NONE;
}

static PyObject *meter_user_files(Meter *self, PyObject *unused) {
    PyObject *files = PyList_New(0);
    if (!is_open(self)) return files;
    const char *text = (const char *)(self->series + 1);
    const char *end = text + __atomic_load_n(&self->series->text_length, __ATOMIC_ACQUIRE);
    for (; files && text < end; text += strlen(text) + 1) {
        if (*text != USER_TEXT) continue;
        PyObject *file = PyBytes_FromString(text + 1);
        if (!file || PyList_Append(files, file) < 0) Py_CLEAR(files);
        Py_XDECREF(file);
    }
    return files;
}

PyObject *this_thread(PyObject *module, PyObject *unused) {
    const RecorderApi *api = import_api(RECORDER_MODULE);
    if (!api) return NULL;
    return Py_BuildValue("KK", (unsigned long long)(uintptr_t)PyThreadState_Get(),
                         (unsigned long long)(uintptr_t)api->muted_flag());
}

static PyMethodDef methods[] = {
    {"follow_host", (PyCFunction)meter_follow_host, METH_VARARGS, NULL},
    {"sample_host", (PyCFunction)meter_sample_host, METH_NOARGS, NULL},
    {"set_importing", (PyCFunction)meter_set_importing, METH_O, NULL},
    {"add", (PyCFunction)meter_add, METH_VARARGS, NULL},
    {"user_files", (PyCFunction)meter_user_files, METH_NOARGS, NULL},
    {"close", (PyCFunction)meter_close, METH_NOARGS, NULL},
    {NULL},
};

PyTypeObject MeterType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpudebug.capture._watcher.Meter",
    .tp_basicsize = sizeof(Meter),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = meter_new,
    .tp_dealloc = (destructor)meter_dealloc,
    .tp_methods = methods,
};
