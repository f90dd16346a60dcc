"""`ablate clean`: what an output folder can do without."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ablate.paths import user_path
from ablate.store import ownership
from ablate.store.files import give_up, is_in_use, locked
from ablate.store.inventory import Inventory, Kept, bytes_in
from ablate.store.numerics import version_of
from ablate.store.outputs import Store
from ablate.store.sweep import sweeps_in

Kind = Literal["stale", "failed", "unused", "checkpoints", "caches"]
USUAL_KINDS: tuple[Kind, ...] = ("stale", "failed", "checkpoints", "caches")


@dataclass(frozen=True)
class Item:
    kind: Kind
    path: Path
    bytes: int
    run: Kept | None = None  # that it belongs to


@dataclass
class Plan:
    root: Path
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what stays, and why

    def allows(self, item: Item) -> bool:
        """Whether it is all ablate's own. If it is not, that is noted."""
        reason = _why_not_own(item, self.root)
        if reason and reason not in self.notes:
            self.notes.append(reason)
        return reason is None

    def add(self, item: Item) -> None:
        if self.allows(item):
            self.items.append(item)


def plan_cleaning(root: Path, kinds: Collection[Kind]) -> Plan:
    inventory = Inventory(root)
    plan = Plan(root)
    runs = inventory.runs()
    plan.notes += [f"{problem} It stays." for problem in inventory.unreadable]
    live_sweeps = {sweep.path.name for sweep in sweeps_in(root) if is_in_use(sweep.live_mark)}
    if inventory.unreadable_sweeps:
        plan.notes.append(f"Every run stays, since a sweep's record is unreadable: {inventory.unreadable_sweeps[0]}")
    else:
        lent = _lent(inventory.store, plan)
        free = [run for run in runs if _is_free(run, inventory.store, live_sweeps) and run.folder.path.name not in lent]
        _add_runs(plan, free, runs, kinds)
    if "caches" in kinds:
        cache = root / "cache"
        if live_sweeps or inventory.store.has_claims() or is_in_use(cache / ownership.CACHE_MARK):
            plan.notes.append("The caches stay, since something is training.")
        else:
            for folder in ownership.prepared_in(cache):
                plan.add(Item("caches", folder, bytes_in(folder)))
    return plan


def _why_not_own(item: Item, root: Path) -> str | None:
    if link := ownership.link_on_the_way(root, item.path):
        return f"What {link} leads to stays, since it is a link."
    if item.run is None:
        foreign = ownership.foreign_in_prepared(item.path)
    elif not ownership.is_original(item.run.folder, item.run.record):
        return f"{item.run.folder.path} stays, since it is a copy or has been renamed."
    elif item.kind == "checkpoints":
        foreign = ownership.foreign_in_checkpoint(item.path)
    else:
        foreign = ownership.foreign_in_run(item.run.folder, item.run.record)
    if foreign:
        return f"{item.path} stays, since ablate did not make its {foreign[0].relative_to(item.path)}."
    return None


def _lent(store: Store, plan: Plan) -> set[str]:
    """The names of the runs that a link in runs/ leads to, and of those that another output folder uses."""
    names = {folder.path.resolve().name for folder in store.folders() if folder.path.is_symlink()}
    here = {folder.path.resolve() for folder in store.folders()}
    for borrower in store.borrowers():
        if borrower == store.root.resolve():
            continue
        theirs = Inventory(borrower)
        linked = here & {folder.path.resolve() for folder in theirs.store.folders()}
        origins = _started_from(theirs.runs())
        if used := {path.name for path in here if path in linked or path.name in origins}:
            plan.notes.append(f"The runs that {borrower} links to or starts from stay.")
            names |= used
    return names


def _is_free(run: Kept, store: Store, live_sweeps: Collection[str]) -> bool:
    """A sweep rests on each of its runs that has a result, and may still go on with one that was interrupted."""
    if store.is_claimed(run.record.hash) or any(sweep in live_sweeps for sweep in run.sweeps):
        return False
    return not run.sweeps or run.record.status == "failed"


def _add_runs(plan: Plan, free: Sequence[Kept], every_run: Sequence[Kept], kinds: Collection[Kind]) -> None:
    going: dict[str, Item] = {}
    for run in free:
        if kind := _kind_of(run, kinds):
            item = Item(kind, run.folder.path, bytes_in(run.folder.path), run)
            if plan.allows(item):
                going[run.folder.path.name] = item
    staying = [run for run in every_run if run.folder.path.name not in going]
    while needed := going.keys() & _started_from(staying):
        staying += [run for run in free if run.folder.path.name in needed]
        for name in needed:
            del going[name]
    resumed_from = _started_from([run for run in staying if not run.record.done])
    for run in free:
        if run.folder.path.name in going:
            plan.items.append(going[run.folder.path.name])
        elif "checkpoints" in kinds and run.record.done and run.folder.path.name not in resumed_from:
            for path in map(run.folder.checkpoint, run.folder.checkpoint_steps()):
                plan.add(Item("checkpoints", path, bytes_in(path), run))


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


def carry_out(plan: Plan) -> list[Item]:
    """Remove the items, and return those that went. One that has come into use since, or has changed, is left."""
    store = Store(plan.root)
    removed = []
    for item in plan.items:
        try:
            with _kept_from_others(item, store):
                if _is_as_planned(item, store) and plan.allows(item):
                    ownership.remove_folder(item.path)
                    removed.append(item)
        except BlockingIOError:
            continue
    return removed


@contextmanager
def _kept_from_others(item: Item, store: Store) -> Iterator[None]:
    """Raises BlockingIOError where another process is training the run, or is preparing or reading the cache."""
    cache = store.root / "cache"
    if item.run:
        with store.claim_if_free(item.run.record.hash):
            yield
    else:
        with locked(cache / "lock", give_up), locked(cache / ownership.CACHE_MARK, give_up):
            yield


def _is_as_planned(item: Item, store: Store) -> bool:
    if item.run is None:
        return not store.has_claims()
    if not item.run.folder.exists():
        return False
    now = item.run.folder.record()
    return (now.done, now.step) == (item.run.record.done, item.run.record.step)
