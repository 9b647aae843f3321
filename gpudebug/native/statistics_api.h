/* The statistics pass, for other C modules: PyCapsule_Import(STATISTICS_API_NAME, 0), after
 * importing gpudebug.analysis.tensors._statistics. */
#pragma once

#include <Python.h>
#include <stdint.h>

#define STATISTICS_MODULE "gpudebug.analysis.tensors._statistics"
#define STATISTICS_API_NAME STATISTICS_MODULE ".api"

/* `Statistics` of statistics.py. */
typedef struct {
    double min, max, mean, l2_norm;
    int64_t nans, posinfs, neginfs, zeros, first_nan, first_inf;
    double checksum;
} Statistics;

/* Both take only NumPy's own booleans and numbers. */
typedef struct {
    /* It lets go of the GIL for a large array. */
    void (*of_array)(PyObject *array, int with_checksum, Statistics *found);
    void (*of_number)(const void *data, int type_number, Statistics *found);
} StatisticsApi;
