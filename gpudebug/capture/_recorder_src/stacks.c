/* Interns the Python stack as a path in a tree of frames.
 *
 * It reads the interpreter's own frames. The public API would make a frame object for each, which
 * is several times slower and can start a collection in the middle of an allocator. */

#define Py_BUILD_CORE_MODULE
#include "recorder.h"

#include "interpreter_frames.h"

typedef struct {
    int32_t caller_id, code_id, lineno;
    uint8_t whole;
} StackRecord;

/* How many times the stacks have filled their share of the bound. */
static int64_t shares_used(const Recorder *recorder) {
    int64_t bound = recorder->budget.bound, least = bound / 16 < 4 << 20 ? bound / 16 : 4 << 20;
    int64_t share = bound / 256 > least ? bound / 256 : least;
    return (recorder->logs[STACKS_LOG].length + recorder->logs[CODES_LOG].length) / (share + 1);
}

/* Recursion and eval() can make new stacks without end. This keeps only the innermost frame of
 * each function, and no new code that was compiled from a string. Returns the new depth. */
static int shorten(Recorder *recorder, _PyInterpreterFrame **frames, int depth) {
    int kept = 0;
    for (int level = 0; level < depth; level++) {
        PyCodeObject *code = CODE_OF(frames[level]);
        int inner = 0;
        while (inner < kept && CODE_OF(frames[inner]) != code) inner++;
        if (inner == kept && (int_map_get(&recorder->code_ids, (uintptr_t)code, 0) >= 0 ||
                              PyUnicode_CompareWithASCIIString(code->co_filename, "<string>"))) {
            frames[kept++] = frames[level];
        }
    }
    return kept;
}

int32_t stack_id_of(Recorder *recorder, PyCodeObject *code, const void *instruction, int32_t caller_id) {
    int32_t id = (int32_t)int_map_get(&recorder->stack_ids, (uintptr_t)instruction, caller_id);
    if (id >= 0) return id;
    int64_t shares = shares_used(recorder);
    recorder->shortened_stacks |= shares >= 1;
    recorder->lost_frames |= shares >= 2;
    if (recorder->lost_frames) return caller_id;
    int32_t code_id = code_id_of(recorder, code);
    StackRecord *record = reserve(recorder, &recorder->logs[STACKS_LOG], sizeof *record);
    if (!record) return -1;
    int offset = (int)((const char *)instruction - code->co_code_adaptive);
    *record = (StackRecord){caller_id, code_id, PyCode_Addr2Line(code, offset), 0};
    mapped_log_publish(&record->whole, 1);
    id = (int32_t)recorder->stack_ids.count;
    remember(&recorder->stack_ids, (uintptr_t)instruction, caller_id, id);
    return id;
}

bool has_frames(PyThreadState *thread) { return TOP_FRAME(thread) != NULL; }

/* Needs no look at the frames' code, as an instruction's address says whose it is. It goes on from
 * the remembered address of each frame, so the processor need not wait for one to read the next. */
static inline bool is_last_stack(const Recorder *recorder, const _PyInterpreterFrame *frame) {
    int level = recorder->last_depth;
    for (; frame; frame = frame->previous) {
        if (IS_ENTRY_FRAME(frame)) continue;
        if (!level) return (PyObject *)CODE_OF((_PyInterpreterFrame *)frame) == recorder->boundary;
        const void *remembered = recorder->last_frames[--level], *same = remembered;
        __asm__("" : "+r"(same)); /* or the compiler would use `frame` after all */
        if (frame != remembered) return false;
        frame = same;
        if (recorder->last_instructions[level] != INSTRUCTION_OF(frame)) return false;
    }
    return !level;
}

__attribute__((noinline)) static int32_t intern_stack(Recorder *recorder, PyThreadState *thread) {
    _PyInterpreterFrame *frames[MAX_STACK_DEPTH];
    int depth = 0;
    for (_PyInterpreterFrame *frame = TOP_FRAME(thread); frame && depth < MAX_STACK_DEPTH;
         frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame)) continue;
        if ((PyObject *)CODE_OF(frame) == recorder->boundary) break;
        frames[depth++] = frame;
    }
    if (recorder->shortened_stacks) depth = shorten(recorder, frames, depth);
    int level = 0, comparable = depth < recorder->last_depth ? depth : recorder->last_depth;
    while (level < comparable &&
           recorder->last_instructions[level] == INSTRUCTION_OF(frames[depth - 1 - level])) {
        level++;
    }
    int32_t id = level ? recorder->last_stack_ids[level - 1] : -1;
    for (; level < depth; level++) {
        _PyInterpreterFrame *frame = frames[depth - 1 - level];
        recorder->last_stack_ids[level] = id = stack_id_of(recorder, CODE_OF(frame), INSTRUCTION_OF(frame), id);
        recorder->last_instructions[level] = INSTRUCTION_OF(frame);
    }
    for (level = 0; level < depth; level++) recorder->last_frames[level] = frames[depth - 1 - level];
    recorder->last_depth = depth;
    return id;
}

int32_t current_stack_id(Recorder *recorder, PyThreadState *thread) {
    if (recorder->error) return -1;
    if (!is_last_stack(recorder, TOP_FRAME(thread))) return intern_stack(recorder, thread);
    return recorder->last_depth ? recorder->last_stack_ids[recorder->last_depth - 1] : -1;
}
