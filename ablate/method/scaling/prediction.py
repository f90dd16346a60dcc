"""A ladder's prediction for a larger rung, and how it compares with what that rung then gave.

Each arm's loss is floor + scale * compute^-exponent. A few rungs cannot tell whether arms differ in their floors or
in their exponents, so both are fitted. Nor can they tell a trend from a transient in the smallest rung, so a third law
looks only at the largest rung's differences. An interval covers all three. Shapes: A arms, R rungs, S seeds.
"""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ablate.method.findings import CheckedPrediction, Prediction, because
from ablate.method.plan import Arm, Cell, Plan
from ablate.method.stats.intervals import ALPHA, critical_t

LEAST_RUNGS = 3
_EXPONENTS = (0.01, 1.5)
_LOG_DEPTHS = (-4.0, 4.0)  # of the floor, below the lowest loss

Losses = Mapping[Cell, Sequence[float | None]]  # by seed; None: it diverged, or has no result
Law = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from the rungs, each arm's loss at a compute of 1


def predict(plan: Plan, phase: str, losses: Losses, screened_out: Collection[str] = ()) -> list[Prediction]:
    """A prediction for each arm of a predicted rung, from the ladder's own rungs alone."""
    found = []
    for baseline in (arm for arm in plan.arms if arm.phase == phase and arm.baseline):
        ladder = [arm for arm in plan.arms if arm.condition == baseline.condition and not arm.predicted]
        rungs = sorted((arm for arm in ladder if arm.baseline), key=lambda arm: arm.flops)
        names = [arm.name for arm in plan.arms if arm.rung == baseline.rung and arm.name not in screened_out]
        by_arm = {name: [losses.get((rung.rung, name), ()) for rung in rungs] for name in names}
        whole = {
            name: of_arm for name, of_arm in by_arm.items() if all(len(run) > 1 and None not in run for run in of_arm)
        }
        made = _of_one_ladder(baseline, rungs, whole) if baseline.name in whole else {}
        why = [because("ladder_incomplete")]
        found += [made.get(name) or Prediction(arm=name, rung=baseline.rung, why=why) for name in names]
    return found


def _of_one_ladder(
    target: Arm, rungs: Sequence[Arm], by_arm: Mapping[str, Sequence[Sequence[float | None]]]
) -> dict[str, Prediction]:
    """The baseline is the first arm. The intervals are by the jackknife over seeds."""
    seeds = min(len(run) for of_arm in by_arm.values() for run in of_arm)
    losses_ARS = np.array([[run[:seeds] for run in of_arm] for of_arm in by_arm.values()], dtype=float)
    compute_R = np.array([rung.flops / target.flops for rung in rungs])

    laws = _with_one_exponent, _with_one_floor, _as_a_factor_of_compute
    ends = np.array([_interval(law, compute_R, losses_ARS) for law in laws])
    centre = ends.mean((0, 1))
    low = ends[:, 0].min(0)
    high = ends[:, 1].max(0)
    found = {}
    for index, name in enumerate(by_arm):
        prediction = found[name] = Prediction(arm=name, rung=target.rung)
        prediction.loss = float(centre[0, index])
        prediction.loss_interval = (float(low[0, index]), float(high[0, index]))
        if index:
            prediction.difference = float(centre[1, index])
            prediction.difference_interval = float(low[1, index]), float(high[1, index])
    return found


def _interval(law: Law, compute_R: np.ndarray, losses_ARS: np.ndarray) -> np.ndarray:
    """The low and the high end, of each arm's loss and of its difference from the baseline, as (2, 2, A)."""

    def figures(losses_ARS: np.ndarray, first_rung: int = 0) -> np.ndarray:
        losses_A = law(compute_R[first_rung:], losses_ARS[:, first_rung:].mean(2))
        return np.stack([losses_A, losses_A - losses_A[0]])

    centre, seeds = figures(losses_ARS), losses_ARS.shape[2]
    without_each = np.array([figures(np.delete(losses_ARS, seed, 2)) for seed in range(seeds)])
    half = critical_t(ALPHA, seeds - 1) * without_each.std(0) * math.sqrt(seeds - 1)
    if len(compute_R) > LEAST_RUNGS:  # if the law is wrong, leaving out the smallest rung moves the prediction
        half = np.hypot(half, figures(losses_ARS, first_rung=1) - centre)
    return np.stack([centre - half, centre + half])


def _with_one_exponent(compute_R: np.ndarray, losses_AR: np.ndarray) -> np.ndarray:
    """Given the exponent, each arm's floor and scale are a linear fit."""

    def fitted(exponent: float) -> tuple[np.ndarray, np.ndarray]:
        scale_A, floor_A = np.polyfit(compute_R**-exponent, losses_AR.T, 1)
        return floor_A + scale_A, floor_A[:, None] + np.outer(scale_A, compute_R**-exponent)

    return _best_of(fitted, _EXPONENTS, losses_AR)


def _with_one_floor(compute_R: np.ndarray, losses_AR: np.ndarray) -> np.ndarray:
    """Given the floor, each arm's exponent and scale are a linear fit of logarithms."""

    def fitted(log_depth: float) -> tuple[np.ndarray, np.ndarray]:
        floor = losses_AR.min() - math.exp(log_depth)
        slope_A, log_scale_A = np.polyfit(np.log(compute_R), np.log(losses_AR - floor).T, 1, w=losses_AR[0] - floor)
        return floor + np.exp(log_scale_A), floor + np.exp(log_scale_A[:, None] + np.outer(slope_A, np.log(compute_R)))

    return _best_of(fitted, _LOG_DEPTHS, losses_AR)


def _as_a_factor_of_compute(compute_R: np.ndarray, losses_AR: np.ndarray) -> np.ndarray:
    """Each arm keeps the worth that it has at the largest rung, so its difference shrinks with the baseline's slope."""

    def fitted(exponent: float) -> tuple[np.ndarray, np.ndarray]:
        scale, floor = np.polyfit(compute_R**-exponent, losses_AR[0], 1)
        differences_A = (losses_AR[:, -1] - losses_AR[0, -1]) * compute_R[-1] ** exponent
        return floor + scale + differences_A, floor + scale * compute_R**-exponent

    return _best_of(fitted, _EXPONENTS, losses_AR[0])


def _best_of(
    fitted: Callable[[float], tuple[np.ndarray, np.ndarray]], bounds: tuple[float, float], losses_AR: np.ndarray
) -> np.ndarray:
    """`fitted` gives each arm's loss at the target and at the rungs. The fit with the least squares is taken."""
    from scipy.optimize import minimize_scalar

    def squares(shared: float) -> float:
        return float(np.square(fitted(shared)[1] - losses_AR).sum())

    return fitted(float(minimize_scalar(squares, bounds=bounds, method="bounded").x))[0]


def checked(plan: Plan, predictions: Sequence[Prediction], losses: Losses) -> list[CheckedPrediction]:
    """An interval has held if the measurement is within it, allowing for the measurement's own noise."""
    baselines = {arm.rung: arm.cell for arm in plan.arms if arm.baseline}
    found = []
    for prediction in predictions:
        result = CheckedPrediction(**prediction.model_dump())
        ours = losses.get((result.rung, result.arm), ())
        theirs = losses.get(baselines[result.rung], ())
        values = [loss for loss in ours if loss is not None]
        if result.loss_interval and len(values) == len(ours) > 1:
            result.measured_loss, result.loss_held = _against(result.loss_interval, values)
        gaps = [a - b for a, b in zip(ours, theirs, strict=False) if a is not None and b is not None]
        if result.difference is not None and result.difference_interval and len(gaps) == len(ours) > 1:
            result.measured_difference, result.difference_held = _against(result.difference_interval, gaps)
            result.sign_held = (result.difference < 0) == (result.measured_difference < 0)
        found.append(result)
    return found


def _against(interval: tuple[float, float], values: Sequence[float]) -> tuple[float, bool]:
    mean, (low, high) = statistics.fmean(values), interval
    noise = critical_t(ALPHA, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return mean, abs(mean - (low + high) / 2) <= math.hypot((high - low) / 2, noise)
