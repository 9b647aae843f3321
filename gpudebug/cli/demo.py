"""`gpudebug demo`: runs demo_script.py as `gpudebug run` would run a script of the user's."""

import argparse
import tempfile
from importlib.resources import files
from pathlib import Path

from gpudebug.cli import run as run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="PATH", default="demo.gpudebug")


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        # A copy, because code inside an installed package does not count as the user's.
        script = Path(folder, "kmeans.py")
        script.write_bytes(files(__package__).joinpath("demo_script.py").read_bytes())
        parser = argparse.ArgumentParser(prog="gpudebug run")
        run_command.add_arguments(parser)
        status = run_command.run(parser.parse_args(["-o", arguments.output, str(script)]))
    print(f"For its timeline: gpudebug report {arguments.output} --html demo.html")
    return status
