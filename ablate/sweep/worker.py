"""The process that trains one job of a pool.

It is forked from the launcher, which has imported everything and touched no GPU. A job on several GPUs
becomes torchrun, whose ranks run this module on the frozen job.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ablate import plugins
from ablate.config.loader import Loader
from ablate.config.planner import Planner
from ablate.errors import Interrupted, UsageError
from ablate.records.run import Cause, RunFolder
from ablate.sweep.devices import Seat
from ablate.train.job import Job, code_hash
from ablate.train.run import explain, run
from ablate.train.signals import STOP_SIGNALS

# How long a worker that was told to stop may take over its step and its checkpoint.
GRACE_S = 60.0


def work(job: Job, seat: Seat, scratch: Path, launcher: int) -> None:
    os.setsid()  # Ctrl-C goes to the launcher alone, and this group can be ended as a whole
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    _stop_with(launcher)
    logging.getLogger("ablate").handlers = [logging.NullHandler()]
    _send_output_to(scratch / "output.log")
    for inherited in ("WANDB_SERVICE", "WANDB_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK"):
        os.environ.pop(inherited, None)
    os.environ |= {"CUDA_VISIBLE_DEVICES": ",".join(seat.gpus), "OMP_NUM_THREADS": str(seat.threads)}
    torch.set_num_threads(seat.threads)
    if len(seat.gpus) > 1:
        _become_torchrun(job, len(seat.gpus), scratch)
    else:
        _train(lambda: job, scratch)


def failure_in(scratch: Path) -> tuple[Cause, str] | None:
    """What the worker said went wrong."""
    with suppress(OSError, ValueError):
        cause, message = json.loads((scratch / "failure.json").read_text())
        return cause, message
    return None


def _train(job: Callable[[], Job], scratch: Path) -> None:
    def on_claim(folder: RunFolder) -> None:
        _send_output_to(folder.log)

    try:
        run(job(), on_claim)
    except Interrupted as stop:
        sys.exit(128 + stop.signum)
    except Exception as error:
        # Of several ranks the first to fail knows the cause; the others only lose their peer.
        with suppress(OSError), (scratch / "failure.json").open("x") as file:
            json.dump(explain(error), file)
        if error.__cause__ is None:
            traceback.print_exc()
        sys.exit(1)
    finally:
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()  # a forked process runs no exit handlers


def _become_torchrun(job: Job, ranks: int, scratch: Path) -> None:
    from torch.distributed.run import main as torchrun

    frozen: dict[str, object] = {"spec": job.spec.dump(), "overrides": job.overrides, "label": job.label}
    frozen["plugins"] = [asdict(plugin) for plugin in plugins.loaded()]
    (scratch / "job.json").write_text(json.dumps(frozen | {"identity": [job.hash, code_hash()]}))
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun([*rendezvous, f"--nproc-per-node={ranks}", "--module", __name__, str(scratch)])


def _thaw(scratch: Path) -> Job:
    frozen = json.loads((scratch / "job.json").read_text())
    for plugin in frozen["plugins"]:
        plugins.activate(plugins.Plugin(**plugin))
    job = replace(Planner(Loader.bundled()).job_from(frozen["spec"], frozen["overrides"]), label=frozen["label"])
    if [job.hash, code_hash()] != frozen["identity"]:
        raise UsageError("The data or ablate's code changed after this sweep was planned. Run it again.")
    return job


def _stop_with(parent: int) -> None:
    """Leave no orphan, even of a parent that was killed outright."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _send_output_to(path: Path) -> None:
    with path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


if __name__ == "__main__":
    _stop_with(os.getppid())
    logging.getLogger("ablate").addHandler(logging.NullHandler())
    _train(lambda: _thaw(Path(sys.argv[1])), Path(sys.argv[1]))
