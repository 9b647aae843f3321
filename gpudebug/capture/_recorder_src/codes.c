/* The code objects that stacks name. They are kept alive, so that an instruction's address stays
 * unique.
 *
 * A thread without the GIL cannot take a reference. It only lists the code, which its own frame
 * holds for now, and the reference is taken later: at the latest when the code is about to die. */

#include "recorder.h"

enum { LONGEST_ESCAPE = sizeof "\\udc80" };

/* As UTF-8 with "backslashreplace", up to any zero, and then a zero. Returns the size. `out` may
 * be NULL. */
static size_t encode(PyObject *text, uint8_t *out) {
    size_t size = 0;
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++) {
        Py_UCS4 point = PyUnicode_READ_CHAR(text, i);
        if (!point) break;
        uint8_t bytes[LONGEST_ESCAPE] = {(uint8_t)point};
        int count = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
        if (Py_UNICODE_IS_SURROGATE(point)) {
            count = snprintf((char *)bytes, sizeof bytes, "\\u%04x", (uint16_t)point);
        } else if (count > 1) {
            for (int at = count - 1; at > 0; at--, point >>= 6) bytes[at] = 0x80 | (point & 0x3F);
            bytes[0] = (uint8_t)(0xFF00 >> count | point);
        }
        if (out) memcpy(out + size, bytes, count);
        size += count;
    }
    if (out) out[size] = 0;
    return size + 1;
}

/* A code record is the byte 1, the file name, a zero, the function name and a zero. */
static int write_code(Recorder *recorder, PyCodeObject *code) {
    size_t file_size = encode(code->co_filename, NULL), name_size = encode(code->co_qualname, NULL);
    uint8_t *record = reserve(recorder, &recorder->logs[CODES_LOG], 1 + file_size + name_size);
    if (!record) return -1;
    encode(code->co_filename, record + 1);
    encode(code->co_qualname, record + 1 + file_size);
    mapped_log_publish(record, 1);
    return 0;
}

static int list_code(Codes *codes, PyCodeObject *code) {
    if (codes->count == codes->capacity) {
        PyObject **grown = realloc(codes->objects, (2 * codes->count + 64) * sizeof *grown);
        if (!grown) return -1;
        codes->objects = grown;
        codes->capacity = 2 * codes->count + 64;
    }
    codes->objects[codes->count++] = (PyObject *)code;
    return 0;
}

int32_t code_id_of(Recorder *recorder, PyCodeObject *code) {
    int32_t id = (int32_t)int_map_get(&recorder->code_ids, (uintptr_t)code, 0);
    if (id >= 0) return id;
    id = (int32_t)recorder->code_ids.count;
    if (list_code(&recorder->codes, code) < 0 || write_code(recorder, code) < 0 ||
        int_map_put(&recorder->code_ids, (uintptr_t)code, 0, id) < 0) {
        if (!recorder->error) recorder->error = ENOMEM;
    }
    return id;
}

PyObject *codes_since(Recorder *recorder, PyObject *argument) {
    Py_ssize_t first;
    if (!PyArg_Parse(argument, "n", &first)) return NULL;
    lock_logs();
    keep_codes(&recorder->codes);
    Py_ssize_t count = (Py_ssize_t)recorder->codes.count;
    unlock_logs();
    if (first < 0 || first > count) return PyErr_Format(PyExc_IndexError, "there is no code %zd", first);
    PyObject *list = PyList_New(count - first); /* not under the lock: it may start a collection */
    lock_logs();
    for (Py_ssize_t i = first; list && i < count; i++) {
        PyList_SET_ITEM(list, i - first, Py_NewRef(recorder->codes.objects[i]));
    }
    unlock_logs();
    return list;
}

void release_codes(Codes *codes) {
    while (codes->kept) Py_DECREF(codes->objects[--codes->kept]);
    free(codes->objects);
}

static destructor free_code; /* CPython's, while ours stands in for it */

static void keep_all_codes(void) {
    lock_logs();
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) keep_codes(&recorder->codes);
    unlock_logs();
}

/* The collector does not track code objects, so one that has not been taken apart can live on. */
static void keep_or_free_code(PyObject *code) {
    keep_all_codes();
    if (!Py_REFCNT(code)) free_code(code);
}

void guard_listed_codes(void) {
    if (free_code) return;
    free_code = PyCode_Type.tp_dealloc;
    PyCode_Type.tp_dealloc = keep_or_free_code;
}

void stop_guarding_listed_codes(void) {
    keep_all_codes();
    if (PyCode_Type.tp_dealloc != keep_or_free_code) return; /* it was wrapped in turn */
    PyCode_Type.tp_dealloc = free_code;
    free_code = NULL;
}
