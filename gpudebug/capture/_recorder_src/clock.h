/* The monotonic clock, for events that follow each other closely. No Python is used here.
 *
 * Reading it makes the processor finish all earlier work first, and was the dearest part of an
 * event. So for a few microseconds after each true reading, the time is worked out from the
 * processor's own counter, where the kernel has found that fit to keep the clock by. */
#pragma once

#include "system_clock.h"

typedef struct {
    uint64_t ticks; /* at the last true reading */
    int64_t ns;
    uint64_t span_ticks;  /* for how long that serves; 0 until the rate is known */
    uint64_t ns_per_tick; /* times 2^32 */
    uint64_t rate_ticks;  /* the reading from which the next rate is measured */
    int64_t rate_ns;
    int64_t latest_ns; /* that was given out */
} Clock;

static inline uint64_t processor_ticks(void) {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
}

int64_t clock_read(Clock *clock);

/* It never runs backwards. A zeroed clock is ready for use. */
static inline int64_t clock_now(Clock *clock) {
    uint64_t passed = clock->span_ticks ? processor_ticks() - clock->ticks : 0;
    int64_t now = passed < clock->span_ticks ? clock->ns + (int64_t)(passed * clock->ns_per_tick >> 32)
                                             : clock_read(clock);
    return clock->latest_ns = now > clock->latest_ns ? now : clock->latest_ns;
}
