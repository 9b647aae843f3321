/* The lane: checks of CuPy calls that repeat on the default stream. See capture/tensors/lane.py.
 *
 * Each call launches one kernel that measures its result, and one that copies its arrays if that
 * result is wrong. Nothing is waited for until a batch of them is fetched. */
#include "lane.h"

Lane lane;

static PyObject *attribute(PyObject *object, const char *spelling, PyObject **name) {
    if (!*name) *name = PyUnicode_InternFromString(spelling);
    return object && *name ? PyObject_GetAttr(object, *name) : NULL;
}

#define ATTRIBUTE(object, name)              \
    ({                                       \
        static PyObject *interned;           \
        attribute(object, #name, &interned); \
    })

static int64_t number_of(PyObject *number) {
    int64_t value = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

/* Returns whether it is an array of plain numbers that lies inside a block of the lane's pool. */
static int locate(Tensor *tensor, PyObject *array) {
    *tensor = (Tensor){.position = -1};
    if (!Py_IS_TYPE(array, lane.array_type)) return 0;
    View *view = &tensor->measured.view;
    state.recorder->mute(); /* or reading `data` would count as handing the address out */
    PyObject *data = ATTRIBUTE(array, data), *memory = ATTRIBUTE(data, mem);
    state.recorder->unmute();
    PyObject *dtype = ATTRIBUTE(array, dtype), *base = ATTRIBUTE(array, base);
    PyObject *shape = ATTRIBUTE(array, shape), *strides = ATTRIBUTE(array, strides);
    int is_plain = memory && dtype && base && shape && strides && PyArray_DescrCheck(dtype) &&
                   PyTuple_Check(shape) && PyTuple_GET_SIZE(shape) <= MOST_AXES &&
                   PyTuple_Check(strides) && PyTuple_GET_SIZE(strides) == PyTuple_GET_SIZE(shape) &&
                   strstr(Py_TYPE(memory)->tp_name, ".PooledMemory") &&
                   number_of(ATTRIBUTE(data, device_id)) == lane.device;
    if (is_plain) {
        view->type = ((PyArray_Descr *)dtype)->type_num;
        view->itemsize = PyDataType_ELSIZE((PyArray_Descr *)dtype);
        view->address = number_of(ATTRIBUTE(data, ptr));
        view->ndim = PyTuple_GET_SIZE(shape), view->size = 1;
        int64_t low = view->address, high = low + view->itemsize;
        for (int axis = 0; axis < view->ndim; axis++) {
            view->size *= view->shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis));
            view->strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides, axis));
            *(view->strides[axis] < 0 ? &low : &high) +=
                (view->shape[axis] - 1) * view->strides[axis];
        }
        int64_t start = number_of(ATTRIBUTE(memory, ptr));
        tensor->owner = base == Py_None ? array : base;
        tensor->is_whole =
            base == Py_None || view->size * view->itemsize >= number_of(ATTRIBUTE(base, nbytes));
        is_plain = PyTypeNum_ISNUMBER(view->type) && view->size && low >= start &&
                   high <= start + number_of(ATTRIBUTE(memory, size));
    }
    PyObject *held[] = {data, memory, dtype, base, shape, strides};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_XDECREF(held[i]);
    if (PyErr_Occurred()) return PyErr_Clear(), 0;
    return is_plain;
}

/* Innermost axis first, and merged where they are contiguous, as `_walk` of kernels.py. */
static void plan(Job *job, const View *view, int in_memory_order) {
    *job = (Job){.data = view->address, .stop = view->size};
    int count = 0;
    uint64_t weight = 1;
    for (int axis = view->ndim - 1; axis >= 0; weight *= view->shape[axis--]) {
        if (view->shape[axis] == 1) continue;
        int at = count++;
        for (;
             in_memory_order && at && llabs(job->axis[at - 1].stride) > llabs(view->strides[axis]);
             at--) {
            job->axis[at] = job->axis[at - 1];
        }
        job->axis[at].length = view->shape[axis], job->axis[at].stride = view->strides[axis];
        job->axis[at].weight = weight;
    }
    if (!count) job->axis[0].length = 1;
    job->axes = 1;
    for (int i = 1; i < count; i++) {
        __typeof__(job->axis[0]) *inner = &job->axis[job->axes - 1], next = job->axis[i];
        int is_joined = next.stride == (int64_t)inner->length * inner->stride &&
                        next.weight == inner->length * inner->weight;
        if (is_joined) inner->length *= next.length;
        else job->axis[job->axes++] = next;
    }
}

static void launch(int keeps, int type, int64_t threads, const void *argument, Py_ssize_t size) {
    int64_t blocks = Py_MIN(threads / THREADS + 1, keeps ? KEEPING_BLOCKS : MOST_BLOCKS);
    PyObject *item = Py_BuildValue("iNLy#", keeps, PyArray_DescrFromType(type), (long long)blocks,
                                   argument, size);
    if (item && lane.launches) PyList_Append(lane.launches, item);
    Py_XDECREF(item);
}

static uint64_t record_address(int record) {
    return lane.memory + LANE_CLAIMS_BYTES + record * sizeof(Record);
}

/* Returns whether it took a launch. */
static int measure_tensor(Tensor *tensor) {
    Block *block = block_with_twin(tensor->owner);
    if (!block) return 0;
    if (tensor->is_written == 2) restamp(block);
    View *view = &tensor->measured.view;
    view->stamp = block->stamp;
    Py_XSETREF(tensor->twin, Py_NewRef(block->twin));
    if (tensor->measured.record == RATIONED) return 0;
    uint64_t mixed = (view->stamp * 31 + view->address + view->size) * 0x9E3779B97F4A7C15u;
    Measured *known = &lane.remembered[(mixed >> 40) % REMEMBERED];
    int is_new = memcmp(&known->view, view, sizeof *view) != 0;
    if (is_new) {
        *known = (Measured){*view, lane.record_count++};
        Job job;
        plan(&job, view, 1);
        job.out = record_address(known->record);
        launch(0, view->type, view->size * view->itemsize / 64, &job, sizeof job);
    }
    tensor->measured = *known;
    return is_new;
}

static uint64_t padded_bytes(const Tensor *tensor) {
    return tensor->measured.view.size * tensor->measured.view.itemsize / ALIGNMENT * ALIGNMENT +
           ALIGNMENT;
}

static int broadcast(View *view, const View *to) {
    View wide = *to;
    wide.address = view->address;
    for (int axis = to->ndim - 1, own = view->ndim - 1; axis >= 0; axis--, own--) {
        if (own >= 0 && view->shape[own] != 1 && view->shape[own] != to->shape[axis]) return 0;
        wide.strides[axis] = own >= 0 && view->shape[own] != 1 ? view->strides[own] : 0;
    }
    wide.itemsize = view->itemsize;
    int fits = view->ndim <= to->ndim;
    *view = wide;
    return fits;
}

/* Copies the inputs that are about to be overwritten or, given the result, all the others. */
static void keep(Entry *entry, const Tensor *result) {
    uint64_t needed = entry->slot_used;
    for (int i = 0; i < entry->count; i++) {
        Tensor *tensor = &entry->tensors[i];
        needed += tensor->kept ? 0 : padded_bytes(tensor) * (!result && tensor->is_written ? 2 : 1);
    }
    if (!entry->slot_used) entry->is_large = needed > SMALL_SLOT_BYTES;
    int is_whole = needed <= (entry->is_large ? lane.slot_bytes : SMALL_SLOT_BYTES);
    const Place *place = &places[entry->head.place_id];
    if (!is_whole && (!result || place->usual_nans || place->usual_infs)) return;
    Keep keep = {lane.memory,       SMALL_SLOTS,
                 SMALL_SLOT_BYTES,  result ? record_address(result->measured.record) : 0,
                 entry->ticket,     place->usual_nans,
                 place->usual_infs, !is_whole};
    if (entry->is_large) keep.claims = lane.slot_claim, keep.slots = 1;
    int64_t threads = 0;
    for (Tensor *tensor = entry->tensors; tensor < entry->tensors + entry->count; tensor++) {
        int is_lost = tensor->is_written && tensor < entry->tensors + entry->input_count;
        View view = tensor->measured.view;
        if (is_lost == !!result || (!is_whole && !broadcast(&view, &result->measured.view)))
            continue;
        Job *job = &keep.job[keep.count++];
        plan(job, &view, 0);
        job->start = view.itemsize;
        job->stop = is_whole ? view.size : 2;
        job->out =
            (entry->is_large ? lane.slot : lane.memory + SMALL_SLOTS_OFFSET) + entry->slot_used;
        tensor->copy = job->out, tensor->kept = is_whole ? KEPT : FIRSTS_KEPT;
        entry->slot_used += is_whole ? padded_bytes(tensor) : ALIGNMENT;
        threads = Py_MAX(threads, (int64_t)job->stop);
    }
    if (keep.count)
        launch(1, (result ? result : entry->tensors)->measured.view.type, threads, &keep,
               sizeof keep);
}

void clear_entry(Entry *entry) {
    for (int i = 0; i < entry->count; i++) Py_CLEAR(entry->tensors[i].twin);
    Py_CLEAR(entry->arguments);
    Py_CLEAR(entry->keywords);
    entry->count = 0;
}

void drop_entry(Check *check) {
    if (!check->entry) return;
    clear_entry(check->entry);
    free(check->entry);
    check->entry = NULL;
}

/* Returns a ticket, after which `leave` must follow and take the `helper`; or 0. */
static uint64_t enter(PyObject **helper) {
    if (!lane.helper || lane.entry_count == BATCH_CALLS ||
        lane.record_count + MOST_TENSORS > MOST_RECORDS)
        return 0;
    enter_tracer();
    *helper = Py_NewRef(lane.helper);
    int64_t ticket = number_of(PyObject_CallMethod(*helper, "enter", NULL));
    /* Another thread may have closed the lane meanwhile, and freed its memory. */
    if (ticket > 0 && *helper == lane.helper) return lane.launches = PyList_New(0), ticket;
    if (ticket > 0) Py_XDECREF(PyObject_CallMethod(*helper, "leave", "()i", 0));
    Py_DECREF(*helper);
    if (PyErr_Occurred() && checking.checker) report_failure(checking.checker);
    leave_tracer();
    return 0;
}

static void leave(PyObject *helper, int may_fetch) {
    int is_due = may_fetch &&
                 (lane.entry_count >= BATCH_CALLS - 8 || lane.record_count > MOST_RECORDS - 64 ||
                  (lane.entry_count && now_ns() - lane.entries[0].ended_ns > BATCH_NS));
    PyObject *launches = lane.launches, *type, *error, *traceback;
    lane.launches = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    checking.counts[TAINTED] = 1;
    Py_XDECREF(launches ? PyObject_CallMethod(helper, "leave", "Ni", launches, is_due)
                        : PyObject_CallMethod(helper, "leave", "()i", is_due));
    Py_DECREF(helper);
    if (type) PyErr_Restore(type, error, traceback);
    if (PyErr_Occurred() && checking.checker) report_failure(checking.checker);
    leave_tracer();
}

/* Fills in the inputs, and returns whether the lane can take them all. */
static int note_inputs(Entry *entry, Check *check, PyObject *const *operands, Py_ssize_t count) {
    entry->head = check->head;
    entry->count = entry->input_count = entry->slot_used = entry->is_large = 0;
    entry->keywords = NULL;
    if (!(entry->arguments = PyList_New(count))) return PyErr_Clear(), 0;
    int is_plain = 1, has_key = check->place.flags & (INDEXES | SETS_ITEM);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *operand = operands[i];
        int is_number =
            PyLong_CheckExact(operand) || PyFloat_CheckExact(operand) || PyBool_Check(operand);
        PyList_SET_ITEM(entry->arguments, i, Py_NewRef(is_number ? operand : Py_None));
        if (!is_plain || check->unread >> i & 1) continue;
        if (Py_IS_TYPE(operand, lane.array_type)) {
            Tensor *tensor = &entry->tensors[entry->count];
            if ((is_plain = entry->count < MOST_TENSORS - 1 && locate(tensor, operand)))
                entry->count++;
            tensor->position = (int)i, tensor->is_written = check->written >> i & 1;
        } else if (PyTuple_Check(operand) || PyList_Check(operand)) {
            for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(operand); at++) {
                is_plain &= is_simple(PySequence_Fast_GET_ITEM(operand, at));
            }
        } else if (!(has_key && i == 1 && is_basic(operand))) {
            is_plain = is_number || is_simple(operand) || PyComplex_CheckExact(operand) ||
                       PyArray_DescrCheck(operand) || PyType_Check(operand);
        }
    }
    entry->input_count = entry->count;
    return is_plain;
}

static PyObject *destination_of(Check *check, PyObject *const *operands) {
    return check->written ? operands[__builtin_ctz(check->written)] : NULL;
}

int lane_begin(Check *check, const Operation *operation) {
    int flags = check->place.flags;
    if (!lane.helper || !check->is_held || check->head.run < RATIONED_PASSES ||
        check->inputs.count || flags & (OPAQUE | ALLOCATES | AVOIDS_LANE) ||
        check->written & (check->written - 1) ||
        (flags & SETS_ITEM && !is_basic(operation->operands[1]))) {
        return 0;
    }
    int has_array = 0;
    for (Py_ssize_t i = 0; i < operation->count; i++)
        has_array |= Py_IS_TYPE(operation->operands[i], lane.array_type);
    PyObject *destination = destination_of(check, operation->operands);
    if (!destination) return has_array;
    if (flags & SETS_ITEM) check->unread = 3;
    Tensor written;
    Entry *entry = check->entry = malloc(sizeof *entry);
    if (!entry) return 0;
    PyObject *helper;
    uint64_t ticket = 0;
    if (note_inputs(entry, check, operation->operands, operation->count) &&
        locate(&written, destination)) {
        ticket = enter(&helper);
    }
    if (!ticket) return drop_entry(check), tell(NULL);
    Block *block = block_with_twin(written.owner);
    int is_plain = block && !block->is_older && !is_followed(block), is_lost = 0;
    for (Tensor *tensor = entry->tensors; is_plain && tensor < entry->tensors + entry->count;
         tensor++) {
        is_lost |= tensor->is_written = tensor->owner == written.owner && !(flags & SETS_ITEM);
        measure_tensor(tensor);
    }
    entry->ticket = ticket, entry->batch = lane.batch;
    if (is_lost && !PyTypeNum_ISINTEGER(written.measured.view.type)) keep(entry, NULL);
    leave(helper, 0);
    if (!is_plain || PyErr_Occurred()) return drop_entry(check), tell(NULL);
    return 1;
}

static int is_nothing_to_measure(PyObject *result) {
    return is_simple(result) || (PyFloat_CheckExact(result) && isfinite(PyFloat_AS_DOUBLE(result)));
}

/* The array that the call made or wrote. None if there is none, and NULL if Python must look. */
static PyObject *output_of(Check *check, PyObject *result) {
    PyObject *destination = destination_of(check, check->operands);
    if (!destination) return is_nothing_to_measure(result) ? Py_NewRef(Py_None) : Py_NewRef(result);
    if (!(check->place.flags & SETS_ITEM)) return Py_NewRef(destination);
    state.recorder->mute();
    PyObject *region = PyObject_GetItem(destination, check->operands[1]);
    state.recorder->unmute();
    if (!region) PyErr_Clear();
    return region;
}

/* An input was measured before the call, and another thread has fetched that batch since. */
static int is_stale(const Entry *entry) {
    for (int i = 0; i < entry->input_count; i++) {
        if (entry->batch != lane.batch && entry->tensors[i].measured.record >= 0) return 1;
    }
    return 0;
}

static int finish(Check *check, Entry *entry, PyObject *output) {
    int was_begun = check->entry != NULL, is_view = 0, is_unchanged = 0;
    Tensor *result = output == Py_None ? NULL : &entry->tensors[entry->count];
    if (result && !locate(result, output)) return 0;
    for (Tensor *input = entry->tensors; result && input < result; input++) {
        if (input->owner != result->owner) continue;
        if (!was_begun && output == check->operands[input->position] && check->count > 1) return 0;
        View a = input->measured.view, b = result->measured.view;
        a.stamp = 0;
        is_unchanged |= check->place.flags & SETS_ITEM && !memcmp(&a, &b, sizeof a);
        is_view = !was_begun;
    }
    if ((is_view || !result) && !check->head.is_listed) return checking.counts[CHECKED]++, 1;
    int is_large = entry->count && padded_bytes(entry->tensors) > RATIONED_BYTES;
    PyObject *helper;
    uint64_t ticket = enter(&helper);
    if (!ticket) return 0;
    int is_taken = !was_begun || !is_stale(entry);
    if (is_taken) {
        for (int i = 0; !was_begun && i < entry->count; i++) {
            int is_rationed = is_large && !i && check->place.flags & INDEXES;
            if (is_rationed) entry->tensors[i].measured.record = RATIONED;
            measure_tensor(&entry->tensors[i]);
        }
        if (!was_begun ||
            ticket != entry->ticket + 1) { /* the slot has been another call's since */
            for (int i = 0; i < entry->count; i++) entry->tensors[i].kept = NOT_KEPT;
            entry->slot_used = 0;
        }
        entry->ticket = ticket;
        if (result) {
            entry->count++;
            result->is_written = was_begun + (was_begun && !is_unchanged);
            int is_float = PyTypeNum_ISFLOAT(result->measured.view.type) ||
                           PyTypeNum_ISCOMPLEX(result->measured.view.type);
            if (measure_tensor(result) && is_float && !(check->place.flags & INDEXES))
                keep(entry, result);
        }
        entry->ended_ns = now_ns();
        entry->keywords = Py_XNewRef(check->keywords);
        if ((is_taken = !PyErr_Occurred() && lane.helper && lane.entry_count < BATCH_CALLS)) {
            lane.entries[lane.entry_count++] = *entry;
            entry->count = 0, entry->arguments = entry->keywords = NULL;
            checking.counts[CHECKED]++;
        }
    }
    leave(helper, 1);
    return is_taken;
}

int lane_end(Check *check, PyObject *result) {
    if (!lane.helper) return 0;
    Entry own, *entry = check->entry ? check->entry : &own;
    int is_plain = check->entry || note_inputs(entry, check, check->operands, check->count);
    PyObject *output = is_plain ? output_of(check, result) : NULL;
    int is_done = output && finish(check, entry, output);
    Py_XDECREF(output);
    clear_entry(entry);
    return is_done || PyErr_Occurred();
}

void close_lane(void) {
    while (lane.entry_count) clear_entry(&lane.entries[--lane.entry_count]);
    memset(lane.remembered, 0, sizeof lane.remembered);
    lane.record_count = 0;
    lane.batch++;
    Py_CLEAR(lane.helper);
}
