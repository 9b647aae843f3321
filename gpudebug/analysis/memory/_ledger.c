/* The passes over all events that NumPy cannot vectorise. ledger.py checks ids and array types. */

#include <Python.h>

#include "actions.h"
#include "int_map.h"

/* The buffers that one call was given, released together. */
typedef struct {
    Py_buffer views[10];
    int count;
} Arrays;

static void release(Arrays *arrays) {
    while (arrays->count) PyBuffer_Release(&arrays->views[--arrays->count]);
}

static int acquire(Arrays *arrays, PyObject *args, int expected) {
    arrays->count = 0;
    if (PyTuple_GET_SIZE(args) != expected) {
        PyErr_Format(PyExc_TypeError, "expected %d arrays", expected);
        return -1;
    }
    for (; arrays->count < expected; arrays->count++) {
        PyObject *array = PyTuple_GET_ITEM(args, arrays->count);
        if (PyObject_GetBuffer(array, &arrays->views[arrays->count], PyBUF_SIMPLE) < 0) {
            release(arrays);
            return -1;
        }
    }
    return 0;
}

static PyObject *pair(PyObject *module, PyObject *args) {
    Arrays arrays;
    if (acquire(&arrays, args, 5) < 0) return NULL;
    const uint8_t *action = arrays.views[0].buf;
    const int32_t *lane = arrays.views[1].buf, *pool_of_lane = arrays.views[2].buf;
    const uint64_t *address = arrays.views[3].buf;
    int32_t *partner = arrays.views[4].buf;
    Py_ssize_t count = arrays.views[0].len;
    IntMap live = {0};
    int failed = 0;

    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t seq = 0; seq < count && !failed; seq++) {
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
    for (Py_ssize_t seq = 0; seq < count; seq++) {
        if (partner[seq] < -1) partner[seq] = -1;
    }
    Py_END_ALLOW_THREADS
    int_map_clear(&live);
    release(&arrays);
    return failed ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *settle(PyObject *module, PyObject *args) {
    Arrays arrays;
    if (acquire(&arrays, args, 4) < 0) return NULL;
    const uint8_t *action = arrays.views[0].buf;
    const int32_t *partner = arrays.views[1].buf;
    int64_t *size = arrays.views[2].buf;
    int32_t *line = arrays.views[3].buf;
    for (Py_ssize_t seq = 0; seq < arrays.views[0].len; seq++) {
        if (action[seq] == ACTION_FAILURE) size[seq] = 0;
        if (action[seq] != ACTION_FREE) continue;
        int32_t made = partner[seq];
        size[seq] = -size[made < 0 ? seq : made];
        if (made >= 0) line[seq] = line[made];
    }
    release(&arrays);
    Py_RETURN_NONE;
}

/* Rows of the arrays that usage.py passes in, whose field names say the same. */
typedef struct {
    int64_t live_bytes, peak_bytes, peak_seq, allocations, frees, failures;
} GroupTotals;

typedef struct {
    int64_t allocations, total_bytes, peak_bytes, end_bytes, frees, short_lived, short_lived_bytes,
        lifetime_ns;
} LineTotals;

static PyObject *total_groups(PyObject *module, PyObject *args) {
    Arrays arrays;
    if (acquire(&arrays, args, 5) < 0) return NULL;
    const uint8_t *action = arrays.views[0].buf;
    const int32_t *lane = arrays.views[1].buf, *group_of_lane = arrays.views[2].buf;
    const int64_t *delta = arrays.views[3].buf;
    GroupTotals *groups = arrays.views[4].buf;
    for (Py_ssize_t seq = 0; seq < arrays.views[0].len; seq++) {
        GroupTotals *group = &groups[group_of_lane[lane[seq]]];
        group->live_bytes += delta[seq];
        if (group->live_bytes > group->peak_bytes) {
            group->peak_bytes = group->live_bytes;
            group->peak_seq = seq;
        }
        group->allocations += action[seq] == ACTION_ALLOCATE;
        group->frees += action[seq] == ACTION_FREE;
        group->failures += action[seq] == ACTION_FAILURE;
    }
    release(&arrays);
    Py_RETURN_NONE;
}

static PyObject *total_lines(PyObject *module, PyObject *args) {
    PyObject *array_args;
    Py_ssize_t line_count;
    long long short_ns;
    Arrays arrays;
    if (!PyArg_ParseTuple(args, "O!nL", &PyTuple_Type, &array_args, &line_count, &short_ns) ||
        acquire(&arrays, array_args, 9) < 0) {
        return NULL;
    }
    const uint8_t *action = arrays.views[0].buf;
    const int32_t *lane = arrays.views[1].buf, *group_of_lane = arrays.views[2].buf;
    const int64_t *delta = arrays.views[3].buf, *time_ns = arrays.views[4].buf;
    const int32_t *partner = arrays.views[5].buf, *line = arrays.views[6].buf;
    const GroupTotals *groups = arrays.views[7].buf;
    LineTotals *lines = arrays.views[8].buf;
    for (Py_ssize_t seq = 0; seq < arrays.views[0].len; seq++) {
        int32_t group = group_of_lane[lane[seq]];
        LineTotals *totals = &lines[group * line_count + line[seq]];
        totals->end_bytes += delta[seq];
        if (seq <= groups[group].peak_seq) totals->peak_bytes += delta[seq];
        if (action[seq] == ACTION_ALLOCATE) {
            totals->allocations++;
            totals->total_bytes += delta[seq];
        } else if (partner[seq] >= 0) {
            int64_t lifetime_ns = time_ns[seq] - time_ns[partner[seq]];
            totals->frees++;
            if (lifetime_ns <= short_ns) {
                totals->short_lived++;
                totals->short_lived_bytes -= delta[seq];
                totals->lifetime_ns += lifetime_ns;
            }
        }
    }
    release(&arrays);
    Py_RETURN_NONE;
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
