"""What our dispatch modes need in order to leave `torch.compile` alone."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_frames = torch._C._dynamo.eval_frame
_CAN_SKIP_FRAMES = hasattr(_frames, "set_code_exec_strategy")


class EagerMode(TorchDispatchMode):  # type: ignore[misc]
    """It sees eager operators only. Call `hide_from_compiler` on each subclass."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would fall back to eager mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's wrapper for that costs more than checking an operator."""
        return not _CAN_SKIP_FRAMES

    @classmethod
    def hide_from_compiler(cls) -> None:
        """So that it leaves `__torch_dispatch__` alone, and all that this calls."""
        if _CAN_SKIP_FRAMES:
            skip = _frames._FrameAction.SKIP
            strategy = _frames._FrameExecStrategy(skip, skip)
            _frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, strategy)
