/* Rows of an RMM log to arrays and back. Only the usual spellings are parsed here;
 * layout.py deals with the rest. The callers make the arrays, with the types named below. */

#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "actions.h"
#include "arrays.h"

#define NS_PER_S 1000000000LL
#define LONGEST_FIELDS 80 /* the time, action, pointer and size of a row, with their commas */

typedef struct {
    const char *at, *end;
} Text;

/* ROW in scan.py. An action of 0 marks a line left to Python. */
typedef struct {
    int64_t offset, line, time_ns, nbytes;
    uint64_t address, lane_key;
    int32_t action, lane_id;
} Row;

/* KNOWN_LANE in scan.py: a cache, in which a key's place is its remainder. */
typedef struct {
    uint64_t key;
    int64_t lane_id;
} KnownLane;

static bool is_digit(char c) { return (unsigned)(c - '0') <= 9; }

/* These take a value from the start of the text, and move past it. A line is always followed by a
 * byte that no value has in it: its ending, or the NUL after the data. */

static bool take_word(Text *text, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(text->end - text->at) < length || memcmp(text->at, word, length)) return false;
    text->at += length;
    return true;
}

static bool take_decimal(Text *text, int least, int most, int64_t *value) {
    const char *start = text->at, *at = start;
    uint64_t sum = 0;
    for (; is_digit(*at); at++) sum = sum * 10 + (unsigned)(*at - '0');
    *value = (int64_t)sum;
    text->at = at;
    return at - start >= least && at - start <= most;
}

static uint8_t hex_digits[256]; /* a digit's value plus one */

static bool take_pointer(Text *text, uint64_t *value) {
    *value = 0;
    if (!take_word(text, "0x")) return take_word(text, "(nil)") || take_word(text, "0");
    const char *start = text->at, *at = start;
    uint64_t sum = 0;
    for (unsigned digit; (digit = hex_digits[(uint8_t)*at]); at++) sum = sum << 4 | (digit - 1);
    *value = sum;
    text->at = at;
    return at > start && at - start <= 16;
}

/* HH:MM:SS.ffffff with any fraction, or MM:SS.f as Excel saves it. */
static bool take_clock(Text *text, char separator, int64_t *time_ns) {
    int64_t hours = 0, minutes, seconds, fraction = 0;
    if (!(take_decimal(text, 1, 2, &minutes) && take_word(text, ":") &&
          take_decimal(text, 2, 2, &seconds))) {
        return false;
    }
    bool has_hours = take_word(text, ":");
    if (has_hours) {
        hours = minutes;
        minutes = seconds;
        if (!take_decimal(text, 2, 2, &seconds)) return false;
    }
    if (take_word(text, ".") || take_word(text, ":") ||
        (separator != ',' && take_word(text, ","))) {
        const char *start = text->at;
        if (!take_decimal(text, 1, 9, &fraction)) return false;
        for (ptrdiff_t digits = text->at - start; digits < 9; digits++) fraction *= 10;
    } else if (!has_hours) {
        return false;
    }
    *time_ns = ((hours * 60 + minutes) * 60 + seconds) * NS_PER_S + fraction;
    return hours < 24 && minutes < 60 && seconds < 60;
}

static int32_t take_action(Text *text) {
    if (take_word(text, "free")) return ACTION_FREE;
    if (!take_word(text, "allocate")) return 0;
    return take_word(text, " failure") ? ACTION_FAILURE : ACTION_ALLOCATE;
}

static bool take_field(Text *text, char terminator, uint64_t *hash) {
    const char *at = text->at;
    uint64_t mixed = *hash + 1;
    for (; at < text->end && *at != terminator; at++) {
        mixed = (mixed ^ (uint8_t)*at) * 0x9E3779B97F4A7C15u;
    }
    *hash = mixed ^ (mixed >> 32);
    text->at = at;
    return true;
}

/* A logger's prefix, such as "INFO ", ends up in the first field, and may differ on every line. */
static bool take_thread(Text *text, char terminator, uint64_t *hash) {
    const char *at = text->at;
    for (; at < text->end && *at != terminator; at++) {
        if (!is_digit(*at) && at[1] == ' ' && is_digit(at[2])) text->at = at;
    }
    return take_field(text, terminator, hash);
}

/* `roles` has a letter per column: thread (h), time, action, pointer, size, any other column of
 * the lane (l), or '-' to pass over. */
static bool read_row(Text line, const char *roles, char separator, Row *row) {
    uint64_t unused = 0;
    row->time_ns = -1;
    row->lane_key = 0;
    for (;; line.at++) {
        char role = *roles++, terminator = take_word(&line, "\"") ? '"' : separator;
        uint64_t *hash = role == '-' ? &unused : &row->lane_key;
        bool taken = role == 't'   ? take_clock(&line, terminator, &row->time_ns)
                     : role == 'h' ? take_thread(&line, terminator, hash)
                     : role == 'a' ? (row->action = take_action(&line))
                     : role == 'p' ? take_pointer(&line, &row->address)
                     : role == 's' ? take_decimal(&line, 1, 15, &row->nbytes)
                                   : take_field(&line, terminator, hash);
        if (!taken || (terminator == '"' && !take_word(&line, "\""))) return false;
        if (line.at == line.end) return !*roles;
        if (!*roles || *line.at != separator) return false;
    }
}

static bool has_telling_word(Text field) {
    for (; field.end - field.at >= 4; field.at++) {
        uint32_t word;
        memcpy(&word, field.at, 4);
        word |= 0x20202020;
        if (!memcmp(&word, "allo", 4) || !memcmp(&word, "free", 4) || !memcmp(&word, "size", 4) ||
            !memcmp(&word, "poin", 4)) {
            return true;
        }
    }
    return false;
}

/* Every header and row, however it is spelled, has a field without digits that holds "alloc",
 * "free", "size" or "pointer". Spark's own lines have such words too, but among numbers. */
static bool may_matter(Text line) {
    bool digits = false;
    for (const char *start = line.at, *at = start; at <= line.end; at++) {
        digits |= is_digit(*at);
        if (at < line.end && *at != ',' && *at != ';' && *at != '\t' && *at != '|') continue;
        if (!digits && has_telling_word((Text){start, at})) return true;
        start = at + 1;
        digits = false;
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
    PyObject *data, *given[2];
    Arrays arrays;
    Py_ssize_t offset, count = 0, lines = 0, foreign = 0, first_foreign = -1;
    const char *roles;
    char separator;
    if (!PyArg_ParseTuple(args, "SnycOO", &data, &offset, &roles, &separator, given, given + 1)) {
        return NULL;
    }
    start_arrays(&arrays, given);
    const KnownLane *cache = take_input(&arrays, "known_lanes", RECORDS(KnownLane), ANY_LENGTH);
    size_t cache_mask = (size_t)arrays.length - 1;
    require(&arrays, arrays.length && !(arrays.length & cache_mask),
            "the length of known_lanes must be a power of two");
    Row *rows = take_output(&arrays, "rows", RECORDS(Row), ANY_LENGTH);
    Py_ssize_t capacity = arrays.length;
    require(&arrays, is_within(offset, PyBytes_GET_SIZE(data) + 1), "the offset is out of range");
    if (arrays.failed) return release_arrays(&arrays);
    const char *start = PyBytes_AS_STRING(data), *at = start + offset;
    const char *end = start + PyBytes_GET_SIZE(data);

    Py_BEGIN_ALLOW_THREADS
    const char *newline = find(at, end, '\n');
    for (; at < end && count < capacity; lines++) {
        if (newline < at) newline = find(at, end, '\n');
        Text line = {at, find(at, newline, '\r')};
        at = line.end + (line.end + 1 == newline ? 2 : 1);
        Row *row = &rows[count];
        row->offset = line.at - start;
        row->line = lines;
        if (*roles && read_row(line, roles, separator, row)) {
            const KnownLane *known = &cache[row->lane_key & cache_mask];
            row->lane_id = known->key == row->lane_key ? (int32_t)known->lane_id : -1;
            count++;
        } else if (may_matter(line)) {
            row->action = 0;
            row->lane_id = -1;
            count++;
        } else if (!is_blank(line) && !foreign++) {
            first_foreign = lines;
        }
    }
    Py_END_ALLOW_THREADS
    offset = Py_MIN(at, end) - start;
    Py_XDECREF(release_arrays(&arrays));
    return Py_BuildValue("nnnnn", count, offset, lines, foreign, first_foreign);
}

static char *put_digits(char *out, uint64_t value, unsigned base, int least) {
    char digits[20];
    int count = 0;
    for (; value || count < least; value /= base) {
        digits[count++] = "0123456789abcdef"[value % base];
    }
    while (count) *out++ = digits[--count];
    return out;
}

static char *put_bytes(char *out, PyObject *bytes) {
    return mempcpy(out, PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes));
}

static bool is_pair_of_bytes(PyObject *pair) {
    return PyTuple_Check(pair) && PyTuple_GET_SIZE(pair) == 2 &&
           PyBytes_Check(PyTuple_GET_ITEM(pair, 0)) && PyBytes_Check(PyTuple_GET_ITEM(pair, 1));
}

/* The columns of the array that writer.py passes in. */
typedef struct {
    uint64_t clock_us, action, address, nbytes, lane_id;
} Event;

static PyObject *format(PyObject *module, PyObject *args) {
    static const char *const actions[] = {",allocate,0x", ",free,0x", ",allocate failure,0x"};
    PyObject *given, *lanes, *text = NULL;
    Arrays arrays;
    if (!PyArg_ParseTuple(args, "OO!", &given, &PyList_Type, &lanes)) return NULL;
    start_arrays(&arrays, &given);
    const Event *events = take_input(&arrays, "events", UINT64_ROWS(Event), ANY_LENGTH);
    if (arrays.failed) goto done;
    const Event *end = events + arrays.length;
    Py_ssize_t room = 0;
    for (const Event *event = events; event < end; event++) {
        bool is_known = event->lane_id < (uint64_t)PyList_GET_SIZE(lanes) && event->action - 1 <= 2;
        if (!require(&arrays, is_known, "an event has an unknown lane or action")) goto done;
        PyObject *ends = PyList_GET_ITEM(lanes, event->lane_id);
        if (!require(&arrays, is_pair_of_bytes(ends), "a lane must be a pair of bytes")) goto done;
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
    Py_XDECREF(release_arrays(&arrays));
    return text;
}

static PyMethodDef methods[] = {
    {"parse", parse, METH_VARARGS, "Fills rows from the lines of a log."},
    {"format", format, METH_VARARGS, "The lines of a log for these events."},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_rows", NULL, -1, methods};

PyMODINIT_FUNC PyInit__rows(void) {
    for (int value = 0; value < 16; value++) {
        hex_digits[(int)"0123456789abcdef"[value]] = hex_digits[(int)"0123456789ABCDEF"[value]] =
            (uint8_t)(value + 1);
    }
    return PyModule_Create(&definition);
}
