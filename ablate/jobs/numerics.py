"""A version for each part that can change a result, so that mending one makes stale only the runs that use it.

A part is an option (`activation=relu`), what the options of a group share (`activation`), an attention kernel
(`kernel=flex`), or one of `EVERY_RUN`. A change of rounding alone is no change. tests/release/pins.json holds
what each option computes, and the tests fail if that moves while no version does.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ablate import plugins
from ablate.records.numerics import Versions
from ablate.records.run import RunRecord
from ablate.spec import options_in

if TYPE_CHECKING:  # listing stored runs needs no torch
    from ablate.jobs.run_spec import RunSpec

EVERY_RUN = ("seeds", "batches", "transformer", "loss", "step", "evaluation")

# For each part, what each version after the first computes differently. Users read this as the reason for a
# stale run. To raise a version, append to the part's entry. An entry is never shortened.
CHANGES: dict[str, tuple[str, ...]] = {}


def version_of(part: str) -> int:
    return 1 + len(CHANGES.get(part, ()))


def versions_for(spec: "RunSpec") -> dict[str, int]:
    """Today's version of each part that the run may use. Its kernel is chosen only where it is trained."""
    changed_kernels = [part for part in CHANGES if part.startswith("kernel=")]
    return {part: version_of(part) for part in [*_parts_of(spec), *changed_kernels]}


def why_stale(spec: "RunSpec", record: RunRecord) -> list[str]:
    """The reasons that today's code would not repeat a stored run. A fresh run has none."""
    return _resumed_otherwise(record) + changes_since(spec, record)


def why_listed_as_stale(config: Mapping[str, object], record: RunRecord) -> list[str]:
    """The same from a run's own columns, without building its parts, which may be a plug-in's."""
    groups = {key.removesuffix(".kind"): kind for key, kind in config.items() if key.endswith(".kind")}
    # The first release did not record its parts.
    named = [*EVERY_RUN, *groups, *(f"{group}={kind}" for group, kind in groups.items() if not record.plugins)]
    parts = [part for part in record.numerics if not part.startswith("kernel=")] or named
    return _resumed_otherwise(record) + _changes_in(parts, record)


def changes_since(spec: "RunSpec", record: RunRecord) -> list[str]:
    """How today's numerics differ from those that a run's latest steps were trained with."""
    return _changes_in(list(_parts_of(spec)), record)


def _resumed_otherwise(record: RunRecord) -> list[str]:
    return [f"it was resumed under other numerics after step {old.until_step}" for old in record.earlier_numerics]


def _changes_in(parts: list[str], record: RunRecord) -> list[str]:
    if not record.has_known_numerics and not record.earlier_numerics:
        return [f"code {record.code}, which is of no release, made it"]
    moved = CHANGES.keys() | {part for part, version in record.numerics.items() if version > 1}
    used = [part for part in [*parts, f"kernel={record.kernel}"] if part in moved]
    return [reason for part in used for reason in _changes_of(part, record.numerics)]


def _changes_of(part: str, stored: Versions) -> list[str]:
    then = stored.get(part, 1)
    if then > version_of(part):
        return [f"a later ablate made it, with version {then} of {part}"]
    return [f"{part} has changed: {change}" for change in CHANGES.get(part, ())[then - 1 :]]


def _parts_of(spec: "RunSpec") -> Iterator[str]:
    yield from EVERY_RUN
    for option in options_in(spec):
        yield option.group
        # An option also runs the code of those that it is built on. A plug-in's own code is in the run's hash.
        for cls in type(option).__mro__:
            if "kind" in vars(cls) and not vars(cls)["replaced_option"] and not plugins.defines(cls):
                yield f"{option.group}={vars(cls)['kind']}"
    yield from (f"stability={name}" for name, trick in spec.stability if trick is not None)
    if spec.model.mask_documents:
        yield "model.mask_documents"
    if spec.init_from:
        yield "init_from"
