"""Running a command as a user would, and timing it."""

import os
import subprocess
import sys
import time
from pathlib import Path

ABLATE = [sys.executable, "-m", "ablate"]
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ["WANDB_ERROR_REPORTING"] = "false"


def timed(*arguments: object, command: list[str] = ABLATE, env: dict[str, str] | None = None) -> tuple[float, float]:
    """Seconds, and the peak GiB of its largest process."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [*command, *map(str, arguments)], stdout=subprocess.DEVNULL, env=os.environ | (env or {})
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} ended with status {status}")
    return time.perf_counter() - began, usage.ru_maxrss / 2**20
