/* The log of transfers. It has a record for each until it is full. Then those of one stack and kind
 * in one stretch of time become one record, so the totals stay exact. No Python code runs here. */

#define Py_BUILD_CORE_MODULE
#include "transfers.h"

#include "interpreter_frames.h"

struct TransferRecord {
    int64_t time_ns, end_time_ns, count, nbytes, wait_ns, longest_ns;
    int32_t stack_id;
    uint8_t library, kind;
};
typedef struct TransferRecord TransferRecord;

enum {
    SHARE_OF_BOUND = 32,
    LEAST_RECORDS = 64,
    MOST_RECORDS = 1 << 15, /* so that merging them is brief */
    MOST_STRETCHES = 4096,
    ALL_TIME_BITS = 62,
};

/* A blocking copy is a copy and then a wait for its stream, both from one Python instruction. */
static __thread struct {
    TransferKind kind; /* NO_TRANSFER if this thread's last call was no such copy */
    uint64_t stream;
    const void *frame, *instruction;
} last_copy;

static int64_t capacity(const Recorder *recorder) {
    int64_t records = recorder->budget.bound / SHARE_OF_BOUND / (int64_t)sizeof(TransferRecord);
    return Py_MAX(Py_MIN(records, MOST_RECORDS), LEAST_RECORDS);
}

/* Merges in place, in stretches of 2^bits ns. Returns how many are left, or -1. */
static int64_t merge(TransferRecord *rows, int64_t count, int bits) {
    IntMap row_of = {0};
    int64_t kept = 0;
    for (int64_t at = 0; at < count && kept >= 0; at++) {
        const TransferRecord row = rows[at];
        uint64_t key = (uint64_t)(uint32_t)row.stack_id << 16 | row.library << 8 | row.kind;
        int64_t found = int_map_get(&row_of, key, row.time_ns >> bits);
        if (found < 0) {
            rows[kept] = row;
            kept = int_map_put(&row_of, key, row.time_ns >> bits, kept) < 0 ? -1 : kept + 1;
            continue;
        }
        TransferRecord *sum = &rows[found];
        sum->time_ns = Py_MIN(sum->time_ns, row.time_ns);
        sum->end_time_ns = Py_MAX(sum->end_time_ns, row.end_time_ns);
        sum->longest_ns = Py_MAX(sum->longest_ns, row.longest_ns);
        sum->count += row.count;
        sum->nbytes += row.nbytes;
        sum->wait_ns += row.wait_ns;
    }
    int_map_clear(&row_of);
    return kept;
}

static int by_longest_wait(const void *a, const void *b) {
    int64_t first = ((const TransferRecord *)a)->wait_ns, second = ((const TransferRecord *)b)->wait_ns;
    return (first < second) - (first > second);
}

static int64_t merge_to_fit(Recorder *recorder, TransferRecord *rows, int64_t count, int64_t most) {
    int64_t now = monotonic_ns() - recorder->origin_ns;
    int bits = 0;
    while (now >> bits >= MOST_STRETCHES) bits++;
    while ((count = merge(rows, count, bits)) > most && now >> bits) bits++;
    if (count <= most) return count;
    /* There are too many stacks. Those that waited least lose their place. */
    qsort(rows, count, sizeof *rows, by_longest_wait);
    for (int64_t at = most; at < count; at++) rows[at].stack_id = -1;
    recorder->merged_transfers = 1;
    return merge(rows, count, ALL_TIME_BITS);
}

/* If it fails, the log is as it was. */
static void make_room(Recorder *recorder) {
    MappedLog *log = &recorder->logs[TRANSFERS_LOG], next;
    int64_t count = log->length / sizeof(TransferRecord);
    TransferRecord *rows = malloc(log->length);
    char *path = log_path(recorder, "transfers");
    if (rows && path && mapped_log_read(log, 0, rows, log->length) == 0 &&
        (count = merge_to_fit(recorder, rows, count, capacity(recorder) / 4)) > 0 &&
        mapped_log_begin_rewrite(log, &next, path) == 0) {
        mapped_log_end_rewrite(log, &next, path, mapped_log_write(&next, rows, count * sizeof *rows) == 0);
    }
    recorder->merged_transfer_count = log->length / sizeof(TransferRecord);
    free(rows);
    free(path);
}

static void append(Recorder *recorder, TransferRecord row) {
    TransferRecord *last = recorder->last_transfer;
    if (!row.count && last && last->stack_id == row.stack_id && last->kind == row.kind) {
        last->end_time_ns = row.end_time_ns;
        last->longest_ns = last->wait_ns += row.wait_ns;
        return;
    }
    MappedLog *log = &recorder->logs[TRANSFERS_LOG];
    int64_t count = log->length / sizeof row;
    if (count >= capacity(recorder) && count >= 2 * recorder->merged_transfer_count) make_room(recorder);
    if (!(recorder->last_transfer = last = reserve(recorder, log, sizeof row))) return;
    uint8_t kind = row.kind;
    row.kind = NO_TRANSFER;
    *last = row;
    mapped_log_publish(&last->kind, kind);
}

/* The kind of the copy that this wait belongs to, or NO_TRANSFER. */
static TransferKind copy_behind(const Transfer *transfer, PyThreadState *thread) {
    _PyInterpreterFrame *frame = thread ? TOP_FRAME(thread) : NULL;
    const void *instruction = frame ? INSTRUCTION_OF(frame) : NULL;
    bool follows = transfer->kind == WAIT && transfer->stream == last_copy.stream &&
                   frame == last_copy.frame && instruction == last_copy.instruction;
    TransferKind kind = follows ? last_copy.kind : NO_TRANSFER;
    last_copy.kind = transfer->kind == WAIT || transfer->stream == NO_STREAM ? NO_TRANSFER : transfer->kind;
    last_copy.stream = transfer->stream;
    last_copy.frame = frame;
    last_copy.instruction = instruction;
    return kind;
}

void record_transfer(TransferLibrary library, Transfer transfer, PyThreadState *thread) {
    int64_t end_ns = monotonic_ns(), wait_ns = end_ns - transfer.start_ns;
    int saved_errno = errno;
    TransferKind copy = copy_behind(&transfer, thread);
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (!recorder->open || recorder->error || !(recorder->watched_transfers & 1 << library)) continue;
        if (transfer.start_ns < recorder->origin_ns) continue; /* another thread's, from before */
        int32_t stack_id = thread ? current_stack_id(recorder, thread) : -1;
        append(recorder, (TransferRecord){transfer.start_ns - recorder->origin_ns,
                                          end_ns - recorder->origin_ns, !copy, transfer.nbytes, wait_ns,
                                          wait_ns, stack_id, library, copy ? copy : transfer.kind});
    }
    errno = saved_errno;
}

bool set_watches_transfers(Recorder *recorder, TransferLibrary library, bool watches) {
    lock_logs();
    recorder->watched_transfers = (recorder->watched_transfers & ~(1 << library)) | watches << library;
    unlock_logs();
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (recorder->watched_transfers & 1 << library) return true;
    }
    return false;
}
