/* Whether the minima and maxima of a call's operands prove that its result fits its type. */
#include "checks.h"

#include <float.h>

static Range corners(double a, double b, double c, double d) {
    return (Range){fmin(fmin(a, b), fmin(c, d)), fmax(fmax(a, b), fmax(c, d))};
}

static Range product(Range a, Range b) {
    return corners(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
}

static Range repeated(Range a, double times) {
    return (Range){fmin(a.low, a.low * times), fmax(a.high, a.high * times)};
}

static Range power(Range a, double exponent) {
    double most = pow(fmax(1, fmax(-a.low, a.high)), exponent);
    return (Range){a.low < 0 ? -most : 0, most};
}

static Range result_of(int arithmetic, Range a, Range b) {
    switch (arithmetic) {
    case ADD: return (Range){a.low + b.low, a.high + b.high};
    case SUBTRACT: return (Range){a.low - b.high, a.high - b.low};
    case MULTIPLY: return product(a, b);
    case DIVIDE:
        if (!(b.low > 0 || b.high < 0)) break;
        return product(a, (Range){1 / b.high, 1 / b.low});
    case NEGATE: return (Range){-a.high, -a.low};
    case ABSOLUTE: return (Range){0, fmax(-a.low, a.high)};
    case SQUARE: return (Range){0, power(a, 2).high};
    case POWER:
        if (!(b.low >= 0 && b.low == b.high ? b.low == trunc(b.low) : b.low >= 0 && a.low >= 0))
            break;
        return power(a, b.high);
    case SHIFT: return repeated(a, exp2(b.high));
    case SUM: return repeated(a, a.size);
    case PRODUCT: return power(a, a.size);
    case DOT: return repeated(product(a, b), fmin(a.size, b.size));
    case DIFFERENCE: return (Range){a.low - a.high, a.high - a.low};
    case CAST: return (Range){trunc(a.low), trunc(a.high)};
    }
    return (Range){NAN, NAN};
}

/* The upper end is the first value that does not fit. */
static Range limits_of(int type) {
    if (PyTypeNum_ISINTEGER(type)) {
        PyArray_Descr *dtype = PyArray_DescrFromType(type);
        double values = exp2(8.0 * PyDataType_ELSIZE(dtype));
        Py_DECREF(dtype);
        /* A double cannot tell the last few 64-bit integers apart. */
        double margin = values > 0x1p53 ? 1 - 0x1p-40 : 1;
        return PyTypeNum_ISUNSIGNED(type) ? (Range){0, values * margin}
                                          : (Range){-values / 2 * margin, values / 2 * margin};
    }
    double most = type == NPY_HALF ? 65000 : type == NPY_FLOAT || type == NPY_CFLOAT ? FLT_MAX / 4
                                                                                     : DBL_MAX / 4;
    return (Range){-most, most};
}

int is_binary(int arithmetic) {
    return arithmetic <= DIVIDE || arithmetic == POWER || arithmetic == SHIFT || arithmetic == DOT;
}

/* What is cast follows its destination in `a[key] = b` and `copyto(a, b)`. */
int first_operand(const Place *place) {
    if (place->arithmetic != CAST) return 0;
    return place->flags & SETS_ITEM ? 2 : !!(place->flags & SKIPS_FIRST);
}

/* Returns whether the value is one of Python's real numbers. */
int number_range(PyObject *value, Range *range) {
    if (!value || !(PyLong_CheckExact(value) || PyBool_Check(value) || PyFloat_CheckExact(value)))
        return 0;
    double number = PyFloat_CheckExact(value) ? PyFloat_AS_DOUBLE(value) : PyLong_AsDouble(value);
    if (PyErr_Occurred()) return PyErr_Clear(), 0;
    *range = (Range){isfinite(number) ? number : NAN, number, 1};
    return 1;
}

int fits(int arithmetic, Range a, Range b, int type) {
    if (!a.size || !b.size) return 1;
    if (isnan(a.low) || isnan(b.low)) return 0;
    Range result = result_of(arithmetic, a, b), limits = limits_of(type);
    return result.low >= limits.low && result.high < limits.high;
}

static PyObject *py_fits(PyObject *module, PyObject *arguments) {
    int arithmetic, type;
    Range a, b;
    if (!PyArg_ParseTuple(arguments, "i(ddd)(ddd)i", &arithmetic, &a.low, &a.high, &a.size, &b.low,
                          &b.high, &b.size, &type)) {
        return NULL;
    }
    return PyBool_FromLong(fits(arithmetic, a, b, type));
}

PyMethodDef range_functions[] = {{"fits", py_fits, METH_VARARGS}, {NULL}};
