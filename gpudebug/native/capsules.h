/* One C module offers functions to the others in a capsule, which is its attribute `api`. */
#pragma once

#include <Python.h>

#define export_api(module, MODULE_NAME, api) add_capsule(module, MODULE_NAME ".api", api)
#define import_api(MODULE_NAME) import_capsule(MODULE_NAME, MODULE_NAME ".api")

static inline int add_capsule(PyObject *module, const char *name, void *api) {
    PyObject *capsule = PyCapsule_New(api, name, NULL);
    int status = PyModule_AddObjectRef(module, "api", capsule);
    Py_XDECREF(capsule);
    return status;
}

/* PyCapsule_Import alone does not import a module that lies inside a package. */
static inline void *import_capsule(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    Py_XDECREF(module);
    return module ? PyCapsule_Import(name, 0) : NULL;
}
