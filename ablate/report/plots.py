"""The report's plots, as PNG.

Colours are Okabe and Ito's, and never carry a meaning alone. Past a few arms, each gets a panel of its own
beside the baseline.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ablate.analysis.curves import Curves, Series
from ablate.analysis.findings import ArmFindings, Findings
from ablate.terminal import count

MOST_PANELS = 48
_MOST_IN_ONE_PANEL = 4  # besides the baseline
_WIDTH = 9.0
_BASELINE: dict[str, Any] = {"color": "#222222", "linestyle": "-", "marker": "o"}
_STYLES: list[dict[str, Any]] = [
    {"color": "#0072B2", "linestyle": "--", "marker": "s"},
    {"color": "#D55E00", "linestyle": "-.", "marker": "^"},
    {"color": "#009E73", "linestyle": ":", "marker": "D"},
    {"color": "#CC79A7", "linestyle": (0, (6, 1, 1, 1, 1, 1)), "marker": "v"},
]
_VERDICT_COLOURS = {"better": "#0072B2", "worse": "#D55E00", "equivalent": "#009E73", "unstable": "#CC79A7"}
_LOOK: dict[Any, Any] = {
    "text.parse_math": False,  # an arm's name may hold dollar signs
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "lines.markersize": 4,
    "figure.constrained_layout.use": True,
}

Style = Mapping[str, Any]
CurvesOf = Mapping[tuple[str, str], Sequence[Curves | None]]  # by rung and arm, one for each seed
Draw = Callable[[Axes, ArmFindings, ArmFindings, Style], None]  # an arm, its baseline, and its style


@dataclass(frozen=True)
class _Panel:
    title: str
    baseline: ArmFindings
    arms: list[ArmFindings]


def draw_all(findings: Findings, curves: CurvesOf) -> dict[str, bytes]:
    """Each plot that there is something to show in, by name."""
    with mpl.rc_context(_LOOK), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such a name in full
        return {name: _png(figure) for name, figure in _figures(findings, curves)}


def _figures(findings: Findings, curves: CurvesOf) -> Iterator[tuple[str, Figure]]:
    def of(arm: ArmFindings) -> list[Curves]:
        return list(filter(None, curves[arm.rung, arm.name]))

    def loss(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        _seeds(axes, [run.train_loss for run in of(arm)], [run.val_loss for run in of(arm)], style)
        for run in of(arm):
            if run.diverged:
                axes.plot(run.train_loss.tokens[-1:], 0.97, "x", color=style["color"], ms=8, **_at_top(axes))

    def difference(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        if arm is baseline:
            axes.axhline(0, color=style["color"], linewidth=1)
            return
        both = zip(curves[arm.rung, arm.name], curves[baseline.rung, baseline.name], strict=False)
        pairs = [(ours, theirs) for ours, theirs in both if ours and theirs]
        train = [ours.train_loss.minus(theirs.train_loss) for ours, theirs in pairs]
        _seeds(axes, train, [ours.val_loss.minus(theirs.val_loss) for ours, theirs in pairs], style)

    def gradient(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
        _seeds(axes, [run.grad_norm for run in of(arm)], [], style, [run.peak_grad_norm for run in of(arm)])
        _log_scale(axes, "y")

    unit = findings.unit
    if any(effect.differences for effect in findings.comparisons):
        yield "forest", _forest(findings)
    if any(len(run.train_loss.tokens) for arm in findings.arms for run in of(arm)):
        yield "loss", _panels(findings, loss, "tokens", f"loss, {unit}", zoom=True)
        if any(effect.differences for effect in findings.comparisons):
            yield "difference", _panels(findings, difference, "tokens", f"less the baseline, {unit}", zoom=True)
        yield "grad_norm", _panels(findings, gradient, "tokens", "gradient norm before clipping")
    if any(arm.tuning and arm.tuning.points for arm in findings.arms):
        yield "rates", _panels(findings, _rates, "peak learning rate", f"final loss, {unit}")
    if any(trend.x for trend in findings.trends):
        yield "ladder", _ladder(findings)


def _forest(findings: Findings) -> Figure:
    effects = [*findings.comparisons, *findings.interactions][: 2 * MOST_PANELS]
    figure = Figure((_WIDTH, 1.1 + 0.42 * len(effects)))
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
        said = effect.verdict + f" ({effect.differences.count(None)} of {effect.seeds})" * (None in effect.differences)
        axes.text(1.01, row, said, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(effects)), [_short(effect.label, 38) for effect in effects])
    axes.set_ylim(len(effects) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.set_xlabel(f"difference from {_short(effects[0].baseline, 60, 1)}, {findings.unit} (left is better)")
    return figure


def _layout(findings: Findings) -> list[_Panel]:
    panels = []
    for baseline in (arm for arm in findings.arms if arm.baseline):
        others = [arm for arm in findings.arms if arm.rung == baseline.rung and not arm.baseline]
        if len(others) <= _MOST_IN_ONE_PANEL:
            panels.append(_Panel(baseline.rung, baseline, others))
        else:
            panels += [_Panel(arm.label, baseline, [arm]) for arm in others]
    return panels[:MOST_PANELS]


def _grid(n: int, xlabel: str, ylabel: str, *, shared: bool) -> tuple[Figure, list[Axes]]:
    columns = min(n, 3 if n <= 9 else 4)
    rows = math.ceil(n / columns)
    figure = Figure((_WIDTH, 3.8 if n == 1 else 1.0 + 2.0 * rows))
    cells = list(figure.subplots(rows, columns, squeeze=False, sharey=shared).flat)
    for spare in cells[n:]:
        spare.remove()
    figure.supxlabel(xlabel, fontsize=9)
    figure.supylabel(ylabel, fontsize=9)
    return figure, cells[:n]


def _panels(findings: Findings, draw: Draw, xlabel: str, ylabel: str, *, zoom: bool = False) -> Figure:
    panels = _layout(findings)
    one_rung = len({panel.baseline.rung for panel in panels}) == 1
    figure, cells = _grid(len(panels), xlabel, ylabel, shared=one_rung)
    for axes, panel in zip(cells, panels, strict=True):
        axes.set_title(_short(panel.title, 30))
        if xlabel == "tokens":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.xaxis.set_major_locator(MaxNLocator(8 if len(panels) == 1 else 4))
        for arm, style in zip([panel.baseline, *panel.arms], [_BASELINE, *_STYLES], strict=False):
            draw(axes, arm, panel.baseline, style)
    for group in ([cells] if one_rung else [[axes] for axes in cells]) if zoom else []:
        _zoom(group)
    first = panels[0]
    apart = first.title != first.baseline.rung
    names = [first.baseline.name, *(["the panel's arm"] if apart else (arm.name for arm in first.arms))]
    handles = [Line2D([], [], **style) for style in [_BASELINE, *_STYLES][: len(names)]]
    labels, across = [_short(name, 40) for name in names], 5 if sum(map(len, names)) < 80 else 2
    figure.legend(handles, labels, loc="outside upper center", ncols=across, frameon=False)
    return figure


def _seeds(axes: Axes, lines: list[Series], dots: list[Series], style: Style, thin: list[Series] | None = None) -> None:
    """Each seed thinly, and their mean for as long as all of them last."""
    for series in thin or lines:
        axes.plot(series.tokens, series.values, color=style["color"], linewidth=0.6, alpha=0.25)
    if lines:
        axes.plot(*_mean(lines), **{**style, "marker": ""}, linewidth=1.5)
    if dots:
        axes.plot(*_mean(dots), **{**style, "linestyle": ""}, markeredgecolor="white", markersize=6.5, zorder=3)


def _mean(runs: Sequence[Series]) -> tuple[np.ndarray, np.ndarray]:
    shortest = min(runs, key=lambda series: len(series.tokens)).tokens
    return shortest, np.mean([series.values[: len(shortest)] for series in runs], axis=0)


def _zoom(cells: Sequence[Axes]) -> None:
    """Fit the view to what follows the first tenth of training, whose fall would flatten the rest."""
    lines = [
        np.asarray(line.get_ydata(), dtype=float) for axes in cells for line in axes.lines if line.get_marker() != "x"
    ]
    shown = np.concatenate([np.zeros(0), *(line[len(line) // 10 :] for line in lines)])
    if (shown := shown[np.isfinite(shown)]).size:
        low, high = shown.min(), min(shown.max(), np.median(shown) + 6)  # a run that blows up leaves the plot
        if high > low:
            cells[0].set_ylim(low - 0.05 * (high - low), high + 0.08 * (high - low))


def _rates(axes: Axes, arm: ArmFindings, baseline: ArmFindings, style: Style) -> None:
    points = arm.tuning.points if arm.tuning else []
    # At or above its initial loss a run has learned nothing, and its exact loss would flatten the others.
    lost = [p.lr for p in points if p.loss is None or p.loss >= (p.initial_loss or math.inf)]
    axes.plot([p.lr for p in points], [math.nan if p.lr in lost else p.loss or 0 for p in points], **style)
    axes.plot(lost, [0.97] * len(lost), "x", color=style["color"], markersize=8, **_at_top(axes))
    if arm.tuning and arm.tuning.best and arm.tuning.best not in lost:
        best = arm.tuning.loss_at(arm.tuning.best) or 0
        axes.plot(arm.tuning.best, best, "o", color=style["color"], markersize=11, fillstyle="none")
    _log_scale(axes, "x")


def _ladder(findings: Findings) -> Figure:
    trends, effects = findings.trends[:MOST_PANELS], {(e.rung, e.arm): e for e in findings.comparisons}
    against = "training tokens" if trends[0].against == "tokens" else "non-embedding parameters"
    figure, cells = _grid(len(trends), against, f"less the baseline, {findings.unit}", shared=True)
    for axes, trend in zip(cells, trends, strict=True):
        axes.axhspan(-findings.margin, findings.margin, color="#dcdcdc", linewidth=0, zorder=0)
        axes.axhline(0, color="#222222", linewidth=1)
        rungs = [effects[rung, trend.arm] for rung in trend.rungs]
        axes.plot(trend.x, [effect.difference or 0 for effect in rungs], **_STYLES[0])
        for x, effect in zip(trend.x, rungs, strict=True):
            axes.plot([x, x], effect.interval or (), color=_STYLES[0]["color"], marker="_", markersize=8)
        axes.set_title(_short(trend.arm, 30))
        axes.set_xscale("log")
        axes.set_xticks(trend.x, [count(x) for x in trend.x])
        axes.minorticks_off()
    return figure


def _log_scale(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_data_interval()
    axis.set_major_locator(LogLocator(subs=(1, 3) if 0 < high < 500 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _at_top(axes: Axes) -> dict[str, Any]:
    return {"transform": axes.get_xaxis_transform()}


def _short(text: str, width: int, lines: int = 2) -> str:
    wrapped = textwrap.wrap(text, width)
    return "\n".join(wrapped[:lines]) + "…" * (len(wrapped) > lines)


def _png(figure: Figure) -> bytes:
    from PIL import Image

    drawn, small = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png", dpi=130)
    # A palette makes the file a third of the size, which matters for reports that are committed.
    Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return small.getvalue()
