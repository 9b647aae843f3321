/* An allocator for CuPy that leaves room for a guard on both sides of each block.
 *
 * It makes no CUDA call of its own. Recordings get the addresses and sizes that the user's code
 * sees, even for a block that is freed long after the allocator has been taken away. */

#include "recorder.h"

#include <structmember.h>

/* Multiples of a pool's unit, so that a block is aligned and rounded as it would have been. */
enum { UNIT = 512, FRONT = 1024, LEAST_REAR = 4096, MOST_REAR = 65536 };

static IntMap padding_by_address; /* of the outer block */
static IntMap padding_by_pool;    /* by the key and the device that cupy_hooks.c knows it by */
static long long block_count;
long long padded_alive;

const Event *without_padding(const Event *event, int32_t numpy_pool_id, Event *room) {
    int64_t padding = -1;
    if (event->action == ACTION_FREE) {
        padding = int_map_get(&padding_by_address, event->address, 0);
    } else if (this_thread.padding && event->requested_bytes > this_thread.padding &&
               event->pool_id != numpy_pool_id) {
        padding = this_thread.padding;
    }
    if (padding < 0) return event;
    *room = *event;
    room->address += FRONT, room->nbytes -= padding, room->requested_bytes -= padding;
    return room;
}

/* Keeps the outer block alive for the memory object that the user's array has. */
typedef struct {
    PyObject_HEAD
    PyObject *outer, *key;
    long long address, nbytes, rear, device, serial;
} Padded;

static int tally(const Padded *block, int sign) {
    padded_alive += sign;
    int64_t before = int_map_pop(&padding_by_pool, (uintptr_t)block->key, block->device);
    int64_t now = (before < 0 ? 0 : before) + sign * (FRONT + block->rear);
    return now > 0 ? int_map_put(&padding_by_pool, (uintptr_t)block->key, block->device, now) : 0;
}

static int padded_traverse(Padded *block, visitproc visit, void *arg) {
    Py_VISIT(block->outer);
    return 0;
}

static void padded_dealloc(Padded *block) {
    PyObject_GC_UnTrack(block);
    Py_DECREF(block->outer);
    /* That may have let another thread in, which now has a padded block at this address. */
    if (int_map_get(&padding_by_address, block->address - FRONT, 1) == block->serial) {
        int_map_pop(&padding_by_address, block->address - FRONT, 0);
        int_map_pop(&padding_by_address, block->address - FRONT, 1);
    }
    tally(block, -1);
    Py_DECREF(block->key);
    PyObject_GC_Del(block);
}

static PyMemberDef padded_members[] = {
    {"outer", T_OBJECT, offsetof(Padded, outer), READONLY},
    {"address", T_LONGLONG, offsetof(Padded, address), READONLY},
    {"nbytes", T_LONGLONG, offsetof(Padded, nbytes), READONLY},
    {"rear", T_LONGLONG, offsetof(Padded, rear), READONLY},
    {"device", T_LONGLONG, offsetof(Padded, device), READONLY},
    {"serial", T_LONGLONG, offsetof(Padded, serial), READONLY},
    {NULL},
};

static PyTypeObject PaddedType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpudebug.capture._recorder.Padded",
    .tp_basicsize = sizeof(Padded),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = (traverseproc)padded_traverse,
    .tp_dealloc = (destructor)padded_dealloc,
    .tp_members = padded_members,
};

typedef struct {
    PyObject_HEAD
    PyObject *inner, *memory_type, *pointer_type, *owner;
} Allocator;

static PyObject *mem_name, *ptr_name, *size_name, *device_name, *pool_name, *retired_name;

static long long number_at(PyObject *thing, PyObject *name) {
    PyObject *number = PyObject_GetAttr(thing, name);
    long long value = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

/* Consumes `outer`, a MemoryPointer, and returns one to what lies between the guards. */
static PyObject *inside(Allocator *self, PyObject *outer, long long nbytes, long long rear) {
    PyObject *memory = PyObject_GetAttr(outer, mem_name), *key = NULL;
    long long address = -1, start = -1, size = -1, device = -1;
    int is_read = memory && (address = number_at(outer, ptr_name)) >= 0 &&
                  (start = number_at(memory, ptr_name)) >= 0 &&
                  (size = number_at(memory, size_name)) >= 0 &&
                  (device = number_at(memory, device_name)) >= 0;
    if (is_read && !(key = PyObject_GetAttr(memory, pool_name))) key = Py_NewRef(Py_TYPE(memory));
    PyErr_Clear();
    Py_XDECREF(memory);
    Padded *block = is_read ? PyObject_GC_New(Padded, &PaddedType) : NULL;
    if (!block) return Py_XDECREF(key), PyErr_Clear(), outer;
    block->outer = outer, block->key = key, block->serial = ++block_count;
    block->address = address + FRONT, block->nbytes = nbytes, block->rear = rear;
    block->device = device;
    PyObject_GC_Track(block);
    remember(&padding_by_address, address, 0, FRONT + rear);
    remember(&padding_by_address, address, 1, block->serial);
    tally(block, 1);
    size = address == start && size - FRONT - rear > nbytes ? size - FRONT - rear : nbytes;
    memory = PyObject_CallFunction(self->memory_type, "LLNL", block->address, size, block, device);
    return memory ? PyObject_CallFunction(self->pointer_type, "Ni", memory, 0) : NULL;
}

static PyObject *try_padded(Allocator *self, long long nbytes, long long padding) {
    this_thread.padding = padding;
    PyObject *outer = PyObject_CallFunction(self->inner, "L", nbytes + padding);
    this_thread.padding = 0;
    return outer;
}

/* False if the error is an interrupt, which must get through. */
static int forget_error(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return 0;
    return PyErr_Clear(), 1;
}

/* The guards should not make a pool pass its limit, so the owner may lift that for a moment. */
static PyObject *try_beyond_limit(Allocator *self, long long nbytes, long long padding) {
    PyObject *restore = PyObject_CallMethod(self->owner, "lift_limit", "OL", self->inner, padding);
    if (!restore || restore == Py_None) return Py_XDECREF(restore), NULL;
    PyObject *outer = try_padded(self, nbytes, padding), *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(restore));
    Py_DECREF(restore);
    PyErr_Restore(type, error, traceback);
    return outer;
}

static PyObject *allocator_call(Allocator *self, PyObject *args, PyObject *keywords) {
    PyObject *size = PyTuple_GET_SIZE(args) == 1 && !keywords ? PyTuple_GET_ITEM(args, 0) : NULL;
    long long nbytes = size && PyIndex_Check(size) ? PyNumber_AsSsize_t(size, NULL) : 0;
    int is_wanted = nbytes > 0 && nbytes < 1LL << 60 && !this_thread.muted &&
                    !this_thread.padding && number_at(self->owner, retired_name) == 0;
    PyErr_Clear();
    if (!is_wanted) return PyObject_Call(self->inner, args, keywords);
    long long rear = LEAST_REAR + nbytes / 16 / UNIT * UNIT;
    if (rear > MOST_REAR) rear = MOST_REAR;
    PyObject *outer = try_padded(self, nbytes, FRONT + rear);
    if (!outer && forget_error()) outer = try_beyond_limit(self, nbytes, FRONT + rear);
    if (outer) return inside(self, outer, nbytes, rear);
    if (!forget_error()) return NULL;
    /* If this fails too, the error is the one that the user's own size gives. */
    PyObject *plain = PyObject_Call(self->inner, args, NULL);
    if (plain) Py_XDECREF(PyObject_CallMethod(self->owner, "had_no_room", NULL));
    if (plain && !forget_error()) Py_CLEAR(plain);
    return plain;
}

static PyObject *allocator_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *inner, *memory_type, *pointer_type, *owner;
    if (!PyArg_ParseTuple(args, "OO!O!O", &inner, &PyType_Type, &memory_type, &PyType_Type,
                          &pointer_type, &owner)) {
        return NULL;
    }
    Allocator *self = (Allocator *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->inner = Py_NewRef(inner), self->owner = Py_NewRef(owner);
    self->memory_type = Py_NewRef(memory_type), self->pointer_type = Py_NewRef(pointer_type);
    return (PyObject *)self;
}

static int allocator_traverse(Allocator *self, visitproc visit, void *arg) {
    Py_VISIT(self->inner);
    Py_VISIT(self->owner);
    return 0;
}

static void allocator_dealloc(Allocator *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->inner);
    Py_XDECREF(self->owner);
    Py_XDECREF(self->memory_type);
    Py_XDECREF(self->pointer_type);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef allocator_members[] = {
    {"__wrapped__", T_OBJECT, offsetof(Allocator, inner), READONLY},
    {NULL},
};

static PyTypeObject AllocatorType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpudebug.capture._recorder.PaddingAllocator",
    .tp_basicsize = sizeof(Allocator),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = allocator_new,
    .tp_call = (ternaryfunc)allocator_call,
    .tp_traverse = (traverseproc)allocator_traverse,
    .tp_dealloc = (destructor)allocator_dealloc,
    .tp_members = allocator_members,
};

static PyObject *py_unpadded(PyObject *module, PyObject *args) {
    long long address, nbytes;
    if (!PyArg_ParseTuple(args, "LL", &address, &nbytes)) return NULL;
    long long padding = int_map_get(&padding_by_address, address, 0);
    if (padding >= 0 && padding < nbytes) address += FRONT, nbytes -= padding;
    return Py_BuildValue("LL", address, nbytes);
}

static PyObject *py_padding_in(PyObject *module, PyObject *args) {
    PyObject *key;
    long long device;
    if (!PyArg_ParseTuple(args, "OL", &key, &device)) return NULL;
    long long padding = int_map_get(&padding_by_pool, (uintptr_t)key, device);
    return PyLong_FromLongLong(padding < 0 ? 0 : padding);
}

static PyObject *py_is_padding(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(this_thread.padding != 0);
}

static PyObject *py_padded_count(PyObject *module, PyObject *unused) {
    return PyLong_FromLongLong(block_count);
}

static PyMethodDef functions[] = {
    {"unpadded", py_unpadded, METH_VARARGS},
    {"padding_in", py_padding_in, METH_VARARGS},
    {"is_padding", py_is_padding, METH_NOARGS},
    {"padded_count", py_padded_count, METH_NOARGS},
    {NULL},
};

int add_padding(PyObject *module) {
    int ready = (mem_name = PyUnicode_InternFromString("mem")) &&
                (ptr_name = PyUnicode_InternFromString("ptr")) &&
                (size_name = PyUnicode_InternFromString("size")) &&
                (device_name = PyUnicode_InternFromString("device_id")) &&
                (pool_name = PyUnicode_InternFromString("pool")) &&
                (retired_name = PyUnicode_InternFromString("is_retired")) &&
                PyModule_AddType(module, &PaddedType) == 0 &&
                PyModule_AddType(module, &AllocatorType) == 0 &&
                PyModule_AddIntConstant(module, "FRONT_BYTES", FRONT) == 0;
    return ready ? PyModule_AddFunctions(module, functions) : -1;
}
