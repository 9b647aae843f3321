import builtins
import logging
import os
import pickle
import re
import subprocess
import sys

import pytest

from gpudebug import ErrorKind, GpudebugError, errors, get_logger, set_log_level
from gpudebug.log.layout import short_filename

HERE = short_filename(__file__)
RUNTIME_KINDS = """NoExceptionType UnknownError ArgumentError NotSupportError NotExistsError
AlreadyExistsError UnavailableError DeviceProcessError AbortedError TimeOutError
ResourceUnavailable NoPermissionError""".split()  # noqa: SIM905
SAME_NAME_KINDS = """IndexError ValueError TypeError KeyError AttributeError NameError
AssertionError BaseException KeyboardInterrupt StopIteration OverflowError ZeroDivisionError
EnvironmentError IOError OSError MemoryError UnboundLocalError NotImplementedError
IndentationError RuntimeWarning""".split()  # noqa: SIM905


class Explosive:
    def __str__(self):
        raise AssertionError("it was looked at")

    __bool__ = __call__ = __str__


def levels(*submodules):
    return [logging.getLevelName(get_logger(name).getEffectiveLevel()) for name in submodules]


def test_a_line_has_mindspores_layout(capsys):
    get_logger("KERNEL").warning("%d tiles", 3)
    lineno = sys._getframe().f_lineno - 1
    assert re.fullmatch(
        rf"\[WARNING\] KERNEL\({os.getpid()},MainProcess\):\d{{4}}-\d\d-\d\d-\d\d:\d\d:\d\d"
        rf"\.\d{{3}}\.\d{{3}} \[{HERE}:{lineno}\] test_a_line_has_mindspores_layout\] 3 tiles\n",
        capsys.readouterr().err,
    )


def test_a_file_is_named_from_its_package_on():
    assert short_filename(errors.__file__) == "gpudebug/errors.py"
    assert short_filename(logging.__file__) == "logging/__init__.py"
    assert short_filename(os.__file__) == "os.py"


def test_levels_come_from_the_environment_also_when_it_changes(monkeypatch):
    assert levels("DUMP", "REPLAY", "OTHER") == ["WARNING"] * 3
    monkeypatch.setenv("GPUDEBUG_LOG", "1")
    monkeypatch.setenv("GPUDEBUG_SUBMODULE_LOG", "{DUMP:0,REPLAY:2}")
    assert levels("DUMP", "REPLAY", "OTHER") == ["DEBUG", "WARNING", "INFO"]
    monkeypatch.setenv("GPUDEBUG_LOG", "error")
    monkeypatch.setenv("GPUDEBUG_SUBMODULE_LOG", '"{ replay : 0, Replay:Exception, }"')
    assert levels("DUMP", "REPLAY", "OTHER") == ["ERROR", "CRITICAL", "ERROR"]


@pytest.mark.parametrize("entry", ["BAD:9", "BAD:01", "BAD", "BAD:", "7up:1", "BAD:loud", ":1"])
def test_a_bad_entry_gets_one_warning_and_the_rest_applies(monkeypatch, capsys, entry):
    monkeypatch.setenv("GPUDEBUG_SUBMODULE_LOG", f"{{DUMP:0,{entry},REPLAY:3}}")
    assert levels("DUMP", "REPLAY", "BAD") == ["DEBUG", "ERROR", "WARNING"]
    monkeypatch.setenv("GPUDEBUG_LOG", "EXCEPTION")
    get_logger("DUMP")
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.startswith("[WARNING]") and repr(entry) in warning


def test_a_bad_common_level_leaves_the_default_and_the_root_logger_is_left_alone():
    script = (
        "import gpudebug, logging; log = gpudebug.get_logger('A'); root = logging.getLogger()\n"
        "print(root.handlers, root.level, logging.getLevelName(50), logging.getLoggerClass())\n"
        "logging.basicConfig(level=0); log.info('hidden'); log.warning('once')"
    )
    environment = os.environ | {"GPUDEBUG_LOG": "5"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert run.stdout == b"[] 30 CRITICAL <class 'logging.Logger'>\n"
    complaint, line = run.stderr.decode().splitlines()
    assert "GPUDEBUG_LOG is ignored: '5'" in complaint and line.endswith("once")


def test_levels_change_while_running(capsys):
    log = get_logger("KERNEL")
    log.info("%s", Explosive())
    set_log_level("INFO", "kernel")
    set_log_level(3)
    log.info("shown")
    get_logger("OTHER").warning("%s", Explosive())
    set_log_level(None, "KERNEL")
    log.warning("%s", Explosive())
    log.setLevel("EXCEPTION")
    log.error("%s", Explosive())
    log.critical("grave")
    lines = capsys.readouterr().err.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines] == [
        ("[INFO]", "shown"),
        ("[EXCEPTION]", "grave"),
    ]
    with pytest.raises(GpudebugError, match="'loud' is not a log level"):
        set_log_level("loud")
    with pytest.raises(GpudebugError, match="cannot name a submodule"):
        get_logger("two words")


def test_the_kinds_are_mindspores():
    assert [kind.value for kind in ErrorKind] == RUNTIME_KINDS + SAME_NAME_KINDS


@pytest.mark.parametrize("name", RUNTIME_KINDS + SAME_NAME_KINDS)
def test_each_kind_is_logged_and_raised_as_its_python_exception(name, capsys):
    with pytest.raises(BaseException) as caught:
        get_logger("KERNEL").fail(ErrorKind(name), "bad %s, 100%%", "axis")
    lineno = sys._getframe().f_lineno - 1
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is (RuntimeError if name in RUNTIME_KINDS else getattr(builtins, name))
    function = sys._getframe().f_code.co_name
    assert (error.kind, error.location) == (ErrorKind(name), (HERE, lineno, function))
    text = f"{name} " * (name in RUNTIME_KINDS[1:]) + "bad axis, 100%"
    assert error.args == (f"{HERE}:{lineno} {function}] {text}",)
    assert capsys.readouterr().err.endswith(f"[{HERE}:{lineno}] {function}] {text}\n")


def test_a_kind_may_be_given_as_a_class_and_an_unknown_one_is_named():
    assert [ErrorKind(KeyError), ErrorKind(RuntimeError)] == [ErrorKind.KEY_ERROR, ErrorKind.NONE]
    with pytest.raises(GpudebugError, match="'Oops' is not a kind of error"):
        get_logger("KERNEL").fail("Oops", "text")


def test_the_not_none_check_names_what_was_none():
    log, layers = get_logger("KERNEL"), {"fc": None}
    assert log.check_not_none(0) == 0
    with pytest.raises(RuntimeError, match=r"layers\.get\('fc'\) is None"):
        len(log.check_not_none(layers.get("fc")))
    with pytest.raises(RuntimeError, match=r"layers\['fc'\] is None"):
        (
            get_logger("größe")
            .check_not_none(
                value=layers["fc"],  # on a line of its own
            )
            .bit_length()
        )
    with pytest.raises(RuntimeError, match="the bias is None") as caught:
        log.check_not_none(None, "the bias")
    assert caught.value.location.filename == HERE


def test_an_assertion_is_checked_only_at_debug_level():
    log, size = get_logger("KERNEL"), 3
    log.debug_assert(Explosive())
    set_log_level("DEBUG", "KERNEL")
    log.debug_assert(lambda: size == 3)
    with pytest.raises(AssertionError, match=r"\] size % 2 == 0 is false"):
        log.debug_assert(lambda: size % 2 == 0)
    with pytest.raises(AssertionError, match="size 3 is odd"):
        log.debug_assert(size % 2 == 0, "size %d is odd", size)
