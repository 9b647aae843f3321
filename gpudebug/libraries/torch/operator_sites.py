"""The line and module of a PyTorch operator; in a backward pass, those of its forward operator."""

import sys
import threading
from collections import OrderedDict
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpudebug.capture.sources import Sources
from gpudebug.capture.tensors.user_frames import user_frame
from gpudebug.store.filenames import OWN_FOLDER, is_user_file

MAX_NODES = 200_000
_CALL_MODULE = torch.nn.Module._call_impl.__code__
_RUN_BACKWARD = "_engine_run_backward"
_TORCH = Path(torch.__file__).parent
_THIN_WRAPPERS = (OWN_FOLDER, f"{_TORCH}/_tensor.py", f"{_TORCH}/_compile.py", f"{_TORCH}/_dynamo/")


class OperatorSite(NamedTuple):
    filename: str = ""
    lineno: int = 0
    module: str = ""
    code: CodeType | None = None  # of the user's frame
    offset: int = 0  # of its running instruction
    is_direct: bool = True  # no Python code of a library lies between that and the operator


class OperatorSites:
    """Remembers where each forward operator ran, so that its backward one can be placed too."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._thread = threading.get_ident()
        self._paths = WeakIdKeyDictionary()  # outermost module -> {id of a submodule: its path}
        # Autograd numbers its nodes as it makes them, which is just before we see their operator.
        self._of_node: OrderedDict[int, OperatorSite] = OrderedDict()
        self._next_node = torch._C._autograd._get_sequence_nr()
        self._previous = OperatorSite()

    def forward(self) -> OperatorSite:
        place = self._running(sys._getframe())
        if threading.get_ident() == self._thread:
            end = torch._C._autograd._get_sequence_nr()
            for number in range(max(self._next_node, end - 64), end):
                self._of_node[number] = place if number == end - 1 else self._previous
            while len(self._of_node) > MAX_NODES:
                self._of_node.popitem(last=False)
            self._next_node, self._previous = end, place
        return place

    def backward(self, node: Any) -> OperatorSite:
        own = self._running(sys._getframe())  # a hook, or the user's own `backward`
        forward = self._of_node.get(node._sequence_nr(), OperatorSite())
        if own.filename:
            return own._replace(module=own.module or forward.module)
        if forward.filename:
            return forward
        # On a GPU this is a thread of autograd's, while the user's waits in `backward()`.
        return self._site(user_frame(sys._current_frames().get(self._thread)), "")

    def _running(self, frame: FrameType | None) -> OperatorSite:
        line = innermost = outermost = None
        is_direct = True
        while frame and (code := frame.f_code).co_name != _RUN_BACKWARD:
            if code is _CALL_MODULE:
                innermost, outermost = innermost or frame, frame
            elif line is None and is_user_file(code.co_filename):
                line = frame
            elif line is None and is_direct:
                is_direct = code.co_filename.startswith(_THIN_WRAPPERS)
            frame = frame.f_back
        if not (innermost and outermost):
            return self._site(line, "", is_direct)
        module = self._path(outermost.f_locals["self"], innermost.f_locals["self"])
        return self._site(line, module, is_direct)

    def _site(self, frame: FrameType | None, module: str, is_direct: bool = False) -> OperatorSite:
        if frame is None:
            return OperatorSite(module=module)
        filename = self._sources.display_name(frame.f_code.co_filename)
        return OperatorSite(
            filename, frame.f_lineno, module, frame.f_code, frame.f_lasti, is_direct
        )

    def _path(self, root: Any, module: Any) -> str:
        if root not in self._paths:
            named = root.named_modules(prefix=type(root).__name__)
            self._paths[root] = {id(each): name for name, each in named}
        return str(self._paths[root].get(id(module), type(module).__name__))
