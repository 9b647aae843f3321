"""Groups dumped tensors into executions of operators, and puts those in execution order."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from gpudebug.formats.dumps import files, names
from gpudebug.formats.dumps.found import FoundTensor
from gpudebug.store.tables.tensors import comparable_name


@dataclass
class Execution:
    """One run of one operator, with its input and output tensors."""

    folder: Path
    operator: names.Operator
    tensors: dict[tuple[str, int], FoundTensor]
    turn: int  # sorts it within its step: a time stamp, though not always its own
    full_name: str = ""  # from MindSpore's execution order


def executions(tensors: list[FoundTensor]) -> list[Execution]:
    """Groups the tensors, and sorts the groups by step and then by `turn`.

    Ranks are thus interleaved. Ties keep the order of `tensors`.
    """
    by_folder = defaultdict(list)
    for tensor in tensors:
        by_folder[tensor.path.parent].append(tensor)
    orders: dict[Path, list[str]] = {}
    found = []
    for folder, here in by_folder.items():
        grouped = _group(folder, _without_repeats(here))
        if order_file := _order_file(folder):
            if order_file not in orders:
                files.check_names_file(order_file)
                orders[order_file] = order_file.read_text("utf-8-sig", "replace").split("\n")
            _follow(grouped, [line.strip().strip('",') for line in orders[order_file]])
        found += grouped
    return sorted(found, key=lambda run: (names.rank_and_step(run.folder)[1], run.turn))


def _without_repeats(tensors: list[FoundTensor]) -> list[FoundTensor]:
    """Keeps the first of a tensor's copies in a raw dump, a `.npy` and a statistics row."""

    def key(tensor: FoundTensor) -> tuple[str, str, str, int]:
        return tensor.operator.op, comparable_name(tensor.operator.name), tensor.io, tensor.slot

    def preference(tensor: FoundTensor) -> int:
        return 2 if tensor.data is None else int(tensor.path.suffix == ".npy")

    if len(set(map(preference, tensors))) == 1:
        return tensors
    best: dict[tuple[str, str, str, int], int] = {}
    for tensor in tensors:
        best[key(tensor)] = min(best.get(key(tensor), 2), preference(tensor))
    return [t for t in tensors if not t.operator.name or preference(t) == best[key(t)]]


def _group(folder: Path, tensors: list[FoundTensor]) -> list[Execution]:
    """Starts a new execution whenever a slot repeats.

    Time stamps cannot be used, because MindSpore gives each tensor its own.
    """
    grouped: list[Execution] = []
    latest: dict[tuple[str, str], Execution] = {}
    for tensor in sorted(tensors, key=lambda tensor: tensor.operator.stamp_us):
        operator, place = tensor.operator, (tensor.io, tensor.slot)
        run = latest.get((operator.op, operator.name))
        # Our own exports have no names or stamps, and list each call's tensors together, in order.
        if run and not operator.name and (run is not grouped[-1] or place < max(run.tensors)):
            run = None
        if run is None or place in run.tensors:
            run = Execution(folder, operator, {}, operator.stamp_us)
            latest[operator.op, operator.name] = run
            grouped.append(run)
        run.tensors[place] = tensor
    return grouped


def _order_file(folder: Path) -> Path | None:
    """`folder` is `rank_<r>/<net>/<graph>/<iteration>`."""
    if len(folder.parents) < 3:
        return None
    name = f"ms_execution_order_graph_{folder.parent.name}.csv"
    path = folder.parents[2] / "execution_order" / name
    return path if path.is_file() else None


def _follow(grouped: list[Execution], order: list[str]) -> None:
    """Reorders the operators to match MindSpore's execution order.

    The time stamps of asynchronous dumps are out of order.
    """
    # Some releases name a file after the last part of the operator's name only.
    positions = {comparable_name(name.rpartition("/")[2]): at for at, name in enumerate(order)}
    positions |= {comparable_name(name): at for at, name in enumerate(order)}
    positions.pop("", None)
    seen: Counter[int] = Counter()
    listed = {}
    for index, run in enumerate(grouped):
        if (at := positions.get(comparable_name(run.operator.name))) is not None:
            run.full_name = order[at]
            listed[index] = (seen[at], at)
            seen[at] += 1
    places = [(index, grouped[index].turn) for index in listed]
    in_order = [grouped[index] for index in sorted(listed, key=listed.__getitem__)]
    for (index, turn), run in zip(places, in_order, strict=True):
        grouped[index], run.turn = run, turn
