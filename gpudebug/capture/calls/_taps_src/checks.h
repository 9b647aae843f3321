/* Checking calls for NaN, inf and wrapped integers: the part that a healthy call never leaves.
 *
 * It is apart from the call log, so it goes on beneath a logged call and after the log has closed.
 * What is not plainly healthy is handed to the `Checker` of capture/tensors/checker.py. */
#pragma once

#include "tracer.h"

#include "tensor_rows.h"

/* These three enums are mirrored in capture/tensors/codes.py. */
enum { SIGHT_NOTHING, SIGHT_OBJECT, SIGHT_ARRAY };
enum {
    INDEXES = 1, SETS_ITEM = 2, ALLOCATES = 4, SKIPS_FIRST = 8, IS_UFUNC = 16, OPAQUE = 32,
    SHOWS = 64, NEVER_HELD = 128, BARREN = 256, WRITES_ARGUMENTS = 512, HAS_WRAPPED = 1024,
    UNCHECKED = 2048, AVOIDS_LANE = 4096, WAS_ROUTINE = 8192,
};
enum {
    NO_ARITHMETIC, ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE, ABSOLUTE, SQUARE, POWER, SHIFT,
    SUM, PRODUCT, DOT, DIFFERENCE, CAST, UNBOUNDED,
};

enum { MOST_OPERANDS = 24, MOST_SEEN = 12, MOST_SCANNED = 1000 };
enum { RATIONED_BYTES = 1 << 20, RATIONED_PASSES = 4 };

/* An array or a NumPy scalar that goes into a call or comes out of it. */
typedef struct {
    PyObject *object;
    PyObject *copy; /* from before the call overwrote it */
    PyObject *twin; /* of a temporary's block, which may not outlast the call */
    uint64_t ticket; /* set if `object` is not ours to hold; see `is_alive` */
    int position;    /* of the operand that it is, or is inside */
    int type, ndim;
    npy_intp shape[MOST_AXES], size, nbytes;
    char is_operand; /* and not inside one */
    char is_array, is_read, is_reusable, is_measured, note;
    char is_written; /* 2 if it only shares its block with a destination */
    Statistics found;
} Seen;

/* One for each array that owns memory, or is the last base of those that borrow it. */
typedef struct {
    uint64_t stamp;     /* changes with each write that we know of */
    PyObject *twin;     /* its `Buffer` in Python, once that has asked */
    int64_t unwritten;  /* bytes, if it is from `empty` */
    int64_t blank_call; /* that `empty` */
    int32_t blank_place, indexings, next_free;
    char is_older;      /* than the recording, and not yet seen to change */
} Block;

/* A site, with one of the things that are called there. */
typedef struct {
    int32_t flags, arithmetic;
    int32_t counter; /* of `steps`, which the calls of one name on one line share */
    int64_t runs;
    struct Routine *routine;        /* see routines.c */
    int64_t usual_nans, usual_infs; /* in its last result on a device */
} Place;

typedef struct {
    Seen items[MOST_SEEN];
    int count;
    char needs_python, has_objects, has_nonfinite, is_partial;
} Gathered;

/* Which call it is. */
typedef struct {
    int32_t place_id;
    int64_t ordinal, call_id, step, run, time_ns;
    char is_listed;
} Head;

/* The first 0 / 0 in one run of NumPy's loop. */
typedef struct {
    npy_intp index, size;
} Division;
enum { MOST_DIVISIONS = 4 };

typedef struct Check {
    struct Check *outer;
    uint64_t session, frame;
    const void *frame_object, *code; /* only ever compared */
    Place place;                     /* as it was when the call began */
    Head head;
    char is_held, is_same_region, is_in_lane;
    char is_carrying; /* NaN or inf went in, or it wrote where some was */
    uint32_t unread;      /* a bit for each operand that is only a destination */
    struct Entry *entry;  /* in the lane, if that had to look before the call */
    uint32_t written; /* a bit for each operand */
    PyObject *token;  /* set if Python saw the call begin */
    PyObject *inspection; /* set if the inspector is to see it end */
    PyObject *events; /* a list of the warnings in it, and of what callbacks handed back to it */
    Division divisions[MOST_DIVISIONS]; /* the last ones */
    uint64_t division_count;
    PyObject *function, *keywords, *region, *operands[MOST_OPERANDS];
    Py_ssize_t count;
    Gathered inputs;
} Check;

typedef struct {
    PyObject *checker; /* NULL unless calls are being checked */
    PyObject *inspector; /* NULL unless they are shown to the checks of %%check_gpu */
    PyObject *print, *make_twin;
    int64_t *counts;   /* shared with the `TensorLog` */
    uint64_t epoch;    /* changes whenever code runs whose writes we do not know */
    int has_readings;  /* from this epoch */
    int open;          /* checks, in all threads */
    IntMap sights;     /* by type */
    MappedLog rows;
    StatisticsApi *statistics;
} Checking;

extern Checking checking;
extern Place *places;

#define ask_checker(...) ask_of(checking.checker, __VA_ARGS__)

static inline void distrust_readings(void) { checking.epoch++, checking.has_readings = 0; }

/* checks.c. `check_begin` returns 1 once a check is open. */
extern PyMethodDef check_functions[];
int is_checking(void);
Check *innermost_check(void);
int check_begin(const Operation *operation, int32_t call_id, int may_hold);
int check_inspect(const Operation *operation, int is_traced, int is_open);
PyObject *ask_about_place(PyObject *helper, const Operation *operation);
int check_end_if_open(PyObject *result);
void check_settle(void);
void check_drop_own(void);
int check_leaving(PyObject *value);
int check_shown(int32_t site, PyObject *const *values, Py_ssize_t count);
void stop_checking(void);
PyObject *head_of(const Head *head, int is_held, uint32_t written);

/* divisions.c */
int watch_divisions(void);
void unwatch_divisions(void);
PyObject *divisions_of(const Check *check);

/* inspections.c. `inspect_before` gives what `inspect_after` takes, or NULL if that is not needed. */
extern PyMethodDef inspection_functions[];
int is_inspecting(void);
int inspect_before(const Operation *operation, int is_traced, PyObject **inspection);
int inspect_after(PyObject *inspection, PyObject *result);
void stop_inspecting(void);

/* operands.c */
int sight_of(PyObject *value);
int is_simple(PyObject *value);
int is_basic(PyObject *key);
int is_nonfinite_float(PyObject *value);
int is_same_view(PyObject *one, PyObject *other);
PyObject *region_of(PyObject *array, PyObject *key);
void start_gathering(Gathered *into);
void gather(Gathered *into, PyObject *value, int position, int depth, int *budget);
void let_go(Gathered *gathered);
void find_roles(Check *check, const Operation *operation);
int look_at_inputs(Check *check, const Operation *operation);
void keep_operands(Check *check, const Operation *operation);
int look_at_outputs(Check *check, Gathered *outputs, PyObject *result);
void write_rows(const Check *check, Gathered *gathered, uint8_t io);
PyObject *formers_of(Check *check);

/* lane.c. These return 1 if the lane has dealt with the call, and 0 if Python must. */
enum { LANE_CLAIMS_BYTES = 256, LANE_BYTES = 1280 << 10 };
extern PyMethodDef lane_functions[];
int lane_begin(Check *check, const Operation *operation);
int lane_end(Check *check, PyObject *result);
void drop_entry(Check *check);
void close_lane(void);

/* blocks.c. A `Block *` lasts until the next block is made, or the GIL is let go. */
extern PyMethodDef block_functions[];
Block *block_of(PyArrayObject *array);
Block *block_with_twin(PyObject *array);
void restamp(Block *block);
int is_followed(Block *block);
int note_block_written(PyArrayObject *array);
int describe(Seen *seen, PyObject *object);
int recall(Seen *seen, int with_checksum);
void measure(Seen *seen, int with_checksum);
uint64_t ticket_for(PyObject *array);
int is_alive(const Seen *seen);
void array_died(PyObject *array);
void clear_blocks(void);

/* routines.c */
typedef struct Routine Routine;
Routine *routine_of(Check *check, Gathered *outputs);
int repeats_routine(Routine *known, Routine *now, Gathered *outputs);
void learn_routine(Routine *routine, Gathered *outputs);
void free_routine(Routine *routine);

/* ranges.c */
typedef struct {
    double low, high, size;
} Range;
extern PyMethodDef range_functions[];
int is_binary(int arithmetic);
int first_operand(const Place *place);
int number_range(PyObject *value, Range *range);
int fits(int arithmetic, Range a, Range b, int type);
