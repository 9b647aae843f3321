"""Makes one report of those of a job's ranks, and names the rank that went wrong first."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING

from gpudebug.analysis import overview
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.roles import answer as roles
from gpudebug.analysis.training.steps import PHASES, bad_step
from gpudebug.store.tables.endings import DEATHS
from gpudebug.store.tables.nonfinite import ORIGINS
from gpudebug.store.tables.tensors import tensor_listing
from gpudebug.store.tables.training import REPRODUCED, TRACED
from gpudebug.store.trace import Trace
from gpudebug.units import first_few, format_line

if TYPE_CHECKING:
    from gpudebug.analysis.report import Report

MAX_RANGES = 8

_NONFINITE = (Kind.NAN, Kind.INF)
_ENDINGS = (Kind.CRASH, Kind.EXCEPTION, Kind.INTERRUPTED)
_OF_THE_LEAD = (Kind.CALLS, Kind.TENSORS, Kind.COVERAGE)  # summaries of what was kept
_FROM_OUTSIDE = ("SIGTERM", "SIGHUP", "SIGQUIT")
_LOST_A_PEER = re.compile(
    r"^Dist(Backend|Network|Store)Error|\b(gloo|nccl)\b.*(closed|reset|timed? ?out|abort|remote)",
    re.IGNORECASE | re.DOTALL,
)
_NUMBERS = re.compile(r"\d[\d,.]*(e[-+]?\d+)?( ?([KMGT]?i?B|[nµm]?s|min|h)\b)?")


class Blame(IntEnum):
    """How likely it is that a rank's trouble is the cause of the others', most first."""

    NONFINITE = 0  # which comes before the error that it may lead to
    ERROR = 1
    RECEIVED = 2  # NaN or inf that the rank is not seen to have made
    LOST_A_PEER = 3
    STOPPED = 4


@dataclass(frozen=True)
class Trouble:
    """The first thing that went wrong on one rank."""

    rank: int
    finding: Finding
    blame: Blame
    when: tuple[float, ...]  # ranks keep in step, so steps order them better than clocks do


def troubles(traces: Mapping[int, Trace], reports: Mapping[int, "Report"]) -> list[Trouble]:
    """The cause first."""
    found = [_trouble(rank, trace, reports[rank].findings) for rank, trace in traces.items()]
    return sorted(filter(None, found), key=lambda each: (each.blame, each.when, each.rank))


def sections(trace: Trace, reports: Mapping[int, "Report"]) -> list[list[Finding]]:
    """Those of a `Report`. What several ranks say alike is said once."""
    found = troubles(trace.ranks, reports)
    verdict, told = _verdict(found, len(reports)) if found else ([], set())
    lead = trace.meta["rank"]
    others = [rank for rank in reports if rank != lead]
    told |= {f for rank in others for f in reports[rank].findings if f.kind in _OF_THE_LEAD}
    alerts, remarks, footer = (
        _gathered(
            {r: [f for f in getattr(reports[r], name) if f not in told] for r in (lead, *others)}
        )
        for name in ("alerts", "remarks", "footer")
    )
    alerts = verdict + sorted(alerts, key=lambda finding: finding.severity)
    return [alerts, overview.memory_findings(trace) + roles.findings(trace), remarks, footer]


def coverage(trace: Trace) -> list[Finding]:
    size, present = trace.meta.get("world_size", 1), [*trace.ranks] or [trace.meta.get("rank", 0)]
    if size == 1:
        return []
    if len(present) >= size:
        text = f"This recording has all {size:,} ranks."
        if trace.blobs:
            text += f" Its calls and tensors are those of rank {trace.meta.get('rank')}."
        return [Finding(Severity.REMARK, Kind.COVERAGE, text)]
    text = (
        f"This recording has only {name_ranks(present)} of a job with {size:,} ranks. "
        "Opening rank 0's file adds those of the other ranks that lie beside it."
    )
    return [Finding(Severity.REMARK, Kind.NOT_CHECKED, text)]


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1", or "ranks 0, 2-7"."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][-1] == rank - 1:
            spans[-1].append(rank)
        else:
            spans.append([rank])
    texts = [f"{s[0]}-{s[-1]}" if len(s) > 2 else ", ".join(map(str, s)) for s in spans]
    noun = "rank" if sum(map(len, spans)) == 1 else "ranks"
    return f"{noun} {first_few(texts, MAX_RANGES)}"


def _trouble(rank: int, trace: Trace, findings: list[Finding]) -> Trouble | None:
    found = []
    for finding in findings:
        is_error = finding.severity == Severity.ERROR
        if finding.kind in _NONFINITE and finding.severity <= Severity.WARNING:
            blame = Blame.NONFINITE if is_error else Blame.RECEIVED
            found.append(Trouble(rank, finding, blame, _when_made(trace, finding)))
        elif is_error or finding.kind == Kind.INTERRUPTED:
            blame = _blame_for_ending(trace) if finding.kind in _ENDINGS else Blame.ERROR
            found.append(Trouble(rank, finding, blame, (_ended_ns(trace),)))
    return min(found, key=lambda each: each.blame, default=None)


def _when_made(trace: Trace, finding: Finding) -> tuple[float, ...]:
    origins = trace.table(ORIGINS)
    came_in = finding.call_id in set(origins["call_id"][origins["cause"] == "input"])
    if (bad := bad_step(trace)) is not None and bad["step"] == finding.step:
        # DistributedDataParallel gives every rank the bad gradient in that same step. But the
        # others meet it in a later phase, or cannot make it again from their own batch.
        phase = PHASES.index(bad["phase"]) if bad["phase"] in PHASES else len(PHASES)
        return (bad["step"], phase, bad["rerun"] not in (REPRODUCED, TRACED), came_in)
    rows = tensor_listing(trace)
    times = rows["time_ns"][rows["call_id"].isin([finding.call_id])]
    at_ns = trace.meta.get("started_ns", 0) + int(times.iloc[0]) if len(times) else _ended_ns(trace)
    return (float("inf"), came_in, at_ns)


def _ended_ns(trace: Trace) -> int:
    return int(trace.meta.get("started_ns", 0) + trace.meta.get("duration_ns", 0))


def _blame_for_ending(trace: Trace) -> Blame:
    error = trace.meta.get("error", {})
    if trace.meta.get("status") == "interrupted":
        return Blame.STOPPED
    if trace.table(DEATHS)["cause"].isin(_FROM_OUTSIDE).any():
        return Blame.STOPPED
    lost = _LOST_A_PEER.search(f"{error.get('type')}: {error.get('message')}")
    return Blame.LOST_A_PEER if lost else Blame.ERROR


def _verdict(found: list[Trouble], count: int) -> tuple[list[Finding], set[Finding]]:
    """The cause's finding with what became of the other ranks, and the findings that it covers."""
    first = found[0]
    if first.blame > Blame.RECEIVED:  # the cause is outside the recording
        return [], set()
    together = [each for each in found if (each.blame, each.when) == (first.blame, first.when)]
    fates: dict[str, list[Trouble]] = defaultdict(list)
    for other in found[len(together) :]:
        if fate := _fate(other, first):
            fates[fate].append(other)
    if len(together) == 1:
        opening = f"Rank {first.rank} went wrong first."
    else:
        who = "All ranks" if len(together) == count else _subject(together)
        opening = f"{who} went wrong in the same step, and none is known to be the first."
        opening += f" On rank {first.rank}:"
    details = [f"{_subject(those)} {fate}" for fate, those in fates.items()]
    finding = replace(
        first.finding,
        headline=f"{opening} {first.finding.headline}",
        details=[*first.finding.details, *details],
    )
    return [finding], {each.finding for those in (together, *fates.values()) for each in those}


def _fate(other: Trouble, first: Trouble) -> str:
    """Empty for a trouble of its own, which keeps its finding."""
    finding = other.finding
    if other.blame == Blame.STOPPED:
        place = f", at {format_line(finding.filename, finding.lineno)}" if finding.filename else ""
        return f"then got a signal to stop{place}. torchrun sends one when a rank fails."
    if other.blame == Blame.LOST_A_PEER:
        return "then failed in a collective call, for want of a peer."
    if finding.kind in _NONFINITE and first.finding.kind in _NONFINITE:
        if finding.step is not None and finding.step == first.finding.step:
            return "followed in the same step, as ranks do that share their gradients."
        return "followed." if finding.step is None else f"followed in step {finding.step:,}."
    return ""


def _subject(those: list[Trouble]) -> str:
    return name_ranks(each.rank for each in those).capitalize()


def _gathered(by_rank: Mapping[int, list[Finding]]) -> list[Finding]:
    """Of findings that differ only in their numbers, the first rank's stands for all."""
    alike: dict[object, dict[int, Finding]] = defaultdict(dict)
    for rank, findings in by_rank.items():
        seen: Counter[object] = Counter()
        for finding in findings:
            key = (finding.severity, finding.kind, _NUMBERS.sub("", finding.headline))
            seen[key] += 1
            alike[key, seen[key]][rank] = finding
    return [_standing_for(group, len(by_rank)) for group in alike.values()]


def _standing_for(group: dict[int, Finding], count: int) -> Finding:
    finding = next(iter(group.values()))
    same = [rank for rank, other in group.items() if other.headline == finding.headline]
    is_alarm = finding.severity <= Severity.WARNING
    if len(same) == count and not is_alarm:
        return finding
    who = "All ranks" if len(same) == count else name_ranks(same).capitalize()
    rest = group.keys() - same if is_alarm else ()
    likewise = [f"It is similar on {name_ranks(rest)}."] if rest else []
    return replace(
        finding, headline=f"{who}: {finding.headline}", details=finding.details + likewise
    )
