/* Copies between the host and a device, and waits for a device. */
#pragma once

#include "recorder.h"

/* These match gpudebug/store/transfer_rows.py. */
typedef enum { NO_TRANSFER, TO_HOST, TO_DEVICE, WAIT } TransferKind;
typedef enum { BY_CUPY, BY_TORCH } TransferLibrary;

#define NO_STREAM (~(uint64_t)0)

/* One call of CUDA's that has just returned. */
typedef struct {
    TransferKind kind;
    int64_t nbytes;
    uint64_t stream; /* of a copy that may not have finished, or that was waited for; or NO_STREAM */
    int64_t start_ns;
} Transfer;

/* From a cudaMemcpyKind. A copy within the host or between devices is no transfer. */
static inline TransferKind kind_of_copy(long long direction) {
    return direction == 1 ? TO_DEVICE : direction == 2 ? TO_HOST : NO_TRANSFER;
}

/* transfers.c. `thread` is the calling one, or NULL. It needs only the lock. */
void record_transfer(TransferLibrary library, Transfer transfer, PyThreadState *thread);
/* Returns whether any recorder now watches that library. */
bool set_watches_transfers(Recorder *recorder, TransferLibrary library, bool watches);

/* cupy_transfers.c */
PyObject *watch_cupy_transfers(Recorder *recorder, PyObject *args);
PyObject *unwatch_cupy_transfers(Recorder *recorder, PyObject *unused);

/* torch_transfers.c */
PyObject *watch_torch_transfers(Recorder *recorder, PyObject *args);
PyObject *unwatch_torch_transfers(Recorder *recorder, PyObject *unused);
