/* A short-lived thread that spares a log's writer the kernel's work on its pages.
 *
 * It faults in the pages of a new window ahead of the writer, and unmaps the old window. No record
 * passes through it, so nothing is lost if it is late, or cannot start. */
#pragma once

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "own_threads.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux before 5.14 refuses it */
#endif

/* The address space is locked for a step, which others may be waiting for. */
enum { PAGER_STEP = 256 << 10, PAGER_STACK = 256 << 10 };

typedef struct {
    char *window, *old_window;
    size_t size, old_size;
    pthread_t thread;
    pid_t process;
} Pager;

/* It calls neither malloc nor free, which would give it an arena. */
static inline void *pager_run(void *argument) {
    const Pager *pager = argument;
    munmap(pager->old_window, pager->old_size);
    for (size_t done = 0; done < pager->size; done += PAGER_STEP) {
        size_t step = pager->size - done < PAGER_STEP ? pager->size - done : PAGER_STEP;
        if (madvise(pager->window + done, step, MADV_POPULATE_WRITE) < 0) break;
    }
    return NULL;
}

/* NULL if it could not start. The old window is then still the caller's. */
static inline Pager *pager_start(char *window, size_t size, char *old_window, size_t old_size) {
    Pager *pager = malloc(sizeof *pager);
    if (!pager) return NULL;
    *pager = (Pager){window, old_window, size, old_size, .process = getpid()};
    if (start_own_thread(&pager->thread, PAGER_STACK, pager_run, pager)) return free(pager), NULL;
    return pager;
}

/* Call it before the window is unmapped. A forked child has no such thread to wait for. */
static inline void pager_finish(Pager **pager) {
    if (*pager && (*pager)->process == getpid()) pthread_join((*pager)->thread, NULL);
    free(*pager);
    *pager = NULL;
}
