"""A command in a process of its own, forked from one that has imported the large libraries and none of ablate.

Those imports take several times as long as a small run does. All of ablate is still imported anew, with the command's
own arguments, folder and environment. This module imports nothing of ablate's, since each such process loads it.
"""

import atexit
import multiprocessing
import os
import runpy
import select
import subprocess
import sys
import time
from pathlib import Path

# wandb is not among them: its import makes a temporary folder, which the first fork to end would remove.
LIBRARIES = [
    *("torch", "torch._dynamo", "torch._inductor.config", "safetensors.torch"),
    *("scipy.optimize", "scipy.special", "matplotlib.figure", "hydra", "pydantic.main", "jinja2"),
]
# Python or those libraries have read these by the time of the fork.
READ_AT_START = ("PYTHON", "OMP_", "MKL_", "LD_", "MPL", "HOME", "LANG", "LC_")
TESTS = Path(__file__).parent

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(LIBRARIES)
_at_start = {}


def can_have(environment):
    """Whether a fork would be as a new interpreter in this environment. The first fork settles that for the rest."""
    return _read_at_start(environment) == (_at_start or _read_at_start(os.environ))


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


class WarmProcess:
    """As much of `subprocess.Popen` as the tests use, for `python -m ablate ...` and `python -c SOURCE ...`."""

    def __init__(self, command, cwd=None, env=None):
        if not _at_start:
            _at_start.update(_read_at_start(os.environ))
        self.args = command
        self._output, writer = _context.Pipe(duplex=False)
        place = Path(cwd or ".").absolute()
        self._process = _context.Process(target=_run, args=(command[1:], place, dict(env or os.environ), writer))
        self._process.start()
        writer.close()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signum):
        if self.returncode is None:
            os.kill(self.pid, signum)

    def kill(self):
        if self.returncode is None:
            self._process.kill()

    def communicate(self, timeout):
        deadline = time.monotonic() + timeout
        printed = b""
        while select.select([self._output], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (more := os.read(self._output.fileno(), 2**16)):
                break
            printed += more
        self._process.join(max(0, deadline - time.monotonic()))
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout, printed)
        return printed.decode().replace("\r\n", "\n").replace("\r", "\n"), None


def _run(arguments, cwd, environment, output):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    output.close()
    sys.path[:] = [str(cwd), *(folder for folder in sys.path if not Path(folder).is_relative_to(TESTS))]
    flag, program, *rest = arguments
    sys.argv = [flag, *rest]
    try:
        if flag == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(program, {"__name__": "__main__"})
    finally:
        atexit._run_exitfuncs()  # which a process of multiprocessing's would skip
