/* The log of what each pool holds from the driver. A long one is thinned. */

#include "recorder.h"

typedef struct {
    int64_t seq, time_ns, reserved_bytes;
    int32_t pool_id;
    uint8_t whole;
} ReservedRecord;

enum { SHARE_OF_BOUND = 64 };

/* Sets `whole` on the rows after which the levels are kept, and clears it on the others. Those are
 * each pool's first, the last of each stretch of time, each group's highest in it, and the last
 * before a failure. */
static int choose_moments(const Recorder *recorder, ReservedRecord *rows, int64_t count) {
    IntMap level_of = {0}, high_of = {0}, high_at = {0}; /* by group */
    int bits = 0, failed = 0;
    while (rows[count - 1].time_ns >> bits >= most_stretches(count / 4)) bits++;
    for (int64_t at = 0; at < count && !failed; at++) {
        ReservedRecord *row = &rows[at];
        int64_t before = int_map_get(&level_of, row->pool_id, BY_POOL);
        row->whole = before < 0 ? 1 << GROUPINGS : 0;
        int64_t change = row->reserved_bytes - (before < 0 ? 0 : before);
        for (int by = 0; by < GROUPINGS && !failed; by++) {
            int64_t group = group_of(&recorder->events, row->pool_id, by);
            int64_t level = int_map_get(&level_of, group, by);
            level = (int64_t)((uint64_t)(level < 0 ? 0 : level) + change);
            failed = int_map_put(&level_of, group, by, level);
            if (level <= int_map_get(&high_of, group, by)) continue;
            int64_t earlier = int_map_get(&high_at, group, by);
            if (earlier >= 0) rows[earlier].whole &= ~(1 << by);
            row->whole |= 1 << by;
            failed |= int_map_put(&high_of, group, by, level) | int_map_put(&high_at, group, by, at);
        }
        if (at + 1 == count || row[1].time_ns >> bits != row->time_ns >> bits) {
            row->whole |= 1 << GROUPINGS;
            int_map_clear(&high_of);
            int_map_clear(&high_at);
        }
    }
    const IntMap *failures = &recorder->failure_seqs;
    for (size_t slot = 0; failures->count && slot <= failures->mask; slot++) {
        int64_t seq = (int64_t)failures->slots[slot].filled_value - 1, at = count - 1;
        while (seq >= 0 && at > 0 && rows[at].seq > seq) at--;
        rows[at].whole = 1;
    }
    int_map_clear(&level_of);
    int_map_clear(&high_of);
    int_map_clear(&high_at);
    return failed;
}

/* Writes each pool's change since the previous moment as of this one. Falls come first, so that
 * no sum of pools passes through a level that it never had. `written` has each pool's level. */
static int write_moment(MappedLog *log, const ReservedRecord *first, const ReservedRecord *last,
                        IntMap *written) {
    int failed = 0;
    for (int rises = 0; rises <= 1; rises++) {
        IntMap seen = {0};
        for (int64_t at = last - first; at >= 0 && !failed; at--) {
            ReservedRecord row = {last->seq, last->time_ns, first[at].reserved_bytes, first[at].pool_id, 1};
            if (int_map_get(&seen, row.pool_id, 0) >= 0) continue;
            int64_t before = int_map_get(written, row.pool_id, 0);
            failed = int_map_put(&seen, row.pool_id, 0, 0);
            if (rises ? row.reserved_bytes <= before : row.reserved_bytes >= before) continue;
            failed |= mapped_log_write(log, &row, sizeof row) |
                      int_map_put(written, row.pool_id, 0, row.reserved_bytes);
        }
        int_map_clear(&seen);
    }
    return failed;
}

static void thin(Recorder *recorder) {
    MappedLog *log = &recorder->logs[RESERVED_LOG], next;
    int64_t count = log->length / sizeof(ReservedRecord);
    int saved_errno = errno;
    ReservedRecord *rows = malloc(log->length);
    char *path = log_path(recorder, "reserved");
    if (rows && path && mapped_log_read(log, 0, rows, log->length) == 0 &&
        choose_moments(recorder, rows, count) == 0 && mapped_log_begin_rewrite(log, &next, path) == 0) {
        int failed = 0;
        IntMap written = {0};
        for (int64_t first = 0, at = 0; at < count && !failed; at++) {
            if (!rows[at].whole) continue;
            failed = write_moment(&next, &rows[first], &rows[at], &written);
            first = at + 1;
        }
        int_map_clear(&written);
        mapped_log_end_rewrite(log, &next, path, !failed);
        recorder->thinned_reserved |= !failed;
    }
    recorder->thinned_length = log->length;
    free(rows);
    free(path);
    errno = saved_errno;
}

static void append_reserved(Recorder *recorder, int32_t pool_id, int64_t nbytes) {
    int64_t length = recorder->logs[RESERVED_LOG].length;
    if (length > recorder->budget.bound / SHARE_OF_BOUND && length > 2 * recorder->thinned_length) {
        thin(recorder);
    }
    ReservedRecord *record = reserve(recorder, &recorder->logs[RESERVED_LOG], sizeof *record);
    if (!record) return;
    int64_t time_ns = clock_now(&recorder->clock) - recorder->origin_ns;
    *record = (ReservedRecord){recorder->event_count, time_ns, nbytes, pool_id, 0};
    mapped_log_publish(&record->whole, 1);
    remember(&recorder->reserved_bytes, pool_id, 0, nbytes);
}

/* Writes only changes. */
void record_reserved(Recorder *recorder, int32_t pool_id, int64_t nbytes) {
    if (!recorder->open || int_map_get(&recorder->reserved_bytes, pool_id, 0) == nbytes) return;
    lock_logs();
    append_reserved(recorder, pool_id, nbytes);
    unlock_logs();
}
