/* Shared by the parts of gpudebug.capture._recorder.
 *
 * The GIL is their only lock, except while PyTorch is hooked, which allocates without it. Then the
 * open recorders and their logs are also under `lock_logs`. Whoever holds that lock runs no Python
 * code and waits for nothing, so any thread can wait for it. */
#pragma once

#include <Python.h>
#include <pthread.h>
#include <stdbool.h>

#include "clock.h"
#include "event_log.h"

enum { MAX_STACK_DEPTH = 256 };
enum { LANES_LOG, STACKS_LOG, CODES_LOG, RESERVED_LOG, TRANSFERS_LOG, LOG_COUNT };
enum { FIRST_FAILURE, LAST_FAILURE };
enum { TORCH_PRIVATE, TORCH_SHARED, TORCH_MAPPED, TORCH_POOLS };

typedef struct {
    int fd;
    int32_t pool_id;
    char suffix[128];
} Sink;

typedef struct {
    PyObject **objects;
    size_t count, capacity, kept; /* we have a reference to the first `kept` */
} Codes;

typedef struct {
    PyObject_HEAD
    int open, error;
    long long origin_ns, event_count, dropped;
    Clock clock;
    char *folder;
    DiskBudget budget;
    EventLog events, imported; /* the second is opened when it is first used */
    MappedLog logs[LOG_COUNT];
    IntMap lane_ids, reserved_bytes;
    IntMapSlot last_lane; /* of `lane_ids`: the next event usually has the same */
    IntMap failure_seqs;    /* by pool, and FIRST_FAILURE or LAST_FAILURE */
    int64_t thinned_length; /* of the log of reserved bytes, when it was last thinned */
    char thinned_reserved, merged_lanes, shortened_stacks, lost_frames; /* to stay within the bound */
    IntMap muted_blocks; /* of record_unless_muted; NumPy's and CuPy's hooks keep their own */
    Sink *sinks;
    int sink_count;

    int watched_transfers;                /* a bit for each TransferLibrary */
    struct TransferRecord *last_transfer; /* in the log's window, or NULL */
    int64_t merged_transfer_count;        /* the records in the log after its last merge */
    char merged_transfers;                /* some have lost their stacks */

    PyObject *boundary; /* the code object at which a walk stops, or None */
    Codes codes;
    IntMap code_ids, stack_ids;

    int32_t numpy_pool_id;   /* -1 unless it watches NumPy */
    PyObject *cupy_observer; /* NULL unless it watches CuPy */
    IntMap cupy_pool_ids;
    int torch_era;                       /* 0 unless it has hooked PyTorch */
    int32_t torch_pool_ids[TORCH_POOLS]; /* -1 unless it watches PyTorch */
    int32_t leader_stack_id;             /* of the last tensor that a Python thread made */
    IntMap mapped_files, file_parts;     /* see torch_files.c */
    long long uncounted_file_bytes;

    /* The last stack, outermost first: the next one usually begins the same. */
    int last_depth;
    const void *last_instructions[MAX_STACK_DEPTH], *last_frames[MAX_STACK_DEPTH];
    int32_t last_stack_ids[MAX_STACK_DEPTH];
} Recorder;

typedef struct {
    uint8_t action;
    int32_t pool_id;
    uint64_t address, stream;
    int64_t nbytes, requested_bytes;
} Event;

typedef struct {
    int muted, releasing;
    int32_t call_id, thread_id;
    PyThreadState *python; /* the one that it last had */
    unsigned long python_id;
    int64_t padding; /* by which the request that is being served has been enlarged */
} ThreadState;

extern PyTypeObject RecorderType, RmmTapType;
extern PyObject *open_recorders; /* a list */
extern __thread ThreadState this_thread;
extern int32_t next_pool_id;
extern pthread_mutex_t logs_lock;
extern bool logs_are_shared; /* it changes under both the GIL and the lock */

/* For a thread that holds the GIL. */
static inline void lock_logs(void) {
    if (logs_are_shared) pthread_mutex_lock(&logs_lock);
}

static inline void unlock_logs(void) {
    if (logs_are_shared) pthread_mutex_unlock(&logs_lock);
}

/* Needs both the GIL and the lock. */
static inline void keep_codes(Codes *codes) {
    while (codes->kept < codes->count) Py_INCREF(codes->objects[codes->kept++]);
}

static inline Recorder *open_recorder(Py_ssize_t index) {
    if (index >= PyList_GET_SIZE(open_recorders)) return NULL;
    return (Recorder *)PyList_GET_ITEM(open_recorders, index);
}

/* _recorder.c */
void call_observer(PyObject *function, PyObject *args);
char *log_path(const Recorder *recorder, const char *name);
int open_event_log(Recorder *recorder, EventLog *log, const char *name);

/* events.c */
void *reserve(Recorder *recorder, MappedLog *log, size_t size);
void remember(IntMap *map, uint64_t a, uint64_t b, int64_t value);
int32_t lane_id_of(Recorder *recorder, int32_t pool_id, uint64_t stream, int32_t thread);
void append_event(Recorder *recorder, const Event *event, int32_t stack_id); /* needs only the lock */
void append_event_of(const ThreadState *thread, Recorder *recorder, const Event *event, int32_t stack_id);
void record_event_of(ThreadState *thread, Recorder *recorder, const Event *event);
static inline void record_event(Recorder *recorder, const Event *event) {
    record_event_of(&this_thread, recorder, event);
}
void record_unless_muted(Recorder *recorder, const Event *event);

/* imported.c */
PyObject *import_events(Recorder *recorder, PyObject *args);
PyObject *fold_imported(Recorder *recorder, PyObject *unused);

/* padding.c */
extern long long padded_alive; /* blocks */
const Event *without_padding(const Event *event, int32_t numpy_pool_id, Event *room);
int add_padding(PyObject *module);

/* reserved.c */
void record_reserved(Recorder *recorder, int32_t pool_id, int64_t nbytes);

/* stacks.c: `thread` is the calling one. They do not need the GIL. */
int32_t current_stack_id(Recorder *recorder, PyThreadState *thread);
int32_t stack_id_of(Recorder *recorder, PyCodeObject *code, const void *instruction, int32_t caller_id);
bool has_frames(PyThreadState *thread);

/* sampled.c */
PyObject *given_stack_id(Recorder *recorder, PyObject *args);
PyObject *record_sampled(Recorder *recorder, PyObject *args);

/* codes.c */
int32_t code_id_of(Recorder *recorder, PyCodeObject *code); /* needs only the lock */
PyObject *codes_since(Recorder *recorder, PyObject *first);
void release_codes(Codes *codes);
void guard_listed_codes(void);
void stop_guarding_listed_codes(void);

/* torch_files.c: the first two need only the lock. */
void file_mapped(Recorder *recorder, uintptr_t start, size_t size, int32_t stack_id);
void file_unmapping(Recorder *recorder, uintptr_t start, size_t size);
PyObject *adopt_file_part(Recorder *recorder, PyObject *args);

/* torch_hooks.c */
PyObject *hook_torch(Recorder *recorder, PyObject *args);
PyObject *watch_torch(Recorder *recorder, PyObject *args);
PyObject *unhook_torch(Recorder *recorder, PyObject *unused);
PyObject *torch_calls_seen(PyObject *module, PyObject *unused);
PyObject *adopt_torch_block(Recorder *recorder, PyObject *args);

/* numpy_hooks.c */
PyObject *watch_numpy(Recorder *recorder, PyObject *pool_id);
PyObject *unwatch_numpy(Recorder *recorder, PyObject *unused);
int enter_own_allocator(void);
int leave_own_allocator(void);
PyObject *is_in_numpy_block(PyObject *module, PyObject *address);
PyObject *numpy_allocator_name(PyObject *module, PyObject *unused);

/* cupy_hooks.c */
PyObject *watch_cupy(Recorder *recorder, PyObject *args);
PyObject *unwatch_cupy(Recorder *recorder, PyObject *unused);
PyObject *cupy_pool_id(Recorder *recorder, PyObject *args);
