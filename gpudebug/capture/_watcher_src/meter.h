/* Shared by the parts of the Meter. store/process_samples.py reads the same layouts. */
#pragma once

#include "watcher.h"

enum { NO_TEXT = -1 };
enum { COUNTED = 1, OWN = 2, COMPILING = 4, EXACT = 8 };

/* What was running. All but `lineno` and `flags` are offsets of texts. */
typedef struct {
    int32_t file, lineno;        /* the user's innermost frame */
    int32_t callee_file, callee; /* the function that it had called */
    int32_t inner_file;          /* the innermost frame of an installed package */
    int32_t flags;
} Place;

typedef struct {
    int64_t resident;            /* touched pages that belong to no file */
    int64_t allocated, reserved; /* by malloc: in use, and with its slack */
    int64_t python;              /* the arenas of Python's small objects */
} Figures;

typedef struct {
    int64_t time_ns, span_ns, nbytes;
    Figures grown; /* since the start, without imports; only `resident` is new unless COUNTED */
    Place place;
} Sample;

/* The file has this header, then the texts, then two halves for samples. Thinning writes the other
 * half and then switches to it, so the file is whole at any moment. */
typedef struct {
    int32_t text_capacity, capacity, text_length;
    int32_t state; /* twice the number of samples, plus the half that has them */
} Series;

/* series.c. A text is a byte that says whether it names a file of the user's, UTF-8, and a zero. */
enum { LEAST_FILE_BYTES = 8 << 10, MOST_FILE_BYTES = 1 << 20 };
enum { USER_TEXT = 'u', OTHER_TEXT = '-' };
void lay_out(Series *series, size_t file_bytes);
int32_t text_offset(Series *series, char kind, const char *text);
void append_sample(Series *series, const Sample *sample);

/* places.c */
typedef struct {
    PyThreadState *thread; /* NULL if there is none to look at */
    const int *muted;
    const void *boundary;
    PyObject *user_prefixes, *library_prefixes;
    Slot scratch;
} Lookout;

/* Leaves `place` as it is if the stack changed under every attempt. */
void find_place(Lookout *lookout, Series *series, Place *place);
int is_own_work(const Lookout *lookout);

/* figures.c. Only the first two need the GIL. */
void start_counting_arenas(void);
void stop_counting_arenas(void);
int read_resident(int status, Figures *figures);
void read_allocators(int counts_malloc, Figures *figures);
