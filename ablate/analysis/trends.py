"""How each arm's effect changes along a ladder."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ablate.analysis.arms import ArmRuns
from ablate.analysis.findings import Effect, Trend
from ablate.analysis.looks import level_at
from ablate.analysis.verdict import ALPHA, critical_t
from ablate.records.run import RunRecord
from ablate.records.sweep_folder import SweepRecord


def trends(sweep: SweepRecord, comparisons: Sequence[Effect], arms: Sequence[ArmRuns]) -> list[Trend]:
    """A trend for each arm, under each condition."""
    ladders: dict[str, dict[str, RunRecord]] = {}
    for runs in arms:
        is_on_a_ladder = runs.arm.ladder_rung or not runs.arm.condition
        if runs.arm.baseline and runs.records and is_on_a_ladder and not runs.arm.predicted:
            ladders.setdefault(runs.arm.condition, {})[runs.arm.rung] = runs.records[0]
    names = [name for name in dict.fromkeys(effect.arm for effect in comparisons) if name not in sweep.screened_out]
    found = []
    for condition, scales in ladders.items():
        against = _what_grows(scales)
        for name in names if against else []:
            effects = [effect for effect in comparisons if effect.arm == name and effect.rung in scales]
            effects = [effect for effect in effects if _has_every_seed(effect)]
            x = [float(getattr(scales[effect.rung], against)) for effect in effects]
            rungs = [effect.rung for effect in effects]
            trend = Trend(arm=name, condition=condition, against=against, x=x, rungs=rungs, slope=None, interval=None)
            if len(set(x)) > 1:
                _add_slope(trend, effects, ALPHA / (len(names) * len(ladders)), sweep.sequential)
            found.append(trend)
    return found


def _what_grows(scales: Mapping[str, RunRecord]) -> str:
    keys = ("params_non_embedding", "tokens")
    return next((key for key in keys if len({getattr(record, key) for record in scales.values()}) > 1), "")


def _has_every_seed(effect: Effect) -> bool:
    return bool(effect.interval) and effect.verdict != "withheld" and None not in effect.differences


def _add_slope(trend: Trend, effects: Sequence[Effect], alpha: float, sequential: bool) -> None:
    """Rungs share their seeds, so each seed that all of them have gets its own slope. The seeds are the replicates."""
    seeds = min(effect.seeds for effect in effects)
    differences = np.array([effect.differences[:seeds] for effect in effects], dtype=float)
    slopes = np.polyfit(np.log10(trend.x), differences, 1)[0]
    level = level_at(seeds, alpha) if sequential else alpha
    half = critical_t(level, seeds - 1) * slopes.std(ddof=1) / math.sqrt(seeds)
    trend.slope = float(slopes.mean())
    trend.interval = trend.slope - half, trend.slope + half
