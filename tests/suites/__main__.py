"""Lists what tracing changes in NumPy's, SciPy's and pandas' own tests: `python -m tests.suites`.

Each slice runs untraced and then under each mode. What a test raises, warns and prints must be the
same in all of them.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.suites.running import MODES, copy_out, differences, run
from tests.suites.slices import SLICES, UNAVOIDABLE

MOST_SHOWN = 20


def compare(library, paths, modes):
    """Prints what differs, and returns how much of that is not known to be unavoidable."""
    unexpected = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, f"{library}_copy")
        copy_out(library, paths, folder)
        untraced = run(folder, paths)
        passed = sum("passed" in happened for happened in untraced.tests.values())
        print(f"{library}, untraced: {len(untraced.tests):,} tests, of which {passed:,} pass")
        if untraced.problems or not passed:
            print(*untraced.problems, sep="\n")
            return 1
        for mode in modes:
            traced = run(folder, paths, mode)
            found, lines = differences(untraced, traced), list(traced.problems)
            for name, (before, after) in found.items():
                if MODES[mode] and (reason := UNAVOIDABLE.get(f"{library}/{name}")):
                    print(f"  unavoidable: {name}: {reason}")
                else:
                    lines.append(
                        f"{name}\n    untraced: {before!s:.600}\n    traced: {after!s:.600}"
                    )
            calls = f", calls traced: {traced.calls:,}" if MODES[mode] else ""
            print(f"{library}, {mode}: differences: {len(lines)}{calls}")
            for line in lines[:MOST_SHOWN]:
                print(f"  {line}")
            unexpected += len(lines)
    return unexpected


def main():
    parser = argparse.ArgumentParser("python -m tests.suites", description=__doc__)
    parser.add_argument("--mode", action="append", choices=MODES, help="default: each of them")
    parser.add_argument("slices", nargs="*", default=SLICES, help="such as scipy/fft/tests")
    arguments = parser.parse_args()
    by_library = defaultdict(list)
    for name in arguments.slices:
        library, _, path = name.partition("/")
        if library not in ("numpy", "scipy", "pandas") or "tests" not in Path(path).parts:
            parser.error(f"{name} is not in a folder of NumPy's, SciPy's or pandas' tests.")
        by_library[library].append(path)
    sys.stdout.reconfigure(line_buffering=True)
    modes = arguments.mode or MODES
    return 1 if sum(compare(*each, modes) for each in by_library.items()) else 0


if __name__ == "__main__":
    sys.exit(main())
