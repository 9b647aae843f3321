/* The threads that take samples. */

#include "watcher.h"

#include <signal.h>

static const int64_t SECOND_NS = 1000000000;

int64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

int start_ticker(Ticker *ticker, void *(*run)(void *), void *argument) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&ticker->woken, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&ticker->lock, NULL);
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 512 << 10);
    sigset_t all, before; /* the user's signals must not land in this thread */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&ticker->thread, &small, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&small);
    return error;
}

int pause_ticker(Ticker *ticker, int64_t pause_ns) {
    int64_t due_ns = clock_ns(CLOCK_MONOTONIC) + pause_ns;
    struct timespec due = {due_ns / SECOND_NS, due_ns % SECOND_NS};
    while (!ticker->is_stopping && pthread_cond_timedwait(&ticker->woken, &ticker->lock, &due) != ETIMEDOUT) {}
    return !ticker->is_stopping;
}

void stop_ticker(Ticker *ticker) {
    pthread_mutex_lock(&ticker->lock);
    ticker->is_stopping = 1;
    pthread_cond_signal(&ticker->woken);
    pthread_mutex_unlock(&ticker->lock);
    pthread_join(ticker->thread, NULL);
}
