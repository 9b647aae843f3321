/* Which objects are traced, which of them share memory, and when they die.
 *
 * Nothing here holds a reference, strong or weak: a strong one would change lifetimes and stop
 * NumPy from reusing temporaries, and a weak one makes `ndarray.resize` raise. Deaths are seen by
 * putting a hook in front of the type's destructor while tracing lasts. */
#include "checks.h"

Tracked *tracked;
Storage *storages;
static int32_t tracked_capacity, tracked_used, free_tracked = -1, next_object_id;
static int32_t storage_capacity, storage_used, free_storage = -1, next_storage_id;
static int32_t *dirty, dirty_capacity, dirty_count;
static int64_t write_clock;
static IntMap slot_by_address, slot_by_key, born, hooked_types;

Tracked *find_tracked(PyObject *object) {
    int32_t slot = int_map_get(&slot_by_address, address(object), 0);
    return slot < 0 ? NULL : &tracked[slot];
}

Storage *find_storage(uint64_t key) {
    int32_t slot = int_map_get(&slot_by_key, key, 0);
    return slot < 0 ? NULL : &storages[slot];
}

/* A local variable's array is gone by the end of the cell, so it is summed as it dies. Large ones
 * are rationed to a few percent of the time; replay/survey.py makes up for those left out. */
enum { ALWAYS_SUMMED_BYTES = 512, FREELY_SUMMED_BYTES = 8 << 20, NS_PER_SUMMED_BYTE = 20 };
static int64_t summed_bytes;

static PyObject *bytes_of_dying(PyArrayObject *array) {
    if (PyArray_IS_C_CONTIGUOUS(array)) {
        return PyMemoryView_FromMemory(PyArray_BYTES(array), PyArray_NBYTES(array), PyBUF_READ);
    }
    /* Its own count is zero, so nothing may take a reference to it. */
    PyObject *twin = PyArray_NewFromDescr(
        &PyArray_Type, (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array)), PyArray_NDIM(array),
        PyArray_DIMS(array), PyArray_STRIDES(array), PyArray_DATA(array), 0, NULL);
    PyObject *bytes = twin ? PyArray_ToString((PyArrayObject *)twin, NPY_CORDER) : NULL;
    Py_XDECREF(twin);
    return bytes;
}

/* The CRC-32 of the bytes in C order, or -1. */
static int64_t last_checksum(PyArrayObject *array) {
    static PyObject *crc32;
    npy_intp nbytes = PyArray_NBYTES(array);
    int type = PyArray_TYPE(array);
    if (!PyTypeNum_ISNUMBER(type) || has_padding(type) || !owner_of(array)) return -1;
    if (nbytes > ALWAYS_SUMMED_BYTES) {
        if (summed_bytes + nbytes > FREELY_SUMMED_BYTES + now_ns() / NS_PER_SUMMED_BYTE) return -1;
        summed_bytes += nbytes;
    }
    PyObject *error_type, *error, *traceback;
    PyErr_Fetch(&error_type, &error, &traceback);
    if (!crc32) {
        PyObject *zlib = PyImport_ImportModule("zlib");
        crc32 = zlib ? PyObject_GetAttrString(zlib, "crc32") : NULL;
        Py_XDECREF(zlib);
    }
    PyObject *bytes = crc32 ? bytes_of_dying(array) : NULL;
    PyObject *sum = bytes ? PyObject_CallOneArg(crc32, bytes) : NULL;
    int64_t checksum = sum ? PyLong_AsLongLong(sum) : -1;
    Py_XDECREF(bytes);
    Py_XDECREF(sum);
    PyErr_Restore(error_type, error, traceback);
    return checksum;
}

static void release(PyObject *object, int64_t checksum) {
    int32_t slot = int_map_pop(&slot_by_address, address(object), 0);
    if (slot < 0) return;
    Tracked entry = tracked[slot];
    tracked[slot] = (Tracked){.next = free_tracked};
    free_tracked = slot;
    uint32_t record[] = {(uint32_t)entry.id, (uint32_t)checksum};
    write_record(RECORD_RELEASE, record, checksum < 0 ? sizeof *record : sizeof record);
    if (entry.storage < 0) return;
    Storage *storage = &storages[entry.storage];
    if (entry.next >= 0) tracked[entry.next].previous = entry.previous;
    if (entry.previous >= 0) tracked[entry.previous].next = entry.next;
    else storage->first = entry.next;
    if (storage->first >= 0) return;
    int_map_pop(&slot_by_key, storage->key, 0);
    storage->dirty = 0;
    storage->first = free_storage;
    free_storage = entry.storage;
    Py_CLEAR(storage->state);
}

void forget(PyObject *object) { release(object, -1); }

/* Hooks. A type made while tracing may inherit one, so each stays bound to its original for good.
 */

enum { HOOK_COUNT = 128 };
static destructor originals[HOOK_COUNT];

static void died(PyObject *object, int hook) {
    int_map_pop(&born, address(object), 0);
    array_died(object);
    Tracked *entry = find_tracked(object);
    if (entry) {
        int is_summed = entry->is_local && PyArray_CheckExact(object);
        release(object, is_summed ? last_checksum((PyArrayObject *)object) : -1);
    }
    originals[hook](object);
}

#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
    EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) \
    EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define DEFINE_HOOK(octal) \
    static void hook_##octal(PyObject *object) { died(object, octal); }
#define LIST_HOOK(octal) hook_##octal,
SIXTY_FOUR(DEFINE_HOOK, 00)
SIXTY_FOUR(DEFINE_HOOK, 01)
static const destructor hooks[HOOK_COUNT] = {SIXTY_FOUR(LIST_HOOK, 00) SIXTY_FOUR(LIST_HOOK, 01)};

typedef struct {
    void **slot, *original, *hook;
} Patch;
static Patch *patches;
static int32_t patch_capacity, patch_count;

int patch(void *slot, void *hook) {
    if (reserve_slot(&patches, &patch_capacity, patch_count, sizeof(Patch)) < 0) return -1;
    patches[patch_count++] = (Patch){slot, *(void **)slot, hook};
    *(void **)slot = hook;
    return 0;
}

static int hook_destructor(destructor *slot) {
    for (int i = 0; i < HOOK_COUNT; i++) {
        if (*slot == hooks[i]) return 0;
        if (!originals[i]) originals[i] = *slot;
        if (originals[i] == *slot) return patch(slot, hooks[i]);
    }
    return -1;
}

static destructor class_destructor(void) {
    static destructor found;
    if (!found) {
        PyObject *type = PyObject_CallFunction((PyObject *)&PyType_Type, "s(){}", "Sample");
        if (type) found = ((PyTypeObject *)type)->tp_dealloc;
        Py_XDECREF(type);
    }
    return found;
}

int watch_deaths(PyTypeObject *type) {
    if (int_map_get(&hooked_types, address(type), 0) >= 0) return 0;
    /* Classes written in Python share one destructor, which looks for itself among the bases and
     * so cannot be replaced. Python's own types are too busy to hook, and Cython runs a finalizer
     * only from an unchanged destructor. Those types are seen when their memory is freed. */
    if (!class_destructor()) return -1;
    PyTypeObject *base = type;
    while (base->tp_dealloc == class_destructor()) base = base->tp_base;
    int on_free = base->tp_finalize || (base != type && !strchr(base->tp_name, '.'));
    if (PyList_Append(state.pins, (PyObject *)type) < 0) return -1;
    if (hook_destructor(on_free ? (destructor *)&type->tp_free : &base->tp_dealloc) < 0) return -1;
    return int_map_put(&hooked_types, address(type), 0, 0);
}

/* Births tell an array that untraced code made during the cell from one that predates it. */

static allocfunc allocators[2];

static PyObject *note_birth(PyObject *object) {
    if (object && state.active && int_map_get(&hooked_types, address(Py_TYPE(object)), 0) >= 0) {
        if (int_map_put(&born, address(object), 0, state.origin + 1) < 0) note_lack_of_memory();
    }
    return object;
}

static PyObject *host_born(PyTypeObject *type, Py_ssize_t items) {
    return note_birth(allocators[0](type, items));
}

static PyObject *device_born(PyTypeObject *type, Py_ssize_t items) {
    return note_birth(allocators[1](type, items));
}

int is_older(PyObject *array) {
    allocfunc allocate = Py_TYPE(array)->tp_alloc;
    return (allocate == host_born || allocate == device_born) &&
           int_map_get(&born, address(array), 0) < 0;
}

static PyObject *py_watch_births(PyObject *module, PyObject *argument) {
    if (!PyType_Check(argument)) return PyErr_Format(PyExc_TypeError, "not a type");
    if (!state.tracer) return PyErr_Format(PyExc_RuntimeError, "calls are not being traced");
    PyTypeObject *type = (PyTypeObject *)argument;
    int on_device = type != &PyArray_Type;
    allocfunc hook = on_device ? device_born : host_born;
    if (watch_deaths(type) < 0) return PyErr_NoMemory();
    if (type->tp_alloc == hook) Py_RETURN_NONE;
    allocators[on_device] = type->tp_alloc;
    if (patch(&type->tp_alloc, hook) < 0) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* Storages. One is dirty from a traced write until its fingerprint is taken, and suspect once
 * untraced code has run since, which is when its epoch falls behind. */

static void outdate_fingerprint(int32_t slot) {
    Storage *storage = &storages[slot];
    if (!storage->watched) return;
    storage->epoch = state.epoch;
    storage->dirty = state.used_since_untraced = 1;
    if (storage->listed) return;
    if (reserve_slot(&dirty, &dirty_capacity, dirty_count, 4) < 0) return note_lack_of_memory();
    storage->listed = 1;
    dirty[dirty_count++] = slot;
}

static void mark_dirty(int32_t slot) {
    storages[slot].version = ++write_clock;
    outdate_fingerprint(slot);
}

/* A traced call may change it in a way that we do not know of. A replay will do the same. */
void mark_used(Tracked *entry) {
    if (entry && entry->storage >= 0) outdate_fingerprint(entry->storage);
}

void mark_written(Tracked *entry) {
    if (entry && entry->storage >= 0) mark_dirty(entry->storage);
}

PyObject *take_dirty_keys(void) {
    PyObject *keys = PyList_New(0);
    while (keys && dirty_count) {
        Storage *storage = &storages[dirty[--dirty_count]];
        int wanted = storage->dirty;
        storage->dirty = storage->listed = 0;
        if (!wanted) continue;
        PyObject *key = PyLong_FromUnsignedLongLong(storage->key);
        if (!key || PyList_Append(keys, key) < 0) Py_CLEAR(keys);
        Py_XDECREF(key);
    }
    return keys;
}

/* Has Python compare a suspect storage with its fingerprint. That may move or forget `entry`. */
int refresh(Tracked *entry) {
    if (entry->storage < 0) return 0;
    Storage *storage = &storages[entry->storage];
    if (!storage->watched || storage->epoch == state.epoch) return 0;
    storage->epoch = state.epoch;
    state.used_since_untraced = 1;
    return tell(ask("check", "(K)", (unsigned long long)storage->key));
}

static int32_t storage_slot(uint64_t key, int watched) {
    int32_t slot = int_map_get(&slot_by_key, key, 0);
    if (slot >= 0) return slot;
    char listed = 0;
    if (free_storage >= 0) {
        slot = free_storage;
        free_storage = storages[slot].first;
        listed = storages[slot].listed;
    } else {
        if (reserve_slot(&storages, &storage_capacity, storage_used, sizeof(Storage)) < 0)
            return -1;
        slot = storage_used++;
    }
    storages[slot] = (Storage){
        .key = key, .id = next_storage_id++, .first = -1, .watched = watched, .listed = listed};
    mark_dirty(slot);
    return int_map_put(&slot_by_key, key, 0, slot) < 0 ? -1 : slot;
}

/* Objects with the same `key` share a storage; 0 is for those that cannot change. */
Tracked *track(PyObject *object, uint64_t key, int watched) {
    if (!state.tracer || watch_deaths(Py_TYPE(object)) < 0) return NULL;
    forget(object);
    int32_t slot = free_tracked, storage = key ? storage_slot(key, watched) : -1;
    if (key && storage < 0) return NULL;
    if (slot >= 0) free_tracked = tracked[slot].next;
    else if (reserve_slot(&tracked, &tracked_capacity, tracked_used, sizeof(Tracked)) < 0)
        return NULL;
    else slot = tracked_used++;
    tracked[slot] = (Tracked){object, next_object_id++, storage, -1, -1};
    if (storage >= 0) {
        int32_t next = tracked[slot].next = storages[storage].first;
        if (next >= 0) tracked[next].previous = slot;
        storages[storage].first = slot;
    }
    return int_map_put(&slot_by_address, address(object), 0, slot) < 0 ? NULL : &tracked[slot];
}

void clear_objects(void) {
    while (patch_count) {
        Patch *undo = &patches[--patch_count];
        if (*undo->slot == undo->hook) *undo->slot = undo->original;
    }
    int_map_clear(&slot_by_address);
    int_map_clear(&slot_by_key);
    int_map_clear(&born);
    int_map_clear(&hooked_types);
    while (storage_used) {
        storage_used--;
        Py_CLEAR(storages[storage_used].state);
    }
    summed_bytes = tracked_used = dirty_count = next_object_id = next_storage_id = 0;
    free_tracked = free_storage = -1;
}

/* For Python. These are described in _taps.pyi. */

static PyObject *tuple_of(Tracked *entry) {
    if (!entry) Py_RETURN_NONE;
    if (entry->storage < 0) return Py_BuildValue("iiii", entry->id, -1, 0, 0);
    Storage *storage = &storages[entry->storage];
    return Py_BuildValue("iiLK", entry->id, storage->id, (long long)storage->version,
                         (unsigned long long)storage->key);
}

static PyObject *py_track(PyObject *module, PyObject *arguments) {
    PyObject *object;
    unsigned long long key;
    int watched;
    if (!PyArg_ParseTuple(arguments, "OKp", &object, &key, &watched)) return NULL;
    Tracked *entry = track(object, key, watched);
    if (!entry) return PyErr_Format(PyExc_RuntimeError, "cannot watch %R", Py_TYPE(object));
    return tuple_of(entry);
}

static PyObject *py_find(PyObject *module, PyObject *object) {
    return tuple_of(find_tracked(object));
}

static PyObject *py_refresh(PyObject *module, PyObject *object) {
    Tracked *entry = find_tracked(object);
    return entry && refresh(entry) < 0 ? NULL : tuple_of(find_tracked(object));
}

static PyObject *py_forget(PyObject *module, PyObject *object) {
    forget(object);
    Py_RETURN_NONE;
}

static PyObject *py_mark_written(PyObject *module, PyObject *object) {
    mark_written(find_tracked(object));
    Py_RETURN_NONE;
}

static PyObject *py_was_born(PyObject *module, PyObject *object) {
    return PyBool_FromLong(int_map_get(&born, address(object), 0) >= 0);
}

static PyObject *py_origin_of(PyObject *module, PyObject *object) {
    int32_t noted = int_map_get(&born, address(object), 0);
    return PyLong_FromLong(noted > 0 ? noted - 1 : -1);
}

static PyObject *py_mark_used(PyObject *module, PyObject *object) {
    mark_used(find_tracked(object));
    Py_RETURN_NONE;
}

static PyObject *py_members(PyObject *module, PyObject *arguments) {
    unsigned long long key;
    Py_ssize_t limit = PY_SSIZE_T_MAX;
    if (!PyArg_ParseTuple(arguments, "K|n", &key, &limit)) return NULL;
    PyObject *members = PyList_New(0);
    Storage *storage = find_storage(key);
    for (int32_t slot = storage ? storage->first : -1; members && slot >= 0;
         slot = tracked[slot].next) {
        if (PyList_GET_SIZE(members) >= limit) break;
        PyObject *object = tracked[slot].object; /* which may be in its destructor */
        if (Py_REFCNT(object) > 0 && PyList_Append(members, object) < 0) Py_CLEAR(members);
    }
    return members;
}

static PyObject *py_all_tracked(PyObject *module, PyObject *unused) {
    PyObject *objects = PyList_New(0);
    for (int32_t slot = 0; objects && slot < tracked_used; slot++) {
        PyObject *object = tracked[slot].object;
        if (object && Py_REFCNT(object) > 0 && PyList_Append(objects, object) < 0)
            Py_CLEAR(objects);
    }
    return objects;
}

static PyObject *py_get_state(PyObject *module, PyObject *number) {
    unsigned long long key = PyLong_AsUnsignedLongLong(number);
    if (PyErr_Occurred()) return NULL;
    Storage *storage = find_storage(key);
    return Py_NewRef(storage && storage->state ? storage->state : Py_None);
}

static PyObject *py_set_state(PyObject *module, PyObject *arguments) {
    unsigned long long key;
    PyObject *value;
    int partial;
    if (!PyArg_ParseTuple(arguments, "KOp", &key, &value, &partial)) return NULL;
    Storage *storage = find_storage(key);
    if (storage) {
        storage->partial = partial;
        Py_XSETREF(storage->state, Py_NewRef(value));
    }
    Py_RETURN_NONE;
}

PyMethodDef object_functions[] = {
    {"track", py_track, METH_VARARGS},
    {"find", py_find, METH_O},
    {"refresh", py_refresh, METH_O},
    {"forget", py_forget, METH_O},
    {"mark_written", py_mark_written, METH_O},
    {"watch_births", py_watch_births, METH_O},
    {"was_born", py_was_born, METH_O},
    {"origin_of", py_origin_of, METH_O},
    {"mark_used", py_mark_used, METH_O},
    {"members", py_members, METH_VARARGS},
    {"all_tracked", py_all_tracked, METH_NOARGS},
    {"get_state", py_get_state, METH_O},
    {"set_state", py_set_state, METH_VARARGS},
    {NULL},
};
