/* Checks that a pickle builds only plain data, within limits, before Python's unpickler runs it.
 * The unpickler believes the lengths and memo indices that it reads, and hashes whatever is used
 * as a key, so a few bytes could otherwise take all the memory, or hours, or the C stack. */

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

/* All that is known of a value: whether it is a fit key, or else how deeply it nests. */
enum { KEY = 0, SCALAR = 1, FLAT_CONTAINER = 2, MARK = 255 };

typedef struct {
    const uint8_t *at, *end;
    uint8_t *stack, *memo; /* each as long as the pickle: an opcode adds at most one entry */
    size_t height, memo_count;
    Py_ssize_t containers, max_containers, max_depth;
    const char *problem;
} Check;

static void refuse(Check *check, const char *problem) {
    if (!check->problem) check->problem = problem;
}

static void skip(Check *check, uint64_t length) {
    if (length > (uint64_t)(check->end - check->at)) refuse(check, "cut");
    else check->at += length;
}

static uint64_t number(Check *check, int width) {
    uint64_t value = 0;
    skip(check, width);
    for (int i = 1; i <= width && !check->problem; i++) value = value << 8 | check->at[-i];
    return value;
}

static void push(Check *check, uint8_t value, uint64_t argument_length) {
    skip(check, argument_length);
    check->stack[check->height++] = value;
}

static void push_container(Check *check, uint8_t depth) {
    if (++check->containers > check->max_containers) refuse(check, "many");
    push(check, depth, 0);
}

/* Takes `count` items, or all back to the mark if it is -1. Returns their container's depth. */
static uint8_t pop_items(Check *check, Py_ssize_t count, bool pairs) {
    uint8_t depth = FLAT_CONTAINER;
    for (Py_ssize_t taken = 0; taken != count; taken++) {
        uint8_t item = check->height ? check->stack[check->height - 1] : MARK;
        if (item == MARK && (count >= 0 || !check->height)) refuse(check, "damaged");
        if (check->problem) break;
        check->height--;
        if (item == MARK) break;
        if (pairs && taken % 2 && item != KEY) refuse(check, "key");
        depth = Py_MAX(depth, item + 1);
    }
    if (depth - SCALAR > check->max_depth) refuse(check, "deep");
    return depth;
}

static void fill(Check *check, Py_ssize_t count, bool pairs) {
    uint8_t depth = pop_items(check, count, pairs);
    if (!check->height || check->stack[check->height - 1] == MARK) refuse(check, "damaged");
    else check->stack[check->height - 1] = Py_MAX(check->stack[check->height - 1], depth);
}

static void remember(Check *check, uint64_t index) {
    if (!check->height || check->stack[check->height - 1] == MARK || index > check->memo_count) {
        refuse(check, "damaged");
    } else {
        check->memo[index] = check->stack[check->height - 1];
        check->memo_count += index == check->memo_count;
    }
}

static void recall(Check *check, uint64_t index) {
    if (index >= check->memo_count) refuse(check, "damaged");
    else push(check, check->memo[index], 0);
}

/* Returns whether the pickle goes on. The names are those of `pickletools`. */
static bool step(Check *check) {
    uint64_t length;
    switch (number(check, 1)) {
    case '.': /* STOP */ return false;
    case 0x80: /* PROTO */ skip(check, 1); break;
    case 0x95: /* FRAME */
        length = number(check, 8);
        if (length > (uint64_t)(check->end - check->at)) refuse(check, "cut");
        break;
    case '(': /* MARK */ push(check, MARK, 0); break;
    case 'N': case 0x88: case 0x89: /* NONE, NEWTRUE, NEWFALSE */ push(check, KEY, 0); break;
    case 'K': /* BININT1 */ push(check, KEY, 1); break;
    case 'M': /* BININT2 */ push(check, KEY, 2); break;
    case 'J': /* BININT */ push(check, KEY, 4); break;
    case 'G': /* BINFLOAT */ push(check, SCALAR, 8); break;
    case 0x8a: case 'C': /* LONG1, SHORT_BINBYTES */ push(check, SCALAR, number(check, 1)); break;
    case 'B': /* BINBYTES */ push(check, SCALAR, number(check, 4)); break;
    case 0x8c: /* SHORT_BINUNICODE */ push(check, KEY, number(check, 1)); break;
    case 'X': /* BINUNICODE */ push(check, KEY, number(check, 4)); break;
    case ']': case '}': case ')': /* EMPTY_* */ push_container(check, FLAT_CONTAINER); break;
    case 0x85: /* TUPLE1 */ push_container(check, pop_items(check, 1, false)); break;
    case 0x86: /* TUPLE2 */ push_container(check, pop_items(check, 2, false)); break;
    case 0x87: /* TUPLE3 */ push_container(check, pop_items(check, 3, false)); break;
    case 't': /* TUPLE */ push_container(check, pop_items(check, -1, false)); break;
    case 'a': /* APPEND */ fill(check, 1, false); break;
    case 'e': /* APPENDS */ fill(check, -1, false); break;
    case 's': /* SETITEM */ fill(check, 2, true); break;
    case 'u': /* SETITEMS */ fill(check, -1, true); break;
    case 0x94: /* MEMOIZE */ remember(check, check->memo_count); break;
    case 'q': /* BINPUT */ remember(check, number(check, 1)); break;
    case 'r': /* LONG_BINPUT */ remember(check, number(check, 4)); break;
    case 'h': /* BINGET */ recall(check, number(check, 1)); break;
    case 'j': /* LONG_BINGET */ recall(check, number(check, 4)); break;
    default: refuse(check, "opcode");
    }
    return !check->problem;
}

static PyObject *first_problem(PyObject *module, PyObject *args) {
    Py_buffer data;
    Check check = {0};
    if (!PyArg_ParseTuple(args, "y*nn", &data, &check.max_containers, &check.max_depth)) {
        return NULL;
    }
    check.max_depth = Py_MIN(check.max_depth, MARK - 4);
    const uint8_t *start = check.at = data.buf, *opcode;
    check.end = start + data.len;
    check.stack = malloc((size_t)data.len + 1);
    check.memo = malloc((size_t)data.len + 1);
    PyObject *result;
    if (check.stack && check.memo) {
        Py_BEGIN_ALLOW_THREADS
        do opcode = check.at;
        while (step(&check));
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("sn", check.problem, (Py_ssize_t)(opcode - start));
    } else {
        result = PyErr_NoMemory();
    }
    free(check.stack);
    free(check.memo);
    PyBuffer_Release(&data);
    return result;
}

static PyMethodDef methods[] = {
    {"first_problem", first_problem, METH_VARARGS, "What is wrong with a pickle, and where."},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_plain_pickle", NULL, -1, methods};
PyMODINIT_FUNC PyInit__plain_pickle(void) { return PyModule_Create(&definition); }
