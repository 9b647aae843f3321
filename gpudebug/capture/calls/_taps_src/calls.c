/* The life of one traced call: logging it before it runs, and its end. */
#include "checks.h"

#include <sys/syscall.h>

#include "system_clock.h"

enum { MOST_REMEMBERED_WRITES = 4, REUSABLE_NBYTES = 256 * 1024, BIG_RECORD = 4096 };

/* A thread has at most one open call: whatever runs beneath it is part of it. */
typedef struct {
    uint64_t session; /* in which it was opened; 0 if none is open */
    int32_t id, outer_tag;
    uint64_t frame;
    const void *frame_object, *code; /* only ever compared */
    int64_t start_ns;
    PyObject *token;
    PyObject *reusable[2], *written[MOST_REMEMBERED_WRITES]; /* only ever looked up */
    int written_count;
    int is_guarded; /* it runs code of an installed library, which installed.py watches */
} OpenCall;

static __thread struct {
    OpenCall call;
    int busy; /* our own Python code is running */
    uint32_t id;
} thread;

int is_asking(void) { return thread.busy; }

/* With `--into`, our own code may call a library that has taps. */
int is_busy(void) { return thread.busy || (state.recorder && state.recorder->is_muted()); }

int64_t now_ns(void) { return monotonic_ns() - state.origin_ns; }

static PyObject *take_exception(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

static void raise_again(PyObject *error) {
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
}

void enter_tracer(void) {
    thread.busy++;
    state.recorder->mute();
    state.interrupts->enter_our_code();
}

void leave_tracer(void) {
    state.interrupts->leave_our_code();
    state.recorder->unmute();
    thread.busy--;
}

/* Hands the pending exception to the tracer or the checker. It is raised again only if the user is
 * to see it. */
void report_failure(PyObject *helper) {
    PyObject *error = take_exception();
    enter_tracer();
    PyObject *is_theirs = PyObject_CallMethod(helper, "failed", "(O)", error);
    PyException_SetTraceback(error, Py_None);
    if (!is_theirs) PyErr_Clear(), state.active = state.logging = 0;
    if (is_theirs == Py_True) raise_again(error);
    else Py_DECREF(error);
    Py_XDECREF(is_theirs);
    leave_tracer();
}

/* Calls a method of the tracer or the checker. NULL comes with an exception only if the user is to
 * see it. */
PyObject *ask_of(PyObject *helper, const char *method, const char *format, ...) {
    PyObject *tracer = Py_XNewRef(helper), *answer = NULL;
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    if (tracer && arguments) {
        enter_tracer();
        PyObject *function = PyObject_GetAttrString(tracer, method);
        answer = function ? PyObject_Call(function, arguments, NULL) : NULL;
        Py_XDECREF(function);
        if (!answer) report_failure(tracer);
        leave_tracer();
    }
    Py_XDECREF(arguments);
    Py_XDECREF(tracer);
    return answer;
}

int tell(PyObject *answer) {
    Py_XDECREF(answer);
    return PyErr_Occurred() ? -1 : 0;
}

/* An interrupt that arrives where no error can be returned is delivered again later. */
void postpone_interrupt(void) {
    if (!PyErr_Occurred()) return;
    PyErr_Clear();
    PyErr_SetInterrupt();
}

/* Reads an answer as PyArg_Parse does, and returns whether it could. An answer of the wrong shape
 * is a fault of the tracer's, like an exception in it. */
int read_answer(PyObject *answer, const char *format, ...) {
    if (!answer) return 0;
    PyObject *packed = PyTuple_Pack(1, answer);
    va_list places;
    va_start(places, format);
    int parsed = packed && PyArg_VaParse(packed, format, places);
    va_end(places);
    Py_XDECREF(packed);
    if (parsed) return 1;
    PyObject *tracer = Py_XNewRef(state.tracer);
    if (tracer) report_failure(tracer);
    else PyErr_Clear();
    Py_XDECREF(tracer);
    return 0;
}

int32_t take_number(PyObject *answer) {
    int number;
    if (!read_answer(answer, "i", &number)) number = -1;
    Py_XDECREF(answer);
    return number;
}

int slow_kind(PyTypeObject *type) {
    if (is_busy() || !state.active) return KIND_PLAIN;
    int kind = take_number(ask("kind_of_type", "(O)", type));
    postpone_interrupt();
    if (kind < 0 || !state.pins) return KIND_PLAIN;
    if (PyList_Append(state.pins, (PyObject *)type) < 0) PyErr_Clear();
    else int_map_put(&state.kinds, address(type), 0, kind); /* if that fails, it is asked again */
    return kind;
}

int32_t site_constant(int32_t site) {
    if (sites[site].session != state.session) {
        PyFrameObject *frame = PyEval_GetFrame(); /* a thread that runs only C has none */
        PyObject *answer = frame ? ask("site", "(OO)", sites[site].info, frame) : NULL;
        int constant, target, parsed = read_answer(answer, "(ii)", &constant, &target);
        Py_XDECREF(answer);
        if (!parsed) return -1;
        /* Not parsed in place: `sites` moves when Python taps more code. */
        sites[site].constant = constant;
        sites[site].target = target;
        sites[site].session = state.session;
    }
    return sites[site].constant;
}

static OpenCall close_call(void) {
    OpenCall call = thread.call;
    thread.call.session = 0;
    thread.call.token = NULL;
    state.open_calls--;
    state.guarded_calls -= call.is_guarded;
    state.recorder->set_call(call.outer_tag);
    /* Again, since another thread may have taken fingerprints while the call was writing. */
    for (int i = 0; i < call.written_count; i++) mark_written(find_tracked(call.written[i]));
    return call;
}

/* A call that outlasted its recording is dropped here, by its own thread. */
static int has_open_call(void) {
    if (!thread.call.session) return 0;
    if (thread.call.session == state.session && state.tracer) return 1;
    Py_XDECREF(close_call().token);
    return 0;
}

static void abort_call(PyObject *error) {
    OpenCall call = close_call();
    PyObject *token = call.token ? call.token : Py_None;
    long long duration_ns = now_ns() - call.start_ns;
    tell(ask("raised", "(iLOO)", call.id, duration_ns, error ? error : Py_None, token));
    postpone_interrupt();
    Py_XDECREF(call.token);
}

/* Whether this frame is a caller of the running one. */
int is_beneath(const void *frame_object, const void *its_code) {
    PyFrameObject *running = PyEval_GetFrame();
    PyFrameObject *frame = running ? PyFrame_GetBack(running) : NULL;
    while (frame) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        int found = frame == frame_object && code == its_code;
        Py_DECREF(code);
        Py_SETREF(frame, found ? NULL : PyFrame_GetBack(frame));
        if (found) return 1;
    }
    return 0;
}

/* An operation that raises never reaches its `end`. This closes it. */
void settle(PyObject *error) {
    if (has_open_call() && !thread.busy &&
        !is_beneath(thread.call.frame_object, thread.call.code)) {
        abort_call(error);
    }
}

int is_paused(void) {
    if (!state.logging || is_busy()) return 1;
    if (!state.open_calls || !has_open_call()) return 0;
    settle(NULL);
    if (has_open_call() && thread.call.is_guarded) { /* it has found the user's code by itself */
        OpenCall call = close_call();
        if (call.token) tell(ask("abandon", "(O)", call.token));
        postpone_interrupt();
        Py_XDECREF(call.token);
    }
    return has_open_call() || !state.logging;
}

int32_t current_call(void) { return has_open_call() && !thread.busy ? thread.call.id : -1; }

/* Untraced code may write to any array: take fingerprints now, and compare at the next use. */
int untraced_code_runs(void) {
    PyObject *keys = take_dirty_keys();
    if (!keys) return -1;
    state.used_since_untraced = 0;
    state.epoch++;
    return tell(ask("before_untraced", "(N)", keys));
}

static void note_write(Buffer *buffer, OpenCall *call, PyObject *object) {
    if (PyTuple_CheckExact(object)) {
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); i++) {
            PyObject *item = PyTuple_GET_ITEM(object, i);
            if (!PyTuple_CheckExact(item)) note_write(buffer, call, item);
        }
        return;
    }
    Tracked *entry = find_tracked(object);
    if (!entry || entry->storage < 0) return;
    buffer_put(buffer, &entry->id, 4);
    if (call->written_count < MOST_REMEMBERED_WRITES) call->written[call->written_count++] = object;
}

int is_reusable(PyObject *operand) {
    return Py_REFCNT(operand) == 1 && PyArray_CheckExact(operand) &&
           PyArray_CHKFLAGS((PyArrayObject *)operand, NPY_ARRAY_OWNDATA) &&
           PyArray_NBYTES((PyArrayObject *)operand) >= REUSABLE_NBYTES;
}

static int encode_operands(Buffer *buffer, const Operation *operation, OpenCall *call) {
    Py_ssize_t named = operation->keywords ? PyTuple_GET_SIZE(operation->keywords) : 0;
    Py_ssize_t positional = operation->count - named;
    PyObject *out = NULL;
    for (Py_ssize_t i = 0; i <= operation->count; i++) {
        if (i == positional) buffer_put(buffer, ")", 1);
        if (i == operation->count) break;
        if (i >= positional) {
            PyObject *name = PyTuple_GET_ITEM(operation->keywords, i - positional);
            if (encode_argument(buffer, name, 0) < 0) return -1;
            if (PyUnicode_CompareWithASCIIString(name, "out") == 0) out = operation->operands[i];
        }
        buffer->operand = (int32_t)i + (operation->function && !operation->callee.takes_self);
        if (encode_argument(buffer, operation->operands[i], 0) < 0) return -1;
    }
    buffer_put(buffer, ")", 1);
    for (Py_ssize_t i = 0; i < positional && i < 32 && operation->callee.written >> i; i++) {
        if (operation->callee.written >> i & 1) note_write(buffer, call, operation->operands[i]);
    }
    if (out) note_write(buffer, call, out);
    return 0;
}

PyObject *list_of(PyObject *const *items, Py_ssize_t count) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyList_SET_ITEM(list, i, Py_NewRef(items[i] ? items[i] : Py_None));
    }
    return list;
}

PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

static int admission(const Operation *operation, int32_t site) {
    int is_installed = operation->callee.action == CALLEE_IF_ADMITTED;
    for (Py_ssize_t i = 0; i < operation->count; i++) {
        PyObject *operand = operation->operands[i];
        is_installed |= !PyArray_CheckExact(operand) && kind_of(operand) == KIND_INSTALLED;
    }
    if (!is_installed) return ADMIT_PLAINLY;
    return take_number(ask("admit", "(iiN)", site, operation->callee.target,
                           list_of(operation->operands, operation->count)));
}

/* Returns 1 once the call is open, 0 if it is not traced. */
int begin(const Operation *operation) {
    /* Stopping at the share of bulk leaves room for the records that end the log. */
    int is_crowded = state.log.fd >= 0 && disk_budget_room(state.log.budget, FOR_BULK) < 0;
    if (state.call_count >= state.max_calls || state.log.error || is_crowded) {
        if (tell(ask("full", "()")) < 0) return -1;
        if (!state.logging) return 0;
    }
    int32_t site = site_constant(operation->site);
    if (site < 0) return tell(NULL);
    int admitted = admission(operation, site);
    if (admitted < 0) return tell(NULL);
    if (admitted == ADMIT_NOT) {
        int only_reads = !operation->function && !operation->callee.written;
        return only_reads ? note_origin(operation) : before_untraced(operation);
    }
    OpenCall call = {.session = state.session, .frame = running_frame()};
    call.is_guarded = admitted == ADMIT_GUARDED;
    if (call.is_guarded && note_origin(operation) < 0) return -1;
    int may_reuse = operation->function || sites[operation->site].form == SITE_OPERATOR;
    for (int i = 0; may_reuse && i < 2 && i < operation->count; i++) {
        if (is_reusable(operation->operands[i])) call.reusable[i] = operation->operands[i];
    }
    if (!thread.id) thread.id = (uint32_t)syscall(SYS_gettid);
    struct __attribute__((packed)) {
        int32_t id, site, target;
        uint32_t thread;
        int64_t time_ns;
    } head = {0, site, operation->callee.target, thread.id, 0};

    Buffer buffer;
    buffer_start(&buffer, operation->site);
    buffer.length = sizeof head;
    buffer.may_write = operation->function && !operation->callee.written;
    int status = encode_operands(&buffer, operation, &call);
    if (status == 0 && state.logging && (buffer.length > BIG_RECORD || buffer.failed)) {
        status = tell(ask("count_saved", "(n)", buffer.failed ? -1 : (Py_ssize_t)buffer.length));
    }
    if (status < 0 || buffer.failed || !state.logging) return buffer_free(&buffer), status;
    call.id = head.id = state.call_count++;
    call.start_ns = head.time_ns = now_ns();
    memcpy(buffer.data, &head, sizeof head);
    write_record(RECORD_CALL, buffer.data, buffer.length);

    if (operation->callee.special || buffer.reason || call.is_guarded) {
        call.token =
            ask("prepare", "(iiiNOONi)", call.id, site, head.target,
                list_of(operation->operands, operation->count), or_none(operation->keywords),
                or_none(buffer.reason), list_of(call.written, call.written_count), call.is_guarded);
        if (call.token == Py_None) Py_CLEAR(call.token);
        call.start_ns = now_ns();
    }
    buffer_free(&buffer);
    if (PyErr_Occurred() || !state.logging) return Py_XDECREF(call.token), tell(NULL);
    for (int i = 0; i < call.written_count; i++) mark_written(find_tracked(call.written[i]));
    PyFrameObject *frame = PyEval_GetFrame();
    PyCodeObject *code = frame ? PyFrame_GetCode(frame) : NULL;
    call.frame_object = frame;
    call.code = code;
    Py_XDECREF(code);
    call.outer_tag = state.recorder->set_call(call.id);
    thread.call = call;
    state.open_calls++;
    state.guarded_calls += call.is_guarded;
    return 1;
}

/* So that the time that a check takes is not the call's. */
void restart_clock(void) { thread.call.start_ns = now_ns(); }

static int finish(PyObject *result) {
    int64_t end_ns = now_ns();
    OpenCall call = close_call();
    if (result == call.reusable[0] || result == call.reusable[1])
        mark_written(find_tracked(result));
    struct __attribute__((packed)) {
        int32_t id;
        int64_t duration_ns;
    } head = {call.id, end_ns - call.start_ns};
    PyObject *answer = call.token ? ask("returned", "(OO)", call.token, result) : NULL;
    int is_skipped = answer == Py_True, status = call.token ? tell(answer) : 0;
    Buffer buffer;
    buffer_start(&buffer, 0);
    buffer_put(&buffer, &head, sizeof head);
    if (status == 0 && state.logging) {
        status = is_skipped ? ask_about_result(&buffer, result, call.id)
                            : encode_result(&buffer, result, call.id, 0);
    }
    if (status == 0 && state.logging && !buffer.failed) {
        write_record(RECORD_RETURN, buffer.data, buffer.length);
        if (call.token) status = tell(ask("conclude", "(OO)", call.token, result));
    }
    buffer_free(&buffer);
    Py_XDECREF(call.token);
    return status;
}

int end_if_open(PyObject *result) {
    int is_logged = state.open_calls && has_open_call() && thread.call.frame == running_frame();
    if (is_logged && finish(result) < 0) return -1;
    return checking.open ? check_end_if_open(result) : 0;
}

/* For operations that a proxy runs itself. It passes on `result`, which is NULL for an error. */
PyObject *conclude(int began, PyObject *result) {
    if (began <= 0) return result;
    if (!result) {
        PyObject *error = take_exception();
        if (began & BEGAN_LOG && has_open_call()) abort_call(error);
        if (began & BEGAN_CHECK) check_settle();
        raise_again(error);
    } else if ((began & BEGAN_LOG && has_open_call() && finish(result) < 0) ||
               (began & BEGAN_CHECK && check_end_if_open(result) < 0)) {
        Py_CLEAR(result);
    }
    return result;
}

void clear_calls(void) {
    if (has_open_call()) Py_XDECREF(close_call().token);
}
