"""CuPy: its memory pools, its unpooled allocators and its pinned memory."""

from gpudebug.libraries.library import Adapter, Library


def _adapter() -> Adapter:
    from gpudebug.libraries.cupy.adapter import CupyAdapter

    return CupyAdapter()


LIBRARY = Library(
    name="cupy",
    title="CuPy",
    adapter=_adapter,
    has_several_pools=True,
    raise_limit="raise the limit (set_limit() on the pool, or CUPY_GPU_MEMORY_LIMIT)",
    install="pip install cupy-cuda{cuda}x",
    recommended=True,
    has_rival_wheels=True,
)
