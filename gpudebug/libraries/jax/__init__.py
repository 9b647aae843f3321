"""JAX: its live arrays and its devices' counters, sampled."""

from gpudebug.libraries.library import Adapter, Library


def _adapter() -> Adapter:
    from gpudebug.libraries.jax.adapter import JaxAdapter

    return JaxAdapter()


LIBRARY = Library(
    name="jax",
    title="JAX",
    adapter=_adapter,
    never_shrinks=True,
    raise_limit=(
        "restart with a larger share of the GPU for JAX, such as XLA_CLIENT_MEM_FRACTION=0.9, "
        "or keep fewer arrays"
    ),
    share_pool=(
        "restart with XLA_PYTHON_CLIENT_PREALLOCATE=false, or JAX preallocates 75% of the GPU; "
        "XLA_CLIENT_MEM_FRACTION=0.3 would bound its pool at 30%"
    ),
    stop_preallocating="XLA_PYTHON_CLIENT_PREALLOCATE=false",
    shrink_call=(
        "use a smaller batch, jax.checkpoint or donate_argnums; "
        "f.lower(...).compile().memory_analysis() says what a jitted f needs"
    ),
    install='pip install "jax[cuda{cuda}]"',
    without_gpu="its arrays on the CPU are sampled",
)
