"""One run of a PyTorch operator, and the place where it is written."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gpudebug.analysis.tensors.nonfinite.operations import family
from gpudebug.libraries.torch._operators import Check
from gpudebug.libraries.torch.operator_sites import OperatorSite
from gpudebug.libraries.torch.operators import Operator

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


@dataclass(slots=True)
class Run:
    """It holds the user's tensors, so it lasts only as long as the operator runs."""

    place: Place
    step: int  # `place.steps` and `place.runs` as it began
    number: int
    is_formula: bool  # it is a part of the running node's derivative
    is_scaled: bool  # it is in the backward pass of a GradScaler's product
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    time_ns: int
    check: Check | None = None  # if its inputs were plainly healthy
    forward: "Forward | None" = None  # if it has a node of its own
    pieces: "list[Piece] | None" = None  # if the log has seen it begin

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.operator.arguments, self.args, strict=False)) | self.kwargs
