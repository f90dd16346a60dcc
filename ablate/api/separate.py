"""A sweep in a process of its own, whose output is shown as it comes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from ablate import plugins
from ablate.errors import Interrupted, RunFailed, UsageError
from ablate.plugins import Plugin
from ablate.study.commands import SweepRequest, requested_sweep
from ablate.terminal import log_to_terminal, warn_once


class _Order(BaseModel):
    request: SweepRequest
    plugins: list[Plugin]


def sweep_in_new_process(request: SweepRequest) -> Path:
    """Returns the sweep's folder."""
    with tempfile.TemporaryDirectory(prefix="ablate-") as name:
        order = Path(name, "order.json")
        outcome = Path(name, "outcome.json")
        order.write_text(_Order(request=request, plugins=plugins.loaded()).model_dump_json(), encoding="utf-8")
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        environment.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or asking for a GPU would start CUDA
        with subprocess.Popen(
            [sys.executable, "-m", __name__, name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env={key: value for key, value in environment.items() if key not in ("FORCE_COLOR", "MPLBACKEND")},
            start_new_session=True,  # so that an interruption reaches it once, from here
        ) as process:
            assert process.stdout is not None
            try:
                _show(process.stdout)
            except BaseException:
                process.send_signal(signal.SIGINT)
                _show(process.stdout)  # while its runs write their checkpoints
                raise
        if not outcome.exists():
            raise RunFailed(f"The launcher ended with exit code {process.returncode}. The same call goes on from here.")
        said = json.loads(outcome.read_text(encoding="utf-8"))
    if "error" in said:
        raise (UsageError if said["is_usage"] else RunFailed)(said["error"])
    return Path(said["path"])


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, end="", flush=True)


def _activate(plugin: Plugin) -> None:
    """A notebook may hold parts that the sweep does not use. One that it does use is then missed by name."""
    try:
        plugins.activate(plugin)
    except UsageError as error:
        warn_once([f"The launcher cannot use a part: {error}"])


def _obey(folder: Path) -> None:
    order = _Order.model_validate_json((folder / "order.json").read_bytes())
    log_to_terminal()
    said: dict[str, object]
    try:
        for plugin in order.plugins:
            _activate(plugin)
        concluded = requested_sweep(order.request, dry_run=None)
        assert concluded is not None
        said = {"path": str(concluded.folder.path)}
    except (Interrupted, KeyboardInterrupt):
        return
    except (UsageError, RunFailed, OSError) as error:
        said = {"error": str(error), "is_usage": isinstance(error, UsageError)}
    except Exception as error:
        if (blamed := plugins.blame(error)) is None:
            raise
        said = {"error": blamed, "is_usage": True}
    (folder / "outcome.json").write_text(json.dumps(said), encoding="utf-8")


if __name__ == "__main__":
    _obey(Path(sys.argv[1]))
