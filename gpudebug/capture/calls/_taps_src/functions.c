/* Gives the user's functions tapped code, which `function.__code__` does not reveal.
 *
 * Numba, cloudpickle and `inspect` read that attribute, and must get the original. */
#include "tracer.h"

/* Both are keyed by the address of a code object, which functions.py keeps alive. */
static PyObject *original_by_address, *tapped_by_address;
static PyObject *swapped; /* weak references to functions */
static Py_ssize_t next_sweep;
static PyGetSetDef *plain_attribute, hiding_attribute;

static PyObject *lookup(PyObject *by_address, PyObject *code) {
    PyObject *key = PyLong_FromVoidPtr(code);
    PyObject *found = key ? PyDict_GetItemWithError(by_address, key) : NULL;
    Py_XDECREF(key);
    return found;
}

static PyObject *get_original_code(PyObject *function, void *closure) {
    PyObject *code = plain_attribute->get(function, closure);
    PyObject *original = code && original_by_address ? lookup(original_by_address, code) : NULL;
    if (original) Py_SETREF(code, Py_NewRef(original));
    else if (PyErr_Occurred()) Py_CLEAR(code);
    return code;
}

static int hide_code(int hidden) {
    PyObject *found = PyObject_GetAttrString((PyObject *)&PyFunction_Type, "__code__");
    if (!found) return -1;
    PyGetSetDescrObject *descriptor = (PyGetSetDescrObject *)found;
    if (!plain_attribute) {
        plain_attribute = descriptor->d_getset;
        hiding_attribute = *plain_attribute;
        hiding_attribute.get = get_original_code;
    }
    descriptor->d_getset = hidden ? &hiding_attribute : plain_attribute;
    Py_DECREF(found);
    return 0;
}

static int replace_code(PyObject *function, PyObject *by_address) {
    PyObject *code = lookup(by_address, PyFunction_GET_CODE(function));
    if (!code) return PyErr_Occurred() ? -1 : 0;
    return plain_attribute->set(function, code, NULL) < 0 ? -1 : 1;
}

static int drop_dead_references(void) {
    PyObject *living = PyList_New(0);
    for (Py_ssize_t i = 0; living && i < PyList_GET_SIZE(swapped); i++) {
        PyObject *reference = PyList_GET_ITEM(swapped, i),
                 *function = PyObject_CallNoArgs(reference);
        if (!function || (function != Py_None && PyList_Append(living, reference) < 0))
            Py_CLEAR(living);
        Py_XDECREF(function);
    }
    if (!living) return -1;
    Py_XSETREF(swapped, living);
    next_sweep = 2 * PyList_GET_SIZE(living) + 256;
    return 0;
}

/* Returns 1 if the function's code is known and now has taps, 0 if Python must look for it. */
int swap_code(PyObject *function) {
    int status =
        swapped && PyFunction_Check(function) ? replace_code(function, tapped_by_address) : 0;
    if (status <= 0) return status;
    PyObject *reference = PyWeakref_NewRef(function, NULL);
    if (!reference || (swapped && PyList_Append(swapped, reference) < 0)) status = -1;
    Py_XDECREF(reference);
    return swapped && PyList_GET_SIZE(swapped) > next_sweep && drop_dead_references() < 0 ? -1
                                                                                          : status;
}

static PyObject *py_swap_code(PyObject *module, PyObject *function) {
    int status = swap_code(function);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *py_start_swapping(PyObject *module, PyObject *arguments) {
    PyObject *tapped, *originals;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyDict_Type, &tapped, &PyDict_Type, &originals) ||
        hide_code(1) < 0) {
        return NULL;
    }
    Py_XSETREF(tapped_by_address, Py_NewRef(tapped));
    Py_XSETREF(original_by_address, Py_NewRef(originals));
    Py_XSETREF(swapped, PyList_New(0));
    return swapped ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_stop_swapping(PyObject *module, PyObject *unused) {
    PyObject *references = swapped;
    swapped = NULL;
    for (Py_ssize_t i = 0; references && i < PyList_GET_SIZE(references); i++) {
        PyObject *function = PyObject_CallNoArgs(PyList_GET_ITEM(references, i));
        if (!function || (function != Py_None && replace_code(function, original_by_address) < 0))
            PyErr_Clear();
        Py_XDECREF(function);
    }
    Py_XDECREF(references);
    Py_CLEAR(tapped_by_address);
    Py_CLEAR(original_by_address);
    return hide_code(0) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_running_code(PyObject *module, PyObject *function) {
    PyObject *code = PyFunction_GetCode(function);
    return Py_XNewRef(code);
}

PyMethodDef function_functions[] = {
    {"start_swapping", py_start_swapping, METH_VARARGS},
    {"stop_swapping", py_stop_swapping, METH_NOARGS},
    {"swap_code", py_swap_code, METH_O},
    {"running_code", py_running_code, METH_O},
    {"functions_by_file", py_functions_by_file, METH_O},
    {NULL},
};
