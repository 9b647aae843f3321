/* Starts a thread of ours, in which the user's signals must not land. No Python is used here. */
#pragma once

#include <pthread.h>
#include <signal.h>

/* Returns an errno, or 0. */
static inline int start_own_thread(pthread_t *thread, size_t stack_bytes, void *(*run)(void *),
                                   void *argument) {
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error) return error;
    pthread_attr_setstacksize(&attributes, stack_bytes);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* which the thread inherits */
    error = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}
