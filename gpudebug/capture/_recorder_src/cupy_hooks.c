/* Watches CuPy's allocators. libraries/cupy/probe.py chooses the targets and is the observer.
 *
 * CuPy's MemoryHook holds for one thread and for MemoryPool only, and a wrapping allocator misses
 * older arrays and `using_allocator`. Here Python runs only for what is rare: a pool's first
 * event, a failure, and a release of cached blocks. */

#include "intercept.h"
#include "recorder.h"

/* By memory object: the address of its Block, or MUTED for one of ours. */
enum { MUTED = 0 };
static IntMap known_blocks;

static int installed;
static intptr_t (*current_stream)(void);
static PyTypeObject *base_memory;

/* An attribute, and the compiled getter that the last type had for it, which spares the search. */
typedef struct {
    const char *text;
    PyObject *name, *type, *getter;
} Field;

static Field mem_field = {"mem"}, ptr_field = {"ptr"}, size_field = {"size"},
             device_field = {"device_id"}, pool_field = {"pool"};
static PyObject *total_name;

typedef struct {
    PyObject *memory;
    PyObject *key; /* stands for the pool: CuPy's weak reference to it, or else a type */
    int64_t address, nbytes, device, stream;
} Block;

/* Ours must not disturb an exception that is on its way. */
#define KEEPING_EXCEPTION(statements)            \
    do {                                         \
        PyObject *type, *value, *traceback;      \
        PyErr_Fetch(&type, &value, &traceback);  \
        statements;                              \
        PyErr_Restore(type, value, traceback);   \
    } while (0)

/* Consumes `number`. Anything but an integer gives -1. */
static int64_t to_integer(PyObject *number) {
    int64_t value = number ? PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    if (value == -1) PyErr_Clear();
    return value;
}

static PyObject *get(PyObject *object, Field *field) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != field->type) {
        PyObject *found = _PyType_Lookup(Py_TYPE(object), field->name);
        bool is_compiled = found && Py_IS_TYPE(found, &PyGetSetDescr_Type) &&
                           PyObject_TypeCheck(object, PyDescr_TYPE(found)) &&
                           ((PyGetSetDescrObject *)found)->d_getset->get;
        if (!is_compiled) return PyObject_GenericGetAttr(object, field->name);
        PyObject *old_getter = field->getter, *old_type = field->type;
        field->getter = Py_NewRef(found);
        field->type = Py_NewRef(type);
        Py_XDECREF(old_getter);
        Py_XDECREF(old_type);
        return get(object, field);
    }
    const PyGetSetDef *definition = ((PyGetSetDescrObject *)field->getter)->d_getset;
    return definition->get(object, definition->closure);
}

static int64_t integer(PyObject *memory, Field *field) { return to_integer(get(memory, field)); }

/* Fills `block`, whose key is then a new reference. False for an empty or half-made block. */
static int describe(PyObject *memory, PyObject *unpooled_key, Block *block) {
    *block = (Block){memory, NULL, integer(memory, &ptr_field), integer(memory, &size_field), -1};
    if (block->address <= 0) return 0;
    if (PyObject_TypeCheck(memory, base_memory)) block->device = integer(memory, &device_field);
    block->key = unpooled_key ? Py_NewRef(unpooled_key) : get(memory, &pool_field);
    if (block->key) return 1;
    PyErr_Clear();
    block->key = Py_NewRef(Py_TYPE(memory));
    return 1;
}

static void tell(Recorder *recorder, const char *method, PyObject *args) {
    call_observer(PyObject_GetAttrString(recorder->cupy_observer, method), args);
}

/* The block may be dying, so Python never gets it: a profiler or a traceback could keep it. */
static PyObject *identity_of(PyObject *memory) {
    if (memory == Py_None) Py_RETURN_NONE;
    PyObject *identity = PyObject_GetAttrString(memory, "identity");
    if (identity) return identity;
    PyErr_Clear();
    return PyUnicode_FromString("");
}

/* `counter` has used_bytes(), or is None. It already includes `unrecorded_bytes`. */
static int32_t pool_id_of(Recorder *recorder, const Block *block, PyObject *counter,
                          int64_t unrecorded_bytes) {
    int32_t id = (int32_t)int_map_get(&recorder->cupy_pool_ids, (uintptr_t)block->key, block->device);
    if (id >= 0) return id;
    /* Claim the id and read the counter before Python runs and lets another thread in. */
    id = next_pool_id++;
    remember(&recorder->cupy_pool_ids, (uintptr_t)block->key, block->device, id);
    long long used = to_integer(PyObject_CallMethod(counter, "used_bytes", NULL));
    if (recorder->cupy_observer) {
        tell(recorder, "pool_found",
             Py_BuildValue("(iOLONL)", id, block->key, (long long)block->device, counter,
                           identity_of(block->memory), used < 0 ? -1 : used - unrecorded_bytes));
    }
    return id;
}

/* A new reference to the block's pool, or else to `allocator`. */
static PyObject *counter_of(const Block *block, PyObject *allocator) {
    if (!PyWeakref_CheckRef(block->key)) return Py_NewRef(allocator);
#if PY_VERSION_HEX < 0x030D0000
    return Py_NewRef(PyWeakref_GET_OBJECT(block->key));
#else
    PyObject *pool;
    return PyWeakref_GetRef(block->key, &pool) > 0 ? pool : Py_NewRef(Py_None);
#endif
}

static void announce(Event event, const Block *block, PyObject *allocator) {
    PyObject *counter = counter_of(block, allocator);
    int allocating = event.action == ACTION_ALLOCATE;
    int64_t reserved = -1;
    if (allocating && counter != Py_None && block->device >= 0) {
        reserved = to_integer(PyObject_CallMethodNoArgs(counter, total_name));
    }
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (!recorder->cupy_observer) continue;
        /* A pool that only our own code touches, such as scratch memory, stays unknown. */
        if (this_thread.muted &&
            int_map_get(&recorder->cupy_pool_ids, (uintptr_t)block->key, block->device) < 0) {
            continue;
        }
        Py_INCREF(recorder);
        event.pool_id = pool_id_of(recorder, block, counter, allocating ? block->nbytes : 0);
        if (reserved >= 0) record_reserved(recorder, event.pool_id, reserved);
        record_event(recorder, &event);
        Py_DECREF(recorder);
    }
    Py_DECREF(counter);
}

static void tell_all(const char *method, PyObject *args) {
    Recorder *recorder;
    for (Py_ssize_t i = 0; args && (recorder = open_recorder(i)); i++) {
        if (recorder->cupy_observer) tell(recorder, method, Py_NewRef(args));
    }
    if (!args) PyErr_Clear();
    Py_XDECREF(args);
}

static void discard(int64_t known) {
    if (known <= MUTED) return;
    Py_DECREF(((Block *)known)->key);
    free((Block *)known);
}

/* So that its free need not read it again. Short of memory, that free counts as an older block's. */
static void keep(const Block *block, int is_muted) {
    discard(int_map_pop(&known_blocks, (uintptr_t)block->memory, 0));
    Block *copy = is_muted ? NULL : malloc(sizeof *copy);
    if (copy) *copy = *block, Py_INCREF(copy->key);
    if (is_muted) remember(&known_blocks, (uintptr_t)block->memory, 0, MUTED);
    else if (copy && int_map_put(&known_blocks, (uintptr_t)block->memory, 0, (intptr_t)copy)) discard((intptr_t)copy);
}

static void allocated(PyObject *memory, PyObject *unpooled_key, PyObject *allocator, PyObject *size) {
    Block block;
    if (!installed || !describe(memory, unpooled_key, &block)) return;
    if (this_thread.muted) {
        keep(&block, 1);
    } else {
        if (block.device >= 0 && (block.stream = current_stream()) < 0) block.stream = 0; /* CuPy could not tell */
        PyErr_Clear();
        int64_t requested = to_integer(Py_XNewRef(size));
        keep(&block, 0);
        announce((Event){ACTION_ALLOCATE, -1, block.address, block.stream, block.nbytes,
                         requested < 0 ? block.nbytes : requested},
                 &block, allocator);
    }
    Py_DECREF(block.key);
}

static void announce_free(const Block *block) {
    announce((Event){ACTION_FREE, -1, block->address, block->stream, block->nbytes, block->nbytes},
             block, Py_None);
}

static void freeing(PyObject *memory, PyObject *unpooled_key, int even_if_older) {
    int64_t known = int_map_pop(&known_blocks, (uintptr_t)memory, 0);
    Block older;
    if (known > MUTED) {
        announce_free((Block *)known);
        discard(known);
    } else if (known < 0 && even_if_older && !this_thread.releasing && describe(memory, unpooled_key, &older)) {
        announce_free(&older);
        Py_DECREF(older.key);
    }
}

static void failed(PyObject *allocator, PyObject *size) {
    if (this_thread.muted || !size) return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    tell_all("allocation_failed", PyTuple_Pack(3, allocator, size, error));
    PyErr_Restore(type, error, traceback);
}

/* What an allocator takes from the one below it is a reservation, not the user's allocation. */
static PyObject *proceed_muted(const Call *call) {
    this_thread.muted++;
    PyObject *result = proceed(call);
    this_thread.muted--;
    return result;
}

static PyObject *on_pool_malloc(const Call *call) {
    PyObject *pointer = proceed_muted(call);
    PyObject *memory = pointer ? get(pointer, &mem_field) : NULL;
    if (memory) allocated(memory, NULL, call->self, call->first);
    else if (pointer) PyErr_Clear(); /* it is no MemoryPointer, but the allocation succeeded */
    else failed(call->self, call->first);
    Py_XDECREF(memory);
    return pointer;
}

static PyObject *on_pool_release(const Call *call) {
    PyObject *result = proceed(call);
    if (result) tell_all("blocks_released", PyTuple_Pack(1, call->self));
    return result;
}

static PyObject *on_unpooled_init(const Call *call) {
    PyObject *type = call->intercept->target, *result = proceed_muted(call);
    if (result) allocated(call->self, type, Py_None, call->first);
    else failed(type, call->first);
    return result;
}

/* Whatever a block or a pool's chunk lets go of as it dies was counted under another name. */
static PyObject *on_chunk_dealloc(const Call *call) {
    this_thread.releasing++;
    PyObject *result = proceed(call);
    this_thread.releasing--;
    return result;
}

static PyObject *deallocate(const Call *call, PyObject *unpooled_key) {
    Py_SET_REFCNT(call->self, 1); /* reading its attributes may take a reference for a moment */
    KEEPING_EXCEPTION(freeing(call->self, unpooled_key, 1));
    Py_SET_REFCNT(call->self, 0);
    return on_chunk_dealloc(call);
}

static PyObject *on_pooled_dealloc(const Call *call) { return deallocate(call, NULL); }

static PyObject *on_unpooled_dealloc(const Call *call) {
    return deallocate(call, call->intercept->target);
}

static PyObject *on_pooled_free(const Call *call) {
    freeing(call->self, NULL, 1);
    return proceed(call);
}

/* Pinned memory is made of Python classes, whose methods take the instance as an argument. */
static PyObject *on_pinned_init(const Call *call) {
    PyObject *result = proceed(call), *size = call->count > 1 ? call->args[1] : NULL;
    if (result) allocated(call->first, NULL, Py_None, size);
    else if (call->first) failed((PyObject *)Py_TYPE(call->first), size);
    return result;
}

static PyObject *on_pinned_del(const Call *call) {
    /* An older one cannot be told from a block that the pinned pool had cached. */
    if (call->first) freeing(call->first, NULL, 0);
    return proceed(call);
}

static PyObject *on_pooled_pinned_free(const Call *call) {
    if (call->first) freeing(call->first, NULL, 1);
    return proceed(call);
}

static const struct {
    const char *name;
    InterceptKind kind;
    Handler handler;
} roles[] = {
    {"pool_malloc", INTERCEPT_FUNCTION, on_pool_malloc},
    {"pool_release", INTERCEPT_FUNCTION, on_pool_release},
    {"pooled_free", INTERCEPT_FUNCTION, on_pooled_free},
    {"pooled_dealloc", INTERCEPT_DEALLOC, on_pooled_dealloc},
    {"chunk_dealloc", INTERCEPT_DEALLOC, on_chunk_dealloc},
    {"unpooled_init", INTERCEPT_INIT, on_unpooled_init},
    {"unpooled_dealloc", INTERCEPT_DEALLOC, on_unpooled_dealloc},
    {"pinned_init", INTERCEPT_FUNCTION, on_pinned_init},
    {"pinned_del", INTERCEPT_FUNCTION, on_pinned_del},
    {"pooled_pinned_free", INTERCEPT_FUNCTION, on_pooled_pinned_free},
};

static int install(PyObject *targets) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(targets); i++) {
        const char *name;
        PyObject *target;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(targets, i), "sO", &name, &target)) return -1;
        size_t role = 0, role_count = sizeof roles / sizeof *roles;
        while (role < role_count && strcmp(roles[role].name, name)) role++;
        if (role == role_count) {
            PyErr_Format(PyExc_ValueError, "unknown role %s", name);
            return -1;
        }
        if (intercept(target, roles[role].kind, roles[role].handler) < 0) return -1;
    }
    return 0;
}

PyObject *watch_cupy(Recorder *recorder, PyObject *args) {
    PyObject *observer, *targets, *memory_type, *stream_capsule;
    void *stream_function;
    if (!PyArg_ParseTuple(args, "OO!O!O", &observer, &PyList_Type, &targets, &PyType_Type,
                          &memory_type, &stream_capsule) ||
        !(stream_function = PyCapsule_GetPointer(stream_capsule, "intptr_t (void)"))) {
        return NULL;
    }
    current_stream = stream_function;
    Py_XSETREF(base_memory, (PyTypeObject *)Py_NewRef(memory_type));
    Field *fields[] = {&mem_field, &ptr_field, &size_field, &device_field, &pool_field, NULL};
    for (Field **field = fields; *field; field++) {
        if (!(*field)->name && !((*field)->name = PyUnicode_InternFromString((*field)->text))) return NULL;
    }
    if (!total_name && !(total_name = PyUnicode_InternFromString("total_bytes"))) return NULL;
    if (!installed && install(targets) < 0) {
        restore_intercepts();
        return NULL;
    }
    installed = 1;
    Py_XSETREF(recorder->cupy_observer, Py_NewRef(observer));
    Py_RETURN_NONE;
}

PyObject *unwatch_cupy(Recorder *recorder, PyObject *unused) {
    Py_CLEAR(recorder->cupy_observer);
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (recorder->cupy_observer) Py_RETURN_NONE;
    }
    restore_intercepts();
    installed = 0;
    IntMap known = known_blocks; /* letting go of a key may run any code */
    known_blocks = (IntMap){0};
    for (size_t i = 0; known.count && i <= known.mask; i++) discard((int64_t)known.slots[i].filled_value - 1);
    int_map_clear(&known);
    Py_RETURN_NONE;
}

PyObject *cupy_pool_id(Recorder *recorder, PyObject *args) {
    Block block = {.memory = Py_None};
    PyObject *counter;
    long long device;
    if (!PyArg_ParseTuple(args, "OLO", &block.key, &device, &counter)) return NULL;
    block.device = device;
    return PyLong_FromLong(pool_id_of(recorder, &block, counter, 0));
}
