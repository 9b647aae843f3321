"""What our dispatch modes need in order to leave `torch.compile` alone."""

from torch.utils._python_dispatch import TorchDispatchMode

from gpudebug.libraries.torch.patches import CAN_SKIP_FRAMES


class EagerMode(TorchDispatchMode):  # type: ignore[misc]
    """It sees eager operators only. A subclass's `__torch_dispatch__` must be `never_compiled`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would fall back to eager mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's wrapper for that costs more than checking an operator."""
        return not CAN_SKIP_FRAMES
