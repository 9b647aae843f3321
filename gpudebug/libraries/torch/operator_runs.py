"""One run of a PyTorch operator, and the place where it is written."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from gpudebug.analysis.tensors.nonfinite.operations import family
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.libraries.torch.operator_sites import OperatorSite
from gpudebug.libraries.torch.operators import Operator
from gpudebug.libraries.torch.storages import Seen

if TYPE_CHECKING:
    from gpudebug.libraries.torch.forwards import Forward
    from gpudebug.libraries.torch.operator_calls import Piece


@dataclass(eq=False, slots=True)
class Place:
    """An operator at a site. Each count is in a list, since places share them."""

    function: Any
    operator: Operator | None
    site: OperatorSite
    op: str  # in a backward pass, with its node: "SqrtBackward0.div"
    steps: list[int]  # how often an operator of this name has run on this line and in this module
    runs: list[int]  # and at this very site
    row: int | None = None  # in the table of places, once it has been listed
    adds_numbers: bool = field(init=False)  # such as an `eps`

    def __post_init__(self) -> None:
        self.adds_numbers = family(self.op) in ("add", "clamp", "clampmin", "clip")


class Run:
    """It holds the user's tensors, so it lasts only as long as the operator runs."""

    __slots__ = (
        *("args", "kwargs", "place", "operator", "time_ns", "step", "number"),
        *("is_formula", "is_scaled", "forward", "pieces"),
        *("inputs", "outputs", "written", "formers"),
    )

    def __init__(
        self,
        place: Place,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        time_ns: int,
        is_formula: bool,
        is_scaled: bool,
    ) -> None:
        assert place.operator
        self.place, self.operator, self.args, self.kwargs = place, place.operator, args, kwargs
        self.time_ns, self.step, self.number = time_ns, place.steps[0], place.runs[0]
        place.steps[0] += 1
        place.runs[0] += 1
        self.is_formula = is_formula  # it is a part of the running node's derivative
        self.is_scaled = is_scaled  # it is in the backward pass of a GradScaler's product
        self.forward: Forward | None = None  # if it has a node of its own
        self.pieces: list[Piece] | None = None  # if the log has seen it begin
        self.inputs: list[Seen] = []
        self.outputs: list[Seen] = []
        self.written: list[Any] = []
        # By id, what its inputs were before it overwrote them. Large ones are not copied.
        self.formers: dict[int, tuple[Statistics, NDArray[Any] | None]] = {}

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.operator.arguments, self.args, strict=False)) | self.kwargs
