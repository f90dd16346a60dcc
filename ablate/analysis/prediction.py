"""A ladder's prediction for a larger rung, and how it compares with what that rung then gave.

Each arm's loss is E + A * compute^-exponent, with its own E and A and one exponent for all. Shapes: A arms,
R rungs, S seeds.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from ablate.analysis.contrasts import Cell
from ablate.analysis.findings import CheckedPrediction
from ablate.analysis.verdict import ALPHA, critical_t
from ablate.records.sweep_folder import Arm, Prediction, SweepRecord

LEAST_RUNGS = 3
_EXPONENTS = (0.01, 1.5)

Losses = Mapping[Cell, Sequence[float | None]]  # by seed; None: it diverged, or has no result


def predict(sweep: SweepRecord, phase: str, losses: Losses) -> list[Prediction]:
    """For each arm of a predicted rung, from the ladder's own rungs alone."""
    found = []
    for baseline in (arm for arm in sweep.arms if arm.phase == phase and arm.baseline):
        ladder = [arm for arm in sweep.arms if arm.condition == baseline.condition and not arm.predicted]
        rungs = sorted((arm for arm in ladder if arm.baseline), key=lambda arm: arm.flops)
        names = [arm.name for arm in sweep.arms if arm.rung == baseline.rung and arm.name not in sweep.screened_out]
        by_arm = {name: [losses.get((rung.rung, name), ()) for rung in rungs] for name in names}
        whole = {name: own for name, own in by_arm.items() if all(len(run) > 1 and None not in run for run in own)}
        made = _of_one_ladder(baseline, rungs, whole) if baseline.name in whole else {}
        reason = "runs of the ladder diverged or are missing"
        found += [made.get(name) or Prediction(arm=name, rung=baseline.rung, reason=reason) for name in names]
    return found


def _of_one_ladder(
    target: Arm, rungs: Sequence[Arm], by_arm: Mapping[str, Sequence[Sequence[float | None]]]
) -> dict[str, Prediction]:
    """The baseline is the first arm. The intervals are by the jackknife over seeds."""
    seeds = min(len(run) for own in by_arm.values() for run in own)
    losses_ARS = np.array([[run[:seeds] for run in own] for own in by_arm.values()], dtype=float)
    compute_R = np.array([rung.flops / target.flops for rung in rungs])

    def figures(losses_ARS: np.ndarray, first_rung: int = 0) -> np.ndarray:
        """Each arm's loss, and its difference from the baseline, as (2, A)."""
        losses_A = _extrapolated(compute_R[first_rung:], losses_ARS[:, first_rung:].mean(2))
        return np.stack([losses_A, losses_A - losses_A[0]])

    centre = figures(losses_ARS)
    without_each = np.array([figures(np.delete(losses_ARS, seed, 2)) for seed in range(seeds)])
    half = critical_t(ALPHA, seeds - 1) * without_each.std(0) * math.sqrt(seeds - 1)
    if len(rungs) > LEAST_RUNGS:  # if the law is wrong, leaving out the smallest rung moves the prediction
        half = np.hypot(half, figures(losses_ARS, first_rung=1) - centre)
    low, high, found = centre - half, centre + half, {}
    for index, name in enumerate(by_arm):
        own = found[name] = Prediction(arm=name, rung=target.rung)
        own.loss, own.loss_interval = float(centre[0, index]), (float(low[0, index]), float(high[0, index]))
        if index:
            own.difference = float(centre[1, index])
            own.difference_interval = float(low[1, index]), float(high[1, index])
    return found


def _extrapolated(compute_R: np.ndarray, losses_AR: np.ndarray) -> np.ndarray:
    """Each arm's fitted loss at a compute of 1. Given the exponent, the rest of the fit is linear."""
    from scipy.optimize import minimize_scalar

    def fitted(exponent: float) -> tuple[np.ndarray, float]:
        terms_R2 = np.stack([np.ones(len(compute_R)), compute_R**-exponent], axis=1)
        coefficients_2A = np.linalg.lstsq(terms_R2, losses_AR.T)[0]
        return coefficients_2A.sum(0), float(np.square(terms_R2 @ coefficients_2A - losses_AR.T).sum())

    best = minimize_scalar(lambda exponent: fitted(exponent)[1], bounds=_EXPONENTS, method="bounded")
    return fitted(float(best.x))[0]


def checked(sweep: SweepRecord, predictions: Sequence[Prediction], losses: Losses) -> list[CheckedPrediction]:
    """An interval has held if the measurement is within it, allowing for the measurement's own noise."""
    baselines = {arm.rung: arm.cell for arm in sweep.arms if arm.baseline}
    found = []
    for prediction in predictions:
        own = CheckedPrediction(**prediction.model_dump())
        ours, theirs = losses.get((own.rung, own.arm), ()), losses.get(baselines[own.rung], ())
        values = [loss for loss in ours if loss is not None]
        if own.loss_interval and len(values) == len(ours) > 1:
            own.measured_loss, own.loss_held = _against(own.loss_interval, values)
        gaps = [a - b for a, b in zip(ours, theirs, strict=False) if a is not None and b is not None]
        if own.difference is not None and own.difference_interval and len(gaps) == len(ours) > 1:
            own.measured_difference, own.difference_held = _against(own.difference_interval, gaps)
            own.sign_held = (own.difference < 0) == (own.measured_difference < 0)
        found.append(own)
    return found


def _against(interval: tuple[float, float], values: Sequence[float]) -> tuple[float, bool]:
    mean, (low, high) = statistics.fmean(values), interval
    noise = critical_t(ALPHA, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return mean, abs(mean - (low + high) / 2) <= math.hypot((high - low) / 2, noise)
