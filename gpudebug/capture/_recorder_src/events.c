/* Appends records. gpudebug/store/recorder_files.py reads the same layouts. No Python code runs here. */

#include "recorder.h"

#include <inttypes.h>
#include <sys/syscall.h>
#include <time.h>

typedef struct {
    uint64_t stream;
    int32_t pool_id, thread;
    uint8_t whole;
} LaneRecord;

/* The first failure stops every log, so that what was written stays consistent. */
void *reserve(Recorder *recorder, MappedLog *log, size_t size) {
    if (recorder->error) return NULL;
    void *record = mapped_log_reserve(log, size);
    if (!record) recorder->error = log->error;
    return record;
}

/* For what later events depend on. If it cannot be kept, the recordings stop and say why. */
void remember(IntMap *map, uint64_t a, uint64_t b, int64_t value) {
    if (int_map_put(map, a, b, value) == 0) return;
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (!recorder->error) recorder->error = ENOMEM;
    }
}

static int32_t add_lane(Recorder *recorder, int32_t pool_id, uint64_t stream, int32_t thread) {
    LaneRecord *lane = reserve(recorder, &recorder->logs[LANES_LOG], sizeof *lane);
    if (!lane) return -1;
    *lane = (LaneRecord){stream, pool_id, thread, 0};
    mapped_log_publish(&lane->whole, 1);
    int32_t id = (int32_t)recorder->lane_ids.count;
    remember(&recorder->lane_ids, stream, (uint64_t)pool_id << 32 | (uint32_t)thread, id);
    remember(&recorder->events.pool_of_lane, id, 0, (uint32_t)pool_id);
    return id;
}

/* Code that keeps making threads or streams gets, in the end, one lane for all new ones. */
int32_t lane_id_of(Recorder *recorder, int32_t pool_id, uint64_t stream, int32_t thread) {
    int64_t id = int_map_get(&recorder->lane_ids, stream, (uint64_t)pool_id << 32 | (uint32_t)thread);
    if (id >= 0) return (int32_t)id;
    if (!thread || (int64_t)recorder->logs[LANES_LOG].length < recorder->budget.bound / 256) {
        return add_lane(recorder, pool_id, stream, thread);
    }
    recorder->merged_lanes = 1;
    return lane_id_of(recorder, pool_id, 0, 0);
}

static inline int32_t likely_lane_id(Recorder *recorder, int32_t pool_id, uint64_t stream, int32_t thread) {
    IntMapSlot *last = &recorder->last_lane;
    uint64_t key = (uint64_t)pool_id << 32 | (uint32_t)thread;
    if (last->a != stream || last->b != key || !last->filled_value) {
        *last = (IntMapSlot){stream, key, (uint64_t)(lane_id_of(recorder, pool_id, stream, thread) + 1)};
    }
    return (int32_t)last->filled_value - 1;
}

static void note_failure(Recorder *recorder, int32_t pool_id) {
    if (int_map_get(&recorder->failure_seqs, pool_id, FIRST_FAILURE) < 0) {
        remember(&recorder->failure_seqs, pool_id, FIRST_FAILURE, recorder->event_count);
    }
    remember(&recorder->failure_seqs, pool_id, LAST_FAILURE, recorder->event_count);
}

__attribute__((noinline)) static void write_rmm_row(const Sink *sink, const Event *event, int32_t thread) {
    static const char *actions[] = {"", "allocate", "free", "allocate failure"};
    struct timespec now;
    struct tm clock;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &clock);
    dprintf(sink->fd, "%d,%02d:%02d:%02d.%06ld,%s,0x%" PRIx64 ",%" PRId64 ",%#" PRIx64 "%s", thread,
            clock.tm_hour, clock.tm_min, clock.tm_sec, now.tv_nsec / 1000, actions[event->action],
            event->address, event->nbytes, event->stream, sink->suffix);
}

void append_event_of(const ThreadState *thread, Recorder *recorder, const Event *event, int32_t stack_id) {
    for (int i = 0; i < recorder->sink_count; i++) {
        if (recorder->sinks[i].pool_id != event->pool_id) continue;
        write_rmm_row(&recorder->sinks[i], event, thread->thread_id);
    }
    int32_t lane_id = likely_lane_id(recorder, event->pool_id, event->stream, thread->thread_id);
    if (event->action == ACTION_FAILURE) note_failure(recorder, event->pool_id);
    EventLog *log = &recorder->events;
    if (log->file.length >= log->check_length && !recorder->error) event_log_make_room(log);
    EventRecord *record = reserve(recorder, &log->file, sizeof *record);
    if (!record) {
        recorder->dropped++;
        return;
    }
    *record = (EventRecord){clock_now(&recorder->clock) - recorder->origin_ns, event->address, event->nbytes,
                            event->requested_bytes, lane_id, stack_id, thread->call_id, 0};
    mapped_log_publish(&record->action, event->action);
    __builtin_prefetch((char *)record + 512, 1);
    recorder->event_count++;
}

static inline const ThreadState *with_id(ThreadState *thread) {
    if (!thread->thread_id) thread->thread_id = (int32_t)syscall(SYS_gettid);
    return thread;
}

void append_event(Recorder *recorder, const Event *event, int32_t stack_id) {
    append_event_of(with_id(&this_thread), recorder, event, stack_id);
}

void record_event_of(ThreadState *thread, Recorder *recorder, const Event *event) {
    if (!recorder->open) return;
    Event unpadded;
    if (padded_alive || thread->padding) event = without_padding(event, recorder->numpy_pool_id, &unpadded);
    lock_logs();
    int32_t stack_id = event->action == ACTION_FREE ? -1 : current_stack_id(recorder, PyThreadState_Get());
    keep_codes(&recorder->codes);
    append_event_of(with_id(thread), recorder, event, stack_id);
    unlock_logs();
}

/* A muted allocation is remembered, so that its free is left out too, in whichever thread. */
void record_unless_muted(Recorder *recorder, const Event *event) {
    IntMap *muted = &recorder->muted_blocks;
    if (event->action == ACTION_FREE ? int_map_pop(muted, event->address, event->pool_id) < 0
                                     : !this_thread.muted) {
        record_event(recorder, event);
    } else if (event->action == ACTION_ALLOCATE && recorder->open) {
        remember(muted, event->address, event->pool_id, 0);
    }
}
