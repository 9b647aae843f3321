/* What lane.c, which launches, shares with lane_fetch.c, which reads the results. */
#pragma once

#include "checks.h"

enum { MOST_TENSORS = 4, BATCH_CALLS = 256, BATCH_NS = 250000000, REMEMBERED = 512 };
enum { MOST_RECORDS = 2048, SMALL_SLOTS = 16, SMALL_SLOT_BYTES = 64 << 10, ALIGNMENT = 256 };
enum { NOT_KEPT, KEPT, FIRSTS_KEPT };
enum { FETCHED = -1, RATIONED = -2 };

/* These three and their constants are those of statistics.cu and kernels.py. */
enum { JOB_AXES = 16, THREADS = 256, MOST_BLOCKS = 2048, KEEPING_BLOCKS = 128 };
typedef struct {
    uint64_t data, out, start, stop, axes;
    struct {
        uint64_t length;
        int64_t stride;
        uint64_t weight;
    } axis[JOB_AXES];
} Job;

typedef struct {
    uint64_t claims, slots, slot_bytes, record, ticket, usual_nans, usual_infs, only_firsts, count;
    Job job[MOST_TENSORS];
} Keep;

typedef struct {
    uint64_t low, high, first_nan, first_inf, nans, posinfs, neginfs, zeros;
    double sum, huge_sum, squares, huge_squares, tiny_squares, checksum;
} Record;

enum { SMALL_SLOTS_OFFSET = LANE_BYTES - SMALL_SLOTS * SMALL_SLOT_BYTES };
_Static_assert(LANE_CLAIMS_BYTES + MOST_RECORDS * sizeof(Record) <= SMALL_SLOTS_OFFSET, "no room");

/* Where a CuPy array lies, and which contents it has. It is compared as bytes. */
typedef struct {
    uint64_t stamp, address;
    int64_t type, itemsize, ndim, size, shape[MOST_AXES], strides[MOST_AXES];
} View;

typedef struct {
    View view;
    int record; /* that its statistics wait in, unless it is FETCHED or RATIONED */
    Statistics found;
} Measured;

typedef struct {
    Measured measured;
    PyObject *twin, *owner; /* the owner is borrowed, and only during the call */
    int position;
    char is_whole, kept;
    char is_written; /* 2 for a result whose block has changed, and so gets a new stamp */
    uint64_t copy; /* its address in the first slot */
} Tensor;

typedef struct Entry {
    Head head;
    int64_t ended_ns;
    uint64_t ticket, slot_used, batch;
    int count, input_count, is_large;
    PyObject *arguments, *keywords;
    Tensor tensors[MOST_TENSORS];
} Entry;

typedef struct {
    PyObject *helper, *launches;
    PyTypeObject *array_type;
    long device;
    uint64_t memory, slot, slot_claim, slot_bytes, batch;
    int entry_count, record_count;
    Entry entries[BATCH_CALLS];
    Measured remembered[REMEMBERED];
} Lane;

extern Lane lane;

void clear_entry(Entry *entry);
