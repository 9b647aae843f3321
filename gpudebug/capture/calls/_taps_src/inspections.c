/* Shows the calls that the checks of %%check_gpu have asked for to the `Inspector` of
 * capture/checks/calls.py. Any other call costs a lookup here, and never reaches Python. */
#include "checks.h"

/* Mirrored by `When` in capture/checks/calls.py. */
enum { ALWAYS = 1, GIVEN_DEVICE_ARRAYS = 2, GIVEN_ARRAY_KEY = 4, WHEN_BITS = 3 };

static IntMap wanted; /* by site and target: the place's id, and in the low bits when to show it */

int is_inspecting(void) { return checking.inspector && state.active && !is_busy(); }

static int is_device_array(PyObject *value) {
    return state.device_array_type && PyObject_TypeCheck(value, state.device_array_type);
}

static int holds_device_array(PyObject *value, int depth) {
    if (!PyTuple_CheckExact(value) && !PyList_CheckExact(value)) return is_device_array(value);
    Py_ssize_t count = depth ? Py_MIN(PySequence_Fast_GET_SIZE(value), MOST_KEPT) : 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (holds_device_array(PySequence_Fast_GET_ITEM(value, i), depth - 1)) return 1;
    }
    return 0;
}

static int circumstances(const Operation *operation) {
    PyObject *const *operands = operation->operands;
    if (operation->count > 1 && is_device_array(operands[0]) && !is_basic(operands[1])) {
        return ALWAYS | GIVEN_DEVICE_ARRAYS | GIVEN_ARRAY_KEY;
    }
    for (Py_ssize_t i = 0; i < operation->count; i++) {
        if (holds_device_array(operands[i], 2)) return ALWAYS | GIVEN_DEVICE_ARRAYS;
    }
    return ALWAYS;
}

static int32_t wanted_at(const Operation *operation) {
    uint64_t target = (uint64_t)operation->callee.target + 2;
    int32_t known = int_map_get(&wanted, operation->site, target);
    if (known >= 0) return known;
    int id, when;
    PyObject *answer = ask_about_place(checking.inspector, operation);
    int parsed = read_answer(answer, "(ii)", &id, &when);
    Py_XDECREF(answer);
    if (!parsed || id < 0 || id > INT32_MAX >> WHEN_BITS || when < 0 || when >> WHEN_BITS) return -1;
    known = id << WHEN_BITS | when;
    if (checking.inspector) int_map_put(&wanted, operation->site, target, known);
    return known;
}

int inspect_before(const Operation *operation, int is_traced, PyObject **inspection) {
    *inspection = NULL;
    int32_t known = wanted_at(operation);
    if (known < 0) return tell(NULL);
    int when = known & ((1 << WHEN_BITS) - 1);
    if (!when || !(when &= circumstances(operation))) return 0;
    PyObject *answer = ask_of(checking.inspector, "before", "(iiiONOi)", known >> WHEN_BITS, when,
                              current_call(), or_none(operation->function),
                              list_of(operation->operands, operation->count),
                              or_none(operation->keywords), is_traced);
    if (!answer || answer == Py_None) return tell(answer);
    *inspection = answer;
    return 0;
}

int inspect_after(PyObject *inspection, PyObject *result) {
    if (!is_inspecting()) return 0;
    return tell(ask_of(checking.inspector, "after", "(OO)", inspection, result));
}

void stop_inspecting(void) {
    Py_CLEAR(checking.inspector);
    int_map_clear(&wanted);
    if (!state.logging && !checking.checker) state.active = 0;
}

static PyObject *py_inspect_with(PyObject *module, PyObject *inspector) {
    if (inspector == Py_None) {
        stop_inspecting();
        Py_RETURN_NONE;
    }
    if (!state.tracer) return PyErr_Format(PyExc_RuntimeError, "calls are not being traced");
    int_map_clear(&wanted);
    Py_XSETREF(checking.inspector, Py_NewRef(inspector));
    Py_RETURN_NONE;
}

PyMethodDef inspection_functions[] = {
    {"inspect_with", py_inspect_with, METH_O},
    {NULL},
};
