/* What the parts of the _taps module share. All of it runs with the GIL held. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL gpudebug_taps_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "int_map.h"
#include "interrupts_api.h"
#include "mapped_log.h"
#include "recorder_api.h"

/* These five enums are mirrored in codes.py, and the records in store/calls/encoding.py. */
enum { KIND_PLAIN, KIND_USER, KIND_FOREIGN, KIND_SCALAR, KIND_LIBRARY, KIND_INSTALLED };
enum {
    CALLEE_QUIET, CALLEE_FOREIGN, CALLEE_TRACED, CALLEE_IF_GIVEN_ARRAYS, CALLEE_IF_ADMITTED,
    CALLEE_ONLY_CHECKED,
};
enum { ADMIT_NOT, ADMIT_GUARDED, ADMIT_PLAINLY };
enum { SCOPE_NONE, SCOPE_OBJECT, SCOPE_SHARED, SCOPE_METHOD };
enum { SITE_CALL, SITE_OPERATOR, SITE_IN_PLACE, SITE_ACCESS, SITE_NAME };
enum { RECORD_CALL = 1, RECORD_RETURN, RECORD_RELEASE, RECORD_BIND };

/* A place in tapped code. Sites last as long as the process, as that code may. */
typedef struct {
    int form;
    int kept;           /* operands that `keep` has set aside by the time of `begin` */
    PyObject *keywords; /* a tuple, or NULL */
    PyObject *info;
    uint64_t session; /* in which the next two were written to the log */
    int32_t constant, target;
} Site;

typedef struct {
    int action;
    int32_t target;
    uint32_t written; /* a bit for each positional operand that it writes to */
    int special;      /* Python has to see each call. If quiet: it may run a callable argument */
    int takes_self;   /* the receiver, or the callable object itself, is the first operand */
} Callee;

/* An operation that is about to run. The operands are borrowed. */
typedef struct {
    int32_t site;
    Callee callee;
    PyObject *function;
    PyObject *const *operands;
    Py_ssize_t count;
    PyObject *keywords; /* names of the last operands, or NULL */
} Operation;

typedef struct {
    uint64_t key, epoch;
    int64_t version;
    int32_t id, first; /* `first` is a slot of `tracked`, or the next free storage */
    char watched, dirty, listed, partial;
    PyObject *state;
} Storage;

typedef struct {
    PyObject *object;
    int32_t id, storage, previous, next; /* `storage` is a slot, or -1 */
    char is_local;                       /* a function's variable has held it */
} Tracked;

typedef struct {
    char *data;
    size_t length, capacity;
    int failed, too_deep;
    int may_write;         /* to any array among the operands, for all that we know */
    int32_t site, operand; /* what is being encoded, for naming it */
    PyObject *reason;      /* why the call cannot be code */
    char small[512];
} Buffer;

enum { RECENT_KINDS = 256 };
typedef struct {
    PyTypeObject *type;
    int kind;
} RecentKind;

typedef struct {
    int active;  /* calls are logged, or checked, or both */
    int logging; /* never without `active` */
    uint64_t session, epoch;
    int used_since_untraced; /* some storage was made, written or checked in this epoch */
    int open_calls, guarded_calls;
    int32_t origin,
        last_origin; /* of the untraced call that is running, and of the latest; or -1 */
    uint64_t origin_frame;
    int32_t call_count, max_calls, callee_count;
    int64_t origin_ns;
    PyObject *tracer, *pins;
    PyTypeObject *device_array_type;
    MappedLog log;
    IntMap kinds, callees, constants, kept, origins;
    RecentKind recent_kinds[RECENT_KINDS];
    RecorderApi *recorder;
    InterruptsApi *interrupts;
} State;

extern State state;
extern Site *sites;

static inline uint64_t address(const void *pointer) { return (uint64_t)(uintptr_t)pointer; }

static inline int has_padding(int type) {
    return type == NPY_LONGDOUBLE || type == NPY_CLONGDOUBLE;
}

/* Identifies the running frame without making a frame object for it. */
static inline uint64_t running_frame(void) {
#if PY_VERSION_HEX >= 0x030D0000
    return address(PyThreadState_Get()->current_frame);
#else
    return address(PyThreadState_Get()->cframe->current_frame);
#endif
}

/* Something that later records depend on could not be kept. Tracing stops at the next call. */
static inline void note_lack_of_memory(void) {
    if (!state.log.error) state.log.error = ENOMEM;
}

/* Makes room for item `index`. Returns -1 when out of memory. */
static inline int reserve_slot(void *array, int32_t *capacity, int32_t index, size_t item_size) {
    if (index < *capacity) return 0;
    int32_t grown = index < 64 ? 128 : index * 2;
    void *items = realloc(*(void **)array, (size_t)grown * item_size);
    if (!items) return -1;
    *(void **)array = items;
    *capacity = grown;
    return 0;
}

/* calls.c. Functions that return an int give -1 with an exception that is the user's to see. */
PyObject *ask_of(PyObject *helper, const char *method, const char *format, ...);
#define ask(...) ask_of(state.tracer, __VA_ARGS__)
void enter_tracer(void);
void leave_tracer(void);
void report_failure(PyObject *helper);
void postpone_interrupt(void);
int is_beneath(const void *frame_object, const void *code);
int is_reusable(PyObject *operand);
int is_paused(void);
int slow_kind(PyTypeObject *type);
int32_t site_constant(int32_t site);
int tell(PyObject *answer);
int read_answer(PyObject *answer, const char *format, ...);
int32_t take_number(PyObject *answer);
PyObject *list_of(PyObject *const *items, Py_ssize_t count);
PyObject *or_none(PyObject *object);
int begin(const Operation *operation);
int end_if_open(PyObject *result);
PyObject *conclude(int began, PyObject *result);
void settle(PyObject *error);
int32_t current_call(void);
int64_t now_ns(void);
int is_asking(void); /* a tap of this thread is waiting for our Python code */
int is_busy(void);
void restart_clock(void);
int untraced_code_runs(void);
void clear_calls(void);

static inline int kind_of(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    RecentKind *recent = &state.recent_kinds[(address(type) >> 5) % RECENT_KINDS];
    if (recent->type == type) return recent->kind;
    int kind = int_map_get(&state.kinds, address(type), 0);
    if (kind < 0) return slow_kind(type);
    *recent = (RecentKind){type, kind};
    return kind;
}

/* choose.c. These return what has been opened for the operation, which may be nothing. */
enum { BEGAN_LOG = 1, BEGAN_CHECK = 2 };
int begin_call(int32_t site, PyObject *function, PyObject *const *operands, Py_ssize_t count,
               PyObject *keywords);
int begin_operator(int32_t site, PyObject *const *operands, Py_ssize_t count);
int begin_access(int32_t site, const char *form, PyObject *name, PyObject *const *operands,
                 Py_ssize_t count);
int resolve_callee(PyObject *function, Callee *callee);

/* untraced.c */
extern PyMethodDef untraced_functions[];
int note_origin(const Operation *operation);
int before_untraced(const Operation *operation);
int after_untraced(int32_t origin, PyObject *result);
int before_pythons_own(const Operation *operation);
int listen_to_audits(void);

/* objects.c */
extern Tracked *tracked;
extern Storage *storages;
extern PyMethodDef object_functions[];
Tracked *find_tracked(PyObject *object);
Storage *find_storage(uint64_t key);
Tracked *track(PyObject *object, uint64_t key, int watched);
void forget(PyObject *object);
void mark_written(Tracked *entry);
void mark_used(Tracked *entry);
int patch(void *slot, void *hook);
int watch_deaths(PyTypeObject *type);
int is_older(PyObject *array);
int refresh(Tracked *entry);
PyObject *take_dirty_keys(void);
void clear_objects(void);

/* memory.c */
extern PyMethodDef memory_functions[];
PyArrayObject *owner_of(PyArrayObject *array);

/* encode.c */
void buffer_start(Buffer *buffer, int32_t site);
void buffer_put(Buffer *buffer, const void *data, size_t size);
void buffer_free(Buffer *buffer);
void write_record(uint8_t kind, const void *data, size_t size);
int encode_argument(Buffer *buffer, PyObject *value, int depth);
int ask_about_result(Buffer *buffer, PyObject *value, int32_t call_id);
int encode_result(Buffer *buffer, PyObject *value, int32_t call_id, int depth);

/* proxies.c */
int prepare_proxies(void);
PyObject *new_place(int32_t site, PyObject *object, int augmented);
PyObject *new_iterator(int32_t site, PyObject *iterable);
PyObject *new_callable(int32_t site, PyObject *function, int is_exit);

/* functions.c */
extern PyMethodDef function_functions[];
int swap_code(PyObject *function);

/* census.c */
PyObject *py_functions_by_file(PyObject *module, PyObject *is_wanted);

/* _taps.c */
enum { MOST_KEPT = 64 };
void keep_operand(int64_t key, PyObject *operand);
int caller_is_tapped(void);
