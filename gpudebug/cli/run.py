"""`gpudebug run`: runs a script or a module as `python` would, and saves a recording of it."""

import argparse
import os
import shlex
import signal
import sys
import textwrap
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TextIO

from gpudebug.api import check_destination
from gpudebug.capture import interrupts
from gpudebug.capture.options import NAMES, Options, add_flags, given_flags
from gpudebug.capture.ranks import Rank
from gpudebug.capture.session import Session
from gpudebug.cli import fail_on
from gpudebug.cli.program import Module, Script
from gpudebug.errors import NotFoundError
from gpudebug.formats.rmm import names as rmm_names
from gpudebug.store import archive
from gpudebug.store.inputs import check_is_no_input
from gpudebug.views.reader import at_shell
from gpudebug.views.text import report_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument("-o", "--output", metavar="PATH", help="default: SCRIPT's name + .gpudebug")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no report")
    fail_on.add_flag(parser)
    add_flags(parser, only=set(NAMES) - {"dask"})
    parser.add_argument(
        "-m", dest="module", action="store_true", help="SCRIPT names a module, as for python -m"
    )
    # One argument, because argparse would drop a "--" that followed a separate SCRIPT.
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="as for python"
    )


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments)
    words = arguments.words[arguments.words[:1] == ["--"] :]
    if str(flags.get("log_file")).endswith(".py"):  # a bare --log-file took the script as its path
        words.insert(0, flags["log_file"])
        flags["log_file"] = True
    if not words:
        raise NotFoundError(f"Name a {'module' if arguments.module else 'script'} to run.")
    program = Module(words[0]) if arguments.module else Script(words[0])
    # A script that gives each rank a path of its own must find its files there.
    has_paths = arguments.output or flags.get("log_file")
    rank = Rank() if has_paths and not flags.get("training") else Rank.here()
    wanted = Path(arguments.output or program.name + archive.SUFFIX).absolute()
    output = rank.file(wanted)
    inputs = [*filter(None, [program.file]), *_named_files(words[1:])]
    check_destination(output, *inputs)
    session = Session(Options(**flags), **rank.meta)
    if isinstance(log_file := session.options.log_file, str | Path):
        log_file = session.options.log_file = rank.file(Path(log_file))
        for file in rmm_names.members(log_file.expanduser().absolute()):
            check_is_no_input(file, inputs)
    try:
        main = program.become_main(words[1:], session.options.api)
    except SyntaxError as error:
        return _exit_status(error.with_traceback(None))

    process = os.getpid()
    tell = partial(_tell, sys.stderr)
    if not arguments.quiet:
        prefix = f"[rank{rank.number}]: " * (rank.world_size > 1)
        session.announce = lambda headline: tell(f"{prefix}gpudebug: {headline}")
    ending = None
    session.start(vars(sys.modules["__main__"]), str(program.file or ""), _execute.__code__)
    try:
        try:
            rank.leave_address(session, output)
            ending = _execute(main)
            status = _exit_status(ending)
            _wait_for_threads()
        finally:
            with rank.finishing():
                _finish(session, ending, rank, wanted, None if arguments.quiet else tell)
        interrupts.deliver()
    except KeyboardInterrupt:  # after the script had ended
        return 128 + signal.SIGINT
    # The system keeps a status's last byte, so `sys.exit(os.system(...))` may pass for a success.
    if status % 256 or os.getpid() != process:  # or a child that the script forked
        return status
    unchecked = [] if session.options.tensors else ["NaN and inf are only found with --tensors."]
    return fail_on.exit_status(session.snapshot(), arguments.fail_on, tell, unchecked)


def _named_files(arguments: list[str]) -> list[Path]:
    """What the script may read: each argument, and the value in `--flag=value`."""
    return [Path(name) for word in arguments for name in (word, word.partition("=")[2]) if name]


@interrupts.uninterrupted
def _finish(
    session: Session,
    ending: BaseException | None,
    rank: Rank,
    wanted: Path,
    tell: Callable[[str], None] | None,
) -> None:
    output = rank.file(wanted)
    if session.running:  # not in a child that the script forked
        session.stop_and_save(ending, lambda: archive.save(session.snapshot(), output))
        if tell:
            reader = at_shell(output)
            text = f"{report_text(session.snapshot(), reader)}\nSaved to {output}."
            if rank.world_size > 1:
                job = shlex.quote(str(replace(rank, number=0).file(wanted)))
                text += f"\nFor all ranks, once they have ended: {reader.command} report {job}"
                text = textwrap.indent(text, f"[rank{rank.number}]: ", lambda line: True)
            tell(text)


def _tell(stderr: TextIO, text: str) -> None:
    """Prints on the command's own stderr, though the script may have replaced or closed streams."""
    with suppress(Exception):  # Python tries again at exit, and reports what it would
        sys.stdout.flush()
    for stream in filter(None, (stderr, sys.stderr)):  # the second may have detached the first
        with suppress(ValueError, OSError):
            print(text, file=stream, flush=True)
            return


def _execute(main: Callable[[], object]) -> BaseException | None:
    try:
        main()
    except BaseException as error:
        return _without_our_frame(error)
    return None


def _without_our_frame(error: BaseException) -> BaseException:
    return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)


def _exit_status(ending: BaseException | None) -> int:
    """Prints what Python would."""
    if ending is None:
        return 0
    if isinstance(ending, SystemExit):
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    sys.last_type, sys.last_value, sys.last_traceback = type(ending), ending, ending.__traceback__
    try:
        sys.excepthook(type(ending), ending, ending.__traceback__)
    except SystemExit as exiting:
        return _exit_status(exiting)
    except BaseException as fault:
        _without_our_frame(fault)
        for title, error in (
            ("Error in sys.excepthook", fault),
            ("\nOriginal exception was", ending),
        ):
            print(f"{title}:", file=sys.stderr)
            sys.__excepthook__(type(error), error, error.__traceback__)
    return 128 + signal.SIGINT if isinstance(ending, KeyboardInterrupt) else 1


def _wait_for_threads() -> None:
    """As Python does before it exits, so that the work of the script's threads is recorded."""
    threading._shutdown()  # type: ignore[attr-defined]
