"""Stored runs set side by side: their configs, their curves and their verdicts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ablate.api.judging import Comparison
from ablate.errors import UsageError
from ablate.report.plots.curves import read_curves
from ablate.report.plots.runs import overlay_plot
from ablate.report.text.answer import to_decide
from ablate.report.text.words import signed, span
from ablate.spec import digest
from ablate.store.files import output_root
from ablate.store.metrics import METRICS
from ablate.store.plots import save_named_plot, save_plot
from ablate.study.comparing import Compared, compare_runs
from ablate.terminal import printable


@dataclass(frozen=True)
class SideBySide:
    values: dict[str, Any]
    columns: dict[str, list[str]]  # a row for each group, with its figures as a report writes them
    closing: list[str]  # what is said below the table


def compare_groups(groups: Sequence[str], output_dir: Path, plot: Path | None) -> SideBySide:
    """The first group is the baseline. The plot goes by default to the output folder's comparisons."""
    if plot and plot.suffix.lower() != ".png":
        raise UsageError(f"--plot {plot} should end in .png.")
    compared = compare_runs(groups, output_dir)
    png = _plot_curves(compared)
    plot = save_named_plot(plot, png) if plot else save_plot(_usual_plot(compared), png)
    metric = METRICS[compared.metric]
    closing = [" ".join([f"{metric.title}, in {metric.unit}.", *compared.notes])]
    if compared.deciding_command:
        closing.append(to_decide(compared.deciding_command))
    values = _as_values(compared) | {"plot": str(plot)}
    return SideBySide(values, _as_columns(compared), closing)


def _as_values(compared: Compared) -> dict[str, Any]:
    groups = [
        {"name": group.name, "runs": [str(run.folder.path) for run in group.runs], "mean": mean}
        for group, mean in zip(compared.groups, compared.means, strict=True)
    ]
    comparisons = [
        {"name": group.name, **asdict(Comparison.of(effect))}
        for group, effect in zip(compared.groups, compared.effects, strict=True)
        if effect
    ]
    return {
        "planned": compared.sweep is not None,
        "sweep": str(compared.sweep.path) if compared.sweep else None,
        "metric": compared.metric,
        "groups": groups,
        "differences": compared.differences,
        "comparisons": comparisons,
        "deciding_command": compared.deciding_command,
        "notes": compared.notes,
    }


def _as_columns(compared: Compared) -> dict[str, list[str]]:
    effects = compared.effects
    return {
        "group": [printable(group.name) for group in compared.groups],
        "runs": [str(len(group.runs)) for group in compared.groups],
        "mean": [signed(mean).lstrip("+") for mean in compared.means],
        "paired": [str(effect.seeds) if effect else "" for effect in effects],
        "difference": [signed(effect.difference) if effect else "" for effect in effects],
        "interval": [span(effect.interval) if effect else "" for effect in effects],
        "verdict": [effect.verdict if effect else "baseline" for effect in effects],
    }


def _usual_plot(compared: Compared) -> Path:
    folders = [run.folder.path for group in compared.groups for run in group.runs]
    name = digest([folder.name for folder in folders])[:12]
    return output_root(folders[0], "runs") / "comparisons" / f"{name}.png"


def _plot_curves(compared: Compared) -> bytes:
    curves = {
        group.name: [read_curves((run.folder, run.record), compared.loss) for run in group.runs if run.record.step]
        for group in compared.groups
    }
    return overlay_plot(curves, METRICS[compared.loss].unit)
