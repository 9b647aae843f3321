/* Decides when to fold a log of events, and rewrites its file.
 *
 * The new file is complete before it takes the old one's name, so a process that dies at any
 * moment leaves one or the other. The fold runs in the thread that filled the log, which therefore
 * cannot outrun it. */

#include "event_log.h"

#include <string.h>

enum {
    LONGEST_CYCLE = 96 << 20,  /* bytes between folds after the first, so that each is brief */
    LEAST_BATCH = 1 << 15,     /* events that are taken in at a time */
    RECORDS_PER_READ = 128,    /* on the stack of any thread, which may be small */
    FIRST_STRETCH_BITS = 10,
    FIRST_LARGE_BITS = 21,     /* 1 MiB */
    MOST_KEPT = 1 << 23,       /* events; a fold of more would take too much memory */
};

/* With the rest of its window, it holds fewer events than a 32-bit `seq` can number. */
static const uint64_t LONGEST_FILE = (INT32_MAX - (1 << 20)) * sizeof(EventRecord);

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t events_offset(const FoldHeader *header) {
    if (!header->covered) return 0;
    return sizeof *header + header->kept_count * sizeof(Origin) +
           header->total_count * sizeof(FoldedTotals) + header->level_count * sizeof(FoldedLevel);
}

/* Reads `count` records of this size into the member of each entry that `first` points at. */
static int read_members(const MappedLog *file, int64_t offset, void *first, size_t size, int64_t count) {
    char records[RECORDS_PER_READ * sizeof(EventRecord)];
    for (int64_t done = 0; done < count; done += RECORDS_PER_READ) {
        int64_t part = least(RECORDS_PER_READ, count - done);
        if (mapped_log_read(file, offset + done * size, records, part * size) < 0) return -1;
        for (int64_t i = 0; i < part; i++) {
            memcpy((char *)first + (done + i) * sizeof(Entry), records + i * size, size);
        }
    }
    return 0;
}

static int write_members(MappedLog *file, const void *first, size_t size, size_t stride, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (mapped_log_write(file, (const char *)first + i * stride, size) < 0) return -1;
    }
    return 0;
}

static int read_fold(Fold *fold, const MappedLog *file) {
    FoldHeader *header = &fold->header;
    if (mapped_log_read(file, 0, header, sizeof *header) < 0) return -1;
    if (header->marker != FOLD_MARKER) {
        *header = (FoldHeader){.stretch_bits = FIRST_STRETCH_BITS, .large_bits = FIRST_LARGE_BITS,
                               .marker = FOLD_MARKER};
        return 0;
    }
    int64_t kept = header->kept_count, totals_offset = sizeof *header + kept * sizeof(Origin);
    size_t totals_size = (fold->total_capacity = header->total_count) * sizeof(FoldedTotals);
    size_t levels_size = (fold->level_capacity = header->level_count) * sizeof(FoldedLevel);
    if (!(fold->entries = malloc((kept + 1) * sizeof(Entry))) ||
        !(fold->totals = malloc(totals_size + 1)) || !(fold->levels = malloc(levels_size + 1)) ||
        read_members(file, sizeof *header, &fold->entries->origin, sizeof(Origin), kept) ||
        mapped_log_read(file, totals_offset, fold->totals, totals_size) ||
        mapped_log_read(file, totals_offset + totals_size, fold->levels, levels_size) ||
        read_members(file, events_offset(header), &fold->entries->event, sizeof(EventRecord), kept)) {
        return -1;
    }
    for (int32_t row = 0; row < header->total_count; row++) {
        const FoldedTotals *totals = &fold->totals[row];
        if (int_map_put(&fold->total_ids, totals->pool_id, totals->stack_id, row) < 0) return -1;
    }
    return 0;
}

/* Folds the events from `offset` to `end` of the file, a batch at a time to spare memory. */
static int take_in(Fold *fold, const EventLog *log, int64_t offset, int64_t end) {
    int64_t most_kept = least(most(MOST_KEPT, log->file.budget->bound / 512), INT32_MAX / 8);
    while (offset < end) {
        int64_t kept = fold->header.kept_count;
        int64_t batch = most(LEAST_BATCH, least(4 * kept, most(kept / 2, 1 << 18)));
        int64_t fresh = least(batch, (end - offset) / sizeof(EventRecord));
        Entry *entries = kept > most_kept ? NULL : realloc(fold->entries, (kept + fresh) * sizeof(Entry));
        if (!entries) return -1;
        fold->entries = entries;
        fold->header.most_in_memory = (int32_t)most(fold->header.most_in_memory, kept + fresh);
        if (read_members(&log->file, offset, &entries[kept].event, sizeof(EventRecord), fresh)) return -1;
        for (int64_t i = 0; i < fresh; i++) entries[kept + i].origin = (Origin){fold->header.covered++, 0};
        if (fold_events(fold, log, (int32_t)fresh) < 0) return -1;
        offset += fresh * sizeof(EventRecord);
    }
    return 0;
}

/* Writes the fold, and then the old file's events from `offset` on. */
static int write_fold(MappedLog *file, const Fold *fold, const MappedLog *old, int64_t offset) {
    const FoldHeader *header = &fold->header;
    const Entry *entries = fold->entries;
    if (mapped_log_write(file, header, sizeof *header) ||
        write_members(file, &entries->origin, sizeof(Origin), sizeof(Entry), header->kept_count) ||
        mapped_log_write(file, fold->totals, header->total_count * sizeof(FoldedTotals)) ||
        mapped_log_write(file, fold->levels, header->level_count * sizeof(FoldedLevel)) ||
        write_members(file, &entries->event, sizeof(EventRecord), sizeof(Entry), header->kept_count)) {
        return -1;
    }
    for (int64_t size; (size = least(MAPPED_LOG_FIRST_WINDOW, old->length - offset)); offset += size) {
        void *copy = mapped_log_reserve(file, size);
        if (!copy || mapped_log_read(old, offset, copy, size) < 0) return -1;
    }
    return 0;
}

/* `cycle` is the length at which the log will be folded again. If it fails, nothing has changed. */
static void fold_file(EventLog *log, int64_t cycle) {
    Fold fold = {.allowance = cycle / sizeof(EventRecord) / 8};
    if (read_fold(&fold, &log->file) == 0) {
        int64_t first = events_offset(&fold.header) + fold.header.kept_count * sizeof(EventRecord);
        int64_t recent = log->file.length - fold.allowance / 2 * sizeof(EventRecord);
        fold.header.most_in_file = (int32_t)most(fold.header.most_in_file, log->file.length / sizeof(EventRecord));
        MappedLog next;
        if (first < recent && take_in(&fold, log, first, recent) == 0 &&
            mapped_log_begin_rewrite(&log->file, &next, log->path) == 0) {
            int written = write_fold(&next, &fold, &log->file, recent) == 0;
            mapped_log_end_rewrite(&log->file, &next, log->path, written && next.length < log->file.length);
        }
    }
    free(fold.entries);
    free(fold.totals);
    free(fold.levels);
    int_map_clear(&fold.total_ids);
}

/* The first fold comes at a quarter of the bound, which also bounds the memory that a report
 * takes. A fold comes sooner if the room for writing the new file is running out. */
void event_log_make_room(EventLog *log) {
    const DiskBudget *budget = log->file.budget;
    int64_t length = log->file.length, last = log->folded_length;
    int64_t room = disk_budget_room(budget, FOR_LOGS);
    int64_t cycle = most(least(least(budget->bound / 4, (room + length) / 2), LONGEST_CYCLE), 0);
    int due = length >= (last ? most(cycle, 2 * last) : least(budget->bound / 4, LONGEST_FILE));
    int pressed = room < length && length >= last + last / 4;
    if ((due || pressed) && log->file.fd >= 0 && !log->file.error) {
        int saved_errno = errno;
        fold_file(log, cycle);
        errno = saved_errno;
        log->folded_length = log->file.length;
    }
    if (log->file.length >= LONGEST_FILE) log->file.error = EFBIG;
    log->check_length = log->file.length + least(budget->bound / 256, MAPPED_LOG_FIRST_WINDOW);
}

void event_log_close(EventLog *log) {
    mapped_log_close(&log->file);
    int_map_clear(&log->pool_of_lane);
    int_map_clear(&log->group_of_pool);
    free(log->path);
    log->path = NULL;
}
