#include "clock.h"

#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

enum {
    SPAN_TICKS = 40000,         /* some 15 microseconds, which also bounds any error */
    RATE_NS = 2000000,          /* over which a rate is measured */
    LONGEST_READING_TICKS = 400 /* a longer one was interrupted, so its two figures do not match */
};

static bool kernel_counts_ticks; /* then they are steady, and the same on every core */

__attribute__((constructor)) static void ask_kernel(void) {
    char name[8] = "";
    int fd = open("/sys/devices/system/clocksource/clocksource0/current_clocksource", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    kernel_counts_ticks = read(fd, name, sizeof name - 1) > 0 && !strcmp(name, "tsc\n") && processor_ticks();
    close(fd);
}

int64_t clock_read(Clock *clock) {
    if (!kernel_counts_ticks) return monotonic_ns();
    uint64_t before = processor_ticks();
    int64_t now = monotonic_ns();
    uint64_t ticks = processor_ticks(); /* after it, so that a time errs on the early side */
    if (ticks - before > LONGEST_READING_TICKS) return now;
    clock->ticks = ticks;
    clock->ns = now;
    if (now - clock->rate_ns < RATE_NS) return now;
    /* The machine may have slept, which only one of the two counts. Then the rate is not credible. */
    double ns_per_tick = (double)(now - clock->rate_ns) / (double)(ticks - clock->rate_ticks);
    if (clock->rate_ticks && now - clock->rate_ns < 50 * RATE_NS && ns_per_tick > 0.1 && ns_per_tick < 1.5) {
        clock->ns_per_tick = (uint64_t)(ns_per_tick * 0x1p32);
        clock->span_ticks = SPAN_TICKS;
    }
    clock->rate_ticks = ticks;
    clock->rate_ns = now;
    return now;
}
