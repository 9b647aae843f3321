/* Boils a running stack down to the user's line and what that had called. */

#include "meter.h"

#include <unistd.h>

enum { TEXT_BYTES = 1024 };

typedef struct {
    const Lookout *lookout;
    char file[TEXT_BYTES], callee_file[TEXT_BYTES], callee[TEXT_BYTES], inner_file[TEXT_BYTES];
    int32_t lineno, flags;
} Search;

/* From a slot's text to UTF-8. Returns where the text ends. */
static const uint8_t *decode(const uint8_t *text, char *out) {
    uint8_t width = text[0];
    uint16_t length;
    memcpy(&length, text + 1, 2);
    const char *full = out + TEXT_BYTES - 5;
    for (int i = 0; i < length && out < full; i++) {
        const uint8_t *at = text + 3 + i * width;
        uint16_t narrow;
        uint32_t point = *at;
        if (width == 2) memcpy(&narrow, at, 2), point = narrow;
        if (width == 4) memcpy(&point, at, 4);
        int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        *out++ = (char)(more ? 0xFF80 >> more | point >> 6 * more : point);
        while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 63));
    }
    *out = 0;
    return text + 3 + length * width;
}

static int has_prefix(const char *file, PyObject *prefixes) {
    const char *prefix = PyBytes_AS_STRING(prefixes), *end = prefix + PyBytes_GET_SIZE(prefixes);
    for (; prefix < end; prefix += strlen(prefix) + 1) {
        if (!strncmp(file, prefix, strlen(prefix))) return 1;
    }
    return 0;
}

/* As in `Dispatcher.compile` or `backend_compile`, but not in what calls the compiled code. */
static int is_compiler(const char *function) {
    const char *dot = strrchr(function, '.'), *word = strstr(dot ? dot : function, "compile");
    return word && word[strlen("compile")] != 'd' && !strstr(word, "wrapper");
}

static int visit(const uint8_t *frame, void *context) {
    Search *search = context;
    char file[TEXT_BYTES];
    const uint8_t *function = decode(frame + sizeof(int32_t), file);
    int is_installed = strstr(file, "/site-packages/") || strstr(file, "/dist-packages/");
    if (has_prefix(file, search->lookout->user_prefixes) ||
        !(is_installed || has_prefix(file, search->lookout->library_prefixes))) {
        strcpy(search->file, file);
        memcpy(&search->lineno, frame, sizeof search->lineno);
        return 1;
    }
    decode(function, search->callee);
    strcpy(search->callee_file, file);
    if (is_installed && !*search->inner_file) strcpy(search->inner_file, file);
    if (is_installed && is_compiler(search->callee)) search->flags |= COMPILING;
    return 0;
}

static int32_t stored(Series *series, char kind, const char *text) {
    return *text ? text_offset(series, kind, text) : NO_TEXT;
}

void find_place(Lookout *lookout, Series *series, Place *place) {
    for (int attempt = 0; lookout->thread && attempt < 4; attempt++) {
        Search search = {lookout};
        Walk walk = copy_stack(lookout->thread, lookout->boundary, &lookout->scratch, visit, &search);
        if (walk == TORN) continue;
        if (walk == OUTSIDE) *search.callee_file = *search.callee = *search.inner_file = 0;
        *place = (Place){stored(series, USER_TEXT, search.file),
                         search.lineno,
                         stored(series, OTHER_TEXT, search.callee_file),
                         stored(series, OTHER_TEXT, search.callee),
                         stored(series, OTHER_TEXT, search.inner_file),
                         search.flags};
        return;
    }
}

int is_own_work(const Lookout *lookout) {
    int muted;
    return lookout->thread && peek(getpid(), &muted, lookout->muted, sizeof muted) && muted;
}
