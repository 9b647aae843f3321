/* Passes over the ledger that sort events into bands. */

#include <Python.h>

#include "arrays.h"

#define NEVER INT64_MAX

enum { SIZE_CLASSES = 64 };

/* Every function takes (least_bytes, by_origin, chunk, arrays); the arrays begin with these. */
typedef struct {
    const int32_t *lane, *line, *partner;
    const int64_t *delta;
    const int32_t *band_of_lane, *band_of_line, *band_of_size; /* added up; lanes at -1 are out */
    int64_t length, lanes, lines, bands, least_bytes, chunk;
    int by_origin;       /* a free counts in its allocation's lane */
    bool has_unknown_id; /* such an event is passed over, and the call fails at its end */
} Events;
enum { EVENT_ARRAYS = 7 };

/* The index: per chunk of events, a Summary, the bands' bytes before it and their most within. */
typedef struct {
    int64_t high, high_seq, low, last_free_seq;
    int64_t largest; /* of the blocks that outlive the next chunk */
} Summary;

typedef struct {
    Summary *summaries;
    int64_t *before, *highs;
    int64_t bands;
} Index;
enum { INDEXED_ARRAYS = EVENT_ARRAYS + 3 };

static void take_events(PyObject *args, int array_count, Arrays *arrays, Events *e) {
    PyObject *tuple;
    long long least_bytes, chunk;
    int by_origin;
    *e = (Events){0};
    if (!PyArg_ParseTuple(args, "LpLO!", &least_bytes, &by_origin, &chunk, &PyTuple_Type, &tuple)) {
        *arrays = (Arrays){.failed = true};
        return;
    }
    *e = (Events){.least_bytes = least_bytes, .chunk = chunk, .by_origin = by_origin};
    expect_arrays(arrays, tuple, array_count);
    require(arrays, chunk > 0 && chunk <= INT32_MAX, "the chunk size is out of range");
    e->lane = take_input(arrays, "lane", INT32S, ANY_LENGTH);
    e->length = arrays->length;
    e->line = take_input(arrays, "line", INT32S, e->length);
    e->partner = take_input(arrays, "partner", INT32S, e->length);
    e->delta = take_input(arrays, "delta", INT64S, e->length);
    e->band_of_lane = take_input(arrays, "band_of_lane", INT32S, ANY_LENGTH);
    e->lanes = arrays->length;
    e->band_of_line = take_input(arrays, "band_of_line", INT32S, ANY_LENGTH);
    e->lines = arrays->length;
    e->band_of_size = take_input(arrays, "band_of_size", INT32S, SIZE_CLASSES);
}

static Index take_index(Arrays *arrays, Events *e) {
    Index index;
    int64_t chunks = arrays->failed ? 1 : e->length / e->chunk + 1;
    index.summaries = take_output(arrays, "summaries", INT64_ROWS(Summary), chunks);
    index.before = take_output(arrays, "before", INT64S, ANY_LENGTH);
    e->bands = index.bands = arrays->length / chunks;
    require(arrays, arrays->length % chunks == 0, "before must have a row for each chunk");
    index.highs = take_output(arrays, "highs", INT64S, arrays->length);
    return index;
}

static void require_range(Arrays *arrays, const int64_t *seqs, int64_t low, int64_t high) {
    for (Py_ssize_t i = 0; !arrays->failed && i < arrays->length; i++) {
        require(arrays, low <= seqs[i] && seqs[i] <= high, "an event's number is out of range");
    }
}

static PyObject *finish(Arrays *arrays, const Events *e) {
    require(arrays, !e->has_unknown_id, "an event refers to an unknown lane, line, band or partner");
    return release_arrays(arrays);
}

static inline int32_t unknown_id(Events *e) {
    e->has_unknown_id = true;
    return -1;
}

static inline int32_t band_at(Events *e, int64_t seq) {
    int64_t delta = e->delta[seq];
    uint64_t size = delta < 0 ? -(uint64_t)delta : (uint64_t)delta;
    int64_t origin = e->by_origin && delta < 0 && e->partner[seq] >= 0 ? e->partner[seq] : seq;
    if (!is_within(origin, e->length) || !is_within(e->lane[origin], e->lanes)) return unknown_id(e);
    int64_t band = e->band_of_lane[e->lane[origin]];
    if (band < 0 || size < (uint64_t)e->least_bytes) return -1;
    if (!is_within(e->line[seq], e->lines)) return unknown_id(e);
    band += e->band_of_line[e->line[seq]];
    band += e->band_of_size[63 - __builtin_clzll(size | 1)];
    return is_within(band, e->bands) ? (int32_t)band : unknown_id(e);
}

static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t sum(const int64_t *values, int64_t count) {
    int64_t total = 0;
    while (count--) total += values[count];
    return total;
}

static void advance(Events *e, int64_t from, int64_t to, int64_t *restrict live) {
    for (int64_t seq = from; seq < to; seq++) {
        int32_t band = band_at(e, seq);
        if (band >= 0) live[band] += e->delta[seq];
    }
}

/* The bands' bytes just before event `seq`. */
static void seek(Events *e, const Index *index, int64_t seq, int64_t *live) {
    int64_t chunk = seq / e->chunk;
    memcpy(live, &index->before[chunk * index->bands], index->bands * sizeof *live);
    advance(e, chunk * e->chunk, seq, live);
}

static PyObject *totals(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    take_events(args, EVENT_ARRAYS + 5, &arrays, &e);
    int64_t *live = take_output(&arrays, "live", INT64S, ANY_LENGTH);
    e.bands = arrays.length;
    int64_t *high = take_output(&arrays, "high", INT64S, e.bands);
    int64_t *at_peak = take_output(&arrays, "at_peak", INT64S, e.bands);
    double *area = take_output(&arrays, "area", FLOAT64S, e.bands);
    int64_t *peak_seq = take_output(&arrays, "peak_seq", INT64S, 1);
    if (arrays.failed) return release_arrays(&arrays);
    Py_BEGIN_ALLOW_THREADS
    int64_t total = sum(live, e.bands), peak = total, peak_at = -1;
    for (int64_t seq = 0; seq < e.length; seq++) {
        int32_t band = band_at(&e, seq);
        if (band < 0) continue;
        int64_t delta = e.delta[seq], bytes = live[band] += delta;
        high[band] = larger(high[band], bytes);
        area[band] += (double)delta * (double)(e.length - seq);
        total += delta;
        if (total > peak) peak = total, peak_at = seq;
    }
    advance(&e, 0, peak_at + 1, at_peak);
    *peak_seq = peak_at;
    Py_END_ALLOW_THREADS
    return finish(&arrays, &e);
}

static PyObject *build(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    take_events(args, INDEXED_ARRAYS + 1, &arrays, &e);
    Index index = take_index(&arrays, &e);
    int64_t *live = take_output(&arrays, "live", INT64S, index.bands);
    if (arrays.failed) return release_arrays(&arrays);
    int64_t total = sum(live, index.bands);
    Py_BEGIN_ALLOW_THREADS
    for (int64_t chunk = 0; chunk * e.chunk <= e.length; chunk++) {
        int64_t *highs = &index.highs[chunk * index.bands];
        int64_t end = smaller((chunk + 1) * e.chunk, e.length);
        memcpy(&index.before[chunk * index.bands], live, index.bands * sizeof *live);
        memcpy(highs, live, index.bands * sizeof *live);
        Summary s = {INT64_MIN, -1, INT64_MAX, -1, 0};
        for (int64_t seq = chunk * e.chunk; seq < end; seq++) {
            int32_t band = band_at(&e, seq);
            if (band < 0) continue;
            int64_t delta = e.delta[seq];
            live[band] += delta;
            highs[band] = larger(highs[band], live[band]);
            total += delta;
            if (total > s.high) s.high = total, s.high_seq = seq;
            s.low = smaller(s.low, total);
            int64_t free_seq = e.partner[seq] < 0 ? NEVER : e.partner[seq];
            s.last_free_seq = larger(s.last_free_seq, delta > 0 ? free_seq : -1);
            s.largest = larger(s.largest, free_seq >= end + e.chunk ? delta : 0);
        }
        index.summaries[chunk] = s;
    }
    Py_END_ALLOW_THREADS
    return finish(&arrays, &e);
}

static PyObject *columns(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    take_events(args, INDEXED_ARRAYS + 5, &arrays, &e);
    Index index = take_index(&arrays, &e);
    const int64_t *edges = take_input(&arrays, "edges", INT64S, ANY_LENGTH);
    int64_t count = arrays.length - 1;
    require(&arrays, count >= 0, "edges must not be empty");
    require_range(&arrays, edges, 0, e.length);
    int64_t *live = take_output(&arrays, "live", INT64S, index.bands);
    int64_t *high_seqs = take_output(&arrays, "high_seqs", INT64S, count);
    int64_t *lows = take_output(&arrays, "lows", INT64S, count);
    int64_t *highs = take_output(&arrays, "band_highs", INT64S, table_length(count, index.bands));
    if (arrays.failed) return release_arrays(&arrays);
    int64_t seq = edges[0], row_bytes = index.bands * sizeof *live;
    seek(&e, &index, seq, live);
    int64_t total = sum(live, index.bands);
    for (int64_t column = 0; column < count; column++, highs += index.bands) {
        int64_t high = INT64_MIN, high_seq = -1, low = INT64_MAX, end = edges[column + 1];
        memcpy(highs, live, row_bytes);
        while (seq < end) {
            int64_t chunk = seq / e.chunk, next = (chunk + 1) * e.chunk;
            if (seq == chunk * e.chunk && next <= end) {
                const Summary *s = &index.summaries[chunk];
                if (s->high > high) high = s->high, high_seq = s->high_seq;
                low = smaller(low, s->low);
                for (int64_t band = 0; band < index.bands; band++) {
                    highs[band] = larger(highs[band], index.highs[chunk * index.bands + band]);
                }
                memcpy(live, &index.before[(chunk + 1) * index.bands], row_bytes);
                total = sum(live, index.bands);
                seq = next;
                continue;
            }
            for (; seq < smaller(next, end); seq++) {
                int32_t band = band_at(&e, seq);
                if (band < 0) continue;
                live[band] += e.delta[seq];
                highs[band] = larger(highs[band], live[band]);
                total += e.delta[seq];
                if (total > high) high = total, high_seq = seq;
                low = smaller(low, total);
            }
        }
        high_seqs[column] = high_seq;
        lows[column] = low;
    }
    return finish(&arrays, &e);
}

static PyObject *states(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    take_events(args, INDEXED_ARRAYS + 2, &arrays, &e);
    Index index = take_index(&arrays, &e);
    const int64_t *seqs = take_input(&arrays, "seqs", INT64S, ANY_LENGTH);
    int64_t count = arrays.length;
    require_range(&arrays, seqs, -1, e.length - 1);
    int64_t *live = take_output(&arrays, "live", INT64S, table_length(count, index.bands));
    if (arrays.failed) return release_arrays(&arrays);
    for (int64_t i = 0; i < count; i++, live += index.bands) {
        if (i && seqs[i - 1] <= seqs[i] && seqs[i] - seqs[i - 1] < (seqs[i] + 1) % e.chunk) {
            memcpy(live, live - index.bands, index.bands * sizeof *live);
            advance(&e, seqs[i - 1] + 1, seqs[i] + 1, live);
        } else {
            seek(&e, &index, seqs[i] + 1, live);
        }
    }
    return finish(&arrays, &e);
}

static PyObject *largest(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    take_events(args, INDEXED_ARRAYS + 2, &arrays, &e);
    Index index = take_index(&arrays, &e);
    const int64_t *range = take_input(&arrays, "range", INT64S, 2);
    require_range(&arrays, range, 0, e.length);
    int64_t *found = take_output(&arrays, "found", INT64S, ANY_LENGTH), last = arrays.length - 1;
    if (arrays.failed || last < 0) return release_arrays(&arrays);
    for (int64_t at = 0; at <= last; at++) found[at] = -1;
    int64_t before = range[0], stop = range[1], to_beat = 0;
    for (int64_t chunk = (before - 1) / e.chunk; chunk >= 0; chunk--) {
        const Summary *s = &index.summaries[chunk];
        int distant = (chunk + 2) * e.chunk <= stop;
        if (s->last_free_seq < stop || (distant && s->largest <= to_beat)) continue;
        for (int64_t seq = smaller((chunk + 1) * e.chunk, before); seq-- > chunk * e.chunk;) {
            int64_t size = e.delta[seq], at = last;
            int freed = e.partner[seq] >= 0 && e.partner[seq] < stop;
            if (size <= to_beat || freed || band_at(&e, seq) < 0) continue;
            for (; at && (found[at - 1] < 0 || e.delta[found[at - 1]] < size); at--) {
                found[at] = found[at - 1];
            }
            found[at] = seq;
            if (found[last] >= 0) to_beat = e.delta[found[last]];
        }
    }
    return finish(&arrays, &e);
}

static PyMethodDef methods[] = {
    {"totals", totals, METH_VARARGS, "Each band's end, most, bytes at the peak, and area."},
    {"build", build, METH_VARARGS, "Fills the index."},
    {"columns", columns, METH_VARARGS, "The extremes between each two edges."},
    {"states", states, METH_VARARGS, "The bands' bytes just after each of these events."},
    {"largest", largest, METH_VARARGS, "The largest blocks alive throughout a range of events."},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_scan", NULL, -1, methods};
PyMODINIT_FUNC PyInit__scan(void) { return PyModule_Create(&definition); }
