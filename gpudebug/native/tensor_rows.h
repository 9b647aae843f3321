/* What the checks of calls and those of PyTorch's operators both add to the `TensorLog`. */
#pragma once

#include "statistics_api.h"

/* Its counts, as in capture/tensors/codes.py. */
enum { BEGUN, CHECKED, UNLOGGED, TAINTED, COUNT_COUNT };

/* The rest is as store/tensor_rows.py reads it. */
enum { MOST_AXES = 6, ROW_INPUT = 1, ROW_OUTPUT = 2 };
enum { NOTE_NONE, NOTE_UNINITIALISED, NOTE_RATIONED };
enum { BFLOAT16_TYPE = 255 }; /* any other type is NumPy's number for it */

typedef struct {
    int64_t call_id, step, time_ns, shape[MOST_AXES];
    Statistics found;
    int32_t place, slot;
    uint8_t name;                                      /* which of its place's `names` */
    uint8_t type, ndim, is_measured, note, device, io; /* the host is device 0 */
} Row;

enum { NAME_TARGET = 1 };

static inline uint8_t name_of_operand(int position) {
    return position >= 0 && position < 250 ? NAME_TARGET + 1 + position : 0;
}
