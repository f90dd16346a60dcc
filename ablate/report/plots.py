"""The report's plots of verdicts, losses and rates, as PNG."""

import math
from collections.abc import Iterator
from itertools import chain

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ablate.analysis.curves import Curves
from ablate.analysis.findings import ArmFindings, Findings
from ablate.report.measure_plots import measure_figures
from ablate.report.panels import (
    MOST_PANELS,
    STYLES,
    WIDTH,
    CurvesOf,
    Style,
    at_top,
    draw_seeds,
    grid,
    log_scale,
    panels_of,
    png,
    short,
    styled,
)
from ablate.terminal import count

_VERDICT_COLOURS = {"better": "#0072B2", "worse": "#D55E00", "equivalent": "#009E73", "unstable": "#CC79A7"}


def draw_all(findings: Findings, curves: CurvesOf) -> dict[str, bytes]:
    """Each plot that there is something to show in, by name."""
    with styled():
        return {
            name: png(drawn) for name, drawn in chain(_figures(findings, curves), measure_figures(findings, curves))
        }


def _figures(findings: Findings, curves: CurvesOf) -> Iterator[tuple[str, Figure]]:
    def of(arm: ArmFindings) -> list[Curves]:
        return list(filter(None, curves[arm.rung, arm.name]))

    def loss(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        draw_seeds(axes, [run.train_loss for run in of(arm)], [run.val_loss for run in of(arm)], style)
        for run in of(arm):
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
        draw_seeds(axes, [run.grad_norm for run in of(arm)], [], style, [run.peak_grad_norm for run in of(arm)])
        log_scale(axes, "y")

    unit = findings.loss_unit
    if any(effect.differences for effect in findings.comparisons):
        yield "forest", _forest(findings)
    if any(len(run.train_loss.tokens) for arm in findings.arms for run in of(arm)):
        yield "loss", panels_of(findings, loss, "tokens", f"loss, {unit}", zoom=True)
        if any(effect.differences for effect in findings.comparisons):
            yield "difference", panels_of(findings, difference, "tokens", f"minus the baseline, {unit}", zoom=True)
        yield "grad_norm", panels_of(findings, gradient, "tokens", "gradient norm before clipping")
    if any(arm.tuning and arm.tuning.points for arm in findings.arms):
        yield "rates", panels_of(findings, _rates, "peak learning rate", f"final loss, {unit}")
    if any(trend.x for trend in findings.trends):
        yield "ladder", _ladder(findings)


def _forest(findings: Findings) -> Figure:
    effects = [*findings.comparisons, *findings.interactions][: 2 * MOST_PANELS]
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


def _rates(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
    points = arm.tuning.points if arm.tuning else []
    # At or above its initial loss a run has learned nothing, and its exact loss would flatten the others.
    lost = [p.lr for p in points if p.loss is None or p.loss >= (p.initial_loss or math.inf)]
    axes.plot([p.lr for p in points], [math.nan if p.lr in lost else p.loss or 0 for p in points], **style)
    axes.plot(lost, [0.97] * len(lost), "x", color=style["color"], markersize=8, **at_top(axes))
    if arm.tuning and arm.tuning.best and arm.tuning.best not in lost:
        best = arm.tuning.loss_at(arm.tuning.best) or 0
        axes.plot(arm.tuning.best, best, "o", color=style["color"], markersize=11, fillstyle="none")
    log_scale(axes, "x")


def _ladder(findings: Findings) -> Figure:
    trends, effects = findings.trends[:MOST_PANELS], {(e.rung, e.arm): e for e in findings.comparisons}
    against = "training tokens" if trends[0].against == "tokens" else "non-embedding parameters"
    figure, cells = grid(len(trends), against, f"minus the baseline, {findings.unit}", shared=True)
    for axes, trend in zip(cells, trends, strict=True):
        axes.axhspan(-findings.margin, findings.margin, color="#dcdcdc", linewidth=0, zorder=0)
        axes.axhline(0, color="#222222", linewidth=1)
        rungs = [effects[rung, trend.arm] for rung in trend.rungs]
        axes.plot(trend.x, [effect.difference or 0 for effect in rungs], **STYLES[0])
        for x, effect in zip(trend.x, rungs, strict=True):
            axes.plot([x, x], effect.interval or (), color=STYLES[0]["color"], marker="_", markersize=8)
        axes.set_title(short(trend.arm, 30))
        axes.set_xscale("log")
        axes.set_xticks(trend.x, [count(x) for x in trend.x])
        axes.minorticks_off()
    return figure
