"""Statistics, kept values and the first NaN of eager PyTorch code."""

import sys
import threading
from typing import TYPE_CHECKING, Any

from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.tensors import TensorProbe
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.errors import NonFiniteError
from gpudebug.store.filenames import is_user_code

if TYPE_CHECKING:
    from gpudebug.libraries.torch.tensor_mode import TensorMode

NOT_REPLAYED = (
    "PyTorch calls are not replayed. With tensors traced, an operator that makes NaN or inf is."
)


class TorchTensorProbe(Probe):
    library = "torch"

    def __init__(self, session: SessionWriter) -> None:
        super().__init__(session)
        self._thread = threading.get_ident()  # a dispatch mode belongs to one thread
        self._mode: TensorMode | None = None

    def prepare(self) -> None:
        if self.session.options.tensors and "torch" in sys.modules:
            import gpudebug.libraries.torch.tensor_mode  # noqa: F401

    def start(self) -> None:
        tensors = self.session.probe(TensorProbe)
        if not (tensors and tensors.log):
            if self.session.options.api and not self.session.options.only_checks:
                self.session.note("info", NOT_REPLAYED)
        elif threading.get_ident() != self._thread:
            self.session.note("unseen", "PyTorch is not traced: another thread imported it.")
        else:
            from gpudebug.libraries.torch.tensor_mode import TensorMode

            self._mode = TensorMode(self.session, tensors.log)
            self._mode.__enter__()

    def stop(self, error: BaseException | None) -> None:
        mode, self._mode = self._mode, None
        if mode is None:
            return
        mode.retire()
        if threading.get_ident() == self._thread:
            leave(mode)
        if mode.seen and "torch._inductor.compile_fx" in sys.modules:
            self.session.note("unseen", "Tensors inside torch.compile's kernels are not seen.")
        if isinstance(error, NonFiniteError):
            end_at_users_line(error)


def leave(mode: Any) -> None:
    """Takes it out from under any modes that the user's code has left active."""
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    stack = _get_current_dispatch_mode_stack()
    if mode in stack:
        above = stack[stack.index(mode) + 1 :]
        for each in [*reversed(above), mode]:
            each.__exit__(None, None, None)
        for each in above:
            each.__enter__()


def end_at_users_line(error: BaseException) -> None:
    """So that `%debug` opens there, and not inside PyTorch."""
    entry, last = error.__traceback__, None
    while entry:
        last = entry if is_user_code(entry.tb_frame.f_code) else last
        entry = entry.tb_next
    if last:
        last.tb_next = None
