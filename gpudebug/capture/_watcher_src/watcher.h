/* Shared by the parts of gpudebug.capture._watcher. store/last_stack.py reads what they write. */
#pragma once

#include <Python.h>

#include <pthread.h>

#include "system_clock.h"

enum { SLOT_BYTES = 12 << 10 };
enum { CAUSE_SAMPLE = 0, CAUSE_EXIT = -1 }; /* any other cause is a signal's number */

/* A stack, innermost frame first. A frame is an int32 line number and two texts: the file and the
 * function. A text is a byte with the width of its characters, a uint16 length, and the characters. */
typedef struct {
    int64_t time_ns; /* 0 unless the rest is whole */
    int32_t cause, length;
    uint8_t frames[SLOT_BYTES - 16];
} Slot;

typedef struct {
    int64_t alive_ns, pause_ns; /* when the sampler last looked, and how long it then waits */
    Slot samples[2];            /* used in turn, so that one is always whole */
    Slot last;
} Page;

typedef enum { TORN, OUTSIDE, INSIDE } Walk;

/* frames.c. Needs no GIL, and may be called in a signal handler. A stack is OUTSIDE if it has no
 * frames, or does not pass through a `boundary` that was given. With `visit`, the slot holds one
 * frame at a time, and the walk is INSIDE once that returns true. */
typedef int (*Visit)(const uint8_t *frame, void *context);
Walk copy_stack(PyThreadState *thread, const void *boundary, Slot *slot, Visit visit, void *context);
int peek(pid_t pid, void *to, const void *from, size_t size);

/* threads.c. A thread of ours that works at intervals, and holds `lock` while it does. */
typedef struct {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    int is_stopping;
} Ticker;

int start_ticker(Ticker *ticker, void *(*run)(void *), void *argument); /* returns an errno */
int pause_ticker(Ticker *ticker, int64_t pause_ns); /* false once it is to stop */
void stop_ticker(Ticker *ticker);

/* meter.c */
extern PyTypeObject MeterType;
PyObject *this_thread(PyObject *module, PyObject *unused);

/* signals.c. `on_signal` gets the signal's number, and then 0 if the process survived it. */
void catch_fatal_signals(void (*on_signal)(int));
void release_fatal_signals(void);
void ensure_signal_stack(void);
