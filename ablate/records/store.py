"""An output folder: finding runs by their identity, and making sure that only one process trains each."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ablate.records.files import is_locked, locked, remove_drafts, slug
from ablate.records.run import Cause, RunFolder, RunRecord

log = logging.getLogger(__name__)

Found = tuple[RunFolder, RunRecord]


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.runs = root / "runs"
        self.refresh()

    def refresh(self) -> None:
        """List the run folders again. One listing serves any number of look-ups."""
        self._by_hash: dict[str, list[RunFolder]] = defaultdict(list)
        for path in sorted(self.runs.iterdir()) if self.runs.is_dir() else []:
            self._by_hash[path.name.rpartition("-")[2]].append(RunFolder(path))

    def folders(self) -> list[RunFolder]:
        return [folder for group in self._by_hash.values() for folder in group if folder.exists()]

    def siblings(self, run_hash: str) -> list[Found]:
        """The runs with this identity: one for each version of the code that trained it."""
        return [(folder, self.read(folder)) for folder in self._by_hash.get(run_hash, []) if folder.exists()]

    def find(self, run_hash: str, code: str, *, reuse_stale: bool = False) -> Found | None:
        found = [run for run in self.siblings(run_hash) if reuse_stale or run[1].code == code]
        return max(found, key=lambda run: (run[1].done, run[1].code == code), default=None)

    def read(self, folder: RunFolder) -> RunRecord:
        """The record, with `running` corrected to `interrupted` when its process is gone."""
        record = folder.record()
        if record.status == "running" and not self.is_claimed(record.hash):
            record = folder.record()  # it may have ended in between
            if record.status == "running":
                record.status = "interrupted"
        return record

    def is_claimed(self, run_hash: str) -> bool:
        return is_locked(self._lock(run_hash))

    @contextmanager
    def claim(self, run_hash: str, code: str, label: str, *, reuse_stale: bool) -> Iterator[RunFolder]:
        """The run's folder, old or new, for this process alone."""
        with locked(self._lock(run_hash), lambda: log.info("Another command is training this run; waiting.")):
            self.refresh()
            if found := self.find(run_hash, code, reuse_stale=reuse_stale):
                folder = found[0]
            else:
                middle = f"-{code[:6]}" if self.siblings(run_hash) else ""
                folder = RunFolder(self.runs / f"{slug(label)}{middle}-{run_hash}")
                folder.path.mkdir(parents=True, exist_ok=True)
            remove_drafts(folder.path)
            remove_drafts(folder.checkpoints)
            yield folder

    def mark_stopped(self, folder: RunFolder, cause: Cause | None, error: str | None) -> None:
        """Record a failure, or with no cause an interruption, for a process that died without doing so."""
        with suppress(OSError), locked(self._lock(folder.record().hash), on_wait=_give_up):
            record = folder.record()
            if not record.done:
                record.status, record.cause, record.error = "failed" if cause else "interrupted", cause, error
                folder.write_record(record)

    def _lock(self, run_hash: str) -> Path:
        return self.root / ".locks" / run_hash


def _give_up() -> None:
    raise BlockingIOError("another process has taken the run over")
