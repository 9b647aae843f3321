/* Events that a probe has noticed afterwards, with the stacks that their library kept. */

#include "recorder.h"

/* The offset of the instruction in `code`, or -1 with an exception. */
static Py_ssize_t checked_offset(PyObject *code, PyObject *number) {
    if (!PyCode_Check(code) || !PyLong_CheckExact(number)) {
        PyErr_Format(PyExc_TypeError, "a frame is a code object and an offset");
        return -1;
    }
    Py_ssize_t offset = PyLong_AsSsize_t(number);
    if (PyErr_Occurred()) return -1;
    if (offset < 2 * Py_SIZE(code)) return offset < 0 ? 0 : offset; /* negative: it has not begun */
    PyErr_Format(PyExc_ValueError, "%R has no instruction at %zd", code, offset);
    return -1;
}

PyObject *given_stack_id(Recorder *recorder, PyObject *args) {
    PyObject *codes, *numbers;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &codes, &PyList_Type, &numbers)) return NULL;
    if (PyList_GET_SIZE(codes) != PyList_GET_SIZE(numbers)) {
        return PyErr_Format(PyExc_ValueError, "there must be an offset for each code object");
    }
    Py_ssize_t offsets[MAX_STACK_DEPTH], depth = 0;
    for (; depth < Py_MIN(PyList_GET_SIZE(codes), MAX_STACK_DEPTH); depth++) {
        PyObject *code = PyList_GET_ITEM(codes, depth);
        if (code == recorder->boundary) break;
        if ((offsets[depth] = checked_offset(code, PyList_GET_ITEM(numbers, depth))) < 0) return NULL;
    }
    int32_t id = -1;
    lock_logs();
    while (depth-- && recorder->open && !recorder->error) {
        PyCodeObject *code = (PyCodeObject *)PyList_GET_ITEM(codes, depth);
        id = stack_id_of(recorder, code, code->co_code_adaptive + offsets[depth], id);
    }
    keep_codes(&recorder->codes);
    unlock_logs();
    return PyLong_FromLong(id);
}

PyObject *record_sampled(Recorder *recorder, PyObject *args) {
    unsigned char action;
    int pool_id, stack_id;
    unsigned long long address;
    long long nbytes;
    if (!PyArg_ParseTuple(args, "biKLi", &action, &pool_id, &address, &nbytes, &stack_id)) return NULL;
    if (!recorder->open) Py_RETURN_NONE;
    lock_logs();
    bool is_valid = action >= ACTION_ALLOCATE && action <= ACTION_FAILURE && stack_id >= -1 &&
                    stack_id < (int64_t)recorder->stack_ids.count;
    if (is_valid) {
        Event event = {action, pool_id, address, 0, nbytes, nbytes};
        append_event_of(&(ThreadState){.call_id = -1}, recorder, &event, stack_id);
    }
    unlock_logs();
    return is_valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "an unknown action or stack");
}
