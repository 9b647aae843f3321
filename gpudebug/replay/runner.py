"""Runs an exported replay in a process of its own, watching each call. See `verify`.

It is started by path and imports nothing of gpudebug, so it shows what the file does by itself.
"""

import ast
import ctypes
import json
import mmap
import pickle
import resource
import runpy
import struct
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

NO_CALL = -1


class Watcher:
    """Follows the replay line by line, and checks each call against the plan in `folder`.

    It writes `progress` and `outcome.json` there, so that they survive a crash.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = pickle.loads((folder / "plan.pickle").read_bytes())
        digests = runpy.run_path(self.plan["digests"])
        self.digest: Callable[[Any], int] = digests["quick_digest"]
        self.checksum_of: Callable[[Any], int] = digests["checksum_of"]
        self.outcome: dict[str, Any] = {"differences": [], "checked_calls": 0, "writes": []}
        self.lent: list[tuple[int, Any, int | None]] = []  # to the running call, with checksums
        with (folder / "progress").open("r+b") as file:
            self.progress = mmap.mmap(file.fileno(), 8)
        self.namespace = {"__name__": "__main__", "__file__": self.plan["path"], "__watcher": self}

    def run(self) -> None:
        set_up, *body, ending = self._cells()
        try:
            self._execute(*set_up)
            for cell in body:
                self._execute(*cell)
        except Exception as error:
            self.outcome["error"] = _describe(error)
            self.outcome["error"]["call_id"] = struct.unpack("<q", self.progress)[0]
        self._note_writes()
        self._save()
        if self.outcome.get("error", {}).get("call_id") == self.plan["failure"]:
            self._end(ending)
        self.outcome["finished"] = True
        self._save()

    def begin(self, call_id: int) -> None:
        self._note_writes()
        if call_id == self.plan["failure"]:
            self._save()  # the process may die in it
        struct.pack_into("<q", self.progress, 0, call_id)

    def lend(self, call_id: int) -> None:
        operands = ((i, self.namespace[name]) for i, name in self.plan["operands"][call_id])
        self.lent = [(i, value, self._checksum(value)) for i, value in operands]
        if call_id == self.plan["summed_call"]:
            self.outcome["checksums"] = [(i, x) for i, _, x in self.lent if x is not None]

    def _note_writes(self) -> None:
        lent, self.lent = self.lent, []
        if changed := [i for i, value, before in lent if self._checksum(value) != before]:
            self.outcome["writes"].append((struct.unpack("<q", self.progress)[0], changed))

    def _checksum(self, value: Any) -> int | None:
        try:
            return self.checksum_of(value)
        except Exception:  # reducing takes any use of such an object for a write
            return None

    def returned(self, call_id: int, value: Any) -> None:
        self._judge(call_id, _plain(value) == _plain(self.plan["values"][call_id]))

    def made(self, call_id: int) -> None:
        expected = self.plan["objects"][call_id]
        self._judge(call_id, all(self._matches(self.namespace[n], *rest) for n, *rest in expected))

    def launched(self, call_id: int) -> None:
        if "first_different_kernel" not in self.outcome:
            for name, checksum in self.plan["outputs"][call_id]:
                array = self.namespace[name]
                if (
                    zlib.crc32((array.get() if hasattr(array, "get") else array).tobytes())
                    != checksum
                ):
                    self.outcome["first_different_kernel"] = call_id

    def _matches(self, array: Any, shape: Any, digest: int | None, scalar: bytes | None) -> bool:
        if getattr(array, "shape", None) != shape:
            return False
        if scalar is not None:
            return bool(array.tobytes() == scalar)
        return digest is None or self.digest(array) == digest

    def _judge(self, call_id: int, same: bool) -> None:
        self.outcome["checked_calls"] += 1
        if not same and "first_different" not in self.outcome:
            self.outcome["first_different"] = call_id
            self._save()

    def _cells(self) -> list[tuple[str, int, dict[int, Any]]]:
        """The text of each cell as it is on disk, its first line's number, and what to watch."""
        path, positions = Path(self.plan["path"]), self.plan["positions"]
        text = path.read_text(encoding="utf-8")
        if path.suffix.lower() == ".py":
            lines, ends = text.split("\n"), [position - 1 for position in positions[1:]]
            texts = [
                "\n".join(lines[a - 1 : b]) for a, b in zip(positions, [*ends, None], strict=True)
            ]
        else:
            cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
            texts, positions = ["".join(cell["source"]) for cell in cells], [1] * len(cells)
        return list(zip(texts, positions, self.plan["watched"], strict=True))

    def _execute(self, text: str, first_line: int, watched: dict[int, Any]) -> None:
        tree = ast.parse(text)
        if watched:
            tree.body = self._watching(tree.body, watched)
        code = compile(tree, self.plan["path"], "exec", dont_inherit=True)
        self.begin(NO_CALL)
        exec(code.replace(co_firstlineno=first_line), self.namespace)

    def _watching(self, body: list[ast.stmt], watched: dict[int, Any]) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for statement in body:
            call_id, completes, lends = watched.get(statement.lineno, (NO_CALL, False, False))
            for method in ("begin", "lend") if lends else ("begin",):
                statements.append(ast.Expr(_hook(statement, method, call_id), **_at(statement)))
            statements.append(statement)
            if isinstance(statement, ast.With):
                statement.body = self._watching(statement.body, watched)
            elif completes and call_id in self.plan["objects"]:
                statements.append(ast.Expr(_hook(statement, "made", call_id), **_at(statement)))
            elif completes and call_id in self.plan["values"] and isinstance(statement, ast.Expr):
                statement.value = _hook(statement, "returned", call_id, statement.value)
            if completes and call_id in self.plan["outputs"]:
                statements.append(ast.Expr(_hook(statement, "launched", call_id), **_at(statement)))
        return statements

    def _end(self, ending: tuple[str, int, dict[int, Any]]) -> None:
        def keep_differences(*differences: str) -> None:
            self.outcome["differences"] = differences

        self.namespace["check_results"] = keep_differences
        try:
            if self.plan["save"]:
                save_values(self.namespace, self.plan["save"], self.folder)
            self._execute(*ending)
        except Exception as error:
            self.outcome["ending_error"] = _describe(error)

    def _save(self) -> None:
        (self.folder / "outcome.json").write_text(json.dumps(self.outcome))


def _at(statement: ast.stmt) -> dict[str, Any]:
    return {"lineno": statement.lineno, "col_offset": 0}


def _hook(statement: ast.stmt, method: str, call_id: int, *values: ast.expr) -> ast.Call:
    at = _at(statement)
    function = ast.Attribute(ast.Name("__watcher", ast.Load(), **at), method, ast.Load(), **at)
    return ast.Call(function, [ast.Constant(call_id, **at), *values], [], **at)


def _describe(error: BaseException) -> dict[str, Any]:
    traceback.clear_frames(error.__traceback__)
    return {"type": type(error).__name__, "message": str(error)}


def _plain(value: Any) -> Any:
    """A form in which equal means the same: NaN equals NaN, and 0.0 does not equal -0.0."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return _plain(list(value.items()))
    return repr(complex(value)) if isinstance(value, float | complex) else value


def save_values(namespace: dict[str, Any], names: dict[int, str], folder: Path) -> None:
    """Writes each stretch of memory that the named arrays cover once, and pickles the rest."""
    spans, pickled = [], {}
    with (folder / "values.bin").open("wb") as file:
        for object_id, name in names.items():
            value: Any = namespace[name] if name else np.random.get_state()
            if hasattr(value, "strides") and not isinstance(value, np.generic):
                spans.append((*_span(value), object_id, value))
            else:
                pickled[object_id] = (file.tell(), file.write(pickle.dumps(value, protocol=4)))
        buffers: list[dict[str, Any]] = []
        for device, low, high, address, object_id, array in sorted(spans, key=lambda s: s[:3]):
            if not buffers or buffers[-1]["device"] != device or buffers[-1]["high"] <= low:
                start = {"low": low, "high": low, "offset": file.tell()}
                buffers.append({"device": device, "arrays": [], **start})
            buffer = buffers[-1]
            if high > buffer["high"]:
                file.write(_read(array, address, buffer["high"], high))
                buffer["high"] = high
            writeable = device >= 0 or array.flags.writeable
            form = (address - buffer["low"], array.shape, array.strides, writeable)
            buffer["arrays"].append((object_id, *form))
    (folder / "values.pickle").write_bytes(pickle.dumps((buffers, pickled)))


def _span(array: Any) -> tuple[int, int, int, int]:
    """An array's device (-1: the host), the bounds of its bytes, and its first item's address."""
    on_host = isinstance(array, np.ndarray)
    device, address = (-1, array.ctypes.data) if on_host else (array.device.id, array.data.ptr)
    if not array.size:
        return device, address, address, address
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = address + sum(reach for reach in reaches if reach < 0)
    return device, low, address + sum(r for r in reaches if r > 0) + array.itemsize, address


def _read(array: Any, address: int, low: int, high: int) -> Any:
    if isinstance(array, np.ndarray):
        return (ctypes.c_char * (high - low)).from_address(low)
    array.device.synchronize()
    return type(array)((high - low,), np.uint8, array.data + (low - address)).get().data


def main(folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the replay may be meant to crash
    watcher = Watcher(folder)
    sys.path.insert(0, str(Path(watcher.plan["path"]).parent))
    watcher.run()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
