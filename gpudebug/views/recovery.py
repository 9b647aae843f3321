"""Words for the recordings that ended processes left: a list, a choice and a reminder."""

import time

import pandas as pd

from gpudebug.store import cache
from gpudebug.store.meta import where_it_ran
from gpudebug.store.recovery import Leftover, Recovery
from gpudebug.units import format_count, format_duration, format_time
from gpudebug.views.text import table_rows, terminal_safe

_DAY_NS = 86_400 * 10**9


def list_text(found: list[Leftover], command: str) -> str:
    if not found:
        return f"There is no unfinished recording in {cache.root()}."
    rows = [
        {
            "id": each.id,
            "started": format_time(each.started_ns),
            "age": _age(each),
            "what": each.meta.get("title", "") if each.meta else "(damaged)",
            "where": _where(each) if each.meta else str(each.path),
            "host": each.meta.get("host", ""),
        }
        for each in found
    ]
    return terminal_safe("\n".join([*table_rows(pd.DataFrame(rows)), f"{command} ID opens one."]))


def choice_text(recovery: Recovery, in_kernel: bool, command: str) -> str:
    """Which recording was opened, and how to see the others."""
    chosen = recovery.chosen
    sentences = [f"Skipped: {error}" for error in recovery.skipped]
    sentences.append(f"Recovered {_describe(chosen)}.")
    if in_kernel and not chosen.is_own:
        is_known = "host" in chosen.meta and (
            "notebook" in chosen.meta or "kernel" not in chosen.meta
        )
        sentences.append(f"It {'is not' if is_known else 'may not be'} this notebook's.")
    if recovery.others:
        sentences.append(f"{command} --list shows {format_count(recovery.others, 'other')}.")
    return terminal_safe(" ".join(sentences))


def reminder_text(leftover: Leftover) -> str:
    command = "%gpu_recover" if leftover.is_own else f"%gpu_recover {leftover.id}"
    return terminal_safe(f"A recording did not finish: {_describe(leftover)}. {command} opens it.")


def _describe(leftover: Leftover) -> str:
    title = leftover.meta.get("title") or "a recording"
    started = f"{_age(leftover)} ago ({format_time(leftover.started_ns)})"
    return f"{title}, started {started} in {_where(leftover)}"


def _where(leftover: Leftover) -> str:
    return "this notebook" if leftover.is_own else where_it_ran(leftover.meta)


def _age(leftover: Leftover) -> str:
    age_ns = max(time.time_ns() - leftover.started_ns, 10**9)
    return f"{age_ns // _DAY_NS} days" if age_ns >= 2 * _DAY_NS else format_duration(age_ns)
