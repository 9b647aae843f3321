/* Rows of an RMM log to arrays and back. Only rows spelled as RMM spells them are parsed here;
 * layout.py deals with the rest. The callers make the arrays, with the types named below. */

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <strings.h>

#include "actions.h"

#define NS_PER_S 1000000000LL
#define LONGEST_FIELDS 80 /* the time, action, pointer and size of a row, with their commas */

typedef struct {
    const char *at, *end;
} Text;

/* ROW in scan.py. An action of 0 marks a line left to Python. */
typedef struct {
    int64_t offset, line, time_ns, nbytes;
    uint64_t address, lane_key, action;
} Row;

static bool is_word(Text text, const char *word) {
    size_t length = strlen(word);
    return (size_t)(text.end - text.at) == length && !strncasecmp(text.at, word, length);
}

static bool read_decimal(Text text, int64_t *value) {
    if (text.at == text.end || text.end - text.at > 15) return false;
    for (*value = 0; text.at < text.end; text.at++) {
        if (*text.at < '0' || *text.at > '9') return false;
        *value = *value * 10 + (*text.at - '0');
    }
    return true;
}

static bool read_pointer(Text text, uint64_t *value) {
    *value = 0;
    if (text.end - text.at < 3 || text.at[0] != '0' || (text.at[1] | 32) != 'x') {
        return is_word(text, "(nil)") || is_word(text, "0");
    }
    unsigned wrong = text.end - text.at > 18;
    for (text.at += 2; text.at < text.end; text.at++) { /* no branches: digits are random */
        unsigned c = (unsigned char)*text.at;
        wrong |= (c - '0' > 9) & ((c | 32) - 'a' > 5);
        *value = *value << 4 | ((c & 15) + 9 * (c >> 6));
    }
    return !wrong;
}

/* HH:MM:SS.ffffff, or with a colon before the fraction. */
static bool read_clock(Text text, int64_t *time_ns) {
    const char *at = text.at;
    int64_t hours, minutes, seconds, micros;
    if (text.end - at != 15 || at[2] != ':' || at[5] != ':' || (at[8] != '.' && at[8] != ':') ||
        !read_decimal((Text){at, at + 2}, &hours) ||
        !read_decimal((Text){at + 3, at + 5}, &minutes) ||
        !read_decimal((Text){at + 6, at + 8}, &seconds) ||
        !read_decimal((Text){at + 9, at + 15}, &micros)) {
        return false;
    }
    *time_ns = ((hours * 60 + minutes) * 60 + seconds) * NS_PER_S + micros * 1000;
    return hours < 24 && minutes < 60 && seconds <= 60;
}

static uint64_t read_action(Text text) {
    return is_word(text, "allocate")           ? ACTION_ALLOCATE
           : is_word(text, "free")             ? ACTION_FREE
           : is_word(text, "allocate failure") ? ACTION_FAILURE
                                               : 0;
}

static uint64_t hash_field(uint64_t hash, Text text) {
    for (; text.at < text.end; text.at++) {
        hash = (hash ^ (unsigned char)*text.at) * 0x9E3779B97F4A7C15u;
        hash ^= hash >> 29;
    }
    return (hash ^ 256) * 0x9E3779B97F4A7C15u;
}

/* `roles` has a letter per column: time, action, pointer, size, lane, or '-' to pass over. */
static bool read_row(Text line, const char *roles, char separator, Row *row) {
    row->time_ns = -1;
    row->lane_key = 0;
    for (; *roles; roles++) {
        if (line.at > line.end) return false;
        Text field = {line.at, line.at};
        while (field.end < line.end && *field.end != separator) field.end++;
        line.at = field.end + 1;
        if (field.at < field.end && *field.at == '"') return false;
        if (*roles == 'l') row->lane_key = hash_field(row->lane_key, field);
        if (*roles == 't' && !read_clock(field, &row->time_ns)) return false;
        if (*roles == 'p' && !read_pointer(field, &row->address)) return false;
        if (*roles == 's' && !read_decimal(field, &row->nbytes)) return false;
        if (*roles == 'a' && !(row->action = read_action(field))) return false;
    }
    return line.at > line.end;
}

/* Every header and row, however it is spelled, has one of these words. */
static bool may_matter(Text line) {
    for (const char *at = line.at; at + 4 <= line.end; at++) {
        uint32_t word;
        memcpy(&word, at, 4);
        word |= 0x20202020;
        if (!memcmp(&word, "allo", 4) || !memcmp(&word, "free", 4) || !memcmp(&word, "size", 4)) {
            return true;
        }
    }
    return false;
}

static bool is_blank(Text line) {
    while (line.at < line.end && *line.at && strchr(" \t,;|\"", *line.at)) line.at++;
    return line.at == line.end;
}

static const char *find(const char *at, const char *end, char wanted) {
    const char *found = memchr(at, wanted, (size_t)(end - at));
    return found ? found : end;
}

static PyObject *parse(PyObject *module, PyObject *args) {
    Py_buffer data, out;
    Py_ssize_t offset, count = 0, lines = 0, foreign = 0, first_foreign = -1;
    const char *roles;
    char separator;
    if (!PyArg_ParseTuple(args, "y*nycw*", &data, &offset, &roles, &separator, &out)) return NULL;
    const char *start = data.buf, *at = start + offset, *end = start + data.len;
    Py_ssize_t capacity = out.len / (Py_ssize_t)sizeof(Row);

    Py_BEGIN_ALLOW_THREADS
    const char *newline = find(at, end, '\n');
    for (; at < end && count < capacity; lines++) {
        if (newline < at) newline = find(at, end, '\n');
        Text line = {at, find(at, newline, '\r')};
        at = line.end + (line.end + 1 == newline ? 2 : 1);
        Row *row = (Row *)out.buf + count;
        row->offset = line.at - start;
        row->line = lines;
        if (*roles && read_row(line, roles, separator, row)) {
            count++;
        } else if (may_matter(line)) {
            row->action = 0;
            count++;
        } else if (!is_blank(line) && !foreign++) {
            first_foreign = lines;
        }
    }
    Py_END_ALLOW_THREADS
    offset = Py_MIN(at - start, data.len);
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return Py_BuildValue("nnnnn", count, offset, lines, foreign, first_foreign);
}

static char *put_digits(char *out, uint64_t value, unsigned base, int least) {
    char digits[20];
    int count = 0;
    for (; value || count < least; value /= base) digits[count++] = "0123456789abcdef"[value % base];
    while (count) *out++ = digits[--count];
    return out;
}

static char *put_bytes(char *out, PyObject *bytes) {
    return mempcpy(out, PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes));
}

/* The columns of the array that writer.py passes in. */
typedef struct {
    uint64_t clock_us, action, address, nbytes, lane_id;
} Event;

static PyObject *format(PyObject *module, PyObject *args) {
    static const char *const actions[] = {",allocate,0x", ",free,0x", ",allocate failure,0x"};
    Py_buffer given;
    PyObject *lanes, *text = NULL;
    if (!PyArg_ParseTuple(args, "y*O!", &given, &PyList_Type, &lanes)) return NULL;
    const Event *events = given.buf, *end = events + given.len / (Py_ssize_t)sizeof(Event);
    Py_ssize_t room = 0;
    for (const Event *event = events; event < end; event++) {
        if (event->lane_id >= (uint64_t)PyList_GET_SIZE(lanes) || event->action - 1 > 2) {
            PyErr_SetString(PyExc_ValueError, "an event has an unknown lane or action");
            goto done;
        }
        PyObject *ends = PyList_GET_ITEM(lanes, event->lane_id);
        room += PyBytes_GET_SIZE(PyTuple_GET_ITEM(ends, 0)) + LONGEST_FIELDS +
                PyBytes_GET_SIZE(PyTuple_GET_ITEM(ends, 1));
    }
    if (!(text = PyBytes_FromStringAndSize(NULL, room))) goto done;
    char *out = PyBytes_AS_STRING(text);
    for (const Event *event = events; event < end; event++) {
        PyObject *ends = PyList_GET_ITEM(lanes, event->lane_id);
        uint64_t seconds = event->clock_us / 1000000;
        out = put_bytes(out, PyTuple_GET_ITEM(ends, 0));
        out = stpcpy(put_digits(out, seconds / 3600 % 24, 10, 2), ":");
        out = stpcpy(put_digits(out, seconds / 60 % 60, 10, 2), ":");
        out = stpcpy(put_digits(out, seconds % 60, 10, 2), ".");
        out = stpcpy(put_digits(out, event->clock_us % 1000000, 10, 6), actions[event->action - 1]);
        out = stpcpy(put_digits(out, event->address, 16, 1), ",");
        out = put_bytes(put_digits(out, event->nbytes, 10, 1), PyTuple_GET_ITEM(ends, 1));
    }
    _PyBytes_Resize(&text, out - PyBytes_AS_STRING(text));
done:
    PyBuffer_Release(&given);
    return text;
}

static PyMethodDef methods[] = {
    {"parse", parse, METH_VARARGS, "Fills rows from the lines of a log."},
    {"format", format, METH_VARARGS, "The lines of a log for these events."},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_rows", NULL, -1, methods};
PyMODINIT_FUNC PyInit__rows(void) { return PyModule_Create(&definition); }
