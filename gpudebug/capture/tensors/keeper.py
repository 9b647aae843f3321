"""Chooses the calls whose tensors are kept, and writes them to the recording within its budget."""

from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Tensor
from gpudebug.analysis.tensors.nonfinite.operations import spellings
from gpudebug.capture.disk_bound import FILE_BYTES
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.errors import StorageError
from gpudebug.formats import dumps
from gpudebug.units import format_bytes

MAX_FILES = 20_000
SELECTED_SHARE = 0.75  # of the budget; the rest is left for the first NaN


class Keeper:
    """Saves the values of chosen tensors in the recording, until the budget is used up."""

    def __init__(self, session: SessionWriter) -> None:
        self._session = session
        self._options = options = session.options
        self._names = {name: {name, name.rpartition(".")[2].lower()} for name in options.keep}
        self._unmatched: set[str | int] = {*options.keep, *options.keep_line}
        self._used_bytes = self._files = 0
        self._exhausted = not (self._unmatched or options.keep_every or options.keep_all)

    @property
    def may_select(self) -> bool:
        return not self._exhausted

    def selects(self, call: MeasuredCall, ordinal: int) -> bool:
        if self._exhausted:
            return False
        options = self._options
        matches: set[str | int] = {call.lineno} if call.lineno in options.keep_line else set()
        if self._names:
            known_as = {*spellings(call.op), call.module, call.module.partition(".")[2]} - {""}
            matches |= {name for name, forms in self._names.items() if forms & known_as}
        self._unmatched -= matches
        nth = options.keep_every and ordinal % options.keep_every == 0
        return bool(matches or nth or options.keep_all)

    def keep(self, op: str, inputs: list[Tensor], outputs: list[Tensor], urgent: bool) -> None:
        """Saves the tensors that fit, outputs first, and sets their `reading.kept`.

        Only an `urgent` call may use the whole budget.
        """
        chosen = self._choose([*outputs, *inputs], urgent)
        inputs, outputs = ([t for t in group if id(t) in chosen] for group in (inputs, outputs))
        if not chosen:
            return
        blob = f"tensors-{self._files:06d}.dump"
        self._files += 1
        forms = [[(t.dtype, t.shape) for t in group] for group in (inputs, outputs)]
        header = dumps.encode_header(op, forms[0], forms[1])
        nbytes = len(header) + sum(tensor.nbytes for tensor in (*inputs, *outputs))
        if not self._session.disk.spend(nbytes + FILE_BYTES):
            self._session.note_bound("dropped", "some tensors were not kept")
            return
        try:
            with dumps.DumpDataBuilder(op, self._session.blob_path(blob)) as builder:
                builder.add(header)
                for tensor in (*inputs, *outputs):
                    for chunk in tensor.values.chunks() if tensor.values else ():
                        builder.add(chunk)
                builder.add(b"", last=True)
        except StorageError as error:
            self._exhausted = True
            self._session.note("dropped", f"Tensors were not kept. {error}")
            return
        for tensor, stored in zip((*inputs, *outputs), builder.result().tensors, strict=True):
            tensor.reading.kept = (blob, stored.payload.offset)
        self._used_bytes += nbytes

    def report_unmatched(self) -> None:
        for choice in () if self._exhausted else sorted(self._unmatched, key=str):
            flag = "--keep-line" if isinstance(choice, int) else "--keep"
            self._session.note("info", f"{flag} {choice} matched no call that has tensors.")

    def _choose(self, tensors: list[Tensor], urgent: bool) -> set[int]:
        budget = self._options.tensor_budget
        room = (budget if urgent else budget * SELECTED_SHARE) - self._used_bytes
        if self._files >= MAX_FILES and not urgent:
            self._exhausted = True
            self._session.note("dropped", f"Tensors were kept for {MAX_FILES:,} calls, the limit.")
            return set()
        chosen: dict[int, int] = {}  # reading -> tensor, by id: an array may be given twice
        room -= 256 * (len(tensors) + 1)  # for the header
        for tensor in tensors:
            if tensor.values is None or tensor.reading.kept or id(tensor.reading) in chosen:
                continue
            if tensor.nbytes <= room:
                room -= tensor.nbytes
                chosen[id(tensor.reading)] = id(tensor)
            else:
                self._exhausted |= room < 1024
                self._session.note(
                    "dropped",
                    f"Some tensors were not kept: the budget is {format_bytes(budget)}. "
                    "Raise it with --tensor-budget.",
                )
        return set(chosen.values())
