/* Data with a mask or with missing values has NaN in every call of a loop. Once Python has judged
 * such a call, the next one with the same counts and the same taints is given the same outcome. */
#include "checks.h"

enum { MOST_ARRAYS = 5 };

typedef struct {
    int64_t size, nans, posinfs, neginfs;
} Counts;

struct Routine {
    int64_t run;
    const void *caller; /* the code that called the running function, only ever compared */
    int caller_offset, count;
    Counts counts[MOST_ARRAYS];     /* of the inputs, then of the output */
    PyObject *taints[MOST_ARRAYS];  /* what each had; NULL for none */
    PyObject *outcome;              /* the taints that the output was left with */
};

void free_routine(Routine *routine) {
    if (!routine) return;
    for (int i = 0; i < routine->count; i++) Py_XDECREF(routine->taints[i]);
    Py_XDECREF(routine->outcome);
    free(routine);
}

/* A copy of a twin's taints, or NULL if it has none. */
static PyObject *taints_of(PyObject *twin) {
    PyObject *taints = twin ? PyObject_GetAttrString(twin, "taints") : NULL;
    PyObject *copy =
        taints && PyDict_Check(taints) && PyDict_GET_SIZE(taints) ? PyDict_Copy(taints) : NULL;
    Py_XDECREF(taints);
    PyErr_Clear();
    return copy;
}

static int add(Routine *routine, Seen *seen, int is_counted, int with_checksum) {
    int is_there = seen->is_array && is_alive(seen);
    if (is_counted && !seen->is_measured && !seen->note) {
        if (seen->is_reusable) return 0;
        measure(seen, with_checksum);
    }
    if (seen->note == NOTE_UNINITIALISED ||
        (!seen->is_array && is_counted && !is_finite(&seen->found))) {
        return 0;
    }
    const Statistics *found = is_counted && seen->is_measured ? &seen->found : &(Statistics){0};
    routine->counts[routine->count] =
        (Counts){seen->size, found->nans, found->posinfs, found->neginfs};
    routine->taints[routine->count++] =
        taints_of(is_there ? block_of((PyArrayObject *)seen->object)->twin : seen->twin);
    return 1;
}

/* What the call that has just ended was like, or NULL if it is not of the simple kind. */
Routine *routine_of(Check *check, Gathered *outputs) {
    Gathered *inputs = &check->inputs;
    if (check->head.run < RATIONED_PASSES || !check->is_held || check->place.flags & OPAQUE ||
        inputs->needs_python || inputs->has_objects || inputs->is_partial ||
        inputs->count >= MOST_ARRAYS || outputs->needs_python || outputs->has_objects ||
        outputs->has_nonfinite || outputs->count != 1 ||
        PyTypeNum_ISINTEGER(outputs->items[0].type)) {
        return NULL;
    }
    Routine *routine = calloc(1, sizeof *routine);
    int is_added = routine != NULL;
    for (Seen *seen = inputs->items; is_added && seen < inputs->items + inputs->count; seen++) {
        is_added = add(routine, seen, seen->is_read, 0);
    }
    if (!is_added || !add(routine, outputs->items, 1, check->head.is_listed))
        return free_routine(routine), NULL;
    routine->run = check->head.run;
    PyFrameObject *running = PyEval_GetFrame(), *caller = running ? PyFrame_GetBack(running) : NULL;
    if (caller) {
        PyCodeObject *code = PyFrame_GetCode(caller);
        routine->caller = code, routine->caller_offset = PyFrame_GetLasti(caller);
        Py_DECREF(code);
        Py_DECREF(caller);
    }
    return routine;
}

void learn_routine(Routine *routine, Gathered *outputs) {
    Seen *output = outputs->items;
    if (output->is_array)
        routine->outcome = taints_of(block_of((PyArrayObject *)output->object)->twin);
}

/* If the two are alike, gives the output its taints. */
int repeats_routine(Routine *known, Routine *now, Gathered *outputs) {
    int is_alike = known && known->run + 1 == now->run && known->caller == now->caller &&
                   known->caller_offset == now->caller_offset && known->count == now->count &&
                   !memcmp(known->counts, now->counts, sizeof now->counts);
    for (int i = 0; is_alike && i < now->count; i++) {
        PyObject *a = known->taints[i], *b = now->taints[i];
        is_alike = a && b ? PyObject_RichCompareBool(a, b, Py_EQ) > 0 : a == b;
    }
    if (!is_alike) return PyErr_Clear(), 0;
    known->run = now->run;
    if (!known->outcome && !now->taints[now->count - 1]) return 1;
    PyObject *taints = known->outcome ? PyDict_Copy(known->outcome) : PyDict_New();
    Block *block = taints ? block_with_twin(outputs->items[0].object) : NULL;
    int is_done = block && PyObject_SetAttrString(block->twin, "taints", taints) == 0;
    Py_XDECREF(taints);
    PyErr_Clear();
    return is_done;
}
