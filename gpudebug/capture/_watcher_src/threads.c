/* The threads that take samples. */

#include "watcher.h"

#include "own_threads.h"

int start_ticker(Ticker *ticker, void *(*run)(void *), void *argument) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&ticker->woken, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&ticker->lock, NULL);
    return start_own_thread(&ticker->thread, 512 << 10, run, argument);
}

int pause_ticker(Ticker *ticker, int64_t pause_ns) {
    int64_t due_ns = monotonic_ns() + pause_ns;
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
