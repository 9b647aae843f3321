"""The report as a fragment of HTML. Everything that comes from a recording is escaped."""

import re
from html import escape
from importlib.resources import files

import pandas as pd

from gpudebug.analysis.findings import Finding
from gpudebug.store.trace import Trace
from gpudebug.views.reader import report_for
from gpudebug.views.text import is_numeric

_STYLE = files(__package__).joinpath("report.css").read_text()
_CODE_COLUMNS = {"Source", "Held by"}
_QUOTED_CODE = re.compile(r"`([^`]+)`")
_AS_CODE = r'<span class="gr-code">\1</span>'


def report_html(trace: Trace, *, folded: bool = False) -> str:
    """With `folded`, the lines behind a peak start hidden, for a widget that shows them too."""
    parts = report_for(trace)
    # The verdict comes first; under one, the numbers fold away.
    blocks = [_alert(finding) for finding in parts.alerts]
    for at, finding in enumerate(parts.memory):
        has_lines = finding.table is not None and "Source" in finding.table
        blocks.append(_space(finding, not (parts.alerts or (has_lines and (at or folded)))))
    remarks = "".join(map(_remark, parts.remarks))
    blocks += [f"<div>{remarks}</div>"] if remarks else []
    footer = "".join(map(_remark, parts.closing))
    blocks.append(f'<div class="gr-footer">{footer}</div>')
    # The two class names keep MathJax from reading dollar signs in the user's text.
    classes = "gpudebug-report tex2jax_ignore mathjax_ignore"
    return f'<style>{_STYLE}</style><div class="{classes}">{"".join(blocks)}</div>'


def _prose(text: str) -> str:
    return _QUOTED_CODE.sub(_AS_CODE, escape(text))


def _alert(finding: Finding) -> str:
    kind = f"gr-alert gr-{finding.severity.name.lower()}"
    return f'<div class="{kind}"><b>{_prose(finding.headline)}</b>{_body(finding)}</div>'


def _remark(finding: Finding) -> str:
    return f"<div>{_prose(finding.headline)}{_body(finding)}</div>"


def _space(finding: Finding, is_open: bool) -> str:
    if not finding.details and finding.table is None:
        return _remark(finding)
    facts = escape(" ".join(finding.details))
    line = f'<b>{escape(finding.headline)}</b> &nbsp;<span class="gr-muted">{facts}</span>'
    if finding.table is None:
        return f"<div>{line}{_next_step(finding)}</div>"
    tag = "<details open>" if is_open else "<details>"
    return f"{tag}<summary>{line}</summary>{_table(finding.table)}{_next_step(finding)}</details>"


def _body(finding: Finding) -> str:
    html = "".join(
        f'<div class="gr-detail gr-code">{escape(detail)}</div>'
        if detail.startswith("    ")
        else f'<div class="gr-detail">{_prose(detail)}</div>'
        for detail in finding.details
    )
    if finding.table is not None and len(finding.table):
        html += _table(finding.table)
    return html + _next_step(finding)


def _next_step(finding: Finding) -> str:
    return f"<div><b>Next:</b> {_prose(finding.next_step)}</div>" if finding.next_step else ""


def _table(table: pd.DataFrame) -> str:
    kinds = [
        "gr-code" if name in _CODE_COLUMNS else "gr-number" if is_numeric(values) else ""
        for name, values in table.items()
    ]

    def row(tag: str, cells: tuple[object, ...]) -> str:
        return "".join(
            f'<{tag} class="{kind}">{escape(cell) if kind else _prose(cell)}</{tag}>'
            for kind, cell in zip(kinds, map(str, cells), strict=True)
        )

    head = f"<thead><tr>{row('th', tuple(table.columns))}</tr></thead>"
    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in table.itertuples(index=False))
    return f'<div class="gr-table"><table>{head}<tbody>{body}</tbody></table></div>'
