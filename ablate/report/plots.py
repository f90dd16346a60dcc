"""The report's plots of verdicts, losses and rates, as PNG."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import CARETUP

from ablate.analysis.curves import Curves
from ablate.analysis.findings import ArmFindings, Findings
from ablate.analysis.tuning import Tuning
from ablate.report.ladder_plot import ladder_figure
from ablate.report.measure_plots import measure_figures
from ablate.report.panels import (
    MOST_PANELS,
    WIDTH,
    CurvesOf,
    Style,
    at_top,
    draw_seeds,
    log_scale,
    panels_of,
    png,
    short,
    styled,
)
from ablate.report.scale_plots import scale_figures

_VERDICT_COLOURS = {"better": "#0072B2", "worse": "#D55E00", "equivalent": "#009E73", "unstable": "#CC79A7"}
_MOST_RISE_SHOWN = 0.15  # above an arm's best loss


def draw_all(findings: Findings, curves: CurvesOf) -> dict[str, bytes]:
    """Each plot that there is something to show in, by name."""
    with styled():
        figures = chain(_figures(findings, curves), scale_figures(findings), measure_figures(findings, curves))
        return {name: png(drawn) for name, drawn in figures}


def _figures(findings: Findings, curves: CurvesOf) -> Iterator[tuple[str, Figure]]:
    def runs_of(arm: ArmFindings) -> list[Curves]:
        return list(filter(None, curves[arm.rung, arm.name]))

    def loss(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        draw_seeds(axes, [run.train_loss for run in runs_of(arm)], [run.val_loss for run in runs_of(arm)], style)
        for run in runs_of(arm):
            if run.diverged:
                axes.plot(run.train_loss.tokens[-1:], 0.97, "x", color=style["color"], ms=8, **at_top(axes))

    def difference(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        if arm is baseline:
            axes.axhline(0, color=style["color"], linewidth=1)
            return
        both = zip(curves[arm.rung, arm.name], curves[baseline.rung, baseline.name], strict=False)
        pairs = [(ours, theirs) for ours, theirs in both if ours and theirs]
        train = [ours.train_loss.minus(theirs.train_loss) for ours, theirs in pairs]
        draw_seeds(axes, train, [ours.val_loss.minus(theirs.val_loss) for ours, theirs in pairs], style)

    def gradient(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        draw_seeds(
            axes, [run.grad_norm for run in runs_of(arm)], [], style, [run.peak_grad_norm for run in runs_of(arm)]
        )
        log_scale(axes, "y")

    unit = findings.loss_unit
    if any(effect.differences for effect in findings.comparisons):
        yield "forest", _forest(findings)
    if any(len(run.train_loss.tokens) for arm in findings.arms for run in runs_of(arm)):
        yield "loss", panels_of(findings, loss, "tokens", f"loss, {unit}", zoom=True)
        if any(effect.differences for effect in findings.comparisons):
            yield "difference", panels_of(findings, difference, "tokens", f"minus the baseline, {unit}", zoom=True)
        yield "grad_norm", panels_of(findings, gradient, "tokens", "gradient norm before clipping")
    if any(arm.tuning and arm.tuning.points for arm in findings.arms):
        yield "rates", _rates_figure(findings)
    if any(trend.x for trend in findings.trends):
        yield "ladder", ladder_figure(findings)


def _forest(findings: Findings) -> Figure:
    pooled = [effect.model_copy(update={"arm": f"{effect.arm}, pooled"}) for effect in findings.pooled]
    left_out = {arm.name for arm in findings.arms if arm.screened_out}
    judged = [effect for effect in findings.comparisons if effect.arm not in left_out]
    effects = [*judged, *findings.interactions, *(effect for effect in pooled if effect.seeds)][: 2 * MOST_PANELS]
    figure = Figure((WIDTH, 1.1 + 0.42 * len(effects)))
    axes = figure.subplots()
    axes.axvspan(-findings.margin, findings.margin, color="#dcdcdc", linewidth=0, zorder=0)
    axes.axvline(0, color="#222222", linewidth=1)
    for row, effect in enumerate(effects):
        colour = _VERDICT_COLOURS.get(effect.verdict, "#666666")
        seeds = [value for value in effect.differences if value is not None]
        axes.plot(seeds, [row + 0.22] * len(seeds), "o", color=colour, fillstyle="none", markeredgewidth=0.8)
        if effect.interval and effect.difference is not None:
            axes.plot(effect.interval, [row, row], color=colour, linewidth=2.2, marker="|", markersize=7)
            axes.plot(effect.difference, row, "D", color=colour, markersize=6)
        said: str = effect.verdict
        if None in effect.differences:
            said += f" ({effect.differences.count(None)} of {effect.seeds})"
        axes.text(1.01, row, said, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(effects)), [short(effect.label, 38) for effect in effects])
    axes.set_ylim(len(effects) - 0.4, -0.6)
    axes.grid(False, axis="y")
    side = "right" if findings.higher_is_better else "left"
    against = f"difference from {short(effects[0].baseline, 60, 1)}, {findings.unit} ({side} is better)"
    axes.set_xlabel(f"{findings.title}\n{against}")
    return figure


def _rates_figure(findings: Findings) -> Figure:
    """Rates far from the best decide nothing, and their losses would flatten the ones that do."""
    views = {}
    for rung in {arm.rung for arm in findings.arms if findings.metric != "sensitivity"}:
        tunings = [arm.tuning for arm in findings.arms if arm.rung == rung and arm.tuning]
        if near := [loss for tuning in tunings for loss in _near_the_best(tuning)]:
            room = max(0.1 * (max(near) - min(near)), 0.002)
            views[rung] = min(near) - room, max(near) + room

    def draw(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        if arm.tuning and arm.tuning.points:
            _rates(axes, arm.tuning, style, views.get(arm.rung))

    return panels_of(findings, draw, "peak learning rate", f"final loss, {findings.loss_unit}")


def _near_the_best(tuning: Tuning) -> list[float]:
    """The lowest loss, the fitted curve's, and those of the best point's neighbours unless they are far above."""
    losses = [math.inf if point.loss is None else point.loss for point in tuning.points]
    if not losses or math.isinf(lowest := min(losses)):
        return []
    index = losses.index(lowest)
    neighbours = [min(loss, lowest + _MOST_RISE_SHOWN) for loss in losses[max(0, index - 1) : index + 2]]
    return [*neighbours, min((loss for _, loss in tuning.fitted), default=lowest)]


def _rates(axes: Axes, tuning: Tuning, style: Style, view: tuple[float, float] | None) -> None:
    points, colour = tuning.points, style["color"]
    # At or above its initial loss a run has learned nothing.
    lost = [point.lr for point in points if point.loss is None or point.loss >= (point.initial_loss or math.inf)]
    losses = [math.nan if point.lr in lost else point.loss or 0 for point in points]
    axes.plot([point.lr for point in points], losses, **{**style, **({"linestyle": ""} if tuning.fitted else {})})
    axes.plot(lost, [0.97] * len(lost), "x", color=colour, markersize=8, **at_top(axes))
    chosen = tuning.loss_at(tuning.best)
    if tuning.fitted and tuning.best:
        rates, fitted = zip(*tuning.fitted, strict=True)
        axes.plot(rates, fitted, **{**style, "marker": ""})
        chosen = float(np.interp(tuning.best, rates, fitted))
    if tuning.best and chosen and tuning.best not in lost:
        axes.plot(tuning.best, chosen, "o", color=colour, markersize=11, fillstyle="none")
    if view:
        above = [point.lr for point, loss in zip(points, losses, strict=True) if loss > view[1]]
        axes.plot(above, [0.97] * len(above), marker=CARETUP, linestyle="", color=colour, ms=7, **at_top(axes))
        axes.set_ylim(*view)
    log_scale(axes, "x")
