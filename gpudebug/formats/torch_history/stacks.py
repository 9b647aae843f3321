"""PyTorch's lists of frames as rows of the stacks table."""

from collections.abc import Callable
from operator import index
from typing import Any, NamedTuple

MAX_FRAMES = 2_000_000  # distinct ones, over all stacks
MAX_NAME_CHARACTERS = 500
NO_STACK = -1

_NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".S", ".tcc")

# A frame's file name -> the name to store, and whether the file is the user's.
DescribeFile = Callable[[str], tuple[str, bool]]


class _Origin(NamedTuple):
    root: tuple[str, str]  # the outermost frame's file and function
    has_user_frame: bool
    backward_call: int  # the stack up to its call of `backward` or `grad`, if it has one
    recomputes: bool = False  # it is inside a checkpoint


class Stacks:
    """Adds each distinct stack to `rows` once: its Python frames, from the user's outermost on."""

    def __init__(self, rows: list[dict[str, Any]], describe_file: DescribeFile) -> None:
        self._rows = rows
        self._describe_file = describe_file
        self._files: dict[str, tuple[str, bool]] = {}
        self._ids: dict[tuple[int, str, int, str], int] = {}
        self._origins: list[_Origin] = []  # by stack id
        self._frames: list[tuple[int, str, int, str, bool]] = []  # by stack id
        self._joined: dict[tuple[int, int], int] = {}
        self._backward_call = NO_STACK
        self._by_list: dict[int, int] = {}
        self._by_frames: dict[tuple[int, ...], int] = {}

    def forget_objects(self) -> None:
        """Must be called before the snapshot whose frames were looked up is let go."""
        self._by_list.clear()
        self._by_frames.clear()

    def of(self, frames: Any) -> int:
        """The stack id of these frames.

        A snapshot has one object for each distinct frame, so their ids make a quick key.
        """
        if not frames:
            return NO_STACK
        if id(frames) not in self._by_list:
            key = tuple(map(id, frames))
            if key not in self._by_frames:
                self._by_frames[key] = self._add(frames)
            self._by_list[id(frames)] = self._by_frames[key]
        return self._by_list[id(frames)]

    def of_next_allocation(self, frames: Any) -> int:
        """As `of`, but the backward pass is put down to the line that started it.

        Autograd's threads have no Python frames. `backward()` first allocates the loss's gradient
        in its caller's thread, and that thread does nothing more until the pass is over.
        """
        stack_id, call = self.of(frames), self._backward_call
        if stack_id == NO_STACK:
            return call
        origin = self._origins[stack_id]
        other_thread = call != NO_STACK and origin.root != self._origins[call].root
        if other_thread and origin.backward_call == NO_STACK and origin.root[1] != "<module>":
            if origin.recomputes:
                return self._below(call, stack_id)
            return stack_id if origin.has_user_frame else call  # a hook, or compiled code
        self._backward_call = origin.backward_call
        return stack_id

    def _below(self, call: int, stack_id: int) -> int:
        """A stack of one of autograd's threads, as if `call` had made it in its own."""
        if (call, stack_id) not in self._joined:
            inner: list[tuple[Any, ...]] = []
            while (at := inner[-1][0] if inner else stack_id) != NO_STACK:
                inner.append(self._frames[at])
            joined = call
            for _, *frame in reversed(inner):
                joined = self._frame_id(joined, *frame)
            self._joined[call, stack_id] = joined
        return self._joined[call, stack_id]

    def _add(self, frames: Any) -> int:
        kept = []
        for frame in reversed(frames):
            path, lineno = _text(frame["filename"]), index(frame.get("line") or 0)
            if lineno > 0 and path not in ("", "??") and not path.endswith(_NATIVE_SUFFIXES):
                if path not in self._files:
                    self._files[path] = self._describe_file(path)
                kept.append((*self._files[path], lineno, _text(frame.get("name", ""))))
        outermost = next((depth for depth, frame in enumerate(kept) if frame[1]), 0)
        stack_id = NO_STACK
        for filename, user, lineno, function in kept[outermost:]:
            stack_id = self._frame_id(stack_id, filename, lineno, function, user)
        return stack_id

    def _frame_id(self, caller: int, filename: str, lineno: int, function: str, user: bool) -> int:
        key = (caller, filename, lineno, function)
        if key not in self._ids:
            new_id = self._ids[key] = len(self._ids)
            if new_id >= MAX_FRAMES:
                raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} distinct frames")
            names = ("caller_id", "filename", "lineno", "function", "user")
            self._rows.append(dict(zip(names, (*key, user), strict=True)))
            self._frames.append((*key, user))
            is_root = caller == NO_STACK
            origin = (
                _Origin((filename, function), user, NO_STACK) if is_root else self._origins[caller]
            )
            in_autograd = filename.endswith("torch/autograd/__init__.py")
            if in_autograd and function in ("backward", "grad"):
                origin = origin._replace(backward_call=new_id)
            if filename.endswith("torch/utils/checkpoint.py"):
                origin = origin._replace(recomputes=True)
            self._origins.append(origin)
        return self._ids[key]


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError("a frame's name is not text")
    return name[-MAX_NAME_CHARACTERS:].encode(errors="replace").decode()
