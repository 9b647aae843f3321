/* Diverts the functions with which PyTorch takes and frees host memory.
 *
 * They are called in any thread, mostly without the GIL, and perhaps with a lock that the GIL's
 * holder is waiting for. So the hooks never take it. They take the lock of the logs, and read only
 * their own thread's frames, which cannot change during the call. */

#include "recorder.h"

#include <malloc.h>

#include "symbol_slots.h"

enum { ALLOC_CPU, FREE_CPU, OUT_OF_MEMORY, MMAP, MMAP64, MUNMAP, DIVERSION_COUNT };
enum { MOST_BLOCKS_REMEMBERED = 1 << 15 }; /* from one recording to the next */
enum { LAST_ERA = (1 << 13) - 1 };
enum { MOST_PADDING = 128, LEAST_MAPPED_BYTES = 64 << 10 }; /* malloc's */

/* What is known of a live block, as the value of an IntMap. A new era begins with each recording. */
typedef union {
    struct {
        uint64_t size : 48, era : 13, is_shared : 1, is_muted : 1, is_unknown : 1;
    };
    int64_t value;
} Block;

static const char SHARED_FILES[] = "/dev/shm/torch_";

static Diversion diversions[DIVERSION_COUNT];
#define ORIGINAL(index, hook) ((typeof(&hook))diversions[index].original)

/* These are under the lock. */
static IntMap blocks;          /* by address */
static int era, hooking_era;   /* the latest, and that in which the hooks went in */
static bool comes_from_malloc; /* in some builds it comes from an allocator inside libc10 */
static bool leader_is_muted;

static __thread struct {
    unsigned long long allocations, frees;
} calls_seen;

/* A thread of PyTorch's own has no frames. It works for the Python thread that allocated last, its
 * leader, since an operator makes its output before it shares out the work. */
static PyThreadState *python_thread(void) {
    PyThreadState *thread = PyGILState_GetThisThreadState();
    return thread && has_frames(thread) ? thread : NULL;
}

static void announce(uint8_t action, int pool, const void *address, size_t size, PyThreadState *thread) {
    Event event = {action, -1, (uintptr_t)address, 0, (int64_t)size, (int64_t)size};
    Recorder *recorder;
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (!recorder->open || (event.pool_id = recorder->torch_pool_ids[pool]) < 0) continue;
        if (thread) recorder->leader_stack_id = current_stack_id(recorder, thread);
        int32_t stack_id = action == ACTION_FREE ? -1 : recorder->leader_stack_id;
        if (pool != TORCH_MAPPED) append_event(recorder, &event, stack_id);
        else if (action == ACTION_FREE) file_unmapping(recorder, event.address, size);
        else file_mapped(recorder, event.address, size, stack_id);
    }
}

/* `address` is NULL if the request has failed. */
static void requested(int pool, void *address, size_t size) {
    int saved_errno = errno;
    pthread_mutex_lock(&logs_lock);
    if (logs_are_shared) {
        PyThreadState *thread = python_thread();
        if (thread) leader_is_muted = this_thread.muted;
        Block block = {{size, era, pool == TORCH_SHARED, leader_is_muted}};
        if (address && pool != TORCH_MAPPED) remember(&blocks, (uintptr_t)address, 0, block.value);
        if (!leader_is_muted) announce(address ? ACTION_ALLOCATE : ACTION_FAILURE, pool, address, size, thread);
    }
    pthread_mutex_unlock(&logs_lock);
    errno = saved_errno;
}

/* PyTorch passes no size with a free. For a block whose making we did not see, malloc knows it,
 * but with its padding. What we have from an earlier recording is exact, unless the address has
 * gone to another block since. */
static Block older_private_block(void *address, Block known) {
    if (known.is_unknown || known.is_shared) known = (Block){0};
    if (!comes_from_malloc) return known;
    size_t usable = malloc_usable_size(address);
    size_t padding = MOST_PADDING + (usable < LEAST_MAPPED_BYTES ? 0 : getpagesize());
    return known.size && usable - known.size < padding ? known : (Block){{.size = usable}};
}

/* Before the block goes, or another thread could be recorded as taking its address first. */
static void freeing(void *address, size_t mapped_size) {
    int saved_errno = errno;
    pthread_mutex_lock(&logs_lock);
    if (logs_are_shared) {
        Block block = {.value = int_map_pop(&blocks, (uintptr_t)address, 0)};
        bool is_current = !block.is_unknown && block.era >= hooking_era;
        if (!mapped_size) {
            if (!is_current) block = older_private_block(address, block);
            if (!block.is_muted) announce(ACTION_FREE, TORCH_PRIVATE, address, block.size, NULL);
        } else if (!is_current || !block.is_shared) {
            announce(ACTION_FREE, TORCH_MAPPED, address, mapped_size, NULL);
        } else if (!block.is_muted) {
            announce(ACTION_FREE, TORCH_SHARED, address, mapped_size, NULL);
        }
    }
    pthread_mutex_unlock(&logs_lock);
    errno = saved_errno;
}

/* When there is no memory, a C++ exception passes through this frame. */
static void *hooked_alloc_cpu(size_t size) {
    void *address = ORIGINAL(ALLOC_CPU, hooked_alloc_cpu)(size);
    calls_seen.allocations++;
    if (address) requested(TORCH_PRIVATE, address, size);
    return address;
}

static void hooked_free_cpu(void *address) {
    calls_seen.frees++;
    if (address) freeing(address, 0);
    ORIGINAL(FREE_CPU, hooked_free_cpu)(address);
}

/* PyTorch tells its profiler of that exception. */
static void hooked_out_of_memory(void *reporter, size_t size) {
    if (size <= INT64_MAX) requested(TORCH_PRIVATE, NULL, size);
    ORIGINAL(OUT_OF_MEMORY, hooked_out_of_memory)(reporter, size);
}

static bool is_shared_memory(int flags, int fd) {
    if (!(flags & MAP_SHARED)) return false;
    char link[64], target[sizeof SHARED_FILES - 1];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, target, sizeof target) == sizeof target && !memcmp(target, SHARED_FILES, sizeof target);
}

static void *mapped(void *address, size_t size, int flags, int fd) {
    if (address == MAP_FAILED || flags & MAP_ANONYMOUS) return address;
    requested(is_shared_memory(flags, fd) ? TORCH_SHARED : TORCH_MAPPED, address, size);
    return address;
}

static void *hooked_mmap(void *hint, size_t size, int access, int flags, int fd, off_t offset) {
    return mapped(ORIGINAL(MMAP, hooked_mmap)(hint, size, access, flags, fd, offset), size, flags, fd);
}

static void *hooked_mmap64(void *hint, size_t size, int access, int flags, int fd, off_t offset) {
    return mapped(ORIGINAL(MMAP64, hooked_mmap64)(hint, size, access, flags, fd, offset), size, flags, fd);
}

static int hooked_munmap(void *address, size_t size) {
    if (size) freeing(address, size);
    return ORIGINAL(MUNMAP, hooked_munmap)(address, size);
}

static Diversion diversions[DIVERSION_COUNT] = {
    [ALLOC_CPU] = {"_ZN3c109alloc_cpuEm", hooked_alloc_cpu},
    [FREE_CPU] = {"_ZN3c108free_cpuEPv", hooked_free_cpu},
    [OUT_OF_MEMORY] = {"_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm", hooked_out_of_memory},
    [MMAP] = {"mmap", hooked_mmap},
    [MMAP64] = {"mmap64", hooked_mmap64},
    [MUNMAP] = {"munmap", hooked_munmap},
};

static Diversion memalign_spy;
static __thread void *spied_address;

static int spy_on_memalign(void **address, size_t alignment, size_t size) {
    int error = ((typeof(&spy_on_memalign))memalign_spy.original)(address, alignment, size);
    if (!error) spied_address = *address;
    return error;
}

/* Asking malloc about a block that is not its own would crash. */
static bool takes_from_malloc(const char *library) {
    memalign_spy.symbol = "posix_memalign";
    memalign_spy.replacement = spy_on_memalign;
    if (!divert(&memalign_spy, library)) return false;
    spied_address = NULL;
    void *address = ORIGINAL(ALLOC_CPU, hooked_alloc_cpu)(1);
    undivert(&memalign_spy);
    bool is_mallocs = address == spied_address;
    ORIGINAL(FREE_CPU, hooked_free_cpu)(address);
    return is_mallocs;
}

static void unhook(void) {
    for (int i = 0; i < DIVERSION_COUNT; i++) undivert(&diversions[i]);
    pthread_mutex_lock(&logs_lock);
    logs_are_shared = false;
    if (!comes_from_malloc || blocks.mask / 4 > MOST_BLOCKS_REMEMBERED || era > LAST_ERA / 2) {
        int_map_clear(&blocks);
        era = 0;
    }
    pthread_mutex_unlock(&logs_lock);
    stop_guarding_listed_codes();
}

static bool hook(const char *allocating, const char *mapping) {
    if (!divert(&diversions[FREE_CPU], allocating) || !divert(&diversions[ALLOC_CPU], allocating)) {
        unhook();
        return false;
    }
    divert(&diversions[OUT_OF_MEMORY], allocating); /* without it, the error tells of the failure */
    if (divert(&diversions[MUNMAP], mapping)) {
        divert(&diversions[MMAP], mapping);
        divert(&diversions[MMAP64], mapping);
    }
    bool is_mallocs = takes_from_malloc(allocating);
    guard_listed_codes();
    pthread_mutex_lock(&logs_lock);
    comes_from_malloc = is_mallocs;
    leader_is_muted = false;
    hooking_era = ++era;
    logs_are_shared = true;
    pthread_mutex_unlock(&logs_lock);
    return true;
}

PyObject *hook_torch(Recorder *recorder, PyObject *args) {
    const char *allocating, *mapping;
    if (!PyArg_ParseTuple(args, "ss", &allocating, &mapping)) return NULL;
    if (!recorder->open) return PyErr_Format(PyExc_ValueError, "the recorder is closed");
    if (!logs_are_shared && !hook(allocating, mapping)) {
        return PyErr_Format(PyExc_LookupError, "%s does not call its allocator through the linker", allocating);
    }
    lock_logs();
    recorder->torch_era = era += era < LAST_ERA;
    unlock_logs();
    return PyBool_FromLong(comes_from_malloc);
}

PyObject *watch_torch(Recorder *recorder, PyObject *args) {
    int32_t ids[TORCH_POOLS];
    if (!PyArg_ParseTuple(args, "iii", &ids[TORCH_PRIVATE], &ids[TORCH_SHARED], &ids[TORCH_MAPPED])) return NULL;
    if (!recorder->torch_era) return PyErr_Format(PyExc_ValueError, "PyTorch is not hooked");
    lock_logs();
    memcpy(recorder->torch_pool_ids, ids, sizeof ids);
    unlock_logs();
    Py_RETURN_NONE;
}

PyObject *unhook_torch(Recorder *recorder, PyObject *unused) {
    if (!recorder->torch_era) Py_RETURN_NONE;
    recorder->torch_era = 0;
    lock_logs();
    memset(recorder->torch_pool_ids, -1, sizeof recorder->torch_pool_ids);
    int_map_clear(&recorder->mapped_files);
    int_map_clear(&recorder->file_parts);
    keep_codes(&recorder->codes);
    unlock_logs();
    for (Py_ssize_t i = 0; (recorder = open_recorder(i)); i++) {
        if (recorder->torch_era) Py_RETURN_NONE;
    }
    unhook();
    Py_RETURN_NONE;
}

PyObject *torch_calls_seen(PyObject *module, PyObject *unused) {
    return Py_BuildValue("KK", calls_seen.allocations, calls_seen.frees);
}

PyObject *adopt_torch_block(Recorder *recorder, PyObject *args) {
    unsigned long long address;
    long long size;
    int is_shared;
    if (!PyArg_ParseTuple(args, "KLp", &address, &size, &is_shared)) return NULL;
    Block given = {{size, hooking_era, is_shared}};
    if (size < 0 || given.size != size) return PyErr_Format(PyExc_ValueError, "%lld is not a size", size);
    int32_t pool_id = recorder->torch_pool_ids[is_shared ? TORCH_SHARED : TORCH_PRIVATE];
    if (pool_id < 0) Py_RETURN_NONE;
    lock_logs();
    Block block = {.value = int_map_get(&blocks, address, 0)};
    if (block.is_unknown || block.era < hooking_era) remember(&blocks, address, 0, (block = given).value);
    bool is_older = block.era < recorder->torch_era && !block.is_muted;
    int32_t lane_id = is_older ? lane_id_of(recorder, pool_id, 0, 0) : -1;
    unlock_logs();
    return lane_id < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(lane_id);
}
