"""NumPy, whose arrays are always on the device `host`."""

from gpudebug.libraries.library import Adapter, Library


def _adapter() -> Adapter:
    from gpudebug.libraries.numpy.adapter import NumpyAdapter

    return NumpyAdapter()


LIBRARY = Library(
    name="numpy",
    title="NumPy",
    adapter=_adapter,
    raise_limit="raise the limit (ulimit -v or -d)",
    needs_gpu=False,
)
