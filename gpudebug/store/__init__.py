"""Table schemas and the on-disk format."""

from gpudebug.store.plain_pandas import opt_out_of_cudf_pandas

opt_out_of_cudf_pandas()  # here, because all code that makes a table imports this package
