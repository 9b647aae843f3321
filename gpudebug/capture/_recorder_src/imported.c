/* A second log, for events that arrive late and in batches (see gpudebug/store/imported.py). */

#include "recorder.h"

#include "arrays.h"

static int is_valid(const EventRecord *event, Py_ssize_t lanes) {
    return event->action >= ACTION_ALLOCATE && event->action <= ACTION_FAILURE &&
           is_within(event->lane_id, lanes) && event->time_ns >= 0;
}

/* Returns the errno that stopped the log, or 0. */
static int append(EventLog *log, const uint8_t *records, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        EventRecord *record = mapped_log_reserve(&log->file, sizeof *record);
        if (!record) return log->file.error;
        const uint8_t *given = records + i * sizeof *record;
        memcpy(record, given, offsetof(EventRecord, action));
        mapped_log_publish(&record->action, given[offsetof(EventRecord, action)]);
    }
    return 0;
}

PyObject *import_events(Recorder *recorder, PyObject *args) {
    EventLog *log = &recorder->imported;
    Arrays arrays;
    expect_arrays(&arrays, args, 2);
    const uint8_t *records = take_input(&arrays, "records", UINT8S, ANY_LENGTH);
    Py_ssize_t size = arrays.length, count = size / sizeof(EventRecord);
    const int32_t *pool_of_lane = take_input(&arrays, "pool_of_lane", INT32S, ANY_LENGTH);
    Py_ssize_t lanes = arrays.length;
    require(&arrays, size % sizeof(EventRecord) == 0, "records holds part of an event");
    for (Py_ssize_t i = 0; i < count && !arrays.failed; i++) {
        EventRecord event;
        memcpy(&event, records + i * sizeof event, sizeof event);
        require(&arrays, is_valid(&event, lanes), "an event has an unknown action, lane or time");
    }
    if (arrays.failed || !recorder->open) return release_arrays(&arrays);
    if (log->path || open_event_log(recorder, log, "imported") == 0) {
        for (Py_ssize_t lane = log->pool_of_lane.count; lane < lanes && !log->file.error; lane++) {
            if (int_map_put(&log->pool_of_lane, lane, 0, (uint32_t)pool_of_lane[lane]) < 0) {
                log->file.error = ENOMEM;
            }
        }
        if ((errno = log->file.error ?: append(log, records, count))) PyErr_SetFromErrno(PyExc_OSError);
    }
    return release_arrays(&arrays);
}

PyObject *fold_imported(Recorder *recorder, PyObject *unused) {
    if (recorder->open && recorder->imported.path) event_log_make_room(&recorder->imported);
    Py_RETURN_NONE;
}
