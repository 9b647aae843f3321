import sys
import warnings

import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.logs import findings


def rows(rec, *columns):
    return rec.logs[list(columns)].to_numpy().tolist()


def test_records_and_warnings_are_recorded_and_still_shown(capsys):
    log = gpudebug.get_logger("KERNEL")
    log.error("before")
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        shower = warnings.showwarning
        with gpudebug.record() as rec:
            log.info("switched off")
            log.warning("two\nlines")
            np.log(np.zeros(1))
            lineno = sys._getframe().f_lineno - 1
            with pytest.raises(ValueError):
                log.fail(ValueError, "bad")
        assert warnings.showwarning is shower
    log.error("after")
    assert rows(rec, "level", "submodule", "message") == [
        ["WARNING", "KERNEL", "two\nlines"],
        ["WARNING", "PYTHON", "RuntimeWarning: divide by zero encountered in log"],
        ["EXCEPTION", "KERNEL", "bad"],
    ]
    assert rows(rec, "lineno", "function")[1] == [lineno, sys._getframe().f_code.co_name]
    assert rec.logs["time_ns"].is_monotonic_increasing
    assert "two\nlines" in capsys.readouterr().err
    (finding,) = findings(rec._trace)
    assert finding.headline == "3 log records (1 EXCEPTION, 2 WARNING)."
    assert finding.details[0].endswith(": bad")


def test_a_warning_that_python_has_shown_is_not_counted_again():
    with pytest.warns(UserWarning), gpudebug.record() as rec:
        warnings.showwarning(UserWarning("shown"), UserWarning, __file__, 1)
    assert len(rec.logs) == 1 and not findings(rec._trace)


def test_warning_filters_and_a_hook_that_the_code_installs_keep_working():
    seen = []
    with warnings.catch_warnings():
        with gpudebug.record() as rec:
            warnings.simplefilter("ignore")
            warnings.warn("ignored", stacklevel=1)
            warnings.simplefilter("error")
            with pytest.raises(UserWarning):
                warnings.warn("raised", stacklevel=1)
            warnings.showwarning = lambda message, *_: seen.append(str(message))
        warnings.simplefilter("always")
        warnings.warn("later", stacklevel=1)
    assert (seen, len(rec.logs)) == (["later"], 0)


def test_a_traceback_is_part_of_the_message():
    with gpudebug.record() as rec:
        try:
            {}["key"]
        except KeyError:
            gpudebug.get_logger("KERNEL").exception("lookup \udc80")
    ((level, message),) = rows(rec, "level", "message")
    assert level == "ERROR" and message.endswith("KeyError: 'key'")


def test_in_a_notebook_places_are_cells(kernel):
    reply = kernel.run(
        "%%trace_alloc -q -o rec\n"
        "import warnings; warnings.warn('careful')\n"
        "weights = None\n"
        "gpudebug.get_logger('MINE').check_not_none(weights)"
    )
    cell = f"In[{reply.count}]"
    assert reply.error == f"RuntimeError: {cell}:4 <module>] weights is None."
    assert f"[{cell}:4]" in reply.stderr and "UserWarning: careful" in reply.stderr
    assert kernel.eval("rec.logs[['filename', 'lineno']].values.tolist()") == [[cell, 2], [cell, 4]]
