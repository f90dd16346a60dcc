"""An arm's best learning rate, between the rates that were tried, and how sure that is.

Near its best the loss is taken to be a parabola in the log of the rate, which may be steeper on one side. Many
such curves are weighed by how well they fit the runs. Shapes: X places of the best, A asymmetries, C curvatures,
P runs. Places are in octaves from the best rate that was tried.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ablate.method.trials import Setting
from ablate.method.tuning.fits import MISFIT, USUAL_CURVATURE, USUAL_NOISE, Observation, Shortfall, edge_of

# The published arms rise by 0.03 to 0.08 nats at an octave from their best. This prior is far wider than that.
_CURVATURES_C = np.geomspace(0.002, 1.0, 35)
_LOG_PRIOR_C = -0.5 * (np.log(_CURVATURES_C / USUAL_CURVATURE) / math.log(4)) ** 2
_STEEPER_ABOVE_A = np.array([0.6, 1.0, 2.0, 4.0])
_LOG_PRIOR_AC = np.log([0.1, 0.3, 0.4, 0.2])[:, None] + _LOG_PRIOR_C
_POWERS_2C = np.stack([_CURVATURES_C, -(_CURVATURES_C**2) / 2])  # as they enter a least-squares fit's log-likelihood
_STEPS_IN_AN_OCTAVE = 8
_NEAR = 2.1  # octaves; runs further from the best say little about it
_CLIFF, _CLIFF_RATIO = 0.25, 6  # a neighbour this far above the best, and this many times the other's rise
_REFINING_STEP = 0.625  # octaves


class RateFit:
    def __init__(self, observations: Sequence[Observation]) -> None:
        """The first seed's runs are the grid. Later seeds bring pairs of rates around the best."""
        grid_seed = observations[0].seed
        (self._key,) = dict(observations[0].setting)
        on_grid = sorted((run for run in observations if run.seed == grid_seed), key=lambda run: run.setting)
        grid = [(self._rate_in(run.setting), run.loss) for run in on_grid]
        self.rates = [lr for lr, _ in grid]
        losses = [math.inf if loss is None else loss for _, loss in grid]
        # Of equal losses the middle one is taken. Where all diverged it is the lowest rate, which is the way to go.
        lowest = [index for index, loss in enumerate(losses) if loss == min(losses)]
        index = 0 if math.isinf(min(losses)) else lowest[len(lowest) // 2]
        self.anchor = self.rates[index]
        self._anchor_loss = losses[index]
        self.edge = edge_of(index, len(grid))

        # A neighbour that has gone over a cliff is on no parabola. It only says how far not to go.
        below, above = max(index - 1, 0), min(index + 1, len(grid) - 1)
        rise_below = losses[below] - losses[index]
        rise_above = losses[above] - losses[index]
        cliff_below = _is_cliff(rise_below, rise_above)
        cliff_above = _is_cliff(rise_above, rise_below)
        low = self._place(self.rates[below])
        high = self._place(self.rates[above])
        self._allowed = 0.0 if cliff_below else low, 0.0 if cliff_above else high
        seen = 0.0 if cliff_below else min(low, -_NEAR), 0.0 if cliff_above else max(high, _NEAR)
        self._runs = [
            (run.seed, place, run.loss)
            for run in observations
            if run.loss is not None and seen[0] <= (place := self._place(self._rate_in(run.setting))) <= seen[1]
        ]
        self._places_X = np.linspace(low if cliff_below else 2 * low, high if cliff_above else 2 * high, 65)

    @property
    def best(self) -> Setting | None:
        return self.at(self.best_rate) if self.best_rate else None

    @functools.cached_property
    def best_rate(self) -> float | None:
        if math.isinf(self._anchor_loss):
            return None
        if self.edge:
            return self.anchor
        first, last = (int(limit * _STEPS_IN_AN_OCTAVE) for limit in self._allowed)
        places = np.arange(first, last + 1) / _STEPS_IN_AN_OCTAVE
        return self._rate(places[self._expected_rise(places).argmin()])

    @property
    def lowest_loss(self) -> float:
        return self.curve([self.best_rate])[0] if self.best_rate else math.inf

    @property
    def fitted_range(self) -> tuple[float, float]:
        """The rates between which the best is looked for."""
        return self._rate(self._allowed[0]), self._rate(self._allowed[1])

    def at(self, lr: float) -> Setting:
        return ((self._key, lr),)

    def curve(self, rates: Sequence[float]) -> list[float]:
        """The fitted loss at these rates, on the grid's seed."""
        on_grid = [(place, loss) for seed, place, loss in self._runs if seed == self._runs[0][0]]
        places, losses = np.array(on_grid).T
        weights = 1 / (USUAL_NOISE**2 + (MISFIT * (losses - losses.min())) ** 2)
        floor = np.average(losses - self._expected_rise(places), weights=weights)
        return [float(loss) for loss in floor + self._expected_rise(np.array([self._place(lr) for lr in rates]))]

    def refinement(self) -> list[Setting]:
        """Two rates around the best, whose losses on one new seed say which way it lies."""
        centre = self._place(self.best_rate) if self.best_rate else 0.0
        low, high = centre - _REFINING_STEP, centre + _REFINING_STEP
        if not self._allowed[1]:  # a cliff is above
            high = min(high, 0.0)
        return [self.at(self._rate(place)) for place in (low, high)]

    def shortfall(self, used: Sequence[Setting], noise: float) -> Shortfall:
        counts = Counter(self._place(self._rate_in(setting)) for setting in used)
        shape_XA = self._shapes(np.array(list(counts))) @ (np.array(list(counts.values())) / len(used))
        weights_XAC = self._weights(noise)
        mean = float((weights_XAC @ _CURVATURES_C * shape_XA).sum())
        mean_square = float((weights_XAC @ _CURVATURES_C**2 * shape_XA**2).sum())
        return Shortfall(mean, max(0.0, mean_square - mean**2))

    def _expected_rise(self, places: np.ndarray) -> np.ndarray:
        rise: np.ndarray = np.einsum("xa,xap->p", self._usual_weights @ _CURVATURES_C, self._shapes(places))
        return rise

    @functools.cached_property
    def _usual_weights(self) -> np.ndarray:
        return self._weights(USUAL_NOISE)

    def _weights(self, noise: float) -> np.ndarray:
        """The probability of each curve, (X, A, C). Each seed has a level of its own, which is taken out."""
        fit_XA, size_XA = 0.0, 0.0
        for losses_P, shapes_XAP in self._by_seed:
            precision_P = 1 / (noise**2 + (MISFIT * (losses_P - losses_P.min())) ** 2 + 1e-8)
            shares_P = precision_P / precision_P.sum()
            centred_XAP = shapes_XAP - (shapes_XAP @ shares_P)[..., None]
            fit_XA = fit_XA + centred_XAP @ (precision_P * (losses_P - losses_P @ shares_P))
            size_XA = size_XA + centred_XAP**2 @ precision_P
        terms_XA2 = np.stack([fit_XA, size_XA], axis=-1)
        log_XAC = (terms_XA2.reshape(-1, 2) @ _POWERS_2C).reshape(*terms_XA2.shape[:2], -1)
        log_XAC += _LOG_PRIOR_AC
        log_XAC -= log_XAC.max()
        weights_XAC: np.ndarray = np.exp(log_XAC.clip(min=-50, out=log_XAC), out=log_XAC)
        weights_XAC *= 1 / weights_XAC.sum()
        return weights_XAC

    @functools.cached_property
    def _by_seed(self) -> list[tuple[np.ndarray, np.ndarray]]:
        seeds = dict.fromkeys(seed for seed, _, _ in self._runs)
        runs = (
            np.array([(place, loss) for its_seed, place, loss in self._runs if its_seed == seed]).T for seed in seeds
        )
        return [(losses, self._shapes(places)) for places, losses in runs]

    def _shapes(self, places_P: np.ndarray) -> np.ndarray:
        """Each curve's rise at these places, for a curvature of 1, as (X, A, P)."""
        offsets_X1P = (places_P - self._places_X[:, None])[:, None]
        steepness_A1 = np.sqrt(_STEEPER_ABOVE_A)[:, None]
        return np.asarray(offsets_X1P**2 * np.where(offsets_X1P > 0, steepness_A1, 1 / steepness_A1))

    def _rate_in(self, setting: Setting) -> float:
        return dict(setting)[self._key]

    def _place(self, lr: float) -> float:
        return math.log2(lr / self.anchor)

    def _rate(self, place: float) -> float:
        return float(f"{self.anchor * 2**place:.3g}") if place else self.anchor


def _is_cliff(rise: float, other_rise: float) -> bool:
    return math.isinf(rise) or rise > max(_CLIFF, _CLIFF_RATIO * other_rise)
