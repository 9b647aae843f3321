/* The process's objects as a graph of integers. No call here runs Python code of the user's. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>
#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>
#endif

#include "arrays.h"
#include "int_map.h"

typedef struct {
    char *data;
    size_t size, capacity;
} Vector;

#define ITEMS(vector, type) ((type *)(vector).data)
#define LENGTH(vector, type) ((vector).size / sizeof(type))
#define PUSH(vector, value) push(&(vector), &(value), sizeof(value))

static inline int push(Vector *vector, const void *item, size_t size) {
    if (vector->size + size > vector->capacity) {
        size_t capacity = vector->capacity ? vector->capacity * 2 : 4096;
        char *data = realloc(vector->data, capacity);
        if (!data) return -1;
        vector->data = data, vector->capacity = capacity;
    }
    memcpy(vector->data + vector->size, item, size);
    vector->size += size;
    return 0;
}

static PyObject *as_bytes(Vector vector) {
    return PyBytes_FromStringAndSize(vector.data, (Py_ssize_t)vector.size);
}

typedef struct {
    int64_t node, address, nbytes, shown_bytes;
    int64_t owns;    /* NumPy allocated its memory */
    int64_t is_ours; /* made by gpudebug while it was muted */
} ArrayRow;

typedef struct {
    IntMap page_of, type_id_of;
    uintptr_t last_page;
    size_t last_page_start;
    Vector slots, objects, types, type_ids, referrers, sources, targets, arrays;
    PyObject *leaf_types;
    PyTypeObject *last_ignored;
    int32_t current;
} Walk;

enum { NOT_A_NODE = -1, FAILED = -2 };

static int is_node(Walk *walk, PyObject *object) {
    /* Python 3.12.3's _asyncio shows its free list (gh-122695). Holding one would free it twice. */
    if (!Py_REFCNT(object)) return 0;
    PyTypeObject *type = Py_TYPE(object);
    if (PyType_IS_GC(type)) return PyObject_IS_GC(object);
    if (type == &PyUnicode_Type || type == &PyLong_Type || type == walk->last_ignored) return 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(walk->leaf_types); i++)
        if (PyType_IsSubtype(type, (PyTypeObject *)PyTuple_GET_ITEM(walk->leaf_types, i))) return 1;
    walk->last_ignored = type;
    return 0;
}

/* Where an object's node, plus one, is kept. Objects that were made together lie together, so a
 * table per page of memory misses the cache far less often than one hash table would. */
static int32_t *slot_of(Walk *walk, PyObject *object) {
    enum { PAGE_BYTES = 2048, SLOTS = PAGE_BYTES / sizeof(PyObject) };
    static const int32_t empty[SLOTS];
    uintptr_t page = (uintptr_t)object / PAGE_BYTES;
    if (page != walk->last_page) {
        int64_t index = int_map_get(&walk->page_of, page, 0);
        if (index < 0) {
            index = (int64_t)(walk->slots.size / sizeof empty);
            if (PUSH(walk->slots, empty) || int_map_put(&walk->page_of, page, 0, index)) return NULL;
        }
        walk->last_page = page, walk->last_page_start = (size_t)index * SLOTS;
    }
    size_t within = (uintptr_t)object % PAGE_BYTES / sizeof(PyObject);
    return ITEMS(walk->slots, int32_t) + walk->last_page_start + within;
}

static int32_t node_of(Walk *walk, PyObject *object) {
    if (!object || !is_node(walk, object)) return NOT_A_NODE;
    int32_t *slot = slot_of(walk, object), none = 0;
    if (!slot) return FAILED;
    if (*slot) return *slot - 1;
    PyTypeObject *type = Py_TYPE(object);
    int32_t type_id = (int32_t)int_map_get(&walk->type_id_of, (uintptr_t)type, 0);
    if (type_id < 0) {
        type_id = (int32_t)LENGTH(walk->types, PyObject *);
        if (PUSH(walk->types, type) || int_map_put(&walk->type_id_of, (uintptr_t)type, 0, type_id))
            return FAILED;
    }
    int32_t node = (int32_t)LENGTH(walk->objects, PyObject *);
    if (node == INT32_MAX - 1 || PUSH(walk->type_ids, type_id) || PUSH(walk->referrers, none) ||
        PUSH(walk->objects, object))
        return FAILED;
    Py_INCREF(object);
    *slot = node + 1;
    return node;
}

static int add_edge(PyObject *object, void *argument) {
    Walk *walk = argument;
    int32_t node = node_of(walk, object);
    if (node < 0) return node == FAILED;
    ITEMS(walk->referrers, int32_t)[node]++;
    return PUSH(walk->sources, walk->current) || PUSH(walk->targets, node);
}

static int add_items(Walk *walk, PyArrayObject *array, char *data, int axis) {
    if (axis == PyArray_NDIM(array)) {
        PyObject *item;
        memcpy(&item, data, sizeof item);
        return add_edge(item, walk);
    }
    for (npy_intp i = 0; i < PyArray_DIM(array, axis); i++)
        if (add_items(walk, array, data + i * PyArray_STRIDE(array, axis), axis + 1)) return 1;
    return 0;
}

static int is_ours(PyArrayObject *array) {
    PyObject *capsule = PyArray_HANDLER(array);
    if (!capsule || !PyCapsule_IsValid(capsule, "mem_handler")) return 0;
    PyDataMem_Handler *handler = PyCapsule_GetPointer(capsule, "mem_handler");
    return !strcmp(handler->name, "gpudebug");
}

/* NumPy tells the collector nothing about an array's base or items. */
static int add_array(Walk *walk, PyArrayObject *array) {
    if (!PyArray_DATA(array)) return 0; /* still being made */
    PyObject *base = PyArray_BASE(array);
    int owns_objects = PyArray_TYPE(array) == NPY_OBJECT && PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA);
    if (add_edge(base, walk) || (owns_objects && add_items(walk, array, PyArray_BYTES(array), 0)))
        return 1;

    PyArrayObject *whole = array;
    while (!PyArray_CHKFLAGS(whole, NPY_ARRAY_OWNDATA) && (base = PyArray_BASE(whole)) &&
           PyArray_Check(base))
        whole = (PyArrayObject *)base;
    if (!PyArray_SIZE(whole)) return 0;
    ArrayRow row = {walk->current, (intptr_t)PyArray_DATA(whole), PyArray_ITEMSIZE(whole),
                    PyArray_NBYTES(array), PyArray_CHKFLAGS(whole, NPY_ARRAY_OWNDATA), is_ours(whole)};
    for (int axis = 0; axis < PyArray_NDIM(whole); axis++) {
        npy_intp reach = (PyArray_DIM(whole, axis) - 1) * PyArray_STRIDE(whole, axis);
        row.address += reach < 0 ? reach : 0;
        row.nbytes += reach < 0 ? -reach : reach;
    }
    return PUSH(walk->arrays, row);
}

static int add_all(Walk *walk, PyObject *list, Vector *nodes) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        int32_t node = node_of(walk, PyList_GET_ITEM(list, i));
        if (node == FAILED || (nodes && PUSH(*nodes, node))) return 1;
    }
    return 0;
}

/* Another thread may be filling this tuple, and could not resize it if we held a reference. */
static int is_unfinished_tuple(PyObject *object) {
    return PyTuple_CheckExact(object) && PyTuple_GET_SIZE(object) &&
           !PyTuple_GET_ITEM(object, PyTuple_GET_SIZE(object) - 1);
}

static PyObject *as_list(Vector vector) {
    Py_ssize_t length = (Py_ssize_t)LENGTH(vector, PyObject *);
    PyObject *list = PyList_New(length);
    for (Py_ssize_t i = 0; list && i < length; i++) {
        PyObject *item = ITEMS(vector, PyObject *)[i];
        PyList_SET_ITEM(list, i, Py_NewRef(is_unfinished_tuple(item) ? Py_None : item));
    }
    return list;
}

static PyObject *snapshot(PyObject *module, PyObject *args) {
    Walk walk = {0};
    Vector known_nodes = {0};
    PyObject *get_objects, *known, *result = NULL;
    if (!PyArg_ParseTuple(args, "OO!O!", &get_objects, &PyList_Type, &known, &PyTuple_Type,
                          &walk.leaf_types))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(walk.leaf_types); i++)
        if (!PyType_Check(PyTuple_GET_ITEM(walk.leaf_types, i)))
            return PyErr_Format(PyExc_TypeError, "leaf_types must hold types");
    PyObject *tracked = PyObject_CallNoArgs(get_objects);
    if (!tracked) return NULL;
    if (!PyList_Check(tracked)) {
        Py_DECREF(tracked);
        return PyErr_Format(PyExc_TypeError, "get_objects must return a list");
    }
    int failed = add_all(&walk, known, &known_nodes) || add_all(&walk, tracked, NULL);
    Py_DECREF(tracked);
    for (; !failed && (size_t)walk.current < LENGTH(walk.objects, PyObject *); walk.current++) {
        PyObject *object = ITEMS(walk.objects, PyObject *)[walk.current];
        traverseproc traverse = PyObject_IS_GC(object) ? Py_TYPE(object)->tp_traverse : NULL;
        failed = (traverse && traverse(object, add_edge, &walk)) ||
                 (PyArray_Check(object) && add_array(&walk, (PyArrayObject *)object));
    }
    size_t count = LENGTH(walk.objects, PyObject *);
    if (failed) {
        PyErr_NoMemory();
    } else {
        /* As in the collector: a reference that no object accounts for comes from outside. */
        int32_t *referrers = ITEMS(walk.referrers, int32_t);
        for (size_t i = 0; i < count; i++)
            referrers[i] = Py_REFCNT(ITEMS(walk.objects, PyObject *)[i]) - 1 > referrers[i];
        result = Py_BuildValue("NN(NNNNN)N", as_list(walk.objects), as_list(walk.types),
                               as_bytes(known_nodes), as_bytes(walk.type_ids),
                               as_bytes(walk.referrers), as_bytes(walk.sources),
                               as_bytes(walk.targets), as_bytes(walk.arrays));
    }
    for (size_t i = 0; i < count; i++) Py_DECREF(ITEMS(walk.objects, PyObject *)[i]);
    int_map_clear(&walk.page_of);
    int_map_clear(&walk.type_id_of);
    Vector vectors[] = {walk.objects, walk.types,   walk.type_ids, walk.referrers,
                        walk.sources, walk.targets, walk.arrays,   known_nodes, walk.slots};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(vectors); i++) free(vectors[i].data);
    return result;
}

static const char UNKNOWN_ID[] = "the graph refers to an unknown node or edge";

static PyObject *link_edges(PyObject *module, PyObject *args) {
    Arrays arrays;
    expect_arrays(&arrays, args, 3);
    const int32_t *sources = take_input(&arrays, "sources", INT32S, ANY_LENGTH);
    Py_ssize_t edges = arrays.length;
    int32_t *first = take_output(&arrays, "first", INT32S, ANY_LENGTH);
    Py_ssize_t nodes = arrays.length, edge;
    int32_t *next = take_output(&arrays, "next", INT32S, edges);
    if (!require(&arrays, edges <= INT32_MAX, "too many edges")) return release_arrays(&arrays);
    for (edge = edges - 1; edge >= 0 && is_within(sources[edge], nodes); edge--) {
        next[edge] = first[sources[edge]];
        first[sources[edge]] = (int32_t)edge;
    }
    require(&arrays, edge < 0, UNKNOWN_ID);
    return release_arrays(&arrays);
}

static PyObject *spread(PyObject *module, PyObject *args) {
    PyObject *given;
    Py_ssize_t length;
    Arrays arrays;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &given, &length)) return NULL;
    expect_arrays(&arrays, given, 7);
    const int32_t *first = take_input(&arrays, "first", INT32S, ANY_LENGTH);
    Py_ssize_t nodes = arrays.length;
    const int32_t *next = take_input(&arrays, "next", INT32S, ANY_LENGTH);
    Py_ssize_t edges = arrays.length;
    const int32_t *targets = take_input(&arrays, "targets", INT32S, edges);
    int32_t *parent = take_output(&arrays, "parent", INT32S, nodes);
    int32_t *depth = take_output(&arrays, "depth", INT32S, nodes);
    int32_t *origin = take_output(&arrays, "origin", INT32S, nodes);
    int32_t *queue = take_output(&arrays, "queue", INT32S, ANY_LENGTH);
    Py_ssize_t room = arrays.length;
    require(&arrays, is_within(length, room + 1), "the queue is too short");
    for (Py_ssize_t i = 0; !arrays.failed && i < length; i++) {
        int32_t node = queue[i];
        if (!require(&arrays, is_within(node, nodes), UNKNOWN_ID)) break;
        /* A node's edges are chained in rising order, so the chain cannot be a circle. */
        for (int32_t edge = first[node], last = -1; edge >= 0; last = edge, edge = next[edge]) {
            bool is_known = last < edge && edge < edges && is_within(targets[edge], nodes);
            if (!require(&arrays, is_known, UNKNOWN_ID)) break;
            int32_t target = targets[edge];
            if (parent[target] != -1) continue;
            if (!require(&arrays, length < room, "the queue is too short")) break;
            parent[target] = node, depth[target] = depth[node] + 1, origin[target] = origin[node];
            queue[length++] = target;
        }
    }
    Py_XDECREF(release_arrays(&arrays));
    return arrays.failed ? NULL : PyLong_FromSsize_t(length);
}

/* Before Python 3.13, `frame.f_locals` leaves a copy on the frame, which keeps the values alive. */
static PyObject *frame_variable(PyObject *module, PyObject *args) {
    PyFrameObject *frame;
    PyObject *name;
    if (!PyArg_ParseTuple(args, "O!U", &PyFrame_Type, &frame, &name)) return NULL;
#if PY_VERSION_HEX >= 0x030C0000
    PyObject *value = PyFrame_GetVar(frame, name);
    if (value || !PyErr_ExceptionMatches(PyExc_NameError)) return value;
    PyErr_Clear();
#else
    _PyInterpreterFrame *data = frame->f_frame;
    PyCodeObject *code = data->f_code;
    for (int i = 0; data->stacktop && i < code->co_nlocalsplus; i++) {
        if (PyUnicode_Compare(PyTuple_GET_ITEM(code->co_localsplusnames, i), name)) continue;
        PyObject *value = data->localsplus[i];
        if (value && PyCell_Check(value)) value = PyCell_GET(value);
        if (value) return Py_NewRef(value);
    }
#endif
    Py_RETURN_NONE;
}

static PyObject *attributes(PyObject *module, PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    if (!type->tp_dictoffset && !(type->tp_flags & Py_TPFLAGS_MANAGED_DICT)) return PyDict_New();
    return PyObject_GenericGetDict(object, NULL);
}

static PyMethodDef methods[] = {
    {"snapshot", snapshot, METH_VARARGS},
    {"link_edges", link_edges, METH_VARARGS},
    {"spread", spread, METH_VARARGS},
    {"frame_variable", frame_variable, METH_VARARGS},
    {"attributes", attributes, METH_O},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_graph", NULL, -1, methods};

PyMODINIT_FUNC PyInit__graph(void) {
    import_array();
    return PyModule_Create(&definition);
}
