"""RMM, and so cuDF and cuML, and CuPy or PyTorch where they allocate through it."""

from gpudebug.libraries.library import Adapter, Library


def _adapter() -> Adapter:
    from gpudebug.libraries.rmm.adapter import RmmAdapter

    return RmmAdapter()


LIBRARY = Library(
    name="rmm",
    title="RMM",
    adapter=_adapter,
    limit_error=r"current/max/try size|Exceeded memory limit",
    never_shrinks=True,
    raise_limit="raise the limit (maximum_pool_size, or that of LimitingResourceAdaptor)",
    share_pool="let both libraries allocate from RMM (rmm.allocators), or shrink its pool",
    count_usage="run `import rmm.statistics; rmm.statistics.enable_statistics()`, then the code",
    install="pip install rmm-cu{cuda}",
    has_rival_wheels=True,
)
