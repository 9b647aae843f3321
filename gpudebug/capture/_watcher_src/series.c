/* Samples in a mapped file of fixed size. */

#include "meter.h"

enum { KEPT_PER_STRETCH = 3 };

static char *texts_of(Series *series) { return (char *)(series + 1); }

static Sample *half_of(Series *series, int half) {
    return (Sample *)(texts_of(series) + series->text_capacity) + half * series->capacity;
}

void lay_out(Series *series, size_t file_bytes) {
    size_t text_bytes = file_bytes / 8 / sizeof(int64_t) * sizeof(int64_t);
    size_t capacity = (file_bytes - sizeof *series - text_bytes) / 2 / sizeof(Sample);
    *series = (Series){(int32_t)text_bytes, (int32_t)capacity, 0, 0};
}

int32_t text_offset(Series *series, char kind, const char *text) {
    char *texts = texts_of(series);
    int32_t end = series->text_length, size = (int32_t)strlen(text) + 2;
    for (int32_t at = 0; at < end; at += (int32_t)strlen(texts + at) + 1) {
        if (texts[at] == kind && !strcmp(texts + at + 1, text)) return at;
    }
    /* The last quarter is for the user's files. */
    if (end + size > series->text_capacity / 4 * (kind == USER_TEXT ? 4 : 3)) return NO_TEXT;
    texts[end] = kind;
    strcpy(texts + end + 1, text);
    __atomic_store_n(&series->text_length, end + size, __ATOMIC_RELEASE);
    return end;
}

/* By a weighted vote, the place at which most of the rise in these samples happened. */
static Place main_place(const Sample *first, const Sample *last) {
    Place leader = last->place;
    int64_t lead = 0;
    for (const Sample *sample = first; sample <= last; sample++) {
        int64_t rise = sample->grown.resident - sample[-1].grown.resident;
        if (rise <= 0) continue;
        int agrees = sample->place.file == leader.file && sample->place.lineno == leader.lineno &&
                     !((sample->place.flags ^ leader.flags) & (OWN | COMPILING));
        lead += agrees ? rise : -rise;
        if (lead < 0) leader = sample->place, lead = -lead;
    }
    return leader;
}

/* Keeps the first sample, and the lowest, the highest and the last of each stretch of time. */
static int32_t thin(const Sample *from, int32_t count, Sample *to) {
    int64_t stretch_ns = (from[count - 1].time_ns - from->time_ns) / (count / 2 / KEPT_PER_STRETCH) + 1;
    int32_t kept = 0;
    to[kept++] = *from;
    for (int32_t first = 1, end = 1; first < count; first = end) {
        int64_t stretch = (from[first].time_ns - from->time_ns) / stretch_ns;
        int32_t low = first, high = first;
        for (; end < count && (from[end].time_ns - from->time_ns) / stretch_ns == stretch; end++) {
            if (from[end].nbytes < from[low].nbytes) low = end;
            if (from[end].nbytes > from[high].nbytes) high = end;
        }
        for (int32_t at = first, since = first; at < end; at++) {
            if (at != low && at != high && at != end - 1) continue;
            Sample *sample = &to[kept++];
            *sample = from[at];
            sample->place = main_place(&from[since], &from[at]);
            sample->place.flags &= OWN | COMPILING;
            sample->place.flags |= from[at].place.flags & (COUNTED | EXACT);
            since = at + 1;
        }
    }
    return kept;
}

void append_sample(Series *series, const Sample *sample) {
    int32_t half = series->state & 1, count = series->state >> 1;
    if (count == series->capacity) {
        count = thin(half_of(series, half), count, half_of(series, !half));
        half = !half;
    }
    half_of(series, half)[count] = *sample;
    __atomic_store_n(&series->state, (count + 1) << 1 | half, __ATOMIC_RELEASE);
}
