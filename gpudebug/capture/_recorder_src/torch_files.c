/* The files that PyTorch maps, as it does for safetensors and torch.load(mmap=True).
 *
 * A mapping takes no memory until it is read, and may be far larger than memory. So it is no block.
 * Only the parts that Python names, which are a model's weights, become blocks. */

#include "recorder.h"

enum { UNCOUNTED_BYTES, STACK_PLUS_ONE }; /* what `mapped_files` has by a mapping's address */

void file_mapped(Recorder *recorder, uintptr_t start, size_t size, int32_t stack_id) {
    remember(&recorder->mapped_files, start, UNCOUNTED_BYTES, (int64_t)size);
    remember(&recorder->mapped_files, start, STACK_PLUS_ONE, stack_id + 1);
    recorder->uncounted_file_bytes += (int64_t)size;
}

static void append_part(Recorder *recorder, uint8_t action, uint64_t address, int64_t size, int32_t stack_id) {
    append_event(recorder, &(Event){action, recorder->torch_pool_ids[TORCH_MAPPED], address, 0, size, size}, stack_id);
}

void file_unmapping(Recorder *recorder, uintptr_t start, size_t size) {
    if (int_map_pop(&recorder->mapped_files, start, STACK_PLUS_ONE) >= 0) {
        recorder->uncounted_file_bytes -= int_map_pop(&recorder->mapped_files, start, UNCOUNTED_BYTES);
    }
    IntMap *parts = &recorder->file_parts;
    for (size_t at = 0; parts->count && at <= parts->mask; at++) {
        /* Removing an entry may move a later one into its slot. */
        for (IntMapSlot *slot = &parts->slots[at]; slot->filled_value && slot->a - start < size;) {
            uint64_t address = slot->a;
            append_part(recorder, ACTION_FREE, address, int_map_pop(parts, address, 0), -1);
        }
    }
}

/* Returns a lane if the mapping is older than the recording, or else -1. */
static int32_t count_part(Recorder *recorder, uint64_t start, uint64_t address, int64_t size) {
    if (int_map_get(&recorder->file_parts, address, 0) >= 0) return -1;
    remember(&recorder->file_parts, address, 0, size);
    int64_t uncounted = int_map_get(&recorder->mapped_files, start, UNCOUNTED_BYTES);
    if (uncounted < 0) return lane_id_of(recorder, recorder->torch_pool_ids[TORCH_MAPPED], 0, 0);
    int64_t counted = Py_MIN(size, uncounted);
    remember(&recorder->mapped_files, start, UNCOUNTED_BYTES, uncounted - counted);
    recorder->uncounted_file_bytes -= counted;
    int32_t stack_id = (int32_t)int_map_get(&recorder->mapped_files, start, STACK_PLUS_ONE) - 1;
    append_part(recorder, ACTION_ALLOCATE, address, size, stack_id < 0 ? -1 : stack_id);
    return -1;
}

PyObject *adopt_file_part(Recorder *recorder, PyObject *args) {
    unsigned long long start, address;
    long long size;
    if (!PyArg_ParseTuple(args, "KKL", &start, &address, &size)) return NULL;
    if (size < 0) return PyErr_Format(PyExc_ValueError, "%lld is not a size", size);
    lock_logs();
    int32_t lane_id = recorder->torch_pool_ids[TORCH_MAPPED] < 0 ? -1 : count_part(recorder, start, address, size);
    unlock_logs();
    return lane_id < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(lane_id);
}
