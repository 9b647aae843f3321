/* A hash map from two 64-bit integers to a non-negative int64. Zeroed, it is empty.
 * It uses plain malloc and no Python, so it works without the GIL. It does no locking. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

typedef struct {
    uint64_t a, b;
    uint64_t filled_value; /* the value plus one; 0 marks a free slot */
} IntMapSlot;

typedef struct {
    IntMapSlot *slots;
    size_t mask, count;
} IntMap;

static inline size_t int_map_home(const IntMap *map, uint64_t a, uint64_t b) {
    uint64_t mixed = (a ^ (b * 0xD6E8FEB86659FD93u)) * 0x9E3779B97F4A7C15u;
    return (size_t)(mixed ^ (mixed >> 32)) & map->mask;
}

/* The slot that holds this key, or the free one where it would go. */
static inline IntMapSlot *int_map_slot(const IntMap *map, uint64_t a, uint64_t b) {
    for (size_t i = int_map_home(map, a, b);; i = (i + 1) & map->mask) {
        IntMapSlot *slot = &map->slots[i];
        if (!slot->filled_value || (slot->a == a && slot->b == b)) return slot;
    }
}

/* The value, or -1. */
static inline int64_t int_map_get(const IntMap *map, uint64_t a, uint64_t b) {
    return map->count ? (int64_t)(int_map_slot(map, a, b)->filled_value - 1) : -1;
}

static inline int int_map_grow(IntMap *map) {
    size_t old_size = map->slots ? map->mask + 1 : 0, size = old_size ? old_size * 2 : 64;
    IntMap grown = {calloc(size, sizeof(IntMapSlot)), size - 1, map->count};
    if (!grown.slots) return -1;
    for (size_t i = 0; i < old_size; i++) {
        IntMapSlot *old = &map->slots[i];
        if (old->filled_value) *int_map_slot(&grown, old->a, old->b) = *old;
    }
    free(map->slots);
    *map = grown;
    return 0;
}

/* Adds or replaces. Returns -1 when out of memory, or if the value is negative. */
static inline int int_map_put(IntMap *map, uint64_t a, uint64_t b, int64_t value) {
    if (value < 0 || (map->count * 2 >= map->mask && int_map_grow(map) < 0)) return -1;
    IntMapSlot *slot = int_map_slot(map, a, b);
    map->count += !slot->filled_value;
    *slot = (IntMapSlot){a, b, (uint64_t)value + 1};
    return 0;
}

/* Removes a key and returns its value, or -1. */
static inline int64_t int_map_pop(IntMap *map, uint64_t a, uint64_t b) {
    if (!map->count) return -1;
    IntMapSlot *slot = int_map_slot(map, a, b);
    int64_t value = (int64_t)(slot->filled_value - 1);
    if (value < 0) return -1;
    /* Close the gap with later entries of the same run, so that no tombstone is needed. */
    size_t gap = (size_t)(slot - map->slots);
    for (size_t i = (gap + 1) & map->mask; map->slots[i].filled_value; i = (i + 1) & map->mask) {
        size_t home = int_map_home(map, map->slots[i].a, map->slots[i].b);
        if (((i - home) & map->mask) >= ((i - gap) & map->mask)) {
            map->slots[gap] = map->slots[i];
            gap = i;
        }
    }
    map->slots[gap].filled_value = 0;
    map->count--;
    return value;
}

static inline void int_map_clear(IntMap *map) {
    free(map->slots);
    *map = (IntMap){0};
}
