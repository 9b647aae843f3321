"""The checks' findings on the timeline."""

from gpudebug.analysis.timeline.marks import timed_findings
from gpudebug.recording import Recording
from gpudebug.store import ranks
from tests.support.check_traces import checked_trace


def test_the_picture_marks_errors_and_notes_but_not_what_was_ignored():
    ax = Recording(checked_trace()).plot().axes[0]
    diamonds = [list(line.get_xdata()) for line in ax.lines if line.get_marker() == "D"]
    assert diamonds == [[ax.get_xlim()[1]], [2.0]]


def test_each_rank_has_its_marks_on_the_shared_clock():
    traces = {rank: checked_trace(rank=rank, started_ns=1000 * rank) for rank in (0, 1)}
    errors = timed_findings(ranks.merge(traces, 0)).query("severity == 'error'")
    assert errors[["worker", "time_ns"]].values.tolist() == [
        ["rank 0", 2_000_000],
        ["rank 1", 2_001_000],
    ]
    assert list(errors["call_id"].isna()) == [False, True]
