"""The curves that an arm's loss may follow against its learning rate, and how well each fits the arm's runs.

A curve has a place for its best rate, a shape and a height. Places are in octaves. Axes: X places of the best,
S shapes (R roundings by A steepnesses, and one more), H heights, P runs, K seeds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ablate.method.tuning.fits import MISFIT, USUAL_CURVATURE

# At an octave from their best, the published arms rise by 0.03 to 0.08 nats. This prior is far wider than that.
_HEIGHTS_H = np.geomspace(0.002, 1.0, 19)
_LOG_PRIOR_H = -0.5 * (np.log(_HEIGHTS_H / USUAL_CURVATURE) / math.log(4)) ** 2
_POWERS_3H = np.stack([np.ones_like(_HEIGHTS_H), _HEIGHTS_H, -(_HEIGHTS_H**2) / 2])  # in a least-squares log-likelihood
_MOMENTS_H3 = _HEIGHTS_H[:, None] ** [0, 1, 2]

# The octaves over which a curve's tip is rounded, from a parabola to a sharp V, and how much steeper it is above.
_PRIOR_OF_ROUNDING = {100.0: 0.6, 0.35: 0.15, 0.02: 0.15}
_PRIOR_OF_STEEPNESS = {0.6: 0.1, 1.0: 0.3, 2.0: 0.4, 4.0: 0.2}
_PRIOR_OF_SMOOTH = np.outer(list(_PRIOR_OF_ROUNDING.values()), list(_PRIOR_OF_STEEPNESS.values())).ravel()
_ROUNDINGS_R11 = np.array(list(_PRIOR_OF_ROUNDING))[:, None, None]
_AT_AN_OCTAVE_R11 = np.hypot(1, _ROUNDINGS_R11) - _ROUNDINGS_R11
_STEEPNESSES_A11 = np.array(list(_PRIOR_OF_STEEPNESS))[:, None, None]
# The last shape falls until a cliff. What lies over the cliff follows no curve.
FALLING = -1
_PRIOR_OF_FALLING = 0.1
_SPREAD_OVER_A_CLIFF = 0.5  # nats
_RISE_OVER_A_CLIFF = 2.0  # times the curve's height: what a rate there is taken to cost
_CLIFFS_IN_AN_OCTAVE = 0.05  # beside a curve of any other shape
_NOISE_STEP, _LEAST_NOISE = 2**0.25, 1e-4

Run = tuple[int, float, float]  # its seed, its place and its loss


class Weights(NamedTuple):
    """For each shape and place of the best: its probability, and that times its mean height, and its mean square."""

    probability_SX: np.ndarray
    height_SX: np.ndarray
    squared_height_SX: np.ndarray


def rises(best_X: np.ndarray, places_P: np.ndarray) -> np.ndarray:
    """Each curve's rise at these places, for a height of 1, as (S, X, P)."""
    offsets_XP = places_P - best_X[:, None]
    is_above_XP = offsets_XP > 0
    rounded_RXP = (np.sqrt(offsets_XP**2 + _ROUNDINGS_R11**2) - _ROUNDINGS_R11) / _AT_AN_OCTAVE_R11
    steepness_AXP = np.where(is_above_XP, _STEEPNESSES_A11**0.5, _STEEPNESSES_A11**-0.5)
    smooth_SXP = (rounded_RXP[:, None] * steepness_AXP).reshape(-1, *offsets_XP.shape)
    falling_XP = np.where(is_above_XP, _RISE_OVER_A_CLIFF, -0.7 * offsets_XP + 0.3 * offsets_XP**2)
    return np.concatenate([smooth_SXP, falling_XP[None]])


class Curves:
    """The curves, weighed by some runs."""

    def __init__(self, best_X: np.ndarray, runs: Sequence[Run], cliff_within: float | None) -> None:
        """A cliff may be known to lie within so many octaves."""
        self.best_X = best_X
        seeds_P, places_P, losses_P = np.array(runs).T
        self._is_of_seed_PK = (seeds_P[:, None] == np.unique(seeds_P)).astype(float)
        self._losses_P = losses_P - np.where(seeds_P[:, None] == seeds_P, losses_P, np.inf).min(1)
        self._is_over_XP = places_P > best_X[:, None]
        self._rises_SXP = rises(best_X, places_P)
        self._rises_SXP[FALLING][self._is_over_XP] = 0.0
        falling = _PRIOR_OF_FALLING * (1 / (_CLIFFS_IN_AN_OCTAVE * cliff_within) if cliff_within else 1)
        self._log_prior_SX = np.log([*_PRIOR_OF_SMOOTH, falling])[:, None].repeat(len(best_X), 1)
        self._log_prior_SX[FALLING, best_X < 0] = -100  # the best run is not over it
        self._weights: dict[float, Weights] = {}

    def weights(self, noise: float) -> Weights:
        """The noise is rounded up to a step of a geometric scale, so that looks can share the work."""
        noise = _NOISE_STEP ** math.ceil(math.log(max(noise, _LEAST_NOISE), _NOISE_STEP))
        if noise not in self._weights:
            on_curve_P = 1 / (noise**2 + (MISFIT * self._losses_P) ** 2)
            with_cliff_XP = np.where(self._is_over_XP, _SPREAD_OVER_A_CLIFF**-2, on_curve_P)
            smooth_SX3 = self._terms(self._rises_SXP[:FALLING], on_curve_P)
            falling_X3 = self._terms(self._rises_SXP[FALLING], with_cliff_XP)
            log_SXH = np.concatenate([smooth_SX3, falling_X3[None]]) @ _POWERS_3H
            log_SXH += self._log_prior_SX[..., None] + _LOG_PRIOR_H
            odds_SXH = np.exp((log_SXH - log_SXH.max()).clip(min=-50).astype(np.float32))
            moments_SX3 = odds_SXH @ _MOMENTS_H3
            self._weights[noise] = Weights(*np.moveaxis(moments_SX3 / moments_SX3[..., 0].sum(), -1, 0))
        return self._weights[noise]

    def _terms(self, rises_P: np.ndarray, precision_P: np.ndarray) -> np.ndarray:
        """The log-likelihood's three terms in the height. Each seed has a level of its own, which is taken out."""
        of_seed = self._is_of_seed_PK
        total_K = precision_P @ of_seed
        losses_P = self._losses_P - (precision_P * self._losses_P) @ of_seed / total_K @ of_seed.T
        density = np.log(precision_P).sum(-1) - np.log(total_K).sum(-1) - (precision_P * losses_P**2).sum(-1)
        weighted_P = precision_P * rises_P
        fit = np.einsum("...p,...p", weighted_P, losses_P)
        size = np.einsum("...p,...p", weighted_P, rises_P) - ((weighted_P @ of_seed) ** 2 / total_K).sum(-1)
        return np.stack([np.broadcast_to(density / 2, fit.shape), fit, size], axis=-1)
