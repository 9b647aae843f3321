/* An append-only file, written through a moving window of shared memory.
 *
 * What is written is in the page cache at once, so it survives the death of the process. Disk
 * space is reserved before a window is mapped: a full disk fails `mapped_log_reserve` instead of
 * raising SIGBUS. An unfinished file ends in zeros, so write last, with `mapped_log_publish`, a
 * byte that is never zero in a whole record. It uses no Python and does no locking. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "disk_budget.h"
#include "pager.h"

/* Windows start small, so that a short recording reserves little, and double up to the limit. */
enum { MAPPED_LOG_FIRST_WINDOW = 64 << 10, MAPPED_LOG_LARGEST_WINDOW = 4 << 20 };
enum { MAPPED_LOG_PAGED_WINDOW = 1 << 20 }; /* from this size on, a pager is worth its start */

typedef struct {
    int fd;    /* -1 when closed */
    int error; /* the errno that stopped the log, or 0 */
    char *window;
    uint64_t window_offset, window_size;
    uint64_t window_end; /* the length beyond which the window moves on */
    uint64_t length;    /* bytes reserved so far */
    uint64_t file_size; /* with the rest of the window */
    DiskBudget *budget; /* pays for the file. Set it after opening, or leave it NULL. */
    Pager *pager;       /* of the window, or NULL */
} MappedLog;

/* A program may close descriptors that it did not open, as a daemon does. Its next files then get
 * the lowest numbers, and if one of those had been ours we would write into its file. */
static inline int set_aside(int fd) {
    struct rlimit limit;
    if (fd < 0 || getrlimit(RLIMIT_NOFILE, &limit) < 0) return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, limit.rlim_cur < 1024 ? (int)limit.rlim_cur / 2 : 512);
    if (moved < 0) return fd;
    close(fd);
    return moved;
}

/* Creates the file. Returns -1 and sets errno on failure. */
static inline int mapped_log_open(MappedLog *log, const char *path) {
    *log = (MappedLog){.fd = set_aside(open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600))};
    return log->fd < 0 ? -1 : 0;
}

static inline void mapped_log_unmap(MappedLog *log) {
    pager_finish(&log->pager);
    if (log->window) munmap(log->window, log->window_size);
    log->window = NULL;
}

static inline int mapped_log_pay(MappedLog *log, uint64_t file_size) {
    int64_t more = (int64_t)file_size - (int64_t)log->file_size;
    if (log->budget && !disk_budget_spend(log->budget, more, FOR_LOGS)) return -1;
    log->file_size = file_size;
    return 0;
}

/* Pays for that part of the file, reserves it and maps it. NULL stops the log. */
static inline char *mapped_log_map(MappedLog *log, uint64_t offset, uint64_t size) {
    if (mapped_log_pay(log, offset + size) < 0) {
        log->error = OVER_BUDGET;
        return NULL;
    }
    do log->error = posix_fallocate(log->fd, (off_t)offset, (off_t)size);
    while (log->error == EINTR);
    if (log->error) return NULL;
    void *window = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, log->fd, (off_t)offset);
    if (window == MAP_FAILED && log->window) { /* the address space may have room for only one */
        mapped_log_unmap(log);
        return mapped_log_map(log, offset, size);
    }
    if (window == MAP_FAILED) log->error = errno;
    return log->error ? NULL : window;
}

static inline int mapped_log_advance(MappedLog *log, size_t needed) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE), offset = log->length / page * page;
    uint64_t size = log->window_size ? log->window_size * 2 : MAPPED_LOG_FIRST_WINDOW;
    if (size > MAPPED_LOG_LARGEST_WINDOW) size = MAPPED_LOG_LARGEST_WINDOW;
    uint64_t share = log->budget ? (uint64_t)log->budget->bound / 128 / page * page : size;
    if (size > share) size = share;
    if (size < needed + page) size = (needed / page + 2) * page;
    pager_finish(&log->pager);
    char *window = mapped_log_map(log, offset, size);
    if (window && log->window && size >= MAPPED_LOG_PAGED_WINDOW) {
        log->pager = pager_start(window, size, log->window, log->window_size);
    }
    if (!log->pager) mapped_log_unmap(log);
    if (!window) return -1;
    log->window = window;
    log->window_offset = offset;
    log->window_size = size;
    /* Moving on early gives the next pager a head start. */
    log->window_end = offset + size - (log->pager ? size / 8 : 0);
    return 0;
}

/* The next `size` bytes, zeroed and valid until the next call; NULL once the log has stopped. */
static inline void *mapped_log_reserve(MappedLog *log, size_t size) {
    if (!log->window || log->length + size > log->window_end) {
        if (log->fd < 0 || log->error) return NULL;
        int saved_errno = errno, result = mapped_log_advance(log, size);
        errno = saved_errno;
        if (result < 0) return NULL;
    }
    void *record = log->window + (log->length - log->window_offset);
    log->length += size;
    return record;
}

static inline int mapped_log_write(MappedLog *log, const void *data, size_t size) {
    void *copy = size ? mapped_log_reserve(log, size) : NULL;
    if (copy) memcpy(copy, data, size);
    return size && !copy ? -1 : 0;
}

static inline int mapped_log_read(const MappedLog *log, uint64_t offset, void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(log->fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (count > 0) done += (size_t)count;
        else if (count == 0 || errno != EINTR) return -1;
    }
    return 0;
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
    mapped_log_unmap(log);
    if (log->fd >= 0 && ftruncate(log->fd, (off_t)log->length) < 0 && !log->error) {
        log->error = errno;
    }
    if (log->fd >= 0) mapped_log_pay(log, log->length);
    mapped_log_abandon(log);
}

/* Opens `next`, a file that is to take the place of `log` at `path`. */
static inline int mapped_log_begin_rewrite(const MappedLog *log, MappedLog *next, const char *path) {
    char next_path[PATH_MAX];
    if (snprintf(next_path, PATH_MAX, "%s.next", path) >= PATH_MAX) return -1;
    if (mapped_log_open(next, next_path) < 0) return -1;
    next->budget = log->budget;
    return 0;
}

/* Goes on with `next` if it is `wanted`, or else removes it. A reader that has the old file open
 * can still read all of it. */
static inline void mapped_log_end_rewrite(MappedLog *log, MappedLog *next, const char *path, int wanted) {
    char next_path[PATH_MAX];
    snprintf(next_path, PATH_MAX, "%s.next", path);
    MappedLog unwanted = *next;
    if (wanted && rename(next_path, path) == 0) {
        unwanted = *log;
        *log = *next;
    } else {
        unlink(next_path);
    }
    mapped_log_pay(&unwanted, 0);
    mapped_log_abandon(&unwanted);
}
