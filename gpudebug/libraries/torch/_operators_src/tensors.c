/* Reads a tensor's layout, and measures each version of it once. */
#define NO_IMPORT_ARRAY
#include "operators.h"

#include <sys/uio.h>

#define NAMES(X) \
    X(is_cpu) X(untyped_storage) X(data_ptr) X(dtype) X(shape) X(stride) X(is_inference) X(_version) \
    X(resizable) X(nbytes) X(taints) X(blank) X(why_zero)
#define FIELD(name) PyObject *name;
static struct {
    NAMES(FIELD)
} names;

int intern_names(void) {
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return -1;
    NAMES(INTERN)
    return 0;
}

#define get(object, name) PyObject_GetAttr(object, names.name)
#define call(object, name) PyObject_CallMethodNoArgs(object, names.name)

/* These three consume a result, which may be NULL. */
static int is_set(PyObject *result) {
    int is_empty = result == Py_None || (result && PyDict_Check(result) && !PyDict_GET_SIZE(result));
    Py_XDECREF(result);
    return !is_empty;
}

static long long number(PyObject *result) {
    long long value = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    if (value == -1) PyErr_Clear();
    return value;
}

static int axes(PyObject *result, npy_intp *values, npy_intp factor) {
    int count = result && PyTuple_Check(result) ? (int)PyTuple_GET_SIZE(result) : -1;
    for (int axis = 0; axis < count && axis < MOST_AXES; axis++)
        values[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(result, axis)) * factor;
    Py_XDECREF(result);
    if (PyErr_Occurred()) return PyErr_Clear(), -1;
    return count <= MOST_AXES ? count : -1;
}

static void block_dealloc(Block *block) {
    Py_XDECREF(block->real);
    PyObject_Free(block);
}

PyTypeObject BlockType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "gpudebug.libraries.torch._operators.Block",
    .tp_basicsize = sizeof(Block),
    .tp_dealloc = (destructor)block_dealloc,
};

static PyObject *referent(Block *block) { return ((PyWeakReference *)block->real)->wr_object; }

/* A callback on each storage's death would cost more than dropping the dead now and then. */
static int sweep(Watch *watch) {
    PyObject *living = PyDict_New(), *key, *block;
    for (Py_ssize_t at = 0; living && PyDict_Next(watch->blocks, &at, &key, &block);)
        if (referent((Block *)block) != Py_None && PyDict_SetItem(living, key, block) < 0) Py_CLEAR(living);
    if (!living) return -1;
    Py_SETREF(watch->blocks, living);
    watch->sweep_at = 2 * PyDict_GET_SIZE(living) + 1024;
    return 0;
}

void note_write(Watch *watch, Block *block) {
    block->stamp = ++watch->stamps, block->counter = -1, block->count = 0;
}

void note_counter(Watch *watch, Block *block, long long counter) {
    if (block->counter >= 0 && block->counter != counter) note_write(watch, block);
    block->counter = counter;
}

static Block *block_at(Watch *watch, PyObject *real, PyObject *key) {
    Block *block = (Block *)Py_XNewRef(PyDict_GetItem(watch->blocks, key));
    if (block && referent(block) == real) return block;
    PyObject *reference = PyWeakref_NewRef(real, NULL);
    if (reference && block) {
        Py_SETREF(block->real, reference);
    } else if (reference && (block = PyObject_New(Block, &BlockType))) {
        block->real = reference;
        int is_due = PyDict_GET_SIZE(watch->blocks) >= watch->sweep_at;
        if ((is_due && sweep(watch) < 0) || PyDict_SetItem(watch->blocks, key, (PyObject *)block) < 0)
            Py_CLEAR(block);
    } else {
        Py_XDECREF(reference);
        Py_CLEAR(block);
    }
    if (block) note_write(watch, block);
    return block;
}

/* A new reference, or NULL with an error. */
Block *block_of(Watch *watch, PyObject *real) {
    PyObject *key = PyLong_FromVoidPtr(real);
    Block *block = key ? block_at(watch, real, key) : NULL;
    Py_XDECREF(key);
    return block;
}

int is_on_host(Watch *watch, PyObject *tensor) {
    int is_plain = Py_IS_TYPE(tensor, watch->tensor_type) || Py_IS_TYPE(tensor, watch->parameter_type);
    return is_plain && number(get(tensor, is_cpu)) == 1;
}

int note_tensor_written(Watch *watch, PyObject *tensor) {
    PyObject *real = is_on_host(watch, tensor) ? call(tensor, untyped_storage) : NULL;
    Block *block = real ? block_of(watch, real) : NULL;
    if (block) note_write(watch, block);
    else PyErr_Clear();
    Py_XDECREF(real);
    Py_XDECREF(block);
    return block != NULL;
}

static int read_layout(Watch *watch, PyObject *tensor, Layout *layout) {
    PyObject *dtype = get(tensor, dtype);
    *layout = (Layout){.dtype = dtype ? (PyArray_Descr *)PyDict_GetItem(watch->dtypes, dtype) : NULL};
    Py_XDECREF(dtype);
    if (!layout->dtype) return 0;
    npy_intp itemsize = PyDataType_ELSIZE(layout->dtype);
    long long address = number(call(tensor, data_ptr));
    if (address == -1 || (layout->ndim = axes(get(tensor, shape), layout->shape, 1)) < 0) return 0;
    if (layout->ndim && axes(call(tensor, stride), layout->strides, itemsize) != layout->ndim) return 0;
    layout->address = (char *)address, layout->nbytes = layout->reach = itemsize;
    for (int axis = 0; axis < layout->ndim; axis++) {
        layout->nbytes *= layout->shape[axis];
        layout->reach += (layout->shape[axis] - 1) * layout->strides[axis];
    }
    if (!layout->nbytes) layout->reach = 0;
    return address || !layout->nbytes;
}

/* Whether its items lie side by side, in C order or else in any. */
static int is_dense(const Layout *layout, int in_c_order) {
    npy_intp expected = PyDataType_ELSIZE(layout->dtype);
    for (int last = layout->ndim - 1; expected < layout->nbytes; last--) {
        int axis = in_c_order ? last : layout->ndim - 1;
        while (!in_c_order && axis >= 0 && (layout->shape[axis] == 1 || layout->strides[axis] != expected)) axis--;
        if (axis < 0 || (layout->shape[axis] > 1 && layout->strides[axis] != expected)) return 0;
        expected *= layout->shape[axis];
    }
    return 1;
}

/* Only the checksum depends on the order of the items, so most views need no pass of their own. */
static int serves(const Reading *known, const Layout *wanted, int with_checksum) {
    const Layout *had = &known->layout;
    if (had->address != wanted->address || had->dtype != wanted->dtype || had->nbytes != wanted->nbytes) return 0;
    if (known->has_checksum < with_checksum) return 0;
    int is_same = had->ndim == wanted->ndim && !memcmp(had->shape, wanted->shape, sizeof had->shape) &&
                  !memcmp(had->strides, wanted->strides, sizeof had->strides);
    return is_same || (is_dense(had, with_checksum) && is_dense(wanted, with_checksum));
}

PyObject *view_of(const Layout *layout, char *address) {
    static char nothing;
    Py_INCREF(layout->dtype);
    return PyArray_NewFromDescr(&PyArray_Type, layout->dtype, layout->ndim, layout->shape, layout->strides,
                                layout->nbytes ? address : &nothing, 0, NULL);
}

/* The system reads a byte of each page, and gives an error where we would crash. */
int is_mapped(char *low, char *high) {
    enum { PAGE = 4096, AT_ONCE = 512 };
    if (high - low > VAST_BYTES) return 0;
    for (char *page = (char *)((uintptr_t)low / PAGE * PAGE); page < high;) {
        char bytes[AT_ONCE];
        struct iovec pages[AT_ONCE], into = {bytes, 0};
        for (; into.iov_len < AT_ONCE && page < high; page += PAGE) pages[into.iov_len++] = (struct iovec){page, 1};
        if (process_vm_readv(getpid(), &into, 1, pages, into.iov_len, 0) != (ssize_t)into.iov_len) return 0;
    }
    return 1;
}

/* Memory that cannot be resized is borrowed, as from NumPy or a file of weights, and may be gone. */
static int is_readable(PyObject *real, const Layout *layout) {
    if (!layout->nbytes) return 1;
    char *start = (char *)number(call(real, data_ptr)), *end = layout->address + layout->reach;
    long long nbytes = number(call(real, nbytes));
    if (!start || nbytes <= 0 || layout->address < start || end > start + nbytes) return 0;
    return number(call(real, resizable)) == 1 || is_mapped(layout->address, end);
}

static int measure(Watch *watch, const Layout *layout, int with_checksum, Statistics *s) {
    PyObject *view = view_of(layout, layout->address);
    int is_measured = view != NULL;
    if (view && PyTypeNum_ISUSERDEF(layout->dtype->type_num)) {
        PyObject **how = &PyTuple_GET_ITEM(watch->measure_bfloat16, 0);
        PyObject *found = PyObject_CallFunctionObjArgs(how[0], view, how[1], how[2], NULL);
        is_measured = found && PyArg_ParseTuple(found, "ddddLLLLLLd", &s->min, &s->max, &s->mean, &s->l2_norm,
                                                &s->nans, &s->posinfs, &s->neginfs, &s->zeros, &s->first_nan,
                                                &s->first_inf, &s->checksum);
        Py_XDECREF(found);
    } else if (view) {
        statistics->of_array(view, with_checksum, s);
    }
    Py_XDECREF(view);
    return is_measured;
}

static int read_statistics(Watch *watch, Block *block, PyObject *real, int how, Seen *seen) {
    int with_checksum = !!(how & WITH_CHECKSUM);
    for (int at = 0; at < block->count && at < READINGS; at++) {
        if (!serves(&block->readings[at], &seen->layout, with_checksum)) continue;
        seen->found = block->readings[at].found;
        return !seen->is_written || is_readable(real, &seen->layout);
    }
    if ((how & IS_INDEXED) && seen->layout.nbytes > RATIONED_BYTES) return 0;
    uint64_t stamp = block->stamp; /* another thread may write while a large tensor is measured */
    if (!is_readable(real, &seen->layout) || !measure(watch, &seen->layout, with_checksum, &seen->found)) return 0;
    if (block->stamp == stamp) {
        /* The first is usually of the whole tensor, so it stays. */
        int at = block->count < READINGS ? block->count : 1 + block->count % (READINGS - 1);
        block->readings[at] = (Reading){seen->layout, seen->found, with_checksum};
        block->count = block->count < 2 * READINGS ? block->count + 1 : READINGS;
    }
    return 1;
}

/* Returns whether it is finite, on the host, and in a storage that Python does not follow. */
int look(Watch *watch, PyObject *tensor, int how, Seen *seen) {
    PyObject *real = is_on_host(watch, tensor) ? call(tensor, untyped_storage) : NULL;
    PyObject *key = real && read_layout(watch, tensor, &seen->layout) ? PyLong_FromVoidPtr(real) : NULL;
    PyObject *twin = key ? Py_XNewRef(PyDict_GetItem(watch->twins, key)) : NULL;
    int is_healthy = key && !(twin &&
                              (is_set(get(twin, taints)) || is_set(get(twin, blank)) || is_set(get(twin, why_zero))));
    Block *block = is_healthy ? block_at(watch, real, key) : NULL;
    /* An output's count is not yet final. */
    if (block && !(how & IS_OUTPUT) && !number(call(tensor, is_inference)))
        note_counter(watch, block, number(get(tensor, _version)));
    is_healthy = block && read_statistics(watch, block, real, how, seen) && is_finite(&seen->found);
    if (!(how & WITH_CHECKSUM)) seen->found.checksum = NAN;
    if (is_healthy) seen->real = Py_NewRef(block->real), seen->tensor = tensor;
    else PyErr_Clear();
    Py_XDECREF(block);
    Py_XDECREF(twin);
    Py_XDECREF(key);
    Py_XDECREF(real);
    return is_healthy;
}

/* As `Layout` of storages.py. */
PyObject *layout_tuple(const Layout *layout) {
    npy_intp strides[MOST_AXES];
    for (int axis = 0; axis < layout->ndim; axis++)
        strides[axis] = layout->strides[axis] / PyDataType_ELSIZE(layout->dtype);
    return Py_BuildValue("NONN", PyLong_FromVoidPtr(layout->address), layout->dtype,
                         PyArray_IntTupleFromIntp(layout->ndim, layout->shape),
                         PyArray_IntTupleFromIntp(layout->ndim, strides));
}
