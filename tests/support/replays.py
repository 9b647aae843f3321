"""Runs replays in forks of a process that has the libraries loaded, and cannot import gpudebug.

Each fork is as fresh as a new interpreter, at a hundredth of the cost.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock


def calls_only():
    """Leaves out the probes that a replay has no use for, which cost most of a tiny recording."""
    from gpudebug.capture import session
    from gpudebug.capture.probes.calls import CallsProbe
    from gpudebug.capture.probes.tensors import TensorProbe

    return mock.patch.object(session, "probe_types", lambda: [TensorProbe, CallsProbe])


class ForkServer:
    """`launch` stands in for `gpudebug.replay.process.launch`."""

    def __init__(self, set_up=""):
        from gpudebug.replay import runner

        command = [sys.executable, "-P", __file__, runner.__file__, set_up]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        self._process = subprocess.Popen(command, text=True, env=environment, **pipes)

    def launch(self, folder, working_folder, timeout):
        request = [str(folder), str(working_folder), timeout, dict(os.environ)]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        status = int(self._process.stdout.readline())
        return None if status == -signal.SIGALRM else status

    def close(self):
        self._process.communicate()


def _serve(runner_path, set_up):
    sys.modules["gpudebug"] = None
    exec(set_up, {})
    main = runpy.run_path(runner_path)["main"]
    gc.freeze()  # or each fork's collector would copy every page
    for line in sys.stdin:
        folder, working_folder, timeout, environment = json.loads(line)
        if (child := os.fork()) == 0:
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                os.dup2(os.open(Path(folder, "stderr"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
                os.chdir(working_folder)
                os.environ.clear()
                os.environ.update(environment)
                sys.modules["numpy"].random.seed()
                signal.setitimer(signal.ITIMER_REAL, timeout)
                main(Path(folder))
                os._exit(0)
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
