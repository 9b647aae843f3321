"""What `make test-suites` runs by default: tests of what a tracer could disturb."""


def _files(folder, names):
    return [f"{folder}/test_{name}.py" for name in names.split()]


SLICES = [
    *_files("numpy/_core/tests", "api arrayobject array_interface custom_dtypes deprecations"),
    *_files("numpy/_core/tests", "dlpack errstate memmap numerictypes overrides protocols"),
    *_files("numpy/_core/tests", "records scalarinherit"),
    *_files("numpy/lib/tests", "index_tricks mixins stride_tricks"),
    *_files("numpy/ma/tests", "subclassing"),
    *_files("numpy/random/tests", "regression"),
    *_files("scipy/_lib/tests", "ccallback"),
    *_files("scipy/linalg/tests", "decomp_cholesky"),
    *_files("scipy/optimize/tests", "minpack"),
    *_files("scipy/sparse/tests", "csr"),
    # pandas counts references to tell a chained assignment, and `query` reads its caller's frame.
    *_files("pandas/tests/copy_view", "array chained_assignment_deprecation setitem"),
    *_files("pandas/tests/frame", "query_eval"),
    *_files("pandas/tests/indexing", "chaining_and_caching"),
]

_COUNTS_A_DTYPE = "it counts the references to a dtype, and the call tracer holds those it has seen"
# Test -> why it differs where calls are traced.
UNAVOIDABLE = {
    "numpy/_core/tests/test_api.py::test___array___refcount": _COUNTS_A_DTYPE,
    "numpy/_core/tests/test_arrayobject.py::test_cleanup_with_refs_non_contig": _COUNTS_A_DTYPE,
}
