/* The passes over all events that NumPy cannot vectorise. */

#include <Python.h>

#include "actions.h"
#include "arrays.h"
#include "int_map.h"

static const char UNKNOWN_ID[] = "an event refers to an unknown lane, group, line or partner";

/* Differences of values from a file, which may be anything. They wrap around, as NumPy's do. */
static inline int64_t difference(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - b); }

static PyObject *pair(PyObject *module, PyObject *args) {
    Arrays arrays;
    expect_arrays(&arrays, args, 5);
    const uint8_t *action = take_input(&arrays, "action", UINT8S, ANY_LENGTH);
    Py_ssize_t count = arrays.length, seq;
    const int32_t *lane = take_input(&arrays, "lane", INT32S, count);
    const int32_t *pool_of_lane = take_input(&arrays, "pool_of_lane", INT32S, ANY_LENGTH);
    Py_ssize_t lanes = arrays.length;
    const uint64_t *address = take_input(&arrays, "address", UINT64S, count);
    int32_t *partner = take_output(&arrays, "partner", INT32S, count);
    if (!require(&arrays, count <= INT32_MAX, "too many events")) return release_arrays(&arrays);
    IntMap live = {0};
    int failed = 0;

    Py_BEGIN_ALLOW_THREADS
    for (seq = 0; seq < count && !failed && is_within(lane[seq], lanes); seq++) {
        uint64_t pool = (uint64_t)pool_of_lane[lane[seq]];
        partner[seq] = -1;
        if (action[seq] == ACTION_ALLOCATE) {
            /* Empty blocks share the null address. Those live at once are chained, as -2 - seq. */
            if (!address[seq]) partner[seq] = -2 - (int32_t)int_map_get(&live, 0, pool);
            failed = int_map_put(&live, address[seq], pool, (int32_t)seq) < 0;
        } else if (action[seq] == ACTION_FREE) {
            int32_t made = partner[seq] = (int32_t)int_map_pop(&live, address[seq], pool);
            if (made < 0) continue;
            if (partner[made] < -1) failed = int_map_put(&live, 0, pool, -2 - partner[made]) < 0;
            partner[made] = (int32_t)seq;
        }
    }
    for (Py_ssize_t done = 0; done < seq; done++) {
        if (partner[done] < -1) partner[done] = -1;
    }
    Py_END_ALLOW_THREADS
    int_map_clear(&live);
    if (failed) PyErr_NoMemory();
    else require(&arrays, seq == count, UNKNOWN_ID);
    return release_arrays(&arrays);
}

static PyObject *settle(PyObject *module, PyObject *args) {
    Arrays arrays;
    expect_arrays(&arrays, args, 4);
    const uint8_t *action = take_input(&arrays, "action", UINT8S, ANY_LENGTH);
    Py_ssize_t count = arrays.length, seq;
    const int32_t *partner = take_input(&arrays, "partner", INT32S, count);
    int64_t *size = take_output(&arrays, "size", INT64S, count);
    int32_t *line = take_output(&arrays, "line", INT32S, count);
    if (arrays.failed) return release_arrays(&arrays);
    for (seq = 0; seq < count && partner[seq] < count; seq++) {
        if (action[seq] == ACTION_FAILURE) size[seq] = 0;
        if (action[seq] != ACTION_FREE) continue;
        int32_t made = partner[seq];
        size[seq] = difference(0, size[made < 0 ? seq : made]);
        if (made >= 0) line[seq] = line[made];
    }
    require(&arrays, seq == count, UNKNOWN_ID);
    return release_arrays(&arrays);
}

/* Rows of the arrays that usage.py passes in, whose field names say the same. */
typedef struct {
    int64_t live_bytes, peak_bytes, peak_seq, allocations, frees, failures;
} GroupTotals;

typedef struct {
    int64_t allocations, total_bytes, peak_bytes, end_bytes, frees, short_lived, short_lived_bytes,
        lifetime_ns;
} LineTotals;

/* The four arrays with which both kinds of total begin. */
typedef struct {
    const uint8_t *action;
    const int32_t *lane, *group_of_lane;
    const int64_t *delta;
    Py_ssize_t count, lanes;
} Events;

static Events take_events(Arrays *arrays) {
    Events e;
    e.action = take_input(arrays, "action", UINT8S, ANY_LENGTH);
    e.count = arrays->length;
    e.lane = take_input(arrays, "lane", INT32S, e.count);
    e.group_of_lane = take_input(arrays, "group_of_lane", INT32S, ANY_LENGTH);
    e.lanes = arrays->length;
    e.delta = take_input(arrays, "delta", INT64S, e.count);
    return e;
}

static inline int32_t group_at(const Events *e, Py_ssize_t seq) {
    return is_within(e->lane[seq], e->lanes) ? e->group_of_lane[e->lane[seq]] : -1;
}

static PyObject *total_groups(PyObject *module, PyObject *args) {
    Arrays arrays;
    expect_arrays(&arrays, args, 5);
    const Events e = take_events(&arrays);
    GroupTotals *groups = take_output(&arrays, "groups", INT64_ROWS(GroupTotals), ANY_LENGTH);
    Py_ssize_t group_count = arrays.length, seq;
    if (arrays.failed) return release_arrays(&arrays);
    for (seq = 0; seq < e.count && is_within(group_at(&e, seq), group_count); seq++) {
        GroupTotals *group = &groups[group_at(&e, seq)];
        group->live_bytes += e.delta[seq];
        if (group->live_bytes > group->peak_bytes) {
            group->peak_bytes = group->live_bytes;
            group->peak_seq = seq;
        }
        group->allocations += e.action[seq] == ACTION_ALLOCATE;
        group->frees += e.action[seq] == ACTION_FREE;
        group->failures += e.action[seq] == ACTION_FAILURE;
    }
    require(&arrays, seq == e.count, UNKNOWN_ID);
    return release_arrays(&arrays);
}

static PyObject *total_lines(PyObject *module, PyObject *args) {
    PyObject *array_args;
    Py_ssize_t line_count;
    long long short_ns;
    Arrays arrays;
    if (!PyArg_ParseTuple(args, "O!nL", &PyTuple_Type, &array_args, &line_count, &short_ns)) {
        return NULL;
    }
    expect_arrays(&arrays, array_args, 9);
    const Events e = take_events(&arrays);
    const int64_t *time_ns = take_input(&arrays, "time_ns", INT64S, e.count);
    const int32_t *partner = take_input(&arrays, "partner", INT32S, e.count);
    const int32_t *line = take_input(&arrays, "line", INT32S, e.count);
    const GroupTotals *groups = take_input(&arrays, "groups", INT64_ROWS(GroupTotals), ANY_LENGTH);
    Py_ssize_t group_count = arrays.length, seq;
    LineTotals *lines = take_output(&arrays, "lines", INT64_ROWS(LineTotals),
                                    table_length(group_count, line_count));
    if (arrays.failed) return release_arrays(&arrays);
    for (seq = 0; seq < e.count && partner[seq] < e.count; seq++) {
        int32_t group = group_at(&e, seq);
        if (!is_within(group, group_count) || !is_within(line[seq], line_count)) break;
        LineTotals *totals = &lines[group * line_count + line[seq]];
        totals->end_bytes += e.delta[seq];
        if (seq <= groups[group].peak_seq) totals->peak_bytes += e.delta[seq];
        if (e.action[seq] == ACTION_ALLOCATE) {
            totals->allocations++;
            totals->total_bytes += e.delta[seq];
        } else if (partner[seq] >= 0) {
            int64_t lifetime_ns = difference(time_ns[seq], time_ns[partner[seq]]);
            totals->frees++;
            if (lifetime_ns <= short_ns) {
                totals->short_lived++;
                totals->short_lived_bytes -= e.delta[seq];
                totals->lifetime_ns = (int64_t)((uint64_t)totals->lifetime_ns + lifetime_ns);
            }
        }
    }
    require(&arrays, seq == e.count, UNKNOWN_ID);
    return release_arrays(&arrays);
}

static PyMethodDef methods[] = {
    {"pair", pair, METH_VARARGS, "Links each free to its allocation, and back."},
    {"settle", settle, METH_VARARGS, "Turns sizes into signed changes; frees inherit their line."},
    {"total_groups", total_groups, METH_VARARGS, "Adds up peaks and counts per group of pools."},
    {"total_lines", total_lines, METH_VARARGS, "Adds up bytes and counts per group and line."},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_ledger", NULL, -1, methods};
PyMODINIT_FUNC PyInit__ledger(void) { return PyModule_Create(&definition); }
