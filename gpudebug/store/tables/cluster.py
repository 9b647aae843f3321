"""The workers of a traced Dask cluster."""

from gpudebug.store.schema import Schema

# A row per worker process. A worker gets a new row and a new name each time it restarts.
WORKERS = Schema(
    "workers",
    worker="str",  # as in the other tables: Dask's name for it, then " (restart 1)" and so on
    address="str",
    host="str",
    pid="int64",
    # "whole"; "killed" (whole up to its death); "running" or "lost" (of both, only vitals are here)
    state="str",
    offset_ns="int64",  # when its recording began
    clock_error_ns="int64",  # the most by which its times can be off
)

# A note, by which the assertions also know that they see only the client.
WORKERS_NOT_TRACED = (
    "A Dask client is active, and its workers are not traced. "
    "Add --dask CLIENT, or dask=client in record()."
)
