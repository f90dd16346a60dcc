"""The sweep that would decide what a multirun, or a comparison of stored runs, can only show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ablate.config.overrides import sweep_command
from ablate.spec import key_of
from ablate.store.configs import MAX_EPOCHS, USUAL_MAX_EPOCHS
from ablate.study.epochs import Reading, allowing, fewer_steps

if TYPE_CHECKING:  # `ablate compare` needs no torch
    from ablate.model.architecture import Architecture


def deciding_command(
    overrides: Sequence[str], flags: Sequence[str], readings: Sequence[Reading], to_match: Sequence["Architecture"]
) -> str:
    """`overrides` make the arms, and the command adds what a sweep of them would be refused without.

    `readings` has one for each arm. `to_match` is the baseline, and then any arms whose size may differ from its own.
    """
    added = _within_epochs(readings)
    if to_match[1:]:
        from ablate.study.matching import possible_match

        if (match := possible_match(to_match[1:], to_match[0])) != "params":
            added.append(f"match={match}")
    replaced = {MAX_EPOCHS, *map(key_of, added)}
    return sweep_command([*(line for line in overrides if key_of(line) not in replaced), *added], flags)


def _within_epochs(readings: Sequence[Reading]) -> list[str]:
    """Shorter runs where that is possible, and else leave to repeat the text."""
    limit = max(reading.config[MAX_EPOCHS] for reading in readings)
    as_asked = [] if limit == USUAL_MAX_EPOCHS else [f"{MAX_EPOCHS}={limit:g}"]
    if not any(reading.is_past_limit for reading in readings):
        return as_asked
    shorter = fewer_steps(readings)
    return [*as_asked, *shorter] if shorter else [allowing(readings)]
