/* Passes over the ledger that sort events into bands. curve.py checks ids and array types. */

#include <Python.h>

#define MAX_ARRAYS 16
#define NEVER INT64_MAX

typedef struct {
    Py_buffer views[MAX_ARRAYS];
    int count;
} Arrays;

/* Every function takes (least_bytes, by_origin, chunk, arrays); the arrays begin with these. */
typedef struct {
    const int32_t *lane, *line, *partner;
    const int64_t *delta;
    const int32_t *band_of_lane, *band_of_line, *band_of_size; /* added up; lanes at -1 are out */
    int64_t length, least_bytes, chunk;
    int by_origin; /* a free counts in its allocation's lane */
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

static PyObject *release(Arrays *arrays) {
    while (arrays->count) PyBuffer_Release(&arrays->views[--arrays->count]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int parse(PyObject *args, int expected, Arrays *arrays, Events *events) {
    PyObject *tuple;
    long long least_bytes, chunk;
    int by_origin;
    arrays->count = 0;
    if (!PyArg_ParseTuple(args, "LpLO!", &least_bytes, &by_origin, &chunk, &PyTuple_Type, &tuple)) {
        return -1;
    }
    if (PyTuple_GET_SIZE(tuple) != expected) {
        PyErr_Format(PyExc_TypeError, "expected %d arrays", expected);
        return -1;
    }
    Py_buffer *v = arrays->views;
    for (; arrays->count < expected; arrays->count++) {
        PyObject *array = PyTuple_GET_ITEM(tuple, arrays->count);
        if (PyObject_GetBuffer(array, &v[arrays->count], PyBUF_SIMPLE) < 0) return -1;
    }
    *events = (Events){v[0].buf, v[1].buf, v[2].buf,     v[3].buf,    v[4].buf, v[5].buf,
                       v[6].buf, v[0].len / 4, least_bytes, chunk, by_origin};
    return 0;
}

static inline int64_t int64_count(const Py_buffer *view) { return view->len / 8; }

static Index index_of(const Arrays *arrays, const Events *events) {
    const Py_buffer *v = &arrays->views[EVENT_ARRAYS];
    int64_t chunks = events->length / events->chunk + 1;
    return (Index){v[0].buf, v[1].buf, v[2].buf, int64_count(&v[1]) / chunks};
}

static inline int32_t band_at(const Events *e, int64_t seq) {
    int64_t delta = e->delta[seq];
    uint64_t size = delta < 0 ? -(uint64_t)delta : (uint64_t)delta;
    int64_t origin = e->by_origin && delta < 0 && e->partner[seq] >= 0 ? e->partner[seq] : seq;
    int32_t band = e->band_of_lane[e->lane[origin]];
    if (band < 0 || size < (uint64_t)e->least_bytes) return -1;
    return band + e->band_of_line[e->line[seq]] + e->band_of_size[63 - __builtin_clzll(size | 1)];
}

static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t sum(const int64_t *values, int64_t count) {
    int64_t total = 0;
    while (count--) total += values[count];
    return total;
}

static void advance(const Events *e, int64_t from, int64_t to, int64_t *live) {
    for (int64_t seq = from; seq < to; seq++) {
        int32_t band = band_at(e, seq);
        if (band >= 0) live[band] += e->delta[seq];
    }
}

/* The bands' bytes just before event `seq`. */
static void seek(const Events *e, const Index *index, int64_t seq, int64_t *live) {
    int64_t chunk = seq / e->chunk;
    memcpy(live, &index->before[chunk * index->bands], index->bands * sizeof *live);
    advance(e, chunk * e->chunk, seq, live);
}

static PyObject *totals(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    if (parse(args, EVENT_ARRAYS + 5, &arrays, &e) < 0) return release(&arrays);
    const Py_buffer *v = &arrays.views[EVENT_ARRAYS];
    int64_t *live = v[0].buf, *high = v[1].buf, *at_peak = v[2].buf, *peak_seq = v[4].buf;
    double *area = v[3].buf;
    Py_BEGIN_ALLOW_THREADS
    int64_t total = sum(live, int64_count(&v[0])), peak = total, peak_at = -1;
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
    return release(&arrays);
}

static PyObject *build(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    if (parse(args, INDEXED_ARRAYS + 1, &arrays, &e) < 0) return release(&arrays);
    Index index = index_of(&arrays, &e);
    int64_t *live = arrays.views[INDEXED_ARRAYS].buf, total = sum(live, index.bands);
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
    return release(&arrays);
}

static PyObject *columns(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    if (parse(args, INDEXED_ARRAYS + 5, &arrays, &e) < 0) return release(&arrays);
    Index index = index_of(&arrays, &e);
    const Py_buffer *v = &arrays.views[INDEXED_ARRAYS];
    const int64_t *edges = v[0].buf;
    int64_t *live = v[1].buf, *high_seqs = v[2].buf, *lows = v[3].buf, *highs = v[4].buf;
    int64_t seq = edges[0], row_bytes = index.bands * sizeof *live;
    seek(&e, &index, seq, live);
    int64_t total = sum(live, index.bands);
    for (int64_t column = 0; column < int64_count(&v[2]); column++, highs += index.bands) {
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
    return release(&arrays);
}

static PyObject *states(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    if (parse(args, INDEXED_ARRAYS + 2, &arrays, &e) < 0) return release(&arrays);
    Index index = index_of(&arrays, &e);
    const Py_buffer *v = &arrays.views[INDEXED_ARRAYS];
    const int64_t *seqs = v[0].buf;
    int64_t *live = v[1].buf;
    for (int64_t i = 0; i < int64_count(&v[0]); i++, live += index.bands) {
        if (i && seqs[i - 1] <= seqs[i] && seqs[i] - seqs[i - 1] < (seqs[i] + 1) % e.chunk) {
            memcpy(live, live - index.bands, index.bands * sizeof *live);
            advance(&e, seqs[i - 1] + 1, seqs[i] + 1, live);
        } else {
            seek(&e, &index, seqs[i] + 1, live);
        }
    }
    return release(&arrays);
}

static PyObject *largest(PyObject *module, PyObject *args) {
    Arrays arrays;
    Events e;
    if (parse(args, INDEXED_ARRAYS + 2, &arrays, &e) < 0) return release(&arrays);
    Index index = index_of(&arrays, &e);
    const Py_buffer *v = &arrays.views[INDEXED_ARRAYS];
    const int64_t *range = v[0].buf;
    int64_t before = range[0], stop = range[1], to_beat = 0;
    int64_t *found = v[1].buf, last = int64_count(&v[1]) - 1;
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
    return release(&arrays);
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
