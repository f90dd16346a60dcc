"""wandb's offline logs, and uploading them with `wandb sync`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ablate.tracking.connection import seconds_to_finish

DELETED = re.compile(r"run (\w+) was previously created and deleted")  # what the server says with its 409
_FILES_PER_CALL = 200
_SLOWEST_BYTES_PER_S = 100_000


@dataclass(frozen=True, order=True)
class OfflineLog:
    path: Path

    @property
    def run_id(self) -> str:
        return self.path.stem.removeprefix("run-")

    @property
    def marker(self) -> Path:
        return self.path.with_name(f"{self.path.name}.synced")

    def is_synced(self) -> bool:
        return self.marker.exists()

    def has_a_record(self) -> bool:
        """A log starts with 7 bytes, and then each record with 7 more: a checksum, its length and its type."""
        with self.path.open("rb") as file:
            start = file.read(14)
        return len(start) == 14 and self.path.stat().st_size >= 14 + int.from_bytes(start[11:13], "little")


def offline_logs(folder: Path) -> list[OfflineLog]:
    """A resumed run has a log for each start, and their names sort by time."""
    return sorted(map(OfflineLog, folder.glob("wandb/offline-run-*/run-*.wandb")))


@dataclass
class Uploader:
    output: str = ""
    deleted_ids: set[str] = field(default_factory=set)
    has_stalled: bool = False  # in the last call

    def upload(self, logs: list[OfflineLog], entity: str | None) -> None:
        for start in range(0, len(logs), _FILES_PER_CALL):
            batch = logs[start : start + _FILES_PER_CALL]
            self._call(batch, entity)
            # One unreadable log holds back the whole call, so whatever is left gets a call of its own.
            for log in self._left_of(batch) if len(batch) > 1 else []:
                self._call([log], entity)
                if self.has_stalled:
                    break
            if self.has_stalled:
                return

    def _left_of(self, logs: list[OfflineLog]) -> list[OfflineLog]:
        return [log for log in logs if not log.is_synced() and log.run_id not in self.deleted_ids]

    def _call(self, logs: list[OfflineLog], entity: str | None) -> None:
        command = [sys.executable, "-m", "wandb", "sync", "--yes"]
        if entity:  # `wandb sync` reads neither WANDB_ENTITY nor wandb's settings
            command.append(f"--entity={entity}")
        command += [str(log.path.absolute()) for log in logs]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            printed = Path(scratch, "printed.txt")
            with printed.open("wb") as file:
                environment = os.environ | {"WANDB_DIR": scratch}
                process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment)
            try:
                self.has_stalled = not self._watch(process, logs, Path(scratch))
            finally:
                _stop(process)
            text = printed.read_text(errors="replace")
        self.output += text
        for line in text.splitlines():
            if "ends with an incomplete record" in line:  # a kill tore it, and all before the tear has gone up
                for log in (log for log in logs if log.path.parent.name in line):
                    log.marker.touch()

    def _watch(self, process: psutil.Popen, logs: list[OfflineLog], scratch: Path) -> bool:
        """Whether it got anywhere. It tries a refused run again for ever, and says why only in its debug log."""
        patience = seconds_to_finish() + max(log.path.stat().st_size for log in logs) / _SLOWEST_BYTES_PER_S
        left, last_progress = len(logs), time.monotonic()
        while process.poll() is None:
            time.sleep(0.2)
            for debug_log in scratch.glob("**/debug-sync*"):
                self.deleted_ids.update(DELETED.findall(debug_log.read_text(errors="replace")))
            now_left = len(self._left_of(logs))
            if now_left == 0 and not all(log.is_synced() for log in logs):
                break
            if now_left < left:
                left, last_progress = now_left, time.monotonic()
            if time.monotonic() - last_progress > patience:
                self.output += f"wandb sync got nowhere in {patience:.0f} s. WANDB_FINISH_TIMEOUT allows more.\n"
                return False
        return True


def _stop(process: psutil.Popen) -> None:
    """End `wandb sync` and its helper, if they are still there."""
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
