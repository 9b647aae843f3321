"""Tests the C under AddressSanitizer and UBSan: `python -m tests.sanitizers [PYTEST ARG...]`.

It builds and tests a copy of the checkout, so the ordinary build stays as it is. Every process
writes its reports to one folder. A report there fails the run, even if every test has passed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/native",
    "tests/capture/calls",  # _taps, and the next
    "tests/capture/tensors/test_healthy_calls.py",
    "tests/capture/test_interrupts.py",  # _interrupts
    "tests/capture/test_watcher.py",  # _watcher
    "tests/libraries/numpy",  # _recorder, and the next six
    "tests/libraries/cupy/test_probe.py",
    "tests/libraries/cupy/test_transfers.py",  # _shims too
    "tests/libraries/rmm/test_taps.py",
    "tests/libraries/torch/test_cpu_tensors.py",
    "tests/libraries/torch/test_hooks.py",
    "tests/libraries/torch/test_transfers.py",
    "tests/libraries/torch/test_healthy_operators.py",  # _operators
    "tests/analysis/memory/test_usage.py",  # _ledger
    "tests/analysis/timeline",  # _scan
    "tests/analysis/tensors/test_statistics.py",  # _statistics
    "tests/formats/rmm/test_reader.py",  # _rows
    "tests/formats/test_torch_snapshot.py",  # _plain_pickle
]
# These would take CI past half an hour. `--longer` runs them instead of the others.
LONGER_TESTS = [
    "tests/capture/tensors/test_device_log.py",  # _taps
    "tests/capture/test_hazards.py",  # _recorder, and the next three
    "tests/capture/test_folding.py",
    "tests/libraries/cupy/guards",
    "tests/libraries/rmm/test_probe.py",
    "tests/libraries/cupy/test_indices.py",
    "tests/libraries/torch/training/test_steps.py",  # _sizes
    "tests/libraries/jax",  # _turnover
    "tests/heap",  # _graph
    "tests/formats/test_damaged_files.py",
]
LEFT_OUT = [
    # NumPy reuses a temporary only if it knows every C frame, and the sanitizer adds one.
    *("reused_temporary", "reusing_a_temporary"),
    # The sanitizer holds freed memory back, so a long loop makes the process grow, and is told so.
    *("does_not_reach_python[50000", "healthy_loops_are_quiet"),
    # These are slow, and quicker tests in their files cover the same ground.
    *(
        "growth_warning_is_that",
        "same_answers[1]",
        "400000",
        "TestOnAPretendGpu",
        "manuals_example",
    ),
]
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"
BUILD_VARIABLES = {
    "CC": "gcc",
    "GPUDEBUG_OPTIMIZE": "1",
    "CFLAGS": f"{SANITIZE} -g -fno-omit-frame-pointer -fno-wrapv",
    # GCC's shared UBSan ignores log_path when it is loaded beside AddressSanitizer.
    "LDFLAGS": f"{SANITIZE} -static-libubsan -Wl,--exclude-libs,ALL",
}
ASAN_OPTIONS = [
    "detect_leaks=0",  # Python does not free everything at exit
    "allocator_may_return_null=1",  # tests ask for more memory than there is
    "handle_segv=0",  # tests crash on purpose, and expect the signal
    "malloc_context_size=4",
]
# The two messages that report no error: the refusal that `allocator_may_return_null` allows, and
# the warning about the stacks that tests/support/running_kernels/threads.cpp jumps between.
HARMLESS = re.compile(
    r"==\d+==WARNING: AddressSanitizer failed to allocate .*\n"
    r"|==\d+==WARNING: ASan is ignoring requested __asan_handle_no_return.*\nFalse .*\nFor .*\n"
)


def build_copy(copy):
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info")
    shutil.copytree(ROOT, copy, ignore=left_out)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--parallel=2"]
    subprocess.run(command, cwd=copy, env=os.environ | BUILD_VARIABLES, check=True)


def run_variables(copy, reports):
    # The runtime must be loaded first. It needs libstdc++ by then, for libraries that throw.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": ":".join([*ASAN_OPTIONS, f"log_path={reports}/address"]),
        "UBSAN_OPTIONS": f"print_stacktrace=1:log_path={reports}/undefined",
        "PYTHONMALLOC": "malloc",  # so that Python's objects are checked too
        "PYTHONPATH": str(copy),
    }


def main(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        copy, reports = Path(scratch, "checkout"), Path(scratch, "reports")
        reports.mkdir()
        build_copy(copy)
        command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile"]
        command += ["-k", f"not ({' or '.join(LEFT_OUT)})", "-m", "not examples"]
        variables = run_variables(copy, reports)
        status = subprocess.call([*command, *(arguments or TESTS)], cwd=copy, env=variables)
        texts = [path.read_text(errors="replace") for path in sorted(reports.iterdir())]
    found = [text for text in texts if HARMLESS.sub("", text)]
    print(*found, f"Sanitizer reports: {len(found)}", sep="\n")
    return 1 if found or status else 0


if __name__ == "__main__":
    sys.exit(main(LONGER_TESTS if sys.argv[1:] == ["--longer"] else sys.argv[1:]))
