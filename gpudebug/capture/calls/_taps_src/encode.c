/* Writes common values in the format of store/calls/encoding.py, and asks Python for the rest. */
#include "tracer.h"

#include <numpy/arrayscalars.h>

enum { MAX_DEPTH = 40, QUICK_SAMPLE = 32, LONGEST_PLAIN_RESULT = 64, LARGEST_SAMPLED_ITEM = 32 };

void buffer_start(Buffer *buffer, int32_t site) {
    buffer->data = buffer->small;
    buffer->capacity = sizeof buffer->small;
    buffer->length = buffer->failed = buffer->too_deep = buffer->may_write = 0;
    buffer->site = site;
    buffer->operand = -1;
    buffer->reason = NULL;
}

static int buffer_grow(Buffer *buffer, size_t size) {
    size_t capacity = (buffer->length + size) * 2;
    char *heap = buffer->data == buffer->small ? NULL : buffer->data;
    char *data = capacity < UINT32_MAX ? realloc(heap, capacity) : NULL;
    if (!data) return buffer->failed = -1;
    if (!heap) memcpy(data, buffer->small, buffer->length);
    buffer->data = data;
    buffer->capacity = capacity;
    return 0;
}

void buffer_put(Buffer *buffer, const void *data, size_t size) {
    if (buffer->length + size > buffer->capacity && buffer_grow(buffer, size) < 0) return;
    memcpy(buffer->data + buffer->length, data, size);
    buffer->length += size;
}

void buffer_free(Buffer *buffer) {
    if (buffer->data != buffer->small) free(buffer->data);
    Py_CLEAR(buffer->reason);
}

void write_record(uint8_t kind, const void *data, size_t size) {
    uint8_t *record = mapped_log_reserve(&state.log, 5 + size);
    if (!record) return;
    uint32_t length = (uint32_t)size;
    memcpy(record + 1, &length, 4);
    memcpy(record + 5, data, size);
    mapped_log_publish(record, kind);
}

static void put_tagged(Buffer *buffer, char tag, const void *data, size_t size) {
    buffer_put(buffer, &tag, 1);
    if (size) buffer_put(buffer, data, size);
}

static void put_sized(Buffer *buffer, char tag, const char *data, Py_ssize_t size) {
    uint32_t length = (uint32_t)size;
    put_tagged(buffer, tag, &length, 4);
    buffer_put(buffer, data, (size_t)size);
}

/* Returns whether the value was one of Python's simplest. */
static int put_simple(Buffer *buffer, PyObject *value) {
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return 0;
        put_tagged(buffer, 'i', &number, 8);
    } else if (PyFloat_CheckExact(value)) {
        put_tagged(buffer, 'd', &((PyFloatObject *)value)->ob_fval, 8);
    } else if (value == Py_None || value == Py_Ellipsis) {
        put_tagged(buffer, value == Py_None ? 'N' : '.', NULL, 0);
    } else if (PyBool_Check(value)) {
        put_tagged(buffer, value == Py_True ? 'T' : 'F', NULL, 0);
    } else if (PyComplex_CheckExact(value)) {
        put_tagged(buffer, 'c', &((PyComplexObject *)value)->cval, 16);
    } else if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
        put_sized(buffer, 's', PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value));
    } else {
        return 0;
    }
    return 1;
}

/* `answer` is the encoded value, or that and the reason why it is not code. */
static int put_answer(Buffer *buffer, PyObject *answer) {
    PyObject *encoded, *reason = NULL;
    int parsed = answer && PyTuple_Check(answer) ? read_answer(answer, "(SO)", &encoded, &reason)
                                                 : read_answer(answer, "S", &encoded);
    if (parsed) {
        if (!buffer->reason) buffer->reason = Py_XNewRef(reason);
        buffer_put(buffer, PyBytes_AS_STRING(encoded), PyBytes_GET_SIZE(encoded));
    } else {
        buffer->failed = -1;
    }
    return tell(answer);
}

/* The index in the log of a dtype or a scalar type, as the description of arrays or scalars. */
static int32_t layout_constant(PyObject *described, int lasting) {
    int32_t index = int_map_get(&state.constants, address(described), 1);
    if (index >= 0) return index;
    index = take_number(ask("layout_constant", "(O)", described));
    if (index < 0) return -1;
    if (lasting && state.pins && PyList_Append(state.pins, described) == 0) {
        int_map_put(&state.constants, address(described), 1, index);
    }
    return index;
}

int encode_argument(Buffer *buffer, PyObject *value, int depth) {
    if (buffer->failed || put_simple(buffer, value)) return 0;
    Tracked *entry = find_tracked(value);
    if (entry) {
        if (refresh(entry) < 0) return -1;
        if ((entry = find_tracked(value))) {
            if (buffer->may_write || !PyArray_CheckExact(value)) mark_used(entry);
            return put_tagged(buffer, 'r', &entry->id, 4), 0;
        }
    }
    int32_t constant = int_map_get(&state.constants, address(value), 0);
    if (constant >= 0) return put_tagged(buffer, 'k', &constant, 4), 0;

    if (depth > MAX_DEPTH) buffer->too_deep = 1; /* it holds itself, most likely */
    int is_sequence = PyTuple_CheckExact(value) || PyList_CheckExact(value);
    if (is_sequence && !buffer->too_deep) {
        put_tagged(buffer, PyTuple_CheckExact(value) ? '(' : '[', NULL, 0);
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); i++) {
            PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, i));
            int status = encode_argument(buffer, item, depth + 1);
            Py_DECREF(item);
            if (status < 0) return -1;
        }
        return put_tagged(buffer, ')', NULL, 0), 0;
    }
    if (PySlice_Check(value) && !buffer->too_deep) {
        PySliceObject *slice = (PySliceObject *)value;
        put_tagged(buffer, ':', NULL, 0);
        if (encode_argument(buffer, slice->start, depth + 1) < 0) return -1;
        if (encode_argument(buffer, slice->stop, depth + 1) < 0) return -1;
        return encode_argument(buffer, slice->step, depth + 1);
    }
    PyObject *info = sites[buffer->site].info;
    return put_answer(buffer, ask("argument", "(OOi)", value, info, depth ? -1 : buffer->operand));
}

/* The same as store/calls/digests.py. */
static uint64_t quick_digest(PyArrayObject *array) {
    uint64_t words[QUICK_SAMPLE * LARGEST_SAMPLED_ITEM / 8 + 1];
    npy_intp size = PyArray_SIZE(array), itemsize = PyArray_ITEMSIZE(array);
    npy_intp count = size < QUICK_SAMPLE ? size : QUICK_SAMPLE, step = count ? size / count : 0;
    words[count * itemsize / 8] = 0;
    if (step == 1 && PyArray_IS_C_CONTIGUOUS(array)) {
        memcpy(words, PyArray_BYTES(array), count * itemsize);
    } else {
        for (npy_intp i = 0; i < count; i++) {
            char *item = PyArray_BYTES(array);
            npy_intp rest = i * step;
            for (int axis = PyArray_NDIM(array) - 1; axis > 0; axis--) {
                item += rest % PyArray_DIM(array, axis) * PyArray_STRIDE(array, axis);
                rest /= PyArray_DIM(array, axis);
            }
            memcpy((char *)words + i * itemsize, item + rest * PyArray_STRIDE(array, 0), itemsize);
        }
    }
    uint64_t digest = (uint64_t)size;
    for (npy_intp i = 0; i < (count * itemsize + 7) / 8; i++) {
        digest = (digest ^ words[i]) * 0x9E3779B97F4A7C15u;
        digest ^= digest >> 32;
    }
    return digest;
}

typedef struct __attribute__((packed)) {
    int32_t id, storage;
    uint64_t digest;
    int32_t dtype;
    int16_t device; /* -1 for the host */
    uint8_t writeable, ndim;
} ArrayHead;

static int is_layout(PyObject *shape, PyObject *strides) {
    if (!PyTuple_Check(shape) || !PyTuple_Check(strides)) return 0;
    Py_ssize_t ndim = PyTuple_GET_SIZE(shape);
    int fits = ndim <= UINT8_MAX && PyTuple_GET_SIZE(strides) == ndim;
    for (Py_ssize_t i = 0; fits && i < ndim; i++) {
        fits =
            PyLong_Check(PyTuple_GET_ITEM(shape, i)) && PyLong_Check(PyTuple_GET_ITEM(strides, i));
    }
    return fits;
}

static void put_numbers(Buffer *buffer, PyObject *tuple) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        int64_t number = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
        buffer_put(buffer, &number, 8);
    }
}

/* These three return 1 if they have dealt with the value, 0 if Python must. */

static int put_new_device_array(Buffer *buffer, PyObject *array) {
    enum { DATA, DTYPE, SHAPE, STRIDES, MEMORY, DEVICE, COUNT };
    static const char *spellings[COUNT] = {"data", "dtype", "shape", "strides", "mem", "device_id"};
    static PyObject *names[COUNT];
    PyObject *got[COUNT] = {0};
    int count = 0, done = 0;
    state.recorder->mute(); /* or reading `data` would count as handing the address out */
    for (; count < COUNT; count++) {
        if (!names[count] && !(names[count] = PyUnicode_InternFromString(spellings[count]))) break;
        if (!(got[count] = PyObject_GetAttr(count < MEMORY ? array : got[DATA], names[count])))
            break;
    }
    state.recorder->unmute();
    Storage *known = count == COUNT ? find_storage(address(got[MEMORY])) : NULL;
    if (count < COUNT) PyErr_Clear();
    else if (!(known && known->partial) && PyArray_DescrCheck(got[DTYPE]) &&
             is_layout(got[SHAPE], got[STRIDES]) && PyLong_Check(got[DEVICE]) &&
             PyTypeNum_ISNUMBER(((PyArray_Descr *)got[DTYPE])->type_num)) {
        int32_t dtype = layout_constant(got[DTYPE], 1);
        Tracked *entry = dtype < 0 ? NULL : track(array, address(got[MEMORY]), 0);
        done = 1;
        if (entry) {
            ArrayHead head = {
                entry->id, storages[entry->storage].id, 0, dtype, PyLong_AsLong(got[DEVICE]),
                1,         PyTuple_GET_SIZE(got[SHAPE])};
            put_tagged(buffer, 'a', &head, sizeof head);
            put_numbers(buffer, got[SHAPE]);
            put_numbers(buffer, got[STRIDES]);
        } else {
            buffer->failed = -1;
        }
    }
    while (count) Py_DECREF(got[--count]);
    return done;
}

static int put_new_array(Buffer *buffer, PyArrayObject *array) {
    int type = PyArray_TYPE(array);
    if (!PyTypeNum_ISNUMBER(type) || has_padding(type)) return 0;
    PyArrayObject *root = owner_of(array);
    if (!root) return 0;
    Storage *known = root == array ? NULL : find_storage(address(root));
    if (known && known->partial) return 0;
    int32_t dtype = layout_constant((PyObject *)PyArray_DESCR(array), PyArray_ISNOTSWAPPED(array));
    Tracked *entry = dtype < 0 ? NULL : track((PyObject *)array, address(root), 1);
    if (!entry) return buffer->failed = -1, 1;
    ArrayHead head = {entry->id, storages[entry->storage].id, quick_digest(array), dtype,
                      -1,        PyArray_ISWRITEABLE(array),  PyArray_NDIM(array)};
    put_tagged(buffer, 'a', &head, sizeof head);
    if (head.ndim) {
        buffer_put(buffer, PyArray_DIMS(array), 8 * head.ndim);
        buffer_put(buffer, PyArray_STRIDES(array), 8 * head.ndim);
    }
    return 1;
}

static int put_new_scalar(Buffer *buffer, PyObject *scalar) {
    if (!PyArray_IsScalar(scalar, Number) || !PyArray_CheckAnyScalarExact(scalar)) return 0;
    PyArray_Descr *dtype = PyArray_DescrFromScalar(scalar);
    if (!dtype) return buffer->failed = -1, 1;
    int type = dtype->type_num, size = (int)PyDataType_ELSIZE(dtype);
    Py_DECREF(dtype);
    if (!PyTypeNum_ISNUMBER(type) || has_padding(type)) return 0;
    int32_t layout = layout_constant((PyObject *)Py_TYPE(scalar), 1);
    Tracked *entry = layout < 0 ? NULL : track(scalar, 0, 0);
    if (!entry) return buffer->failed = -1, 1;
    int32_t head[] = {entry->id, layout, size};
    double data[2];
    PyArray_ScalarAsCtype(scalar, data);
    put_tagged(buffer, 'n', head, sizeof head);
    buffer_put(buffer, data, size);
    return 1;
}

int ask_about_result(Buffer *buffer, PyObject *value, int32_t call_id) {
    return put_answer(buffer, ask("result", "(Oi)", value, call_id));
}

int encode_result(Buffer *buffer, PyObject *value, int32_t call_id, int depth) {
    int is_long_text = PyUnicode_Check(value) && PyUnicode_GET_LENGTH(value) > LONGEST_PLAIN_RESULT;
    if (buffer->failed || (!is_long_text && put_simple(buffer, value))) return 0;
    Tracked *entry = find_tracked(value);
    if (entry) return put_tagged(buffer, 'r', &entry->id, 4), 0;
    int done = PyArray_CheckExact(value) ? put_new_array(buffer, (PyArrayObject *)value)
               : Py_IS_TYPE(value, state.device_array_type) ? put_new_device_array(buffer, value)
                                                            : put_new_scalar(buffer, value);
    if (done) return PyErr_Occurred() ? -1 : 0;
    if (PyTuple_CheckExact(value) && PyTuple_GET_SIZE(value) <= LONGEST_PLAIN_RESULT && depth < 3) {
        put_tagged(buffer, '(', NULL, 0);
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++) {
            if (encode_result(buffer, PyTuple_GET_ITEM(value, i), call_id, depth + 1) < 0)
                return -1;
        }
        return put_tagged(buffer, ')', NULL, 0), 0;
    }
    return ask_about_result(buffer, value, call_id);
}
