/* One run of an operator, from its inputs to its rows. */
#define NO_IMPORT_ARRAY
#include "operators.h"

#include <structmember.h>

#include "system_clock.h"

enum { ALIGNMENT = 64 };

typedef struct {
    PyObject_HEAD
    Watch *watch;
    PyObject *uses; /* `Operator.tensors` */
    PyObject *state;
    Seen *seen;     /* inputs first */
    Py_ssize_t count, capacity, input_count;
    int how, place; /* it is listed if it has a place */
    long long step, time_ns;
    char writes;
    char *copies;
    size_t copies_bytes;
} Check;

typedef int Visit(Check *check, PyObject *tensor, int is_read, int is_written);

static int visit_value(Check *check, PyObject *value, Visit *visit, int is_read, int is_written) {
    if (PyObject_TypeCheck(value, check->watch->tensor_type)) return visit(check, value, is_read, is_written);
    if (!PyList_Check(value) && !PyTuple_Check(value)) return 1;
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(value); at++)
        if (!visit_value(check, PySequence_Fast_GET_ITEM(value, at), visit, is_read, is_written)) return 0;
    return 1;
}

/* Returns 0 as soon as `visit` does. */
static int visit_arguments(Check *check, PyObject *args, PyObject *kwargs, Visit *visit) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(check->uses); at++) {
        PyObject **use = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(check->uses, at), 0);
        Py_ssize_t position = PyLong_AsSsize_t(use[0]);
        PyObject *value =
            position < PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, position) : PyDict_GetItem(kwargs, use[1]);
        if (value && !visit_value(check, value, visit, use[2] == Py_True, use[3] == Py_True)) return 0;
    }
    return 1;
}

static int add(Check *check, PyObject *tensor, int how, int is_written) {
    if (check->count == check->capacity) {
        Seen *more = PyMem_Realloc(check->seen, (2 * check->capacity + 4) * sizeof(Seen));
        if (!more) return 0;
        check->seen = more, check->capacity = 2 * check->capacity + 4;
    }
    Seen *seen = &check->seen[check->count];
    seen->is_written = is_written, seen->copy_at = -1;
    return look(check->watch, tensor, how, seen) && ++check->count;
}

static int add_input(Check *check, PyObject *tensor, int is_read, int is_written) {
    check->writes |= is_written;
    return is_read ? add(check, tensor, check->how, is_written) : is_on_host(check->watch, tensor);
}

static int add_output(Check *check, PyObject *tensor, int is_read, int is_written) {
    for (Py_ssize_t at = check->input_count; is_written && at < check->count; at++)
        if (check->seen[at].tensor == tensor) return 1;
    return !is_written || add(check, tensor, (check->how & WITH_CHECKSUM) | IS_OUTPUT, 0);
}

static int mark_written(Check *check, PyObject *tensor, int is_read, int is_written) {
    return !is_written || note_tensor_written(check->watch, tensor);
}

/* Copies the inputs that the operator overwrites, as far as they fit. */
static int copy_formers(Check *check) {
    Watch *watch = check->watch;
    size_t needed = 0;
    for (Seen *seen = check->seen; seen < check->seen + check->count; seen++) {
        if (!seen->is_written) continue;
        if (seen->layout.reach > 4 * seen->layout.nbytes + (64 << 10)) return 0; /* such as a column */
        if (needed + seen->layout.reach > watch->most_copied_bytes) continue;
        seen->copy_at = needed;
        needed += (seen->layout.reach / ALIGNMENT + 1) * ALIGNMENT;
    }
    if (!needed) return 1;
    if (watch->spare_bytes >= needed) {
        check->copies = watch->spare, check->copies_bytes = watch->spare_bytes;
        watch->spare = NULL, watch->spare_bytes = 0;
    } else if (!(check->copies = malloc(check->copies_bytes = needed))) {
        return 0;
    }
    for (Seen *seen = check->seen; seen < check->seen + check->count; seen++)
        if (seen->copy_at >= 0 && seen->layout.reach)
            memcpy(check->copies + seen->copy_at, seen->layout.address, seen->layout.reach);
    return 1;
}

/* Fresh memory for each operator would cost a fault for each page. */
static void hand_back_copies(Check *check) {
    Watch *watch = check->watch;
    if (check->copies && check->copies_bytes > watch->spare_bytes && watch->most_copied_bytes) {
        free(watch->spare);
        watch->spare = check->copies, watch->spare_bytes = check->copies_bytes;
    } else {
        free(check->copies);
    }
    check->copies = NULL;
}

PyObject *begin_check(Watch *watch, PyObject *const *args, Py_ssize_t count) {
    if (count != 6 || !PyTuple_Check(args[5]) || PyTuple_GET_SIZE(args[5]) < 3 ||
        !PyTuple_Check(args[0]) || !PyTuple_Check(args[2]) || !PyDict_Check(args[3]))
        return PyErr_BadArgument(), NULL;
    Check *check = (Check *)CheckType.tp_alloc(&CheckType, 0);
    if (!check) return NULL;
    check->watch = (Watch *)Py_NewRef(watch), check->uses = Py_NewRef(args[0]);
    check->state = Py_NewRef(args[5]);
    check->place = args[4] == Py_None ? -1 : PyLong_AsLong(args[4]);
    check->step = PyLong_AsLongLong(PyTuple_GET_ITEM(args[5], 1));
    check->time_ns = monotonic_ns() - watch->origin_ns;
    /* A checksum costs more than all the rest, and values in the wrong order show on a first run. */
    int is_early = PyLong_AsLongLong(PyTuple_GET_ITEM(args[5], 2)) < CHECKSUMMED_RUNS;
    check->how = IS_INDEXED * (args[1] == Py_True) | WITH_CHECKSUM * (check->place >= 0 && is_early);
    if (!PyErr_Occurred() && visit_arguments(check, args[2], args[3], add_input) && copy_formers(check)) {
        check->input_count = check->count;
        return (PyObject *)check;
    }
    Py_DECREF(check);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void write_rows(Check *check, int64_t call_id) {
    for (Py_ssize_t at = 0; at < check->count; at++) {
        const Layout *layout = &check->seen[at].layout;
        int is_input = at < check->input_count, type = layout->dtype->type_num;
        Row *row = mapped_log_reserve(&check->watch->rows, sizeof *row);
        if (!row) return;
        *row = (Row){call_id, check->step, check->time_ns, .found = check->seen[at].found, .is_measured = 1};
        for (int axis = 0; axis < layout->ndim; axis++) row->shape[axis] = layout->shape[axis];
        row->place = check->place, row->slot = is_input ? at : at - check->input_count;
        row->type = PyTypeNum_ISUSERDEF(type) ? BFLOAT16_TYPE : type, row->ndim = layout->ndim;
        mapped_log_publish(&row->io, is_input ? ROW_INPUT : ROW_OUTPUT);
    }
}

static PyObject *check_end(Check *check, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1])) return PyErr_BadArgument(), NULL;
    if (check->writes && !visit_arguments(check, args[0], args[1], mark_written)) Py_RETURN_FALSE;
    if (!visit_value(check, args[2], add_output, 0, 1)) Py_RETURN_FALSE;
    if (check->writes && !visit_arguments(check, args[0], args[1], add_output)) Py_RETURN_FALSE;
    int64_t *counts = check->watch->counts.buf;
    counts[BEGUN]++, counts[CHECKED] += check->count > 0, counts[UNLOGGED]--;
    if (check->place >= 0) write_rows(check, counts[UNLOGGED]);
    hand_back_copies(check);
    Py_RETURN_TRUE;
}

static PyObject *check_formers(Check *check, PyObject *unused) {
    PyObject *formers = PyDict_New();
    for (Seen *seen = check->seen; formers && seen < check->seen + check->input_count; seen++) {
        if (!seen->is_written) continue;
        int is_copied = check->copies && seen->copy_at >= 0;
        PyObject *view = is_copied ? view_of(&seen->layout, check->copies + seen->copy_at) : NULL;
        PyObject *copy = view ? PyArray_NewCopy((PyArrayObject *)view, NPY_CORDER) : NULL;
        PyObject *item = Py_BuildValue("N(NN)", PyLong_FromVoidPtr((void *)seen->tensor),
                                       tuple_of_statistics(&seen->found), is_copied ? copy : Py_NewRef(Py_None));
        if (!item || PyDict_SetItem(formers, PyTuple_GET_ITEM(item, 0), PyTuple_GET_ITEM(item, 1)) < 0)
            Py_CLEAR(formers);
        Py_XDECREF(item);
        Py_XDECREF(view);
    }
    hand_back_copies(check);
    return formers;
}

static PyObject *places_of(Seen *seen, Py_ssize_t count) {
    PyObject *places = PyList_New(count);
    for (Py_ssize_t at = 0; places && at < count; at++) {
        PyObject *place = Py_BuildValue("ON", seen[at].real, layout_tuple(&seen[at].layout));
        if (place) PyList_SET_ITEM(places, at, place);
        else Py_CLEAR(places);
    }
    return places;
}

static PyObject *check_places(Check *check, PyObject *unused) {
    return Py_BuildValue("NN", places_of(check->seen, check->input_count),
                         places_of(check->seen + check->input_count, check->count - check->input_count));
}

static void check_dealloc(Check *check) {
    hand_back_copies(check);
    while (check->count) Py_DECREF(check->seen[--check->count].real);
    PyMem_Free(check->seen);
    Py_DECREF(check->uses);
    Py_DECREF(check->state);
    Py_DECREF(check->watch);
    Py_TYPE(check)->tp_free(check);
}

static PyMethodDef methods[] = {
    {"end", (PyCFunction)check_end, METH_FASTCALL},
    {"formers", (PyCFunction)check_formers, METH_NOARGS},
    {"places", (PyCFunction)check_places, METH_NOARGS},
    {NULL},
};

static PyMemberDef members[] = {
    {"state", T_OBJECT, offsetof(Check, state), READONLY},
    {"time_ns", T_LONGLONG, offsetof(Check, time_ns), READONLY},
    {NULL},
};

PyTypeObject CheckType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "gpudebug.libraries.torch._operators.Check",
    .tp_basicsize = sizeof(Check),
    .tp_dealloc = (destructor)check_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
