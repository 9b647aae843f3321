"""Log records and Python warnings."""

from gpudebug.store.schema import Schema

# Least severe first. MindSpore's logs call the last one CRITICAL.
LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "EXCEPTION"]
SEVERITY = {name: rank for rank, name in enumerate(LEVELS)} | {"CRITICAL": len(LEVELS) - 1}

WARNINGS_SUBMODULE = "PYTHON"  # of the records that stand for Python warnings

LOGS = Schema(
    "logs",
    time_ns="int64",
    worker="str",  # "" outside a cluster
    level="str",  # a key of SEVERITY
    submodule="str",
    message="str",  # may span lines
    filename="str",  # "In[3]", or a path relative to its package
    lineno="int64",
    function="str",
    pid="int64",
    thread="uint64",
)
