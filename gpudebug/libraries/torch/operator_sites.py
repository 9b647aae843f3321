"""The line and module of a PyTorch operator; in a backward pass, those of its forward operator."""

import functools
import sys
import threading
import traceback
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpudebug.capture.sources import Sources
from gpudebug.capture.tensors.user_frames import user_frame
from gpudebug.libraries.torch._operators import stack_key
from gpudebug.libraries.torch.objects import unwrapped
from gpudebug.store.filenames import OWN_FOLDER, is_user_file

MAX_NODES = 200_000
MAX_STACKS = 50_000
TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_CALL_MODULE = torch.nn.Module._call_impl.__code__
RUN_BACKWARD = "_engine_run_backward"
_THIN_WRAPPERS = (
    OWN_FOLDER,
    *(TORCH_FOLDER + name for name in ("_tensor.py", "_compile.py", "_dynamo/")),
)
_COMPILER = f"{TORCH_FOLDER}_dynamo/eval_frame.py"
_SCALER = f"{TORCH_FOLDER}amp/grad_scaler.py"
_next_node = torch._C._autograd._get_sequence_nr


class LibraryLine(NamedTuple):
    path: str
    lineno: int
    function: str


@dataclass(eq=False, slots=True)
class OperatorSite:
    """There is one object for each site, so comparing and hashing them is quick."""

    filename: str = ""
    lineno: int = 0
    module: str = ""
    code: CodeType | None = None  # of the user's frame
    offset: int = 0  # of its running instruction
    is_direct: bool = True  # no Python code of a library lies between that and the operator
    in_model: tuple[LibraryLine, ...] = ()  # of an installed model beneath it, innermost first
    scales_loss: bool = False  # it is in `GradScaler.scale`
    places: dict[Any, Any] = field(default_factory=dict)  # for the mode: what has run here


class _Stack(NamedTuple):
    """What a stack tells. In a backward pass, `site` is of the part above autograd's engine."""

    site: OperatorSite
    caller: OperatorSite | None  # the user's line that called `backward`, if it is in this thread
    keeps: tuple[Any, ...]  # so that the addresses in its key are not given to others


class _Numbering(threading.local):
    """Each thread counts its own nodes."""

    def __init__(self) -> None:
        self.next_node = max(0, _next_node() - (torch._C._current_autograd_node() is not None))
        self.previous = OperatorSite()


class OperatorSites:
    """Remembers where each forward operator ran, so that its backward one can be placed too."""

    def __init__(self, sources: Sources) -> None:
        self.roots = WeakIdKeyDictionary()  # outermost module -> {id of a submodule: its path}
        self._sources = sources
        self._thread = threading.get_ident()
        self._sites: dict[tuple[Any, ...], OperatorSite] = {}
        self._stacks: dict[int, _Stack] = {}
        # Autograd numbers its nodes as it makes them, which is just before we see their operator.
        self._of_node: OrderedDict[int, OperatorSite] = OrderedDict()
        self._numbering = _Numbering()

    def forward(self) -> tuple[OperatorSite, int | None]:
        """Also gives the number of the operator's autograd node, if it has one."""
        key = stack_key(_CALL_MODULE)
        site = (self._stacks.get(key) or self._learn(key)).site
        return site, self.note_node(site) if threading.get_ident() == self._thread else None

    def note_node(self, site: OperatorSite) -> int | None:
        """The number of the node that autograd has just made for an operator, if it has."""
        numbering, node = self._numbering, None
        if (end := _next_node()) != numbering.next_node:
            for number in range(max(numbering.next_node, end - 64), end - 1):
                self._of_node[number] = numbering.previous
            numbering.next_node, node = end, end - 1
            self._of_node[node] = site
            while len(self._of_node) > MAX_NODES:
                self._of_node.popitem(last=False)
        numbering.previous = site
        return node

    def backward(self, node: int) -> tuple[OperatorSite, bool]:
        """Also says whether the operator is one of the node's own formula."""
        key = stack_key(_CALL_MODULE)
        own, caller, _ = self._stacks.get(key) or self._learn(key)
        forward = self._of_node.get(node)
        if own.filename:  # a hook, or the user's own `backward`
            module = own.module or (forward.module if forward else "")
            fields = (own.code, own.offset, own.is_direct, own.in_model)
            return self._site(own.filename, own.lineno, module, *fields), False
        if forward and forward.filename:
            return forward, not own.module
        # On a GPU this is a thread of autograd's, while the user's waits in `backward()`.
        return caller or self._at(user_frame(sys._current_frames().get(self._thread))), False

    def _learn(self, key: int) -> _Stack:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        codes = [frame.f_code for frame in frames]
        end = next((n for n, code in enumerate(codes) if code.co_name == RUN_BACKWARD), None)
        caller = None if end is None else user_frame(frames[end])
        calls = [frame for frame in frames[:end] if frame.f_code is _CALL_MODULE]
        modules = [frame.f_locals["self"] for frame in calls[:1] + calls[-1:]]
        # A callback written in Python would swallow an interrupt that arrived in it.
        forget = functools.partial(self._stacks.pop, key)
        keeps = (*codes, *(weakref.ref(module, forget) for module in modules))
        if len(self._stacks) >= MAX_STACKS:
            self._stacks.clear()
        layers = [unwrapped(frame.f_locals["self"]) for frame in calls]
        if any(code.co_filename.startswith(_COMPILER) for code in codes):  # it generates modules
            layers = [each for each in layers if not isinstance(each, torch.fx.GraphModule)]
        path = self._path(layers[0], layers[-1]) if layers else ""
        site = self._running(frames[:end], path)
        self._stacks[key] = stack = _Stack(site, caller and self._at(caller), keeps)
        return stack

    def _running(self, frames: list[FrameType], module: str) -> OperatorSite:
        paths = [frame.f_code.co_filename for frame in frames]
        depth = next((n for n, path in enumerate(paths) if is_user_file(path)), len(paths))
        is_direct = all(path.startswith(_THIN_WRAPPERS) for path in paths[:depth])
        in_model = _model_lines(frames[:depth]) if module else ()
        line = frames[depth] if depth < len(frames) else None
        return self._at(line, module, is_direct, in_model, _SCALER in paths[:depth])

    def _at(
        self, frame: FrameType | None, module: str = "", is_direct: bool = False, *more: Any
    ) -> OperatorSite:
        if frame is None:
            return self._site("", 0, module, None, 0, True, *more)
        filename = self._sources.display_name(frame.f_code.co_filename)
        place = (filename, frame.f_lineno, module, frame.f_code, frame.f_lasti)
        return self._site(*place, is_direct, *more)

    def _site(self, *fields: Any) -> OperatorSite:
        return self._sites.get(fields) or self._sites.setdefault(fields, OperatorSite(*fields))

    def _path(self, module: Any, root: Any) -> str:
        if root not in self.roots and torch._C._current_autograd_node() is not None:
            # A checkpoint runs a part of a model again.
            for paths in self.roots.values():
                if id(root) in paths and id(module) in paths:
                    return str(paths[id(module)])
        if root not in self.roots:
            named = root.named_modules(prefix=type(root).__name__)
            self.roots[root] = {id(each): name for name, each in named}
        return str(self.roots[root].get(id(module), type(module).__name__))


def _model_lines(frames: list[FrameType]) -> tuple[LibraryLine, ...]:
    """The innermost line outside PyTorch and, if that is a helper's, the model's above it."""
    calls = [n for n, frame in enumerate(frames) if frame.f_code is _CALL_MODULE]
    lines = [
        LibraryLine(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)
        for frame in (frames[: calls[-1]] if calls else frames)
        if not frame.f_code.co_filename.startswith((TORCH_FOLDER, OWN_FOLDER, "<"))
        and "<locals>" not in frame.f_code.co_qualname  # a decorator's wrapper
    ]
    forwards = [line for line in lines if line.function.endswith(".forward")]
    own = [line for line in forwards if line.path == forwards[-1].path]
    return tuple({line.path: line for line in (own[:1] + lines[:1])}.values())[::-1]
