/* What other C modules can ask of the recorder. The functions are described in _recorder.pyi. */
#pragma once

#include "capsules.h"
#include "disk_budget.h"

#define RECORDER_MODULE "gpudebug.capture._recorder"

typedef struct {
    int32_t (*set_call)(int32_t call_id);
    void (*mute)(void);
    void (*unmute)(void);
    int (*is_muted)(void);
    DiskBudget *(*budget_of)(PyObject *recorder); /* valid while the recorder is alive */
    const int *(*muted_flag)(void);               /* where this thread's is, for another to read */
} RecorderApi;
