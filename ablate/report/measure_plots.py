"""The report's plots of stability, long context, the cache and what the parts report."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ablate.analysis.curves import Curves, Series
from ablate.analysis.findings import ArmFindings, Findings
from ablate.report.panels import (
    BASELINE,
    MOST_PANELS,
    STYLES,
    WIDTH,
    CurvesOf,
    Draw,
    Style,
    draw_seeds,
    grid,
    log_scale,
    mean_of,
    panels_of,
    short,
)


def measure_figures(findings: Findings, curves: CurvesOf) -> Iterator[tuple[str, Figure]]:
    def runs_of(arm: ArmFindings) -> list[Curves]:
        return list(filter(None, curves[arm.rung, arm.name]))

    def over_training(name: str) -> Draw:
        def draw(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
            draw_seeds(axes, [getattr(run, name) for run in runs_of(arm)], [], style)
            if name == "max_logit":
                log_scale(axes, "y")

        return draw

    def by_position(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        found = [run.evaluated for run in runs_of(arm) if run.evaluated]
        draw_seeds(axes, [Series(np.array(curve.x), np.array(curve.y, dtype=float)) for curve in found], [], style)
        if found:
            axes.axvline(found[0].trained_to, color="#666666", linestyle=":", linewidth=1)

    runs = [run for arm in findings.arms for run in runs_of(arm)]
    for name, label in (("max_logit", "largest attention logit"), ("log_z", "mean log Z"), ("accuracy", "accuracy")):
        if any(np.isfinite(getattr(run, name).values).any() for run in runs):
            yield name, panels_of(findings, over_training(name), "tokens", label)
    if any(point.max_attention_logit for arm in findings.arms if arm.tuning for point in arm.tuning.points):
        yield "logit_by_rate", panels_of(findings, _logit_by_rate, "peak learning rate", "largest attention logit")
    # One arm's curve, left by another sweep that shares its runs, compares nothing.
    evaluated = sum(any(run.evaluated for run in runs_of(arm)) for arm in findings.arms)
    curve = next((run.evaluated for run in runs if run.evaluated), None)
    if curve and evaluated >= min(2, len(findings.arms)):
        label = "loss, nats per token" if curve.y_name == "loss" else curve.y_name
        yield "by_position", panels_of(findings, by_position, curve.x_name, label)
    if reported := [(arm, name, runs_of(arm)) for arm in findings.arms for name in _reported_by(runs_of(arm))]:
        yield "parts", _by_layer(reported[:MOST_PANELS])
    known = [arm for arm in findings.arms if arm.loss is not None and arm.kv_bytes_per_token]
    if len({(arm.rung, arm.kv_bytes_per_token) for arm in known}) > len({arm.rung for arm in known}):
        yield "kv_bytes", _against_cache(known[:MOST_PANELS], findings.loss_unit)


def _reported_by(runs: list[Curves]) -> list[str]:
    return sorted({name for run in runs for name in run.parts})


def _by_layer(reported: list[tuple[ArmFindings, str, list[Curves]]]) -> Figure:
    """A panel for each arm and metric."""
    figure, cells = grid(len(reported), "tokens", "", shared=False)
    layers = {layer for _, name, runs in reported for run in runs for layer in run.parts.get(name, ())}
    last = max(layer or 0 for layer in layers)
    colours = ScalarMappable(
        Normalize(-0.5, last + 0.5), ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, last + 1)))
    )
    for axes, (arm, name, runs) in zip(cells, reported, strict=True):
        axes.set_title(f"{short(name, 28, 1)}\n{short(arm.label, 28, 1)}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        for layer in sorted(layers, key=lambda layer: layer or 0):
            if seeds := [run.parts[name][layer] for run in runs if layer in run.parts.get(name, ())]:
                colour = BASELINE["color"] if layer is None else colours.to_rgba(np.array(layer))
                axes.plot(*mean_of(seeds), color=colour, linewidth=1.2)
    if layers != {None}:
        figure.colorbar(colours, ax=cells, label="layer", ticks=MaxNLocator(integer=True), fraction=0.02, aspect=40)
    return figure


def _logit_by_rate(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
    points = arm.tuning.points if arm.tuning else []
    axes.plot([point.lr for point in points], [point.max_attention_logit or math.nan for point in points], **style)
    lost = [point for point in points if point.loss is None and point.max_attention_logit]
    axes.plot(
        [point.lr for point in lost],
        [point.max_attention_logit or 0 for point in lost],
        "x",
        color=style["color"],
        ms=11,
    )
    log_scale(axes, "x")
    log_scale(axes, "y")


def _against_cache(arms: list[ArmFindings], unit: str) -> Figure:
    figure = Figure((WIDTH, 3.8))
    axes = figure.subplots()
    for arm in arms:
        x = arm.kv_bytes_per_token or 0
        y = arm.loss or 0
        style = BASELINE if arm.baseline else STYLES[0]
        axes.plot(x, y, style["marker"], color=style["color"], markersize=7)
        axes.annotate(short(arm.label, 30, 1), (x, y), (6, 4), textcoords="offset points")
    axes.margins(0.15)
    axes.set(xlabel="cache, bytes per token", ylabel=f"final loss, {unit}", xlim=(0, None))
    return figure
