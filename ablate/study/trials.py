"""How a protocol talks: it yields rounds of trials, and is sent their outcomes."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ablate.analysis.contrasts import Cell
from ablate.analysis.evidence import Outcome
from ablate.analysis.fits import Setting
from ablate.records.sweep_folder import Stage

TUNING_SEED = 1_000_000  # each refinement takes the next one
SCREENING_SEEDS = (1_000_100, 1_000_101)
RESERVED_SEEDS = range(TUNING_SEED, SCREENING_SEEDS[-1] + 1)  # verdicts use other seeds


class Trial(NamedTuple):
    """One run that the protocol wants."""

    cell: Cell
    stage: Stage
    seed: int
    setting: Setting  # of the keys that are tuned


@dataclass(frozen=True)
class Round:
    title: str
    trials: list[Trial]
    runs_to_next_look: int = 0  # of later rounds, without which this one would decide nothing


Results = Mapping[Trial, Outcome | None]  # None: the run has no result
T = TypeVar("T")
Rounds = Generator[Round, Results, T]
