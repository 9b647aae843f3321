/* A file of events that folds itself when it grows too long.
 * gpudebug/store/recorder_files.py reads the same layouts. No Python is used here. */
#pragma once

#include <stddef.h>

#include "actions.h"
#include "int_map.h"
#include "mapped_log.h"

typedef struct {
    int64_t time_ns;
    uint64_t address;
    int64_t nbytes, requested_bytes;
    int32_t lane_id, stack_id, call_id;
    uint8_t action;
} EventRecord;

/* The ways of taking pools together. Each group's peak stays exact. */
enum { BY_POOL, BY_LABEL, BY_SPACE, BY_DEVICE, GROUPINGS };

typedef struct {
    MappedLog file;
    char *path;
    IntMap pool_of_lane;
    IntMap group_of_pool;  /* (pool, grouping) -> the group's first pool; absent: the pool itself */
    uint64_t check_length; /* at which to call event_log_make_room next */
    uint64_t folded_length; /* after the last attempt to fold */
} EventLog;

static inline int64_t group_of(const EventLog *log, int32_t pool_id, int grouping) {
    int64_t first = int_map_get(&log->group_of_pool, pool_id, grouping);
    return first < 0 ? pool_id : first;
}

/* A folded file has this header, then an Origin for each kept event, the totals, the levels, the
 * kept events, and the events since. */
typedef struct {
    int64_t covered;  /* how many events the kept ones stand for */
    int64_t until_ns; /* the time of the last of those */
    int32_t kept_count, total_count, level_count;
    int32_t stretch_bits; /* time is cut into stretches of 2^stretch_bits ns */
    /* The least size, as a bit length, of the blocks that are kept: all of them, and those alive
     * at the end or at the highest point of a stretch. */
    int16_t large_bits, landmark_bits;
    /* The most events that were ever in the file, and in memory during a fold. */
    int32_t most_in_file, most_in_memory;
    uint8_t marker; /* FOLD_MARKER, where an event has its action */
} FoldHeader;

enum { FOLD_MARKER = 0xFF };
_Static_assert(offsetof(FoldHeader, marker) == offsetof(EventRecord, action), "marker misplaced");

typedef struct {
    int64_t seq;     /* the event's position, had nothing been folded */
    int64_t ordinal; /* of an allocation, among all those of its pool and stack */
} Origin;

/* What was folded of one stack in one pool. */
typedef struct {
    int64_t seen; /* allocations, folded or kept */
    int64_t allocations, total_bytes, short_lived, short_lived_bytes, lifetime_ns, failures;
    int32_t pool_id, stack_id;
} FoldedTotals;

/* A memory space's live bytes in one stretch, counted from those at the recording's start. */
typedef struct {
    int64_t stretch, high_bytes, low_bytes, end_bytes, pool_id;
} FoldedLevel;

typedef struct {
    EventRecord event;
    Origin origin;
} Entry;

/* The folded part of a log, in memory. The header has the lengths of the arrays. */
typedef struct {
    FoldHeader header;
    Entry *entries;
    FoldedTotals *totals;
    FoldedLevel *levels;
    size_t total_capacity, level_capacity;
    IntMap total_ids; /* (pool, stack) -> a row of `totals` */
    int64_t allowance; /* events that may be kept for the timeline's sake */
} Fold;

/* fold.c: takes in the `fresh` events that follow the kept ones. Returns -1 when out of memory. */
int fold_events(Fold *fold, const EventLog *log, int32_t fresh);
int32_t most_stretches(int64_t allowance);

/* event_log.c */
void event_log_make_room(EventLog *log);
void event_log_close(EventLog *log);
