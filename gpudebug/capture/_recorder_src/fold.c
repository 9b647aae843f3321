/* Chooses the blocks that a long log can do without, and adds them up by stack.
 *
 * A block goes with both its events, so what is kept is a true log of fewer blocks. It never shows
 * more live bytes than there were, and it shows all of them wherever every live block is kept: at
 * each peak, at each pool's first and last failure, and at the end. */

#include "event_log.h"

#include <string.h>

enum { SHORT_LIFE_NS = 10000000 }; /* as in analysis/memory/usage.py */
enum { MOST_STRETCHES = 4096, LEAST_STRETCHES = 16, SIZE_CLASSES = 65 };

/* Why a block or a failure is wanted. A landmark is alive at a stretch's end or highest point. */
enum { UNWANTED, LANDMARK, REQUIRED };

typedef struct {
    int64_t live_bytes, peak_bytes, high_bytes, stretch;
    int32_t first_pool_id, peak_at, high_at, last_high_at, level_row;
} Group;

typedef struct {
    int32_t at;
    int64_t nbytes;
} Largest;

typedef struct {
    int32_t id, first_failure, last_failure;
    Largest since_first, since_last; /* they tell whether a refused request later succeeded */
    Group *groups[GROUPINGS];
} Pool;

typedef struct {
    int32_t partner;
    uint8_t need;     /* of an allocation or a failure */
    uint8_t high_for; /* a bit for each grouping in which this event is its stretch's highest */
} Mark;

/* One pass over a fold's entries. Positions, named `at`, are among those entries. */
typedef struct {
    Fold *fold;
    Entry *entries;
    int32_t count, pool_count, group_count;
    Mark *marks;
    Pool *pools, **pool_of_lane;
    Group *groups;
} Pass;

int32_t most_stretches(int64_t allowance) {
    int64_t most = allowance / 8 < MOST_STRETCHES ? allowance / 8 : MOST_STRETCHES;
    return most < 2 * LEAST_STRETCHES ? 2 * LEAST_STRETCHES : (int32_t)most;
}

static int size_class(int64_t nbytes) { return nbytes ? 64 - __builtin_clzll(nbytes) : 0; }

static Pool *pool_at(const Pass *pass, int32_t at) {
    return pass->pool_of_lane[pass->entries[at].event.lane_id];
}

static int64_t stretch_at(const Pass *pass, int32_t at) {
    return pass->entries[at].event.time_ns >> pass->fold->header.stretch_bits;
}

/* A free takes its size from its allocation. Sizes beyond any address space would overflow. */
static int64_t change_at(const Pass *pass, int32_t at) {
    uint8_t action = pass->entries[at].event.action;
    int32_t made = action == ACTION_FREE ? pass->marks[at].partner : -1;
    int64_t nbytes = pass->entries[made < 0 ? at : made].event.nbytes & ((1LL << 56) - 1);
    return action == ACTION_ALLOCATE ? nbytes : action == ACTION_FREE ? -nbytes : 0;
}

/* Returns `rows` with room for one more, or NULL. */
static void *with_room(void *rows, size_t *capacity, size_t count, size_t size) {
    if (count < *capacity) return rows;
    if ((rows = realloc(rows, (2 * count + 16) * size))) *capacity = 2 * count + 16;
    return rows;
}

static int find_pools(Pass *pass, const EventLog *log) {
    size_t lanes = log->pool_of_lane.count;
    IntMap pool_rows = {0}, group_rows = {0};
    int failed = !(pass->pool_of_lane = calloc(lanes, sizeof(Pool *)));
    for (size_t lane = 0; lane < lanes && !failed; lane++) {
        int64_t id = int_map_get(&log->pool_of_lane, lane, 0);
        if (int_map_get(&pool_rows, id, 0) < 0) failed = int_map_put(&pool_rows, id, 0, pass->pool_count++);
    }
    failed = failed || !(pass->pools = calloc(pass->pool_count, sizeof(Pool))) ||
             !(pass->groups = calloc(pass->pool_count, GROUPINGS * sizeof(Group)));
    for (size_t lane = 0; lane < lanes && !failed; lane++) {
        int32_t id = (int32_t)int_map_get(&log->pool_of_lane, lane, 0);
        Pool *pool = pass->pool_of_lane[lane] = &pass->pools[int_map_get(&pool_rows, id, 0)];
        *pool = (Pool){id, -1, -1, {.at = -1}, {.at = -1}, {NULL}};
        for (int by = 0; by < GROUPINGS; by++) {
            int64_t first = group_of(log, id, by);
            int64_t row = int_map_get(&group_rows, first, by);
            if (row < 0) failed |= int_map_put(&group_rows, first, by, row = pass->group_count++);
            if (failed) break;
            pool->groups[by] = &pass->groups[row];
            *pool->groups[by] = (Group){.first_pool_id = (int32_t)first, .peak_at = -1, .level_row = -1};
        }
    }
    int_map_clear(&pool_rows);
    int_map_clear(&group_rows);
    return failed ? -1 : 0;
}

/* By the rules of analysis/memory/_ledger.c, so that the kept events pair up as they did. */
static int pair(Pass *pass) {
    IntMap live = {0};
    Mark *marks = pass->marks;
    int failed = 0;
    for (int32_t at = 0; at < pass->count && !failed; at++) {
        const EventRecord *event = &pass->entries[at].event;
        uint64_t pool = (uint64_t)pool_at(pass, at)->id;
        marks[at] = (Mark){.partner = -1};
        if (event->action == ACTION_ALLOCATE) {
            size_t before = live.count;
            if (!event->address) marks[at].partner = -2 - (int32_t)int_map_get(&live, 0, pool);
            failed = int_map_put(&live, event->address, pool, at);
            /* It hides a block whose free went unseen. Without it, that one would pair up. */
            if (event->address && live.count == before) marks[at].need = REQUIRED;
        } else if (event->action == ACTION_FREE) {
            int32_t made = marks[at].partner = (int32_t)int_map_pop(&live, event->address, pool);
            if (made < 0) continue;
            if (marks[made].partner < -1) failed = int_map_put(&live, 0, pool, -2 - marks[made].partner);
            marks[made].partner = at;
        }
    }
    int_map_clear(&live);
    return failed;
}

static void widen(FoldedLevel *level, int64_t high_bytes, int64_t low_bytes, int64_t end_bytes) {
    if (high_bytes > level->high_bytes) level->high_bytes = high_bytes;
    if (low_bytes < level->low_bytes) level->low_bytes = low_bytes;
    level->end_bytes = end_bytes;
}

/* Makes stretches 2^bits times as long, and tells each memory space which row is its latest. */
static int merge_levels(Pass *pass, int bits) {
    Fold *fold = pass->fold;
    IntMap latest = {0};
    int32_t count = 0, failed = 0;
    for (int32_t row = 0; row < fold->header.level_count && !failed; row++) {
        FoldedLevel level = fold->levels[row];
        level.stretch >>= bits;
        int64_t last = int_map_get(&latest, level.pool_id, 0);
        if (last >= 0 && fold->levels[last].stretch == level.stretch) {
            widen(&fold->levels[last], level.high_bytes, level.low_bytes, level.end_bytes);
        } else {
            fold->levels[count] = level;
            failed = int_map_put(&latest, level.pool_id, 0, count++);
        }
    }
    for (Pool *pool = pass->pools; pool < pass->pools + pass->pool_count; pool++) {
        Group *space = pool->groups[BY_SPACE];
        space->level_row = (int32_t)int_map_get(&latest, space->first_pool_id, 0);
    }
    fold->header.level_count = count;
    fold->header.stretch_bits += bits;
    int_map_clear(&latest);
    return failed;
}

static int note_level(Fold *fold, Group *space, int64_t stretch, int64_t change) {
    int64_t after = space->live_bytes, before = after - change;
    if (space->level_row < 0 || fold->levels[space->level_row].stretch != stretch) {
        FoldedLevel *levels =
            with_room(fold->levels, &fold->level_capacity, fold->header.level_count, sizeof *levels);
        if (!levels) return -1;
        fold->levels = levels;
        space->level_row = fold->header.level_count++;
        levels[space->level_row] = (FoldedLevel){stretch, before, before, before, space->first_pool_id};
    }
    widen(&fold->levels[space->level_row], after, after, after);
    return 0;
}

static void note_size(Largest *largest, int32_t at, int64_t nbytes) {
    if (nbytes > largest->nbytes) *largest = (Largest){at, nbytes};
}

/* Finds the peaks and the failures to keep, and adds the fresh events to the levels. */
static int survey(Pass *pass) {
    int64_t failures_left = pass->fold->allowance / 8;
    for (int32_t at = 0; at < pass->count; at++) {
        Pool *pool = pool_at(pass, at);
        int64_t change = change_at(pass, at);
        for (int by = 0; by < GROUPINGS; by++) {
            Group *group = pool->groups[by];
            if ((group->live_bytes += change) <= group->peak_bytes) continue;
            group->peak_bytes = group->live_bytes;
            group->peak_at = at;
        }
        if (at >= pass->fold->header.kept_count &&
            note_level(pass->fold, pool->groups[BY_SPACE], stretch_at(pass, at), change) < 0) {
            return -1;
        }
        if (pass->entries[at].event.action == ACTION_FAILURE) {
            if (pool->first_failure < 0) pool->first_failure = at;
            pool->last_failure = at;
            pool->since_last = (Largest){.at = -1};
            if (failures_left-- > 0) pass->marks[at].need = LANDMARK;
        } else if (pool->first_failure >= 0) {
            note_size(&pool->since_first, at, change);
            note_size(&pool->since_last, at, change);
        }
    }
    for (Pool *pool = pass->pools; pool < pass->pools + pass->pool_count; pool++) {
        int32_t required[] = {pool->first_failure, pool->last_failure, pool->since_first.at,
                              pool->since_last.at};
        for (int i = 0; i < 4; i++) {
            if (required[i] >= 0) pass->marks[required[i]].need = REQUIRED;
        }
    }
    return 0;
}

static void mark_highs(Pass *pass) {
    for (Group *group = pass->groups; group < pass->groups + pass->group_count; group++) {
        group->live_bytes = 0;
        group->stretch = group->last_high_at = -1;
    }
    for (int32_t at = 0; at < pass->count; at++) {
        int64_t change = change_at(pass, at), stretch = stretch_at(pass, at);
        Pool *pool = pool_at(pass, at);
        pass->marks[at].high_for = 0;
        /* A timeline shows a memory space or a device. */
        for (int by = BY_SPACE; by <= BY_DEVICE; by++) {
            Group *group = pool->groups[by];
            if (group->stretch != stretch) {
                group->stretch = stretch;
                group->high_bytes = group->live_bytes;
                group->high_at = -1;
            }
            if ((group->live_bytes += change) <= group->high_bytes) continue;
            group->high_bytes = group->live_bytes;
            if (group->high_at >= 0) pass->marks[group->high_at].high_for &= ~(1 << by);
            pass->marks[group->high_at = at].high_for |= 1 << by;
        }
    }
}

/* Gives each freed block its need, and counts their events by need and size. */
static void classify(Pass *pass, int64_t counts[REQUIRED + 1][SIZE_CLASSES]) {
    memset(counts, 0, (REQUIRED + 1) * sizeof *counts);
    mark_highs(pass);
    int32_t last_failure = -1;
    for (int32_t at = 0; at < pass->count; at++) {
        const Mark *mark = &pass->marks[at];
        Group **groups = pool_at(pass, at)->groups;
        uint8_t action = pass->entries[at].event.action;
        if (action == ACTION_FAILURE && mark->need == REQUIRED) last_failure = at;
        for (int by = BY_SPACE; mark->high_for && by <= BY_DEVICE; by++) {
            if (mark->high_for & 1 << by) groups[by]->last_high_at = at;
        }
        int32_t made = mark->partner;
        if (action != ACTION_FREE || made < 0) continue;
        int required = pass->marks[made].need == REQUIRED || last_failure > made;
        int landmark = stretch_at(pass, made) != stretch_at(pass, at);
        for (int by = 0; by < GROUPINGS; by++) {
            required |= made <= groups[by]->peak_at && groups[by]->peak_at < at;
            landmark |= made <= groups[by]->last_high_at;
        }
        uint8_t need = pass->marks[made].need = required ? REQUIRED : landmark ? LANDMARK : UNWANTED;
        counts[need][size_class(change_at(pass, made))] += 2;
    }
}

/* The least size class, from `least` up, whose blocks and the larger ones fit the allowance. */
static int32_t least_that_fits(const int64_t *counts, int32_t least, int64_t allowance) {
    int32_t bits = SIZE_CLASSES;
    while (bits > least && (allowance -= counts[bits - 1]) >= 0) bits--;
    return bits;
}

/* When there are too many landmarks, stretches first get longer; then the smallest blocks go. */
static int choose(Pass *pass) {
    FoldHeader *header = &pass->fold->header;
    int64_t counts[REQUIRED + 1][SIZE_CLASSES], allowance = pass->fold->allowance;
    int32_t fewest = most_stretches(allowance) / 16, bits;
    if (fewest < LEAST_STRETCHES) fewest = LEAST_STRETCHES;
    for (;;) {
        classify(pass, counts);
        bits = least_that_fits(counts[LANDMARK], header->landmark_bits, allowance);
        if (bits == header->landmark_bits || stretch_at(pass, pass->count - 1) < fewest) break;
        if (merge_levels(pass, 1) < 0) return -1;
    }
    header->landmark_bits = bits;
    if (header->large_bits < bits) header->large_bits = bits;
    header->large_bits = least_that_fits(counts[UNWANTED], header->large_bits, allowance / 2);
    return 0;
}

static FoldedTotals *totals_at(Pass *pass, int32_t at) {
    Fold *fold = pass->fold;
    int32_t pool_id = pool_at(pass, at)->id, stack_id = pass->entries[at].event.stack_id;
    int64_t row = int_map_get(&fold->total_ids, pool_id, stack_id);
    if (row < 0) {
        row = fold->header.total_count;
        FoldedTotals *totals = with_room(fold->totals, &fold->total_capacity, row, sizeof *totals);
        if (!totals) return NULL;
        fold->totals = totals;
        totals[fold->header.total_count++] = (FoldedTotals){.pool_id = pool_id, .stack_id = stack_id};
        if (int_map_put(&fold->total_ids, pool_id, stack_id, row) < 0) return NULL;
    }
    return &fold->totals[row];
}

/* Whether the allocation or the failure at this position stays. */
static int is_kept(const Pass *pass, int32_t at) {
    const FoldHeader *header = &pass->fold->header;
    Mark mark = pass->marks[at];
    if (pass->entries[at].event.action == ACTION_FAILURE) return mark.need != UNWANTED;
    int32_t least = mark.need == LANDMARK ? header->landmark_bits : header->large_bits;
    return mark.partner < 0 || mark.need == REQUIRED || size_class(change_at(pass, at)) >= least;
}

/* Moves the kept entries to the front, and adds the others to the totals. */
static int sweep(Pass *pass) {
    FoldHeader *header = &pass->fold->header;
    int32_t kept = 0;
    for (int32_t at = 0; at < pass->count; at++) {
        Entry *entry = &pass->entries[at];
        if (!entry->event.action) continue; /* the free of a block that went */
        if (entry->event.action != ACTION_FREE) {
            FoldedTotals *totals = totals_at(pass, at);
            if (!totals) return -1;
            int allocates = entry->event.action == ACTION_ALLOCATE;
            if (allocates && at >= header->kept_count) entry->origin.ordinal = totals->seen++;
            if (!is_kept(pass, at)) {
                totals->failures += !allocates;
                if (!allocates) continue;
                EventRecord *freed = &pass->entries[pass->marks[at].partner].event;
                int64_t nbytes = change_at(pass, at), lifetime_ns = freed->time_ns - entry->event.time_ns;
                freed->action = 0;
                totals->allocations++;
                totals->total_bytes = (int64_t)((uint64_t)totals->total_bytes + nbytes);
                if (lifetime_ns > SHORT_LIFE_NS) continue;
                totals->short_lived++;
                totals->short_lived_bytes = (int64_t)((uint64_t)totals->short_lived_bytes + nbytes);
                totals->lifetime_ns += lifetime_ns;
                continue;
            }
        }
        pass->entries[kept++] = *entry;
    }
    header->kept_count = kept;
    return 0;
}

int fold_events(Fold *fold, const EventLog *log, int32_t fresh) {
    FoldHeader *header = &fold->header;
    Pass pass = {.fold = fold, .entries = fold->entries, .count = header->kept_count + fresh};
    header->until_ns = pass.entries[pass.count - 1].event.time_ns;
    int bits = 0;
    while (stretch_at(&pass, pass.count - 1) >> bits >= most_stretches(fold->allowance)) bits++;
    int failed = !(pass.marks = malloc(pass.count * sizeof(Mark))) || find_pools(&pass, log) ||
                 pair(&pass) || merge_levels(&pass, bits) || survey(&pass) || choose(&pass) ||
                 sweep(&pass);
    free(pass.marks);
    free(pass.pools);
    free(pass.pool_of_lane);
    free(pass.groups);
    return failed ? -1 : 0;
}
