/* The life of one checked call. Unlike logged calls, these nest: a library may call the user. */
#include "checks.h"

#include <numpy/arrayscalars.h>
#include <stddef.h>

enum { MOST_SCANNED = 1000, MOST_SCANNED_IN_RESULT = 1 << 24, DEEPEST = 3, MOST_EVENTS = 16 };
enum { MOST_COPIED_BYTES = 64 << 20, SMALL_BYTES = 4096 };

Checking checking = {.rows.fd = -1};
static __thread Check *innermost;
static Check *spares;
static Check *last_opaque; /* still open, in any thread. It may have handed its work to a pool. */
Place *places;
static int64_t *steps;
static int32_t place_capacity, place_count, step_capacity, step_count;
static IntMap place_ids, sights;
static Py_buffer counts;
static PyObject *warned; /* by the id of a place in a library, the last events of a call there */
static struct {
    int64_t until;
    int is_listed, is_selecting;
} stretch;

int is_checking(void) { return checking.checker && state.active && !is_busy(); }

static int sight_of(PyObject *value) {
    int sight = int_map_get(&sights, address(Py_TYPE(value)), 0);
    if (sight >= 0) return sight;
    sight = take_number(ask_checker("sight", "(O)", Py_TYPE(value)));
    postpone_interrupt();
    if (sight < 0 || !state.pins) return SIGHT_NOTHING;
    if (PyList_Append(state.pins, (PyObject *)Py_TYPE(value)) < 0) PyErr_Clear();
    else int_map_put(&sights, address(Py_TYPE(value)), 0, sight);
    return sight;
}

int is_simple(PyObject *value) {
    return PyLong_CheckExact(value) || PyBool_Check(value) || value == Py_None ||
           PyUnicode_CheckExact(value) || PySlice_Check(value) || value == Py_Ellipsis;
}

static int is_pythons_float(PyObject *value) {
    return PyFloat_CheckExact(value) || PyComplex_CheckExact(value);
}

static int is_nonfinite_float(PyObject *value) {
    if (PyFloat_Check(value)) return !isfinite(PyFloat_AS_DOUBLE(value));
    if (!PyComplex_CheckExact(value)) return 0;
    Py_complex number = ((PyComplexObject *)value)->cval;
    return !isfinite(number.real) || !isfinite(number.imag);
}

/* Collects the arrays and NumPy scalars in a value, with a reference to each. */
static void gather(Gathered *into, PyObject *value, int position, int depth, int *budget) {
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
        seen->position = position;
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

static void start_gathering(Gathered *into) {
    into->count = into->needs_python = into->has_objects = into->has_nonfinite = into->is_partial =
        0;
}

static void let_go(Gathered *gathered) {
    for (Seen *seen = gathered->items; seen < gathered->items + gathered->count; seen++) {
        Py_CLEAR(seen->copy);
        Py_CLEAR(seen->twin);
        if (!seen->ticket && !seen->is_reusable) Py_DECREF(seen->object);
    }
    gathered->count = 0;
}

static void remember_events(Check *check) {
    if (!warned || !check->events || !(check->place.flags & OPAQUE)) return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *id = check->session == state.session ? PyLong_FromLong(check->head.place_id) : NULL;
    if (id) PyDict_SetItem(warned, id, check->events);
    Py_XDECREF(id);
    PyErr_Restore(type, error, traceback);
}

/* Operands are freed first to last, as Python would have freed them. */
static void discard(Check *check) {
    if (check == last_opaque) last_opaque = NULL;
    remember_events(check);
    let_go(&check->inputs);
    Py_CLEAR(check->region);
    drop_entry(check);
    Py_CLEAR(check->token);
    for (Py_ssize_t i = 0; i < check->count; i++) Py_CLEAR(check->operands[i]);
    Py_CLEAR(check->events);
    Py_CLEAR(check->keywords);
    Py_CLEAR(check->function);
    check->outer = spares;
    spares = check;
}

static Check *pop(void) {
    Check *check = innermost;
    innermost = check->outer;
    checking.open--;
    if (check->place.flags & OPAQUE) distrust_readings();
    return check;
}

static void check_abort(void) {
    distrust_readings(); /* it may have written part of its result */
    if (innermost) discard(pop());
}

/* An operation that raises never reaches its `end`. This drops its check. */
void check_settle(void) {
    while (innermost && !is_busy() &&
           (innermost->session != state.session || innermost->frame == running_frame() ||
            !is_beneath(innermost->frame_object, innermost->code))) {
        check_abort();
    }
}

/* The same for the running frame alone, which takes no look at the stack. */
void check_drop_own(void) {
    while (innermost && innermost->frame == running_frame() && !is_busy()) check_abort();
}

static int32_t place_of(const Operation *operation) {
    uint64_t target = (uint64_t)operation->callee.target + 2;
    int32_t id = int_map_get(&place_ids, operation->site, target);
    PyFrameObject *frame = id < 0 ? PyEval_GetFrame() : NULL;
    if (!frame) return id;
    PyObject *answer = ask_checker(
        "place", "(OOiOOi)", sites[operation->site].info, frame, operation->callee.target,
        or_none(operation->function), operation->count ? operation->operands[0] : Py_None,
        operation->callee.takes_self);
    Place place = {0};
    int parsed =
        read_answer(answer, "(iiii)", &id, &place.flags, &place.arithmetic, &place.counter);
    Py_XDECREF(answer);
    if (!parsed || id < 0 || place.counter < 0 || !checking.checker ||
        reserve_slot(&places, &place_capacity, id, sizeof place) < 0 ||
        reserve_slot(&steps, &step_capacity, place.counter, sizeof *steps) < 0) {
        return -1;
    }
    while (step_count <= place.counter) steps[step_count++] = 0;
    while (place_count <= id) places[place_count++] = (Place){0};
    places[id] = place;
    int_map_put(&place_ids, operation->site, target, id);
    return id;
}

static int follow_stretch(int64_t ordinal) {
    if (ordinal < stretch.until) return 0;
    long long until = 0;
    PyObject *answer = ask_checker("stretch", "(L)", (long long)ordinal);
    read_answer(answer, "(ppL)", &stretch.is_listed, &stretch.is_selecting, &until);
    stretch.until = until;
    return tell(answer);
}

/* Whether indexing with this key gives a view. */
int is_basic(PyObject *key) {
    int is_tuple = PyTuple_CheckExact(key);
    for (Py_ssize_t i = 0; i < (is_tuple ? PyTuple_GET_SIZE(key) : 1); i++) {
        PyObject *part = is_tuple ? PyTuple_GET_ITEM(key, i) : key;
        if (PySlice_Check(part)) {
            PySliceObject *slice = (PySliceObject *)part;
            PyObject *ends[] = {slice->start, slice->stop, slice->step};
            for (int end = 0; end < 3;
                 end++) { /* any other kind might run the user's `__index__` */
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

static int is_same_view(PyObject *one, PyObject *other) {
    PyArrayObject *a = (PyArrayObject *)one, *b = (PyArrayObject *)other;
    return PyArray_CheckExact(one) && PyArray_CheckExact(other) &&
           PyArray_DATA(a) == PyArray_DATA(b) && PyArray_TYPE(a) == PyArray_TYPE(b) &&
           PyArray_SAMESHAPE(a, b) &&
           PyArray_CompareLists(PyArray_STRIDES(a), PyArray_STRIDES(b), PyArray_NDIM(a));
}

/* For `a[key] = value`: what is written, as a view or a scalar. NULL if the key gives a copy. */
static PyObject *region_of(PyObject *array, PyObject *key) {
    if (!PyArray_CheckExact(array) || !is_basic(key)) return NULL;
    state.recorder->mute();
    PyObject *region = PyObject_GetItem(array, key);
    state.recorder->unmute();
    if (!region) PyErr_Clear(); /* the assignment will say what is wrong */
    return region;
}

/* Marks which inputs the call reads, and which it writes. */
static void find_roles(Check *check, const Operation *operation) {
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
    if (!arithmetic || count <= first + is_binary(arithmetic)) return -1;
    for (Seen *seen = check->inputs.items; seen < check->inputs.items + check->inputs.count;
         seen++) {
        int is_kept_whole = arithmetic == CAST && seen->position == first && !seen->is_reusable &&
                            seen->object == operands[first] && PyTypeNum_ISINTEGER(type) &&
                            PyArray_CanCastSafely(seen->type, type);
        if (is_kept_whole) return 1;
    }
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
           check->place.runs >= RATIONED_PASSES &&
           !(check->head.is_listed && check->head.call_id >= 0);
}

/* Measures the inputs that cannot be measured afterwards. Returns whether all is plainly well. */
static int look_at_inputs(Check *check, const Operation *operation) {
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
static void keep_operands(Check *check, const Operation *operation) {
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

PyObject *head_of(const Head *head, int is_held, uint32_t written) {
    return Py_BuildValue("iLLLLLiiI", head->place_id, (long long)head->ordinal,
                         (long long)head->call_id, (long long)head->step, (long long)head->run,
                         (long long)head->time_ns, head->is_listed, is_held, written);
}

PyObject *tuple_of_statistics(const Statistics *s) {
    return Py_BuildValue("ddddLLLLLLd", s->min, s->max, s->mean, s->l2_norm, (long long)s->nans,
                         (long long)s->posinfs, (long long)s->neginfs, (long long)s->zeros,
                         (long long)s->first_nan, (long long)s->first_inf, s->checksum);
}

int check_begin(const Operation *operation, int32_t call_id, int may_hold) {
    int32_t id = place_of(operation);
    if (id < 0) return tell(NULL);
    if (places[id].flags & SHOWS &&
        check_shown(operation->site, operation->operands, operation->count) < 0) {
        return -1;
    }
    if (!checking.checker || places[id].flags & UNCHECKED) return distrust_readings(), 0;
    int64_t ordinal = checking.counts[BEGUN];
    if (follow_stretch(ordinal) < 0) return -1;
    Check *check = spares ? spares : malloc(sizeof *check);
    if (!check || !checking.checker) return check != spares ? free(check), 0 : 0;
    if (check == spares) spares = check->outer;
    memset(check, 0, offsetof(Check, operands));
    check->count = 0;
    check->place = places[check->head.place_id = id];
    check->head.run = places[id].runs++;
    int flags = check->place.flags;
    check->head.step = steps[check->place.counter]++;
    check->head.ordinal = ordinal;
    check->head.call_id = call_id >= 0 ? call_id : --checking.counts[UNLOGGED];
    check->head.is_listed = stretch.is_listed;
    check->is_held = may_hold && !(flags & NEVER_HELD);
    check->head.time_ns = now_ns();
    int is_selecting = stretch.is_selecting, budget = MOST_SCANNED;

    Gathered *inputs = &check->inputs;
    start_gathering(inputs);
    for (Py_ssize_t i = 0; i < operation->count; i++) {
        gather(inputs, operation->operands[i], (int)i, 0, &budget);
    }
    checking.counts[BEGUN] += may_hold || inputs->count || inputs->needs_python;
    if (flags & SETS_ITEM && !inputs->needs_python && operation->count == 3) {
        check->region = region_of(operation->operands[0], operation->operands[1]);
        check->is_same_region =
            check->region && is_same_view(check->region, operation->operands[2]);
    }
    find_roles(check, operation);
    /* What is only read can wait: the result shows whether Python needs to see it. */
    int can_wait = flags & INDEXES && !check->head.is_listed && check->is_held;
    int is_plain = !is_selecting && operation->count <= MOST_OPERANDS;
    if (is_plain && inputs->needs_python && !inputs->has_nonfinite) {
        int status = lane_begin(check, operation);
        if (status < 0) return discard(check), -1;
        check->is_in_lane = status;
    }
    if (!check->is_in_lane &&
        (!is_plain || (inputs->needs_python && !can_wait) || !look_at_inputs(check, operation))) {
        uint32_t reusable = 0;
        for (int i = 0; i < inputs->count; i++) {
            if (inputs->items[i].is_reusable) reusable |= 1u << inputs->items[i].position;
        }
        let_go(inputs);
        Py_CLEAR(check->region);
        check->token = ask_checker(
            "before", "(NONOIO)", head_of(&check->head, check->is_held, check->written),
            or_none(operation->function), list_of(operation->operands, operation->count),
            or_none(operation->keywords), reusable, Py_None);
        if (!check->token) return discard(check), tell(NULL);
    } else {
        keep_operands(check, operation);
    }
    if (flags & OPAQUE) distrust_readings();
    PyFrameObject *frame = PyEval_GetFrame();
    PyCodeObject *code = frame ? PyFrame_GetCode(frame) : NULL;
    check->frame_object = frame, check->code = code, check->frame = running_frame();
    Py_XDECREF(code);
    check->session = state.session;
    check->outer = innermost;
    innermost = check;
    if (flags & OPAQUE) last_opaque = check;
    checking.open++;
    return 1;
}

static void write_rows(const Check *check, Gathered *gathered, uint8_t io) {
    int slot = 0;
    for (Seen *seen = gathered->items; seen < gathered->items + gathered->count; seen++) {
        if (io == ROW_INPUT && !seen->is_read) continue;
        Row *row = mapped_log_reserve(&checking.rows, sizeof *row);
        if (!row) return;
        *row = (Row){check->head.call_id, check->head.step, check->head.time_ns};
        for (int axis = 0; axis < seen->ndim; axis++) row->shape[axis] = seen->shape[axis];
        if (seen->is_measured) row->found = seen->found;
        row->place = check->head.place_id, row->slot = slot++;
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
            if (seen->nbytes > RATIONED_BYTES && check->place.runs >= RATIONED_PASSES &&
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
static int look_at_outputs(Check *check, Gathered *outputs, PyObject *result) {
    int flags = check->place.flags,
        budget = flags & INDEXES ? MOST_SCANNED : MOST_SCANNED_IN_RESULT;
    gather(outputs, result, -1, 0, &budget);
    int is_well = !add_written(check, outputs, result);
    outputs->needs_python |= !is_well;
    if (outputs->needs_python || outputs->has_nonfinite || outputs->is_partial) return 0;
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

/* The arrays that Python cannot read from the operands any more, as `Former` of checker.py. */
static PyObject *formers_of(Check *check) {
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

/* Whether the call does with NaN and inf just what it did last time. */
static int is_routine(Check *check, Gathered *outputs, Routine **routine) {
    *routine = routine_of(check, outputs);
    return *routine && checking.checker &&
           repeats_routine(places[check->head.place_id].routine, *routine, outputs);
}

static int check_end(PyObject *result) {
    Check *check = pop();
    Gathered outputs;
    Routine *routine = NULL;
    start_gathering(&outputs);
    if (check->session != state.session || !is_checking()) return discard(check), 0;
    if (check->is_in_lane && lane_end(check, result)) {
        /* Its rows are written when the device's statistics are fetched. */
    } else if (!check->token && !check->is_in_lane &&
               (look_at_outputs(check, &outputs, result) ||
                is_routine(check, &outputs, &routine))) {
        int has_numbers = outputs.count || check->inputs.count;
        if (checking.checker) checking.counts[CHECKED] += has_numbers;
        if (check->head.is_listed && (outputs.count || check->head.call_id >= 0)) {
            write_rows(check, &check->inputs, ROW_INPUT);
            write_rows(check, &outputs, ROW_OUTPUT);
        }
    } else if (!check->token) {
        check->token =
            ask_checker("before", "(NONOIN)", head_of(&check->head, check->is_held, check->written),
                        or_none(check->function), list_of(check->operands, check->count),
                        or_none(check->keywords), 0, formers_of(check));
    }
    if (check->token && check->token != Py_None) {
        int flags = take_number(
            ask_checker("after", "(OOO)", check->token, result, or_none(check->events)));
        if (flags > 0 && checking.checker) {
            Place *place = &places[check->head.place_id];
            place->flags |= flags & ~WAS_ROUTINE;
            if (routine && flags & WAS_ROUTINE) {
                learn_routine(routine, &outputs);
                Routine *earlier = place->routine;
                place->routine = routine, routine = earlier;
            }
        }
    }
    free_routine(routine);
    let_go(&outputs);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    discard(check);
    PyErr_Restore(type, error, traceback);
    return tell(NULL);
}

int check_end_if_open(PyObject *result) {
    if (!innermost || is_busy()) return 0;
    while (innermost && innermost->frame != running_frame() &&
           !is_beneath(innermost->frame_object, innermost->code)) {
        check_abort();
    }
    return innermost && innermost->frame == running_frame() ? check_end(result) : 0;
}

static PyObject *events_of(Check *check) {
    if (!check->events && !(check->events = PyList_New(0))) PyErr_Clear();
    return check->events;
}

/* A function of the user's returns, perhaps to a library, which may reuse the arrays that it gave.
 */
int check_leaving(PyObject *value) {
    if (!is_checking()) return 0;
    if (!innermost) {
        if (checking.has_readings && !caller_is_tapped()) distrust_readings();
        return 0;
    }
    check_settle();
    distrust_readings();
    if (!innermost || !value || is_simple(value)) return 0;
    if (!checking.counts[TAINTED] && !is_nonfinite_float(value)) return 0;
    if (PyFloat_Check(value) && !is_nonfinite_float(value)) return 0;
    if (PyArray_CheckExact(value) && !is_followed(block_of((PyArrayObject *)value))) return 0;
    PyObject *events = events_of(innermost);
    return events ? tell(ask_checker("handed_back", "(OOK)", value, events,
                                     address(innermost->frame_object)))
                  : 0;
}

int check_shown(int32_t site, PyObject *const *values, Py_ssize_t count) {
    PyFrameObject *frame = is_checking() ? PyEval_GetFrame() : NULL;
    if (!frame) return 0;
    int is_wanted = checking.counts[TAINTED] != 0;
    for (Py_ssize_t i = 0; i < count && !is_wanted; i++) is_wanted = is_nonfinite_float(values[i]);
    if (!is_wanted) return 0;
    return tell(ask_checker("shown", "(OON)", sites[site].info, frame, list_of(values, count)));
}

/* NumPy's floating-point warnings are seen as they are made, which is before Python drops one
 * that is filtered out or that it has shown before. */
static initproc start_warning;

static int warning_started(PyObject *warning, PyObject *arguments, PyObject *keywords) {
    PyFrameObject *frame = checking.open && is_checking() ? PyEval_GetFrame() : NULL;
    Check *check = innermost ? innermost : last_opaque;
    int is_wanted = frame && check && PyTuple_GET_SIZE(arguments) == 1;
    PyObject *events = is_wanted ? Py_XNewRef(events_of(check)) : NULL;
    if (events && PyList_GET_SIZE(events) < MOST_EVENTS) {
        PyObject *event = Py_BuildValue("ONi", PyTuple_GET_ITEM(arguments, 0),
                                        PyFrame_GetCode(frame), PyFrame_GetLineNumber(frame));
        if (!event || PyList_Append(events, event) < 0) PyErr_Clear();
        Py_XDECREF(event);
    }
    Py_XDECREF(events);
    return start_warning(warning, arguments, keywords);
}

void stop_checking(void) {
    Py_CLEAR(checking.checker);
    Py_CLEAR(warned);
    last_opaque = NULL;
    while (innermost && !is_busy()) check_abort();
    mapped_log_close(&checking.rows);
    close_lane();
    for (; place_count; place_count--) {
        Routine *routine = places[place_count - 1].routine;
        places[place_count - 1].routine = NULL;
        free_routine(routine);
    }
    int_map_clear(&place_ids);
    int_map_clear(&sights);
    step_count = 0;
    if (!state.logging) state.active = 0;
}

/* For Python. These are described in _taps.pyi. */

static PyObject *py_start_checking(PyObject *module, PyObject *arguments) {
    PyObject *checker, *make_twin, *builtins;
    const char *path;
    Py_buffer given;
    if (!state.tracer || checking.checker)
        return PyErr_Format(PyExc_RuntimeError, "cannot check now");
    if (!checking.statistics) {
        PyObject *imported = PyImport_ImportModule(STATISTICS_MODULE);
        Py_XDECREF(imported);
        if (!imported || !(checking.statistics = PyCapsule_Import(STATISTICS_API_NAME, 0)))
            return NULL;
    }
    if (!checking.print && (builtins = PyImport_ImportModule("builtins"))) {
        checking.print = PyObject_GetAttrString(builtins, "print");
        Py_DECREF(builtins);
    }
    if (!checking.print ||
        !PyArg_ParseTuple(arguments, "OOyw*", &checker, &make_twin, &path, &given))
        return NULL;
    if (given.len != COUNT_COUNT * sizeof(int64_t)) {
        PyBuffer_Release(&given);
        return PyErr_Format(PyExc_ValueError, "expected %d counts", COUNT_COUNT);
    }
    if (counts.obj) PyBuffer_Release(&counts); /* not before, as another thread may be in a check */
    counts = given;
    checking.counts = counts.buf;
    if (mapped_log_open(&checking.rows, path) < 0) {
        return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
    }
    checking.rows.budget = state.log.budget;
    PyTypeObject *warning = (PyTypeObject *)PyExc_RuntimeWarning;
    if (!start_warning) start_warning = warning->tp_init;
    if (patch(&warning->tp_init, warning_started) < 0 || patch(&warning->tp_vectorcall, NULL) < 0) {
        return PyErr_NoMemory();
    }
    Py_XSETREF(warned, PyDict_New());
    if (!warned) return NULL;
    Py_XSETREF(checking.make_twin, Py_NewRef(make_twin));
    stretch.until = 0;
    distrust_readings();
    checking.checker = Py_NewRef(checker);
    Py_RETURN_NONE;
}

static PyObject *py_stop_checking(PyObject *module, PyObject *unused) {
    stop_checking();
    Py_RETURN_NONE;
}

static PyObject *py_enclosing(PyObject *module, PyObject *unused) {
    Check *check = innermost;
    if (!check || check->session != state.session) Py_RETURN_NONE;
    return Py_BuildValue("iKOO", check->head.place_id, address(check->frame_object),
                         or_none(check->token), or_none(check->events));
}

static PyObject *py_warned(PyObject *module, PyObject *unused) {
    for (Check *check = innermost; check; check = check->outer) remember_events(check);
    return warned ? PyDict_Copy(warned) : PyDict_New();
}

static PyObject *py_listed_bytes(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(checking.rows.length);
}

PyMethodDef check_functions[] = {
    {"start_checking", py_start_checking, METH_VARARGS},
    {"stop_checking", py_stop_checking, METH_NOARGS},
    {"enclosing", py_enclosing, METH_NOARGS},
    {"warned", py_warned, METH_NOARGS},
    {"listed_bytes", py_listed_bytes, METH_NOARGS},
    {NULL},
};
