/* Gives the user's functions tapped code, which `function.__code__` does not reveal.
 *
 * Numba, cloudpickle and `inspect` read that attribute, and must get the original. */
#include "tracer.h"

static PyObject *original_by_address; /* of the tapped code, which the caller keeps alive */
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
    return code;
}

static PyObject *py_hide_code(PyObject *module, PyObject *originals) {
    PyObject *found = PyObject_GetAttrString((PyObject *)&PyFunction_Type, "__code__");
    if (!found) return NULL;
    PyGetSetDescrObject *descriptor = (PyGetSetDescrObject *)found;
    if (!plain_attribute) {
        plain_attribute = descriptor->d_getset;
        hiding_attribute = *plain_attribute;
        hiding_attribute.get = get_original_code;
    }
    descriptor->d_getset = originals == Py_None ? plain_attribute : &hiding_attribute;
    Py_XSETREF(original_by_address, originals == Py_None ? NULL : Py_NewRef(originals));
    Py_DECREF(found);
    Py_RETURN_NONE;
}

static PyObject *py_running_code(PyObject *module, PyObject *function) {
    PyObject *code = PyFunction_GetCode(function);
    return Py_XNewRef(code);
}

static PyObject *py_functions_by_file(PyObject *module, PyObject *objects) {
    PyObject *by_file = PyDict_New();
    for (Py_ssize_t i = 0; by_file && i < PyList_GET_SIZE(objects); i++) {
        PyObject *function = PyList_GET_ITEM(objects, i);
        if (!PyFunction_Check(function)) continue;
        PyObject *filename = ((PyCodeObject *)PyFunction_GET_CODE(function))->co_filename;
        PyObject *functions = Py_XNewRef(PyDict_GetItem(by_file, filename));
        if (!functions && (functions = PyList_New(0)) &&
            PyDict_SetItem(by_file, filename, functions) < 0) {
            Py_CLEAR(functions);
        }
        if (!functions || PyList_Append(functions, function) < 0) Py_CLEAR(by_file);
        Py_XDECREF(functions);
    }
    return by_file;
}

PyMethodDef function_functions[] = {
    {"hide_code", py_hide_code, METH_O},
    {"running_code", py_running_code, METH_O},
    {"functions_by_file", py_functions_by_file, METH_O},
    {NULL},
};
