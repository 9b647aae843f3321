/* An append-only file, written through a moving window of shared memory.
 *
 * What is written is in the page cache at once, so it survives the death of the process. Disk
 * space is reserved before a window is mapped: a full disk fails `mapped_log_reserve` instead of
 * raising SIGBUS. An unfinished file ends in zeros, so write last, with `mapped_log_publish`, a
 * byte that is never zero in a whole record. It uses no Python and does no locking. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* Windows start small, so that a short recording reserves little, and double up to the limit. */
enum { MAPPED_LOG_FIRST_WINDOW = 64 << 10, MAPPED_LOG_LARGEST_WINDOW = 4 << 20 };

typedef struct {
    int fd;    /* -1 when closed */
    int error; /* the errno that stopped the log, or 0 */
    char *window;
    uint64_t window_offset, window_size;
    uint64_t length; /* bytes reserved so far */
} MappedLog;

/* Creates the file. Returns -1 and sets errno on failure. */
static inline int mapped_log_open(MappedLog *log, const char *path) {
    *log = (MappedLog){.fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
    return log->fd < 0 ? -1 : 0;
}

static inline void mapped_log_unmap(MappedLog *log) {
    if (log->window) munmap(log->window, log->window_size);
    log->window = NULL;
}

static inline int mapped_log_advance(MappedLog *log, size_t needed) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE), offset = log->length / page * page;
    uint64_t size = log->window_size ? log->window_size * 2 : MAPPED_LOG_FIRST_WINDOW;
    if (size > MAPPED_LOG_LARGEST_WINDOW) size = MAPPED_LOG_LARGEST_WINDOW;
    if (size < needed + page) size = (needed / page + 2) * page;
    mapped_log_unmap(log);
    do log->error = posix_fallocate(log->fd, (off_t)offset, (off_t)size);
    while (log->error == EINTR);
    if (log->error) return -1;
    void *window = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, log->fd, (off_t)offset);
    if (window == MAP_FAILED) {
        log->error = errno;
        return -1;
    }
    log->window = window;
    log->window_offset = offset;
    log->window_size = size;
    return 0;
}

/* The next `size` bytes, zeroed and valid until the next call; NULL once the log has stopped. */
static inline void *mapped_log_reserve(MappedLog *log, size_t size) {
    if (!log->window || log->length + size > log->window_offset + log->window_size) {
        if (log->fd < 0 || log->error) return NULL;
        int saved_errno = errno, result = mapped_log_advance(log, size);
        errno = saved_errno;
        if (result < 0) return NULL;
    }
    void *record = log->window + (log->length - log->window_offset);
    log->length += size;
    return record;
}

static inline void mapped_log_publish(uint8_t *marker, uint8_t value) {
    __atomic_store_n(marker, value, __ATOMIC_RELEASE);
}

/* Lets go of the file without changing it: for a forked child, whose parent still writes. */
static inline void mapped_log_abandon(MappedLog *log) {
    mapped_log_unmap(log);
    if (log->fd >= 0) close(log->fd);
    log->fd = -1;
}

static inline void mapped_log_close(MappedLog *log) {
    if (log->fd >= 0 && ftruncate(log->fd, (off_t)log->length) < 0 && !log->error) {
        log->error = errno;
    }
    mapped_log_abandon(log);
}
