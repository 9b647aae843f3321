/* Checking calls for NaN, inf and wrapped integers: the part that a healthy call never leaves.
 *
 * It is apart from the call log, so it goes on beneath a logged call and after the log has closed.
 * What is not plainly healthy is handed to the `Checker` of capture/tensors/checker.py. */
#pragma once

#include "tracer.h"

#include "statistics_api.h"

/* These four enums are mirrored in capture/tensors/codes.py. */
enum { SIGHT_NOTHING, SIGHT_OBJECT, SIGHT_ARRAY };
enum {
    INDEXES = 1, SETS_ITEM = 2, ALLOCATES = 4, SKIPS_FIRST = 8, IS_UFUNC = 16, OPAQUE = 32,
    SHOWS = 64, NEVER_HELD = 128, BARREN = 256, WRITES_ARGUMENTS = 512, HAS_WRAPPED = 1024,
    UNCHECKED = 2048,
};
enum {
    NO_ARITHMETIC, ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE, ABSOLUTE, SQUARE, POWER, SHIFT,
    SUM, PRODUCT, DOT, DIFFERENCE, CAST,
};
enum { BEGUN, CHECKED, UNLOGGED, TAINTED, COUNT_COUNT };

enum { MOST_AXES = 6, RATIONED_BYTES = 1 << 20, RATIONED_PASSES = 4 };
enum { NOTE_NONE, NOTE_UNINITIALISED, NOTE_RATIONED }; /* as in store/tensor_rows.py */

/* An array or a NumPy scalar that goes into a call or comes out of it. */
typedef struct {
    PyObject *object;
    PyObject *copy; /* from before the call overwrote it */
    uint64_t ticket; /* set if `object` is not ours to hold; see `is_alive` */
    int position;    /* of the operand that it is, or is inside */
    int type, ndim;
    npy_intp shape[MOST_AXES], size, nbytes;
    char is_array, is_read, is_written, is_reusable, is_measured, note;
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

typedef struct {
    PyObject *checker; /* NULL unless calls are being checked */
    PyObject *print;
    int64_t *counts;   /* shared with the `TensorLog` */
    uint64_t epoch;    /* changes whenever code runs whose writes we do not know */
    int has_readings;  /* from this epoch */
    int open;          /* checks, in all threads */
    MappedLog rows;
    StatisticsApi *statistics;
} Checking;

extern Checking checking;

static inline int is_finite(const Statistics *found) {
    return !(found->nans | found->posinfs | found->neginfs);
}

static inline void distrust_readings(void) { checking.epoch++, checking.has_readings = 0; }

/* checks.c. `check_begin` returns 1 once a check is open. */
extern PyMethodDef check_functions[];
int is_checking(void);
int check_begin(const Operation *operation, int32_t call_id, int may_hold);
int check_end_if_open(PyObject *result);
void check_settle(void);
void check_drop_own(void);
int check_leaving(PyObject *value);
int check_shown(int32_t site, PyObject *const *values, Py_ssize_t count);
void stop_checking(void);

/* blocks.c. A `Block *` lasts until the next block is made, or the GIL is let go. */
extern PyMethodDef block_functions[];
Block *block_of(PyArrayObject *array);
int is_followed(Block *block);
int note_block_written(PyArrayObject *array);
int describe(Seen *seen, PyObject *object);
int recall(Seen *seen, int with_checksum);
void measure(Seen *seen, int with_checksum);
uint64_t ticket_for(PyObject *array);
int is_alive(const Seen *seen);
void array_died(PyObject *array);
void clear_blocks(void);

/* ranges.c */
typedef struct {
    double low, high, size;
} Range;
extern PyMethodDef range_functions[];
int fits(int arithmetic, Range a, Range b, int type);
