/* The inputs and outputs of a checked call on the host, and whether all is plainly well. */
#include "checks.h"

#include <numpy/arrayscalars.h>

enum { MOST_SCANNED_IN_RESULT = 1 << 24, DEEPEST = 3 };
enum { MOST_COPIED_BYTES = 64 << 20, SMALL_BYTES = 4096 };

int sight_of(PyObject *value) {
    int sight = int_map_get(&checking.sights, address(Py_TYPE(value)), 0);
    if (sight >= 0) return sight;
    sight = take_number(ask_checker("sight", "(O)", Py_TYPE(value)));
    postpone_interrupt();
    if (sight < 0 || !state.pins) return SIGHT_NOTHING;
    if (PyList_Append(state.pins, (PyObject *)Py_TYPE(value)) < 0) PyErr_Clear();
    else int_map_put(&checking.sights, address(Py_TYPE(value)), 0, sight);
    return sight;
}

int is_simple(PyObject *value) {
    return PyLong_CheckExact(value) || PyBool_Check(value) || value == Py_None ||
           PyUnicode_CheckExact(value) || PySlice_Check(value) || value == Py_Ellipsis;
}

static int is_pythons_float(PyObject *value) {
    return PyFloat_CheckExact(value) || PyComplex_CheckExact(value);
}

int is_nonfinite_float(PyObject *value) {
    if (PyFloat_Check(value)) return !isfinite(PyFloat_AS_DOUBLE(value));
    if (!PyComplex_CheckExact(value)) return 0;
    Py_complex number = ((PyComplexObject *)value)->cval;
    return !isfinite(number.real) || !isfinite(number.imag);
}

/* Collects the arrays and NumPy scalars in a value, with a reference to each. */
void gather(Gathered *into, PyObject *value, int position, int depth, int *budget) {
    if (is_simple(value)) return;
    if (is_pythons_float(value)) {
        into->has_nonfinite |= is_nonfinite_float(value);
    } else if (PyArray_CheckExact(value) || PyArray_IsScalar(value, Generic)) {
        Seen extra, *seen = into->count < MOST_SEEN ? &into->items[into->count] : &extra;
        int status = describe(seen, value);
        into->needs_python |= status < 0;
        if (status <= 0) return;
        if (seen == &extra) {
            into->is_partial = 1;
            return;
        }
        seen->position = position, seen->is_operand = !depth;
        Py_INCREF(value);
        into->count++;
    } else if (PyTuple_Check(value) || PyList_Check(value) || PyDict_Check(value)) {
        if (depth == DEEPEST) return;
        PyObject *item;
        for (Py_ssize_t i = 0; (*budget)-- > 0;) {
            if (PyDict_Check(value)) {
                if (!PyDict_Next(value, &i, NULL, &item)) break;
            } else if (i < PySequence_Fast_GET_SIZE(value)) {
                item = PySequence_Fast_GET_ITEM(value, i++);
            } else {
                break;
            }
            gather(into, Py_NewRef(item), position, depth + 1, budget);
            Py_DECREF(item);
        }
    } else {
        int sight = sight_of(value);
        into->needs_python |= sight == SIGHT_ARRAY;
        into->has_objects |= sight == SIGHT_OBJECT;
    }
}

void start_gathering(Gathered *into) {
    into->count = 0;
    into->needs_python = into->has_objects = into->has_nonfinite = into->is_partial = 0;
}

void let_go(Gathered *gathered) {
    for (Seen *seen = gathered->items; seen < gathered->items + gathered->count; seen++) {
        Py_CLEAR(seen->copy);
        Py_CLEAR(seen->twin);
        if (!seen->ticket && !seen->is_reusable) Py_DECREF(seen->object);
    }
    gathered->count = 0;
}

/* Whether indexing with this key gives a view. */
int is_basic(PyObject *key) {
    int is_tuple = PyTuple_CheckExact(key);
    for (Py_ssize_t i = 0; i < (is_tuple ? PyTuple_GET_SIZE(key) : 1); i++) {
        PyObject *part = is_tuple ? PyTuple_GET_ITEM(key, i) : key;
        if (PySlice_Check(part)) {
            PySliceObject *slice = (PySliceObject *)part;
            PyObject *ends[] = {slice->start, slice->stop, slice->step};
            /* Any other kind might run the user's `__index__`. */
            for (int end = 0; end < 3; end++) {
                if (ends[end] != Py_None && !PyLong_CheckExact(ends[end]) &&
                    !PyArray_IsScalar(ends[end], Integer)) {
                    return 0;
                }
            }
        } else if (part != Py_None && part != Py_Ellipsis && !PyLong_CheckExact(part) &&
                   !PyArray_IsScalar(part, Integer)) {
            return 0;
        }
    }
    return 1;
}

int is_same_view(PyObject *one, PyObject *other) {
    PyArrayObject *a = (PyArrayObject *)one, *b = (PyArrayObject *)other;
    return PyArray_CheckExact(one) && PyArray_CheckExact(other) &&
           PyArray_DATA(a) == PyArray_DATA(b) && PyArray_TYPE(a) == PyArray_TYPE(b) &&
           PyArray_SAMESHAPE(a, b) &&
           PyArray_CompareLists(PyArray_STRIDES(a), PyArray_STRIDES(b), PyArray_NDIM(a));
}

/* For `a[key] = value`: what is written, as a view or a scalar. NULL if the key gives a copy. */
PyObject *region_of(PyObject *array, PyObject *key) {
    if (!PyArray_CheckExact(array) || !is_basic(key)) return NULL;
    state.recorder->mute();
    PyObject *region = PyObject_GetItem(array, key);
    state.recorder->unmute();
    if (!region) PyErr_Clear(); /* the assignment will say what is wrong */
    return region;
}

/* Marks which inputs the call reads, and which it writes. */
void find_roles(Check *check, const Operation *operation) {
    Py_ssize_t named = operation->keywords ? PyTuple_GET_SIZE(operation->keywords) : 0;
    Py_ssize_t positional = operation->count - named;
    int flags = check->place.flags, is_masked = 0;
    uint32_t destinations = flags & SKIPS_FIRST ? 1 : 0;
    check->written = operation->callee.written;
    if (positional < 32) check->written &= (1u << positional) - 1;
    if (flags & IS_UFUNC) destinations |= check->written;
    for (Py_ssize_t i = positional; i < operation->count && i < 32; i++) {
        PyObject *name = PyTuple_GET_ITEM(operation->keywords, i - positional);
        is_masked |= PyUnicode_CompareWithASCIIString(name, "where") == 0;
        if (PyUnicode_CompareWithASCIIString(name, "out") == 0) {
            check->written |= 1u << i, destinations |= 1u << i;
        }
    }
    if (is_masked) destinations &= ~check->written;
    if (check->region) destinations |= 3;
    check->unread = destinations;
    int may_reuse = operation->function ? operation->callee.action == CALLEE_IF_GIVEN_ARRAYS
                                        : sites[operation->site].form == SITE_OPERATOR;
    for (Seen *seen = check->inputs.items; seen < check->inputs.items + check->inputs.count;
         seen++) {
        uint32_t bit = seen->position < 32 ? 1u << seen->position : 0;
        seen->is_read = !(destinations & bit);
        seen->is_written = seen->is_array && check->written & bit;
        if (may_reuse && seen->object == operation->operands[seen->position]) {
            Py_DECREF(seen->object);
            if (!(seen->is_reusable = is_reusable(seen->object))) Py_INCREF(seen->object);
        }
    }
}

static int range_of(Check *check, PyObject *const *operands, int position, Range *range) {
    for (Seen *seen = check->inputs.items; seen < check->inputs.items + check->inputs.count;
         seen++) {
        if (seen->position != position) continue;
        if (!seen->is_measured && (seen->is_written || !is_alive(seen))) return 0;
        Seen whole;
        PyObject *owner = seen->note == NOTE_RATIONED
                              ? (PyObject *)owner_of((PyArrayObject *)seen->object)
                              : NULL;
        if (owner && !seen->is_measured && describe(&whole, owner) > 0 &&
            whole.type == seen->type && whole.size <= 2 * seen->size &&
            PyTypeNum_ISFLOAT(seen->type)) {
            measure(&whole, 0); /* one pass serves all its views */
            *range = (Range){is_finite(&whole.found) ? whole.found.min : NAN, whole.found.max,
                             seen->size};
            return 1;
        }
        if (!seen->is_measured) measure(seen, 0), seen->note &= ~NOTE_RATIONED;
        int is_complex = PyTypeNum_ISCOMPLEX(seen->type);
        *range =
            (Range){is_complex ? -seen->found.max : seen->found.min, seen->found.max, seen->size};
        if (!is_finite(&seen->found)) range->low = NAN;
        return !operands[position] || operands[position] == seen->object;
    }
    return number_range(operands[position], range);
}

/* 1 if the result is sure to fit this type, 0 if it may not, -1 if the operands cannot tell. */
static int result_fits(Check *check, PyObject *const *operands, Py_ssize_t count, int type) {
    int arithmetic = check->place.arithmetic, first = first_operand(&check->place);
    if (arithmetic == UNBOUNDED) return 0;
    if (!arithmetic || count <= first + is_binary(arithmetic)) return -1;
    for (Seen *seen = check->inputs.items; seen < check->inputs.items + check->inputs.count;
         seen++) {
        int is_kept_whole = arithmetic == CAST && seen->position == first && !seen->is_reusable &&
                            seen->object == operands[first] && PyTypeNum_ISINTEGER(type) &&
                            PyArray_CanCastSafely(seen->type, type);
        if (is_kept_whole) return 1;
    }
    PyObject *items = operands[first];
    int is_listing = items && (PyList_Check(items) || PyTuple_Check(items));
    if (arithmetic == SUM && is_listing && type != NPY_INT64 && type != NPY_UINT64) return 0;
    Range a, b = {0, 0, 1};
    if (!range_of(check, operands, first, &a)) return -1;
    if (is_binary(arithmetic) && !range_of(check, operands, 1, &b)) return -1;
    if (PyTypeNum_ISCOMPLEX(type) && arithmetic > DIVIDE) return -1;
    return fits(arithmetic, a, b, type);
}

/* A stencil takes many large views of one array on each turn. Its results are still measured. */
static int is_rationed_view(Check *check, Seen *seen) {
    PyArrayObject *array = (PyArrayObject *)seen->object;
    return seen->is_array && seen->nbytes > RATIONED_BYTES && check->head.run >= RATIONED_PASSES &&
           !seen->is_written && !(check->place.flags & OPAQUE) && PyArray_BASE(array) &&
           block_of(array)->indexings > RATIONED_PASSES && !recall(seen, 1);
}

static int is_rationed(Check *check, Seen *seen) {
    if (seen->nbytes <= RATIONED_BYTES || recall(seen, 1)) return 0;
    if (check->place.flags & INDEXES) {
        return ++block_of((PyArrayObject *)seen->object)->indexings > RATIONED_PASSES;
    }
    if (is_rationed_view(check, seen)) return 1;
    return (check->place.flags & (OPAQUE | WRITES_ARGUMENTS)) == OPAQUE &&
           check->head.run >= RATIONED_PASSES &&
           !(check->head.is_listed && check->head.call_id >= 0);
}

/* Measures the inputs that cannot be measured afterwards. Returns whether all is plainly well. */
int look_at_inputs(Check *check, const Operation *operation) {
    Gathered *inputs = &check->inputs;
    Seen *end = inputs->items + inputs->count;
    int flags = check->place.flags, wants_all = check->head.is_listed || flags & OPAQUE;
    if (inputs->is_partial && wants_all) return 0;
    if (inputs->has_nonfinite && (flags & SETS_ITEM || !check->is_held)) return 0;
    int may_carry = check->head.run >= RATIONED_PASSES && check->is_held && !(flags & OPAQUE);
    for (Seen *seen = inputs->items; seen < end; seen++) {
        int is_lost = seen->is_written || seen->is_reusable;
        if (seen->is_array && (is_lost || check->head.is_listed)) {
            Block *block = block_of((PyArrayObject *)seen->object);
            if (block->unwritten > 0) seen->note = NOTE_UNINITIALISED;
            if (seen->is_reusable) Py_XSETREF(seen->twin, Py_XNewRef(block->twin));
            check->is_carrying |= is_followed(block);
        }
        if (!seen->is_read || !(wants_all || (is_lost && !(flags & SETS_ITEM)))) continue;
        if (seen->is_array && is_rationed(check, seen)) seen->note = NOTE_RATIONED;
        else measure(seen, wants_all);
        if (seen->is_measured && !is_finite(&seen->found)) check->is_carrying = 1;
        if (check->is_carrying && !may_carry) return 0;
    }
    if (check->is_carrying && (!may_carry || (flags & SETS_ITEM && !check->region))) return 0;
    for (Seen *seen = inputs->items; seen < end; seen++) {
        if (!seen->is_read || !(seen->is_written || seen->is_reusable)) continue;
        if (flags & SETS_ITEM) { /* through a mask or an array of indices */
            if (result_fits(check, operation->operands, 3, seen->type) > 0) continue;
            if (PyTypeNum_ISBOOL(seen->type)) continue;
            return 0;
        }
        int is_exact = !PyTypeNum_ISFLOAT(seen->type) && !PyTypeNum_ISCOMPLEX(seen->type);
        int cannot_wrap = !check->place.arithmetic || flags & HAS_WRAPPED;
        if (is_exact && cannot_wrap) continue;
        if (seen->nbytes > SMALL_BYTES &&
            result_fits(check, operation->operands, operation->count, seen->type) > 0) {
            continue;
        }
        if (seen->nbytes > MOST_COPIED_BYTES) return 0;
        state.recorder->mute();
        seen->copy = PyArray_NewCopy((PyArrayObject *)seen->object, NPY_KEEPORDER);
        state.recorder->unmute();
        if (!seen->copy) PyErr_Clear();
    }
    for (Seen *seen = inputs->items; seen < end; seen++) { /* a destination may be an input too */
        for (Seen *other = inputs->items; other < end; other++) {
            if (seen->is_read && !seen->is_written && other->is_written && !other->is_read &&
                seen->is_array && !check->is_same_region && !check->region &&
                block_of((PyArrayObject *)seen->object) ==
                    block_of((PyArrayObject *)other->object)) {
                seen->is_written = 2;
                return look_at_inputs(check, operation);
            }
        }
    }
    return 1;
}

/* Untraced code may free an argument early, or count its references, so it is not held. */
void keep_operands(Check *check, const Operation *operation) {
    check->count = operation->count;
    for (Py_ssize_t i = 0; i < operation->count; i++) {
        PyObject *operand = operation->operands[i];
        int is_kept = check->is_held || is_simple(operand) || is_pythons_float(operand);
        check->operands[i] = Py_NewRef(is_kept ? operand : (PyObject *)Py_TYPE(operand));
    }
    for (Seen *seen = check->inputs.items; seen < check->inputs.items + check->inputs.count;
         seen++) {
        if (seen->is_reusable) {
            Py_CLEAR(check->operands[seen->position]);
        } else if (!check->is_held && seen->is_array) {
            seen->ticket = ticket_for(seen->object);
            Py_DECREF(seen->object);
        }
    }
    check->keywords = Py_XNewRef(operation->keywords);
    check->function = check->is_held ? Py_XNewRef(operation->function) : NULL;
}

void write_rows(const Check *check, Gathered *gathered, uint8_t io) {
    int slot = 0;
    for (Seen *seen = gathered->items; seen < gathered->items + gathered->count; seen++) {
        if (io == ROW_INPUT && !seen->is_read) continue;
        Row *row = mapped_log_reserve(&checking.rows, sizeof *row);
        if (!row) return;
        *row = (Row){check->head.call_id, check->head.step, check->head.time_ns};
        for (int axis = 0; axis < seen->ndim; axis++) row->shape[axis] = seen->shape[axis];
        if (seen->is_measured) row->found = seen->found;
        row->place = check->head.place_id, row->slot = slot++;
        if (io == ROW_OUTPUT) row->name = gathered->count == 1 ? NAME_TARGET : 0;
        else if (seen->is_operand) row->name = name_of_operand(seen->position);
        row->type = seen->type, row->ndim = seen->ndim;
        row->is_measured = seen->is_measured, row->note = seen->note;
        mapped_log_publish(&row->io, io);
    }
}

static Seen *add_output(Gathered *outputs, PyObject *object) {
    int count = outputs->count, budget = 1;
    for (int i = 0; i < count; i++) {
        if (outputs->items[i].object == object) return &outputs->items[i];
    }
    gather(outputs, object, -1, 0, &budget);
    return outputs->count > count ? &outputs->items[count] : NULL;
}

/* Adds what the call wrote to its outputs. Returns whether Python has to hear of it. */
static int add_written(Check *check, Gathered *outputs, PyObject *result) {
    int is_news = 0, flags = check->place.flags;
    for (Seen *seen = check->inputs.items; seen < check->inputs.items + check->inputs.count;
         seen++) {
        if (!seen->is_array || (seen->is_reusable ? seen->object != result : !is_alive(seen)))
            continue;
        int is_written = seen->is_written == 1 || seen->is_reusable;
        /* A function that hands back its argument may have been told to work in place. */
        int is_suspect = flags & OPAQUE || (seen->object == result && check->count > 1);
        if (!is_written && is_suspect && seen->is_measured) {
            if (seen->nbytes > RATIONED_BYTES && check->head.run >= RATIONED_PASSES &&
                !(flags & WRITES_ARGUMENTS)) {
                continue;
            }
            Seen now;
            if (!(flags & OPAQUE)) note_block_written((PyArrayObject *)seen->object);
            if (describe(&now, seen->object) <= 0) continue;
            measure(&now, 1);
            if (!memcmp(&now.found, &seen->found, sizeof now.found) || !checking.checker) continue;
            places[check->head.place_id].flags |= WRITES_ARGUMENTS;
            is_written = 1;
        } else if (!is_written && is_suspect && !(flags & OPAQUE)) {
            note_block_written((PyArrayObject *)seen->object);
        }
        if (!is_written) continue;
        if (!check->is_same_region) is_news |= note_block_written((PyArrayObject *)seen->object);
        if (flags & SETS_ITEM && check->region && !PyArray_Check(check->region)) {
            Py_SETREF(check->region,
                      region_of(seen->object, check->operands[1])); /* the new item */
        }
        Seen *output = add_output(outputs, check->region ? check->region : seen->object);
        Block *block = block_of((PyArrayObject *)seen->object);
        if (output) output->is_written = 1;
        if (output && block->unwritten > 0 &&
            (!seen->is_read || output->nbytes >= block->unwritten)) {
            block->unwritten -= output->nbytes;
        }
    }
    return is_news;
}

static int is_view_of_input(Check *check, Seen *output) {
    if (!output->is_array || output->is_written) return 0;
    PyArrayObject *owner = owner_of((PyArrayObject *)output->object);
    for (Seen *seen = check->inputs.items; seen < check->inputs.items + check->inputs.count;
         seen++) {
        if (seen->is_array && is_alive(seen) && owner_of((PyArrayObject *)seen->object) == owner)
            return 1;
    }
    return 0;
}

/* Returns whether all is plainly well. */
int look_at_outputs(Check *check, Gathered *outputs, PyObject *result) {
    int flags = check->place.flags,
        budget = flags & INDEXES ? MOST_SCANNED : MOST_SCANNED_IN_RESULT;
    gather(outputs, result, -1, 0, &budget);
    int is_well = !add_written(check, outputs, result);
    outputs->needs_python |= !is_well;
    if (outputs->needs_python || outputs->has_nonfinite || outputs->is_partial) return 0;
    /* `table.loc[key] = 1` changes a table that is not among its operands. */
    if (flags & SETS_ITEM && check->inputs.has_objects && check->head.run < RATIONED_PASSES) return 0;
    if ((outputs->has_objects && !(flags & BARREN)) || (check->events && flags & OPAQUE)) return 0;
    for (Seen *seen = outputs->items; is_well && seen < outputs->items + outputs->count; seen++) {
        Block *block = seen->is_array ? block_of((PyArrayObject *)seen->object) : NULL;
        if (block && flags & ALLOCATES && !PyArray_BASE((PyArrayObject *)seen->object)) {
            block->unwritten = seen->nbytes, block->blank_call = check->head.call_id;
            block->blank_place = check->head.place_id;
            seen->note = NOTE_UNINITIALISED;
            continue;
        }
        if (block && block->unwritten > 0 && !seen->is_written) seen->note = NOTE_UNINITIALISED;
        int is_exact = PyTypeNum_ISINTEGER(seen->type) || PyTypeNum_ISBOOL(seen->type);
        int was_proved = flags & SETS_ITEM && !check->region;
        if (!check->head.is_listed && (was_proved || is_view_of_input(check, seen))) continue;
        if (is_view_of_input(check, seen) && is_rationed_view(check, seen)) {
            seen->note = NOTE_RATIONED;
            continue;
        }
        if (check->head.is_listed || !is_exact) measure(seen, check->head.is_listed);
        if (!is_exact) {
            is_well = is_finite(&seen->found);
        } else if (PyTypeNum_ISINTEGER(seen->type) && !(flags & HAS_WRAPPED) && !was_proved) {
            is_well = result_fits(check, check->operands, check->count, seen->type) != 0;
        }
    }
    return is_well && !check->is_carrying;
}

/* The arrays that Python cannot read from the operands any more, as `Former` of capture/tensors/inputs.py. */
PyObject *formers_of(Check *check) {
    PyObject *formers = PyList_New(0);
    for (Seen *seen = check->inputs.items;
         formers && seen < check->inputs.items + check->inputs.count; seen++) {
        int is_lost = seen->is_reusable || (seen->is_written && seen->is_read);
        if (check->is_held && !is_lost && !(seen->is_array && seen->is_measured)) continue;
        PyObject *found =
            seen->is_measured ? tuple_of_statistics(&seen->found) : Py_NewRef(Py_None);
        PyObject *former = Py_BuildValue(
            "iOONNNiO", seen->position, is_alive(seen) ? seen->object : Py_None,
            or_none(seen->copy), PyArray_DescrFromType(seen->type),
            PyArray_IntTupleFromIntp(seen->ndim, seen->shape), found, is_lost, or_none(seen->twin));
        if (!former || PyList_Append(formers, former) < 0) Py_CLEAR(formers);
        Py_XDECREF(former);
    }
    return formers;
}
