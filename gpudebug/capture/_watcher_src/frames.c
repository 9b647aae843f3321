/* Copies the Python stack of a thread that may be running, or whose memory may be damaged.
 *
 * A long call can hold the GIL, so this does without. The system makes every read, so a pointer
 * that has gone stale gives an error and not a crash. */

#define Py_BUILD_CORE_MODULE
#include "watcher.h"

#include <sys/uio.h>
#include <unistd.h>

#include "interpreter_frames.h"

enum { MAX_FRAMES = 4096, MAX_CHARACTERS = 1024, NO_LINE = 0 };

int peek(pid_t pid, void *to, const void *from, size_t size) {
    struct iovec local = {to, size}, remote = {(void *)from, size};
    return process_vm_readv(pid, &local, 1, &remote, 1, 0) == (ssize_t)size;
}

static uint8_t *room(Slot *slot, size_t size) {
    if (slot->length + size > sizeof slot->frames) return NULL;
    slot->length += (int32_t)size;
    return slot->frames + slot->length - size;
}

static int copy_text(pid_t pid, Slot *slot, const PyObject *address) {
    PyASCIIObject text;
    if (!peek(pid, &text, address, sizeof text)) return 0;
    int plain = text.ob_base.ob_type == &PyUnicode_Type && text.state.compact &&
                (size_t)text.length <= MAX_CHARACTERS;
    uint8_t width = plain ? text.state.kind : 1;
    uint16_t length = plain ? (uint16_t)text.length : 0;
    size_t start = text.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
    uint8_t *out = room(slot, 3 + (size_t)width * length);
    if (!out) return 0;
    out[0] = width;
    memcpy(out + 1, &length, 2);
    return peek(pid, out + 3, (const char *)address + start, (size_t)width * length);
}

/* Decodes the table of locations. Each entry begins with the only byte that has its top bit set. */
static int32_t line_at(pid_t pid, const PyCodeObject *code, Py_ssize_t index) {
    PyVarObject table;
    if (!peek(pid, &table, code->co_linetable, sizeof table)) return NO_LINE;
    if (table.ob_base.ob_type != &PyBytes_Type) return NO_LINE;
    const char *bytes = (const char *)code->co_linetable + offsetof(PyBytesObject, ob_sval);
    uint32_t line = (uint32_t)code->co_firstlineno, delta = 0;
    int kind = 0, shift = -1; /* -1 unless a line's delta is being read */
    uint8_t piece[1024];
    for (Py_ssize_t at = 0; at < table.ob_size; at++) {
        size_t left = (size_t)(table.ob_size - at), place = (size_t)at % sizeof piece;
        if (!place && !peek(pid, piece, bytes + at, Py_MIN(left, sizeof piece))) return NO_LINE;
        uint8_t byte = piece[place];
        if (byte & 0x80) {
            if (index < 0) break;
            index -= (byte & 7) + 1;
            kind = byte >> 3 & 15;
            delta = 0;
            shift = kind == PY_CODE_LOCATION_INFO_NO_COLUMNS || kind == PY_CODE_LOCATION_INFO_LONG ? 0 : -1;
            if (kind == PY_CODE_LOCATION_INFO_ONE_LINE1) line += 1;
            if (kind == PY_CODE_LOCATION_INFO_ONE_LINE2) line += 2;
        } else if (0 <= shift && shift < 32) {
            delta |= (uint32_t)(byte & 63) << shift;
            shift = byte & 64 ? shift + 6 : -1;
            if (shift < 0) line += delta & 1 ? -(delta >> 1) : delta >> 1;
        }
    }
    return (int32_t)line;
}

static _PyInterpreterFrame *top_frame(pid_t pid, const PyThreadState *address) {
    PyThreadState thread;
    if (!peek(pid, &thread, address, sizeof thread)) return NULL;
#if PY_VERSION_HEX < 0x030D0000
    _PyCFrame cframe;
    if (!peek(pid, &cframe, thread.cframe, sizeof cframe)) return NULL;
    thread.cframe = &cframe;
#endif
    return TOP_FRAME(&thread);
}

static int copy_frame(pid_t pid, Slot *slot, _PyInterpreterFrame *frame) {
    PyCodeObject code;
    if (!peek(pid, &code, CODE_OF(frame), sizeof code)) return 0;
    if (code.ob_base.ob_base.ob_type != &PyCode_Type) return 0;
    uintptr_t first = (uintptr_t)CODE_OF(frame) + offsetof(PyCodeObject, co_code_adaptive);
    Py_ssize_t index = (Py_ssize_t)((uintptr_t)INSTRUCTION_OF(frame) - first) / 2;
    if (index < -1 || index >= code.ob_base.ob_size) return 0;
    int32_t line = line_at(pid, &code, index);
    uint8_t *out = room(slot, sizeof line);
    if (out) memcpy(out, &line, sizeof line);
    return out && copy_text(pid, slot, code.co_filename) && copy_text(pid, slot, code.co_qualname);
}

Walk copy_stack(PyThreadState *thread, const void *boundary, Slot *slot, Visit visit, void *context) {
    pid_t pid = getpid();
    const void *inner_instruction = NULL;
    _PyInterpreterFrame frame, again, *address = top_frame(pid, thread);
    slot->length = 0;
    for (int depth = 0; address && depth < MAX_FRAMES; depth++, address = frame.previous) {
        if (!peek(pid, &frame, address, sizeof frame)) return TORN;
        if (IS_ENTRY_FRAME(&frame) || INSTRUCTION_OF(&frame) == inner_instruction) continue;
        if (CODE_OF(&frame) == boundary) break;
        inner_instruction = INSTRUCTION_OF(&frame); /* a recursion is kept once */
        int32_t length = slot->length;
        if (!copy_frame(pid, slot, &frame)) {
            slot->length = length;
            int is_full = sizeof slot->frames - (size_t)length < 2 * MAX_CHARACTERS;
            return is_full ? INSIDE : TORN;
        }
        /* Had the function returned meanwhile, its code could have been freed under us. */
        if (!peek(pid, &again, address, sizeof again) || CODE_OF(&again) != CODE_OF(&frame)) {
            return TORN;
        }
        if (!visit) continue;
        if (visit(slot->frames, context)) return INSIDE;
        slot->length = 0;
    }
    return slot->length && (address || !boundary) ? INSIDE : OUTSIDE;
}
