/* The statistics pass, for other C modules. */
#pragma once

#include "capsules.h"

#define STATISTICS_MODULE "gpudebug.analysis.tensors._statistics"

/* `Statistics` of statistics.py. */
typedef struct {
    double min, max, mean, l2_norm;
    int64_t nans, posinfs, neginfs, zeros, first_nan, first_inf;
    double checksum;
} Statistics;

static inline int is_finite(const Statistics *found) {
    return !(found->nans | found->posinfs | found->neginfs);
}

static inline PyObject *tuple_of_statistics(const Statistics *s) {
    return Py_BuildValue("ddddLLLLLLd", s->min, s->max, s->mean, s->l2_norm, (long long)s->nans,
                         (long long)s->posinfs, (long long)s->neginfs, (long long)s->zeros,
                         (long long)s->first_nan, (long long)s->first_inf, s->checksum);
}

/* Both take only NumPy's own booleans and numbers. */
typedef struct {
    /* It lets go of the GIL for a large array. */
    void (*of_array)(PyObject *array, int with_checksum, Statistics *found);
    void (*of_number)(const void *data, int type_number, Statistics *found);
} StatisticsApi;
