"""The plot of each arm's effect along a ladder, and at the larger rungs that the ladder predicted."""

from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ablate.analysis.findings import CheckedPrediction, Findings, Trend
from ablate.records.sweep_folder import labelled
from ablate.report.panels import MOST_PANELS, STYLES, Style, grid, short
from ablate.terminal import count

_LADDER = STYLES[0]
_MEASURED = STYLES[0] | {"linestyle": "", "marker": "D"}
_PREDICTED = STYLES[1] | {"linestyle": "", "marker": "o", "markerfacecolor": "white"}
_SIDESTEP = 1.1  # a prediction stands this factor to the left of its rung, so that the two bars do not overlap


class _Point(NamedTuple):
    size: float
    difference: float | None
    interval: tuple[float, float] | None


def ladder_figure(findings: Findings) -> Figure:
    trends = findings.trends[:MOST_PANELS]
    against = "training tokens" if trends[0].against == "tokens" else "non-embedding parameters"
    figure, cells = grid(len(trends), against, f"minus the baseline, {findings.unit}", shared=True)
    legend: dict[str, Artist] = {}
    for axes, trend in zip(cells, trends, strict=True):
        _draw_arm(axes, findings, trend)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    if len(legend) > 1:
        figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _draw_arm(axes: Axes, findings: Findings, trend: Trend) -> None:
    axes.axhspan(-findings.margin, findings.margin, color="#dcdcdc", linewidth=0, zorder=0)
    axes.axhline(0, color="#222222", linewidth=1)
    effects = {effect.rung: effect for effect in findings.comparisons if effect.arm == trend.arm}
    ladder = []
    for size, rung in zip(trend.x, trend.rungs, strict=True):
        ladder.append(_Point(size, effects[rung].difference, effects[rung].interval))
    _draw_points(axes, ladder, _LADDER, "the ladder")

    sizes = list(trend.x)
    for size, prediction in _predictions(findings, trend):
        predicted = _Point(size / _SIDESTEP, prediction.difference, prediction.difference_interval)
        _draw_points(axes, [predicted], _PREDICTED, "predicted")
        if effect := effects.get(prediction.rung):
            _draw_points(axes, [_Point(size, effect.difference, effect.interval)], _MEASURED, "measured there")
        sizes.append(size)

    axes.set_title(short(labelled(trend.arm, trend.condition), 30))
    axes.set_xscale("log")
    axes.set_xticks(sizes, [count(size) for size in sizes])
    axes.minorticks_off()


def _predictions(findings: Findings, trend: Trend) -> list[tuple[float, CheckedPrediction]]:
    """Each prediction for a trend's arm, with the size of its rung. The baseline's runs there give that size."""
    baselines = {arm.rung: arm for arm in findings.arms if arm.baseline and arm.condition == trend.condition}
    found = []
    for prediction in findings.scale.predictions:
        baseline = baselines.get(prediction.rung)
        if prediction.arm != trend.arm or baseline is None:
            continue
        flops = findings.scale.flops_of(baseline.rung, baseline.name)
        if flops is None:
            continue
        if trend.against == "tokens" and baseline.flops_per_token:
            found.append((flops / baseline.flops_per_token, prediction))
        elif baseline.params_non_embedding:
            found.append((baseline.params_non_embedding, prediction))
    return found


def _draw_points(axes: Axes, points: list[_Point], style: Style, label: str) -> None:
    known = [point for point in points if point.difference is not None]
    for point in known:
        if point.interval:
            axes.plot([point.size, point.size], point.interval, color=style["color"], marker="_", markersize=8)
    if known:
        axes.plot([point.size for point in known], [point.difference or 0 for point in known], **style, label=label)
