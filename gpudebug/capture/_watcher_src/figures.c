/* The process's figures, read without the GIL. heap/process.py reads the same ones from Python. */

#include "meter.h"

#include <dlfcn.h>
#include <unistd.h>

typedef struct {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
} MallocInfo;

static MallocInfo (*malloc_info)(void); /* glibc 2.33 and later */
static PyObjectArenaAllocator original;
static int64_t arena_bytes;
static int users, is_installed;

static void *counted_alloc(void *context, size_t size) {
    void *arena = original.alloc(context, size);
    if (arena) __atomic_add_fetch(&arena_bytes, (int64_t)size, __ATOMIC_RELAXED);
    return arena;
}

static void counted_free(void *context, void *arena, size_t size) {
    original.free(context, arena, size);
    __atomic_sub_fetch(&arena_bytes, (int64_t)size, __ATOMIC_RELAXED);
}

void start_counting_arenas(void) {
    if (!malloc_info) malloc_info = (MallocInfo(*)(void))dlsym(RTLD_DEFAULT, "mallinfo2");
    users++;
    if (is_installed) return;
    is_installed = 1;
    PyObject_GetArenaAllocator(&original);
    PyObject_SetArenaAllocator(&(PyObjectArenaAllocator){original.ctx, counted_alloc, counted_free});
}

/* If another has wrapped ours meanwhile, ours has to stay. */
void stop_counting_arenas(void) {
    PyObjectArenaAllocator now;
    PyObject_GetArenaAllocator(&now);
    if (--users || now.alloc != counted_alloc) return;
    PyObject_SetArenaAllocator(&original);
    is_installed = 0;
}

static int64_t bytes_after(const char *text, const char *name) {
    const char *at = strstr(text, name);
    return at ? strtoll(at + strlen(name), NULL, 10) * 1024 : 0;
}

int read_resident(int status, Figures *figures) {
    char text[16 << 10]; /* a long list of groups comes first */
    ssize_t length = pread(status, text, sizeof text - 1, 0);
    if (length <= 0) return 0;
    text[length] = 0;
    int64_t anonymous = bytes_after(text, "\nRssAnon:");
    if (!anonymous) return 0;
    figures->resident = anonymous + bytes_after(text, "\nRssShmem:") + bytes_after(text, "\nVmSwap:");
    return 1;
}

void read_allocators(int counts_malloc, Figures *figures) {
    figures->python = __atomic_load_n(&arena_bytes, __ATOMIC_RELAXED);
    if (!counts_malloc || !malloc_info) return;
    MallocInfo info = malloc_info();
    figures->allocated = (int64_t)(info.uordblks + info.hblkhd);
    figures->reserved = (int64_t)(info.arena + info.hblkhd);
}
