/* What the checks remember of each block of memory, and the statistics that still hold. */
#include "checks.h"

#include <numpy/arrayscalars.h>

enum { READINGS = 1024, VAST_BYTES = 1 << 30 };

typedef struct {
    uint64_t stamp, epoch;
    const char *data;
    int type, ndim, has_checksum;
    npy_intp shape[MOST_AXES], strides[MOST_AXES];
    Statistics found;
} Reading;

static Block *blocks;
static int32_t block_capacity, blocks_used, free_block = -1;
static IntMap slot_by_owner, tickets;
static uint64_t last_stamp, last_ticket;
static Reading readings[READINGS];
static int64_t passes;

static Block *block_by_owner(PyObject *owner) {
    int32_t slot = int_map_get(&slot_by_owner, address(owner), 0);
    if (slot >= 0) return &blocks[slot];
    if (watch_deaths(Py_TYPE(owner)) < 0) return NULL;
    if ((slot = free_block) >= 0) free_block = blocks[slot].next_free;
    else if (reserve_slot(&blocks, &block_capacity, blocks_used, sizeof(Block)) < 0) return NULL;
    else slot = blocks_used++;
    blocks[slot] = (Block){.stamp = ++last_stamp, .is_older = is_older(owner)};
    return int_map_put(&slot_by_owner, address(owner), 0, slot) < 0 ? NULL : &blocks[slot];
}

/* Without memory for a new block, one that remembers nothing takes its place. */
static Block *or_spare(Block *block) {
    static Block spare;
    if (block) return block;
    PyErr_Clear();
    Py_CLEAR(spare.twin);
    spare = (Block){.stamp = ++last_stamp};
    return &spare;
}

Block *block_of(PyArrayObject *array) {
    while (PyArray_BASE(array) && PyArray_Check(PyArray_BASE(array))) {
        array = (PyArrayObject *)PyArray_BASE(array);
    }
    return or_spare(block_by_owner((PyObject *)array));
}

/* Whether Python knows something of its contents that a write would outdate. */
int is_followed(Block *block) {
    if (!block->twin) return 0;
    PyObject *answer = PyObject_GetAttrString(block->twin, "is_followed");
    int found = answer == Py_True;
    Py_XDECREF(answer);
    PyErr_Clear();
    return found;
}

void restamp(Block *block) { block->stamp = ++last_stamp; }

/* Returns whether the block is older than the recording, which Python has yet to report. */
int note_block_written(PyArrayObject *array) {
    Block *block = block_of(array);
    restamp(block);
    return block->is_older;
}

/* Returns 1 for what C can measure, 0 for what holds no numbers, and -1 for what Python must see.
 */
int describe(Seen *seen, PyObject *object) {
    seen->object = object;
    seen->copy = seen->twin = NULL;
    seen->ticket = 0;
    seen->is_read = seen->is_written = seen->is_reusable = seen->is_measured = seen->note = 0;
    if (!(seen->is_array = PyArray_CheckExact(object))) {
        PyArray_Descr *dtype = PyArray_DescrFromScalar(object);
        if (!dtype) return PyErr_Clear(), 0;
        seen->type = dtype->type_num, seen->nbytes = PyDataType_ELSIZE(dtype);
        seen->ndim = 0, seen->size = 1;
        Py_DECREF(dtype);
        return PyTypeNum_ISNUMBER(seen->type) ? 1 : PyTypeNum_ISUSERDEF(seen->type) ? -1 : 0;
    }
    PyArrayObject *array = (PyArrayObject *)object;
    seen->type = PyArray_TYPE(array), seen->ndim = PyArray_NDIM(array);
    if (!PyTypeNum_ISNUMBER(seen->type)) return PyTypeNum_ISUSERDEF(seen->type) ? -1 : 0;
    if (seen->ndim > MOST_AXES || PyArray_ISBYTESWAPPED(array) || !owner_of(array)) return -1;
    seen->size = 1;
    for (int axis = 0; axis < seen->ndim; axis++) {
        seen->size *= seen->shape[axis] = PyArray_DIM(array, axis);
    }
    seen->nbytes = seen->size * PyArray_ITEMSIZE(array);
    return seen->nbytes > VAST_BYTES && seen->nbytes > PyArray_NBYTES(owner_of(array)) ? -1 : 1;
}

static Reading *reading_for(const Seen *seen, uint64_t stamp, int *is_current) {
    PyArrayObject *array = (PyArrayObject *)seen->object;
    uint64_t mixed = (stamp * 31 + address(PyArray_DATA(array)) + seen->size) * 0x9E3779B97F4A7C15u;
    Reading *reading = &readings[(mixed >> 40) % READINGS];
    *is_current = reading->stamp == stamp && reading->epoch == checking.epoch &&
                  reading->data == PyArray_BYTES(array) && reading->type == seen->type &&
                  reading->ndim == seen->ndim;
    for (int axis = 0; *is_current && axis < seen->ndim; axis++) {
        *is_current = reading->shape[axis] == seen->shape[axis] &&
                      reading->strides[axis] == PyArray_STRIDE(array, axis);
    }
    return reading;
}

/* Fills in the statistics of an array if that takes no pass over it, and returns whether it did. */
int recall(Seen *seen, int with_checksum) {
    int is_current;
    uint64_t stamp = block_of((PyArrayObject *)seen->object)->stamp;
    Reading *reading = reading_for(seen, stamp, &is_current);
    if (!is_current || reading->has_checksum < with_checksum) return 0;
    seen->found = reading->found;
    return seen->is_measured = 1;
}

void measure(Seen *seen, int with_checksum) {
    if (!seen->is_array) {
        npy_clongdouble number;
        PyArray_ScalarAsCtype(seen->object, &number);
        checking.statistics->of_number(&number, seen->type, &seen->found);
        seen->is_measured = 1;
        return;
    }
    if (recall(seen, with_checksum)) return;
    PyArrayObject *array = (PyArrayObject *)seen->object;
    uint64_t stamp = block_of(array)->stamp, epoch = checking.epoch;
    checking.statistics->of_array(seen->object, with_checksum, &seen->found);
    seen->is_measured = checking.has_readings = 1;
    passes++;
    int is_current;
    Reading *reading = reading_for(seen, stamp, &is_current);
    *reading = (Reading){stamp, epoch, PyArray_BYTES(array), seen->type, seen->ndim, with_checksum};
    reading->found = seen->found;
    for (int axis = 0; axis < seen->ndim; axis++) {
        reading->shape[axis] = seen->shape[axis];
        reading->strides[axis] = PyArray_STRIDE(array, axis);
    }
}

/* A ticket tells later whether an array that we do not hold is still the one at its address. */
uint64_t ticket_for(PyObject *array) {
    int64_t ticket = int_map_get(&tickets, address(array), 0);
    if (ticket < 0) int_map_put(&tickets, address(array), 0, ticket = ++last_ticket);
    return ticket;
}

int is_alive(const Seen *seen) {
    if (seen->is_reusable) return 0;
    return !seen->ticket ||
           int_map_get(&tickets, address(seen->object), 0) == (int64_t)seen->ticket;
}

void array_died(PyObject *array) {
    int_map_pop(&tickets, address(array), 0);
    int32_t slot = int_map_pop(&slot_by_owner, address(array), 0);
    if (slot < 0) return;
    PyObject *twin = blocks[slot].twin;
    blocks[slot] = (Block){.next_free = free_block};
    free_block = slot;
    Py_XDECREF(twin);
}

void clear_blocks(void) {
    int_map_clear(&slot_by_owner);
    int_map_clear(&tickets);
    free_block = -1;
    while (blocks_used) {
        blocks_used--;
        Py_CLEAR(blocks[blocks_used].twin);
    }
}

/* For Python. These are described in _taps.pyi. */

static Block *block_for_python(PyObject *array) {
    if (!state.tracer) return or_spare(NULL);
    if (PyArray_Check(array)) return block_of((PyArrayObject *)array);
    return or_spare(block_by_owner(array));
}

Block *block_with_twin(PyObject *array) {
    Block *block = block_for_python(array);
    if (block->twin) return block;
    if (!checking.make_twin) return (Block *)PyErr_Format(PyExc_RuntimeError, "nothing is checked");
    enter_tracer();
    PyObject *twin = PyObject_CallNoArgs(checking.make_twin);
    leave_tracer();
    if (!twin) return NULL;
    block = block_for_python(array);
    Py_XSETREF(block->twin, twin);
    return block;
}

static PyObject *py_block(PyObject *module, PyObject *array) {
    Block *block = block_with_twin(array);
    if (!block) return NULL;
    Block was = *block;
    block->unwritten = 0;
    Py_INCREF(was.twin);
    uint64_t epoch = PyArray_Check(array) ? checking.epoch : 0;
    if (was.unwritten <= 0) return Py_BuildValue("N(KK)O", was.twin, was.stamp, epoch, Py_None);
    return Py_BuildValue("N(KK)(iLL)", was.twin, was.stamp, epoch, was.blank_place,
                         (long long)was.blank_call, (long long)was.unwritten);
}

static PyObject *py_note_written(PyObject *module, PyObject *array) {
    Block *block = block_for_python(array);
    int was_older = block->is_older;
    restamp(block);
    block->is_older = 0;
    return PyBool_FromLong(was_older);
}

static PyObject *py_restamp_all(PyObject *module, PyObject *unused) {
    for (int32_t slot = 0; slot < blocks_used; slot++) restamp(&blocks[slot]);
    Py_RETURN_NONE;
}

static PyObject *py_twins(PyObject *module, PyObject *unused) {
    PyObject *twins = PyList_New(0);
    for (int32_t slot = 0; twins && slot < blocks_used; slot++) {
        if (blocks[slot].twin && PyList_Append(twins, blocks[slot].twin) < 0) Py_CLEAR(twins);
    }
    return twins;
}

static PyObject *py_passes(PyObject *module, PyObject *unused) {
    return PyLong_FromLongLong(passes);
}

PyMethodDef block_functions[] = {
    {"block", py_block, METH_O},
    {"note_written", py_note_written, METH_O},
    {"restamp_all", py_restamp_all, METH_NOARGS},
    {"twins", py_twins, METH_NOARGS},
    {"passes", py_passes, METH_NOARGS},
    {NULL},
};
