"""What the report and the verdict say about roles."""

import numpy as np
import pandas as pd

from gpudebug.analysis.diagnosis.failures import Failure
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.overview import is_aside, space_name
from gpudebug.analysis.roles.blocks import has_roles, torch_blocks
from gpudebug.analysis.roles.layers import pattern
from gpudebug.analysis.roles.moments import MIN_SHARE, TITLES, Moment
from gpudebug.analysis.roles.parts import ROLES, WEIGHTS, Part
from gpudebug.analysis.roles.remedies import Remedies
from gpudebug.analysis.roles.split import live, torch_spaces, totals
from gpudebug.store.events import Action
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes

MAX_SPACES = 2
MAX_MODULES = 2
MIN_BYTES = 64 << 10
MIN_BYTES_FOR_A_STEP = 1 << 20


def findings(trace: Trace) -> list[Finding]:
    if not has_roles(trace):
        return []
    spaces = [space for space in torch_spaces(trace) if not is_aside(trace, space)]
    spaces = sorted(spaces, key=lambda space: -space.peak_bytes)[:MAX_SPACES]
    spaces = [each for each in spaces if each.peak_bytes >= MIN_SHARE * spaces[0].peak_bytes]
    moments = [Moment(trace, space, space.peak_seq) for space in spaces]
    found = [_at_peak(m) for m in moments if m.is_about_a_model and m.total_bytes >= MIN_BYTES]
    return found + _not_counted(trace, moments[:1])


def details_at(trace: Trace, failure: Failure) -> list[str]:
    """The split, for a verdict."""
    if (moment := _moment_of(trace, failure)) is None:
        return []
    during = f"It failed {moment.during}. " if moment.failed_bytes and moment.during else ""
    return [f"{during}PyTorch held {moment.split()}.", *moment.temporaries()]


def step_at(trace: Trace, failure: Failure, short_bytes: int) -> str:
    """A change that covers the shortfall, or ""."""
    if (moment := _moment_of(trace, failure)) is None:
        return ""
    held = moment.total_bytes
    if failure.pool is not None and failure.memory == "device":
        held = max(held, int(failure.pool.reserved_bytes))
    room_bytes = held + moment.failed_bytes - short_bytes if moment.failed_bytes else None
    return Remedies(moment, short_bytes).best(room_bytes)


def _moment_of(trace: Trace, failure: Failure) -> Moment | None:
    """If PyTorch's memory, and a model's at that, is a good part of what the device held."""
    for space in torch_spaces(trace):
        if (space.worker, space.device) != (failure.worker, failure.device):
            continue
        seq, is_own = failure.seq, failure.allocator == space.allocator
        if seq is None:  # the error's own frees came after the last allocation
            seq = int(np.flatnonzero(ledger(trace).action == Action.ALLOCATE).max(initial=-1))
        moment = Moment(trace, space, seq, (failure.requested_bytes or 0) * is_own)
        if moment.is_about_a_model and moment.total_bytes >= MIN_SHARE * failure.in_use_bytes:
            return moment
    return None


def _at_peak(moment: Moment) -> Finding:
    trace, space = moment.trace, moment.space
    at_peak = totals(trace, moment.held)
    blocks = moment.blocks
    at_end = totals(trace, blocks[live(blocks, len(trace.events) - 1)])
    peak, end = (each.groupby("role").sum() for each in (at_peak, at_end))
    rows = [
        {
            "At peak": format_bytes(peak.get(role, 0)),
            "Still live": format_bytes(end.get(role, 0)),
            "Role": TITLES[ROLES[role]],
            "Most in": _largest(trace, at_peak.xs(role)) if role in peak.index else "",
        }
        for role in sorted({*peak.index, *end.index}, key=lambda role: (-peak.get(role, 0), role))
    ]
    table = pd.DataFrame(rows)
    table = table if table["Most in"].any() else table.drop(columns="Most in")
    when = f", whose peak came {moment.during}" if moment.during else ""
    # After a failure the verdict has the step, and a cell that only builds a model needs none.
    has_run = blocks["part"][blocks["alloc_seq"] >= 0].isin([Part.ACTIVATION, Part.GRADIENT]).any()
    is_wanted = has_run and not space.failures and space.peak_bytes >= MIN_BYTES_FOR_A_STEP
    step = Remedies(moment).best() if is_wanted else ""
    return Finding(
        Severity.REMARK,
        Kind.MEMORY,
        f"By role on {space_name(space)}{when}:",
        moment.temporaries(),
        table,
        step and f"for a lower peak, {step}",
    )


def _largest(trace: Trace, by_module: "pd.Series[int]") -> str:
    """Such as "h.*.mlp (30.0 MiB), lm_head (8.0 MiB)"."""
    found = torch_blocks(trace)
    spoken = dict(zip(found.modules, map(found.spoken, found.full_names), strict=True))
    named = by_module[by_module.index != ""].rename(spoken)
    patterns = np.array(list(map(pattern, named.index)), object)
    sizes = named.groupby(patterns).sum().nlargest(MAX_MODULES)
    words = []
    for name, nbytes in sizes[sizes >= MIN_SHARE * by_module.sum()].items():
        members = named[patterns == name].nlargest(MAX_MODULES)
        if str(name).partition(".")[2] == "*" or len(members) == 1:  # "model.*" would say nothing
            words += [f"{member} ({format_bytes(size)})" for member, size in members.items()]
        else:
            words.append(f"{name} ({format_bytes(nbytes)})")
    return ", ".join(words[:MAX_MODULES])


def _not_counted(trace: Trace, largest: list[Moment]) -> list[Finding]:
    """Weights that PyTorch did not allocate are in none of its memory spaces."""
    return [
        Finding(
            Severity.REMARK,
            Kind.NOT_CHECKED,
            f"The split by role lacks {format_bytes(nbytes)} of parameters in memory that is not "
            "PyTorch's own, such as NumPy's.",
        )
        for moment in largest
        if moment.space.allocations  # or the older blocks were not listed
        and (nbytes := torch_blocks(trace).foreign_bytes.get(moment.space.worker, 0))
        and nbytes >= max(MIN_SHARE * moment.bytes_of(*WEIGHTS), MIN_BYTES_FOR_A_STEP)
    ]
