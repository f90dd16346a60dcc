"""A function in the place of training."""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from ablate.method.plan import Cell, Plan
from ablate.method.trials import Outcome, Trial

Result = float | Iterable[float] | None  # several values are those of equally long documents


class Simulated(Mapping[Trial, Outcome]):
    """The outcome of any trial, worked out when it is first asked for. So the judge follows the protocol only once."""

    def __init__(
        self,
        plan: Plan,
        value_of: Callable[[Trial], Result],
        identities: Mapping[Cell, Hashable],
        initial_loss: float | None = None,
    ) -> None:
        """`value_of` gives the plan's metric, or under stress the loss. None or NaN is a divergence.

        Arms with one identity share their runs. `initial_loss` is what a divergence counts as under stress.
        """
        self._metric = plan.metric
        self._flops = {arm.cell: arm.flops for arm in [*plan.arms, *plan.budgets]}
        self._value_of = value_of
        self._identities = identities
        self._initial_loss = initial_loss
        self._runs: dict[Hashable, dict[int, Outcome]] = {}  # by the amount of text
        self._asked: dict[Trial, Outcome] = {}

    @property
    def run_count(self) -> int:
        return len(self._runs)

    def __contains__(self, trial: object) -> bool:
        return True

    def __getitem__(self, trial: Trial) -> Outcome:
        run = self._identities[trial.cell], trial.seed, trial.setting
        scorings = self._runs.setdefault(run, {})
        if trial.text not in scorings:
            scorings[trial.text] = self._outcome(self._value_of(trial), self._flops[trial.cell])
        self._asked[trial] = scorings[trial.text]
        return scorings[trial.text]

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._asked)

    def __len__(self) -> int:
        return len(self._asked)

    def _outcome(self, result: Result, flops: int) -> Outcome:
        by_text = tuple(map(float, result)) if isinstance(result, Iterable) else ()
        value = statistics.fmean(by_text) if isinstance(result, Iterable) else result
        if value is None or not math.isfinite(value):
            counted_as = 1.0 if self._metric.name == "diverged" else None
            return Outcome(None, counted_as, initial_loss=self._initial_loss, flops=flops)
        loss = -value if self._metric.higher_is_better else value
        return Outcome(float(loss), float(value), flops=flops, by_text=by_text, has_more_text=bool(by_text))
