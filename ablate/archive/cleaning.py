"""`ablate clean`: what an output folder can do without."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ablate.archive.inventory import Inventory, Kept, bytes_in
from ablate.jobs.numerics import version_of
from ablate.paths import user_path
from ablate.records.files import give_up, is_in_use, locked, remove
from ablate.records.store import Store
from ablate.records.sweep_folder import sweeps_in

Kind = Literal["stale", "failed", "unused", "checkpoints", "caches"]
USUAL_KINDS: tuple[Kind, ...] = ("stale", "failed", "checkpoints", "caches")
# The tokenizers stay, since they are small and a cluster's nodes may have no way to fetch them again.
_CACHED = ("text-*", "tokens-*", "downloads")


@dataclass(frozen=True)
class Item:
    kind: Kind
    path: Path
    bytes: int
    run: Kept | None = None  # that it belongs to


@dataclass
class Plan:
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what stays, and why


def plan_cleaning(root: Path, kinds: Collection[Kind]) -> Plan:
    inventory, plan = Inventory(root), Plan()
    runs = inventory.runs()
    plan.notes += [f"{problem} It stays." for problem in inventory.unreadable]
    live_sweeps = {sweep.path.name for sweep in sweeps_in(root) if is_in_use(sweep.live_mark)}
    if inventory.unreadable_sweeps:
        plan.notes.append(f"Every run stays, since a sweep's record is unreadable: {inventory.unreadable_sweeps[0]}")
    else:
        plan.items += _of_runs([run for run in runs if _is_free(run, inventory.store, live_sweeps)], runs, kinds)
    if "caches" in kinds and (live_sweeps or inventory.store.has_claims()):
        plan.notes.append("The caches stay, since something is training.")
    elif "caches" in kinds:
        cached = sorted(path for pattern in _CACHED for path in (root / "cache").glob(pattern))
        plan.items += [Item("caches", path, bytes_in(path)) for path in cached if (root / "cache" / "lock").exists()]
    return plan


def _is_free(run: Kept, store: Store, live_sweeps: Collection[str]) -> bool:
    """A sweep rests on each of its runs that has a result, and may still go on with one that was interrupted."""
    if store.is_claimed(run.record.hash) or any(sweep in live_sweeps for sweep in run.sweeps):
        return False
    return not run.sweeps or run.record.status == "failed"


def _of_runs(free: Sequence[Kept], every_run: Sequence[Kept], kinds: Collection[Kind]) -> Iterator[Item]:
    going = {run.folder.path.name: kind for run in free if (kind := _kind_of(run, kinds))}
    staying = [run for run in every_run if run.folder.path.name not in going]
    while needed := going.keys() & _started_from(staying):
        staying += [run for run in free if run.folder.path.name in needed]
        for name in needed:
            del going[name]
    resumed_from = _started_from([run for run in staying if not run.record.done])
    for run in free:
        if kind := going.get(run.folder.path.name):
            yield Item(kind, run.folder.path, bytes_in(run.folder.path), run)
        elif "checkpoints" in kinds and run.record.done and run.folder.path.name not in resumed_from:
            for path in map(run.folder.checkpoint, run.folder.checkpoint_steps()):
                yield Item("checkpoints", path, bytes_in(path), run)


def _kind_of(run: Kept, kinds: Collection[Kind]) -> Kind | None:
    record = run.record
    if record.status == "failed":
        would_resume = (record.cause == "disk" or run.sweeps) and run.folder.checkpoint_steps()
        return "failed" if "failed" in kinds and not would_resume else None
    if "stale" in kinds and run.stale and not _is_of_a_later_release(run):
        return "stale"
    return "unused" if "unused" in kinds and record.done else None


def _is_of_a_later_release(run: Kept) -> bool:
    return any(version > version_of(part) for part, version in run.record.numerics.items())


def _started_from(runs: Sequence[Kept]) -> set[str]:
    """The folders of the runs whose weights these began with."""
    parents = {run.record.parent.folder for run in runs if run.record.parent}
    trunks = {run.record.trunk.folder for run in runs if run.record.trunk and not run.record.done}
    origins = {
        run.record.init_folder or user_path(name).resolve().name
        for run in runs
        if (name := run.config.get("init_from"))
    }
    return parents | trunks | origins


def carry_out(root: Path, plan: Plan) -> list[Item]:
    """Remove the items, and return those that went. One whose run has begun to train since is left."""
    store, removed = Store(root), []
    for item in plan.items:
        try:
            with _lock_for(item, store):
                if _is_as_planned(item, store):
                    _remove_whole(item.path)
                    removed.append(item)
        except BlockingIOError:
            continue
    return removed


def _lock_for(item: Item, store: Store) -> AbstractContextManager[None]:
    return store.claim_if_free(item.run.record.hash) if item.run else locked(item.path.parent / "lock", give_up)


def _is_as_planned(item: Item, store: Store) -> bool:
    if item.run is None:
        return not store.has_claims()
    if not item.run.folder.exists():
        return False
    now = item.run.folder.record()
    return (now.done, now.step) == (item.run.record.done, item.run.record.step)


def _remove_whole(path: Path) -> None:
    """The file that makes a folder count goes first, so that a kill cannot leave a run with half of its files."""
    for mark in ("run.json", "meta.json", "state.json") if not path.is_symlink() else ():
        (path / mark).unlink(missing_ok=True)
    remove(path)
