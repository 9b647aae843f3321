/* The bytes that one recording may have on disk, shared by everything that writes to it. */
#pragma once

#include <stdint.h>

typedef struct {
    long long bound, used;
} DiskBudget;

/* Stands in for an errno when the budget refuses a write. */
enum { OVER_BUDGET = 4096 };

/* Who asks. Bulk, such as tensors, leaves a quarter of the bound for the logs of allocations, and
 * those leave a little for the notes that say what happened. */
typedef enum { FOR_BULK, FOR_LOGS, FOR_NOTES } Purpose;

static inline int64_t disk_budget_room(const DiskBudget *budget, Purpose purpose) {
    int64_t spared = purpose == FOR_BULK ? budget->bound / 4 : budget->bound / 32;
    return budget->bound - budget->used - (purpose == FOR_NOTES ? 0 : spared);
}

/* Returns whether there was room. Negative bytes are given back. */
static inline int disk_budget_spend(DiskBudget *budget, int64_t nbytes, Purpose purpose) {
    if (nbytes > 0 && nbytes > disk_budget_room(budget, purpose)) return 0;
    __atomic_fetch_add(&budget->used, nbytes, __ATOMIC_RELAXED); /* some writers lack the GIL */
    return 1;
}
