/* Diverts one shared library's calls of a function, through the slot in which the dynamic linker
 * keeps that function's address. No Python is used here. */
#pragma once

#include <stdbool.h>

enum { MOST_SLOTS = 2 }; /* one for calls, and one if the library takes the function's address */

typedef struct {
    const char *symbol;
    void *replacement;
    void *original; /* stays valid after `undivert`, for calls that are under way */
    bool has_versions; /* the process may hold several, so it is looked up among the library's own */
    int slot_count;
    struct {
        void **address, *before;
        bool is_read_only;
    } slots[MOST_SLOTS];
} Diversion;

/* `library` is the file name, without a folder, of one that is loaded. Returns false if it has no
 * such slot, or the slot cannot be written. */
bool divert(Diversion *diversion, const char *library);
void undivert(Diversion *diversion);
