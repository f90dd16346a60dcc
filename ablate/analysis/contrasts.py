"""The questions that a sweep asks of its arms. Each is a weighted sum of their results, seed by seed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from ablate.records.sweep_folder import SweepRecord, labelled

Cell = tuple[str, str]  # an arm at one rung or condition, as (rung, arm)


@dataclass(frozen=True)
class Contrast:
    kind: Literal["comparison", "interaction", "pooled"]
    name: str
    rung: str
    baseline: str
    weights: dict[Cell, float] = field(compare=False)

    @property
    def label(self) -> str:
        return labelled(self.name, self.rung)


def contrasts_of(sweep: SweepRecord, screened_out: Collection[str] = (), phase: str = "") -> list[Contrast]:
    """Each arm against its baseline, each interaction, and each arm's mean over the rungs or conditions."""
    arms = [arm for arm in sweep.arms if arm.phase == phase]
    baselines = {arm.rung: arm.name for arm in arms if arm.baseline}
    variants = [arm for arm in arms if not arm.baseline and arm.name not in screened_out]
    comparisons = [
        Contrast(
            "comparison",
            arm.name,
            arm.rung,
            baselines[arm.rung],
            {(arm.rung, arm.name): 1, (arm.rung, baselines[arm.rung]): -1},
        )
        for arm in variants
    ]
    interactions = [
        Contrast(
            "interaction",
            interaction.name,
            interaction.rung,
            baselines[interaction.rung],
            {(interaction.rung, name): weight for name, weight in interaction.weights.items()},
        )
        for interaction in sweep.interactions
        if interaction.rung in baselines
    ]
    pooled = []
    for name in dict.fromkeys(arm.name for arm in variants) if len(baselines) > 1 and not phase else ():
        of_arm = [contrast for contrast in comparisons if contrast.name == name]
        weights = {cell: weight / len(of_arm) for contrast in of_arm for cell, weight in contrast.weights.items()}
        pooled.append(Contrast("pooled", name, "", of_arm[0].baseline, weights))
    return [*comparisons, *interactions, *pooled]
