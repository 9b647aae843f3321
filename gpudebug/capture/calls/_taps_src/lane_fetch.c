/* Judges a batch of the lane's calls, once their statistics have come from the device. */
#include "lane.h"

static double from_key(uint64_t key) {
    key ^= key >> 63 ? 1ull << 63 : ~0ull;
    return (union { uint64_t bits; double value; }){key}.value;
}

/* As `decode` of kernels.py. */
static void resolve(Measured *measured, const char *records) {
    if (measured->record < 0) return;
    Record r;
    memcpy(&r, records + measured->record * sizeof r, sizeof r);
    int64_t finite = measured->view.size - r.nans - r.posinfs - r.neginfs;
    measured->found = (Statistics){NAN, NAN, NAN, NAN, r.nans, r.posinfs, r.neginfs, r.zeros,
                                   ~r.first_nan, ~r.first_inf, r.checksum};
    measured->record = FETCHED;
    if (!finite) return;
    Statistics *found = &measured->found;
    found->min = from_key(~r.low), found->max = from_key(r.high);
    found->mean = r.sum / finite + r.huge_sum / finite * 0x1p600;
    found->l2_norm = hypot(hypot(sqrt(r.squares), sqrt(r.huge_squares) * 0x1p600),
                           sqrt(r.tiny_squares) / 0x1p600);
}

static int operand_range(const Entry *entry, int position, Range *range) {
    for (const Tensor *tensor = entry->tensors; tensor < entry->tensors + entry->input_count;
         tensor++) {
        const Measured *m = &tensor->measured;
        if (tensor->position == position)
            return *range = (Range){m->found.min, m->found.max, m->view.size}, 1;
    }
    return position < PyList_GET_SIZE(entry->arguments) &&
           number_range(PyList_GET_ITEM(entry->arguments, position), range);
}

static int is_healthy(const Entry *entry) {
    for (int i = 0; i < entry->count; i++) {
        if (!is_finite(&entry->tensors[i].measured.found)) return 0;
    }
    Place *place = &places[entry->head.place_id];
    int type = entry->count > entry->input_count
                   ? entry->tensors[entry->input_count].measured.view.type
                   : NPY_BOOL;
    Range a, b = {0, 0, 1};
    if (!PyTypeNum_ISINTEGER(type) || !place->arithmetic || place->flags & HAS_WRAPPED ||
        !operand_range(entry, first_operand(place), &a) ||
        (is_binary(place->arithmetic) && !operand_range(entry, 1, &b)) ||
        fits(place->arithmetic, a, b, type)) {
        return 1;
    }
    place->flags |= AVOIDS_LANE;
    return 0;
}

static void write_entry(const Entry *entry) {
    for (int i = 0; i < entry->count; i++) {
        const Measured *m = &entry->tensors[i].measured;
        Row *row = mapped_log_reserve(&checking.rows, sizeof *row);
        if (!row) return;
        *row = (Row){entry->head.call_id, entry->head.step, entry->head.time_ns, .found = m->found};
        memcpy(row->shape, m->view.shape, sizeof row->shape);
        int is_input = i < entry->input_count;
        row->place = entry->head.place_id, row->slot = is_input ? i : 0;
        row->name = is_input ? name_of_operand(entry->tensors[i].position) : NAME_TARGET;
        row->type = m->view.type, row->ndim = m->view.ndim, row->device = lane.device + 1;
        row->is_measured = m->record == FETCHED,
        row->note = row->is_measured ? NOTE_NONE : NOTE_RATIONED;
        mapped_log_publish(&row->io, is_input ? ROW_INPUT : ROW_OUTPUT);
    }
}

static PyObject *describe_entry(const Entry *entry, const char *claims, uint64_t slot_claim) {
    int slot = entry->is_large && slot_claim == entry->ticket ? 0 : -1;
    for (int i = 0; !entry->is_large && i < SMALL_SLOTS; i++) {
        if (!memcmp(claims + 8 * i, &entry->ticket, 8)) slot = i;
    }
    PyObject *tensors = PyList_New(0);
    for (const Tensor *tensor = entry->tensors; tensors && tensor < entry->tensors + entry->count;
         tensor++) {
        const Measured *m = &tensor->measured;
        PyObject *item = Py_BuildValue(
            "ONNNiiiKi", or_none(tensor->twin), PyArray_DescrFromType(m->view.type),
            PyArray_IntTupleFromIntp(m->view.ndim, (const npy_intp *)m->view.shape),
            m->record == FETCHED ? tuple_of_statistics(&m->found) : Py_NewRef(Py_None),
            tensor->position, tensor->is_whole, tensor->is_written,
            (unsigned long long)tensor->copy + slot * SMALL_SLOT_BYTES,
            slot < 0 ? NOT_KEPT : tensor->kept);
        if (!item || PyList_Append(tensors, item) < 0) Py_CLEAR(tensors);
        Py_XDECREF(item);
    }
    return Py_BuildValue("NLOOiN", head_of(&entry->head, 1, 0), (long long)entry->ended_ns,
                         entry->arguments, or_none(entry->keywords), entry->input_count, tensors);
}

/* For Python. These are described in _taps.pyi. */

static PyObject *py_open_lane(PyObject *module, PyObject *arguments) {
    PyObject *helper, *array_type;
    long device;
    unsigned long long memory, slot, claim, slot_bytes;
    if (!PyArg_ParseTuple(arguments, "OO!l(KKKK)", &helper, &PyType_Type, &array_type,
                          &device, &memory, &slot, &claim, &slot_bytes)) {
        return NULL;
    }
    if (!checking.checker) return PyErr_Format(PyExc_RuntimeError, "calls are not being checked");
    close_lane();
    lane.device = device, lane.memory = memory, lane.slot = slot;
    lane.slot_claim = claim, lane.slot_bytes = slot_bytes;
    Py_XSETREF(lane.array_type, (PyTypeObject *)Py_NewRef(array_type));
    lane.helper = Py_NewRef(helper);
    Py_RETURN_NONE;
}

static PyObject *py_lane_bytes_used(PyObject *module, PyObject *unused) {
    return PyLong_FromLong(LANE_CLAIMS_BYTES + lane.record_count * sizeof(Record));
}

static PyObject *py_settle_lane(PyObject *module, PyObject *arguments) {
    Py_buffer downloaded;
    unsigned long long slot_claim;
    if (!PyArg_ParseTuple(arguments, "y*K", &downloaded, &slot_claim)) return NULL;
    int is_whole = (size_t)downloaded.len >= LANE_CLAIMS_BYTES + lane.record_count * sizeof(Record);
    PyObject *suspects =
        is_whole ? PyList_New(0) : PyErr_Format(PyExc_ValueError, "records are missing");
    const char *claims = downloaded.buf, *records = claims + LANE_CLAIMS_BYTES;
    for (Entry *entry = lane.entries; suspects && entry < lane.entries + lane.entry_count;
         entry++) {
        for (int i = 0; i < entry->count; i++) resolve(&entry->tensors[i].measured, records);
        if (entry->count > entry->input_count) {
            Statistics *found = &entry->tensors[entry->input_count].measured.found;
            places[entry->head.place_id].usual_nans = found->nans;
            places[entry->head.place_id].usual_infs = found->posinfs + found->neginfs;
        }
        if (!is_healthy(entry)) {
            PyObject *suspect = describe_entry(entry, claims, slot_claim);
            if (!suspect || PyList_Append(suspects, suspect) < 0) Py_CLEAR(suspects);
            Py_XDECREF(suspect);
        } else if (entry->head.is_listed) {
            write_entry(entry);
        }
    }
    for (int i = 0; is_whole && i < REMEMBERED; i++) {
        if (lane.remembered[i].view.stamp) resolve(&lane.remembered[i], records);
    }
    PyBuffer_Release(&downloaded);
    if (!is_whole) return NULL;
    while (lane.entry_count) clear_entry(&lane.entries[--lane.entry_count]);
    lane.record_count = 0;
    lane.batch++;
    return suspects;
}

PyMethodDef lane_functions[] = {
    {"open_lane", py_open_lane, METH_VARARGS},
    {"lane_bytes_used", py_lane_bytes_used, METH_NOARGS},
    {"settle_lane", py_settle_lane, METH_VARARGS},
    {NULL},
};
