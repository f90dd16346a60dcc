"""effects.png: every decided effect with its interval, in one panel for each unit."""

from typing import NamedTuple

from claims import CLAIMS, DECIDED, effects_of, report_of
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from ablate.method.findings import Effect
from ablate.report.plots.panels import png, styled
from ablate.store.report import Report

_LOOKS = {
    "better": {"color": "#0072B2", "marker": "o"},
    "worse": {"color": "#D55E00", "marker": "s"},
    "equivalent": {"color": "#555555", "marker": "D"},
}
_LOSS_TICKS = [-1, -0.3, -0.1, -0.03, 0, 0.03, 0.1, 0.3, 1]
_INCHES_PER_ROW = 0.175
_ROWS_PER_AXIS = 3  # the height that a panel's ticks and label take


class Row(NamedTuple):
    """A study's heading if it has no effect, and otherwise one of its effects."""

    text: str
    effect: Effect | None = None
    is_five_seed: bool = False


def rows_by_axis() -> dict[str, list[Row]]:
    """The rows of each panel, under the label of its axis."""
    panels: dict[str, list[Row]] = {}
    for name in CLAIMS.published:
        findings = report_of(name)
        decided = [effect for effect in effects_of(findings) if effect.verdict in DECIDED]
        if not decided:
            continue
        rows = panels.setdefault(_axis_label(findings), [])
        rows.append(Row(CLAIMS.studies[name].title))
        rows += [Row(_name(effect, findings), effect, findings.rule == 1) for effect in decided]
    return panels


def _name(effect: Effect, findings: Report) -> str:
    if effect in findings.interactions:
        return f"interaction of {effect.label}"
    if effect in findings.pooled:
        return f"{effect.arm}, pooled, against {effect.baseline}"
    if findings.design == "factorial":
        return effect.label
    return f"{effect.label}, against {effect.baseline}"


def _axis_label(findings: Report) -> str:
    if findings.unit == "nats per token":
        return "The study's measure of loss minus the baseline's, in nats per token (logarithmic beyond 0.03)"
    return f"{findings.title} minus the baseline's, in {findings.unit}"


def effects_png() -> bytes:
    panels = rows_by_axis()
    heights = [len(rows) for rows in panels.values()]
    with styled():
        figure = Figure(figsize=(10, 0.5 + _INCHES_PER_ROW * (sum(heights) + _ROWS_PER_AXIS * len(panels))))
        all_axes = figure.subplots(len(panels), 1, height_ratios=heights, squeeze=False)[:, 0]
        for axes, (label, rows) in zip(all_axes, panels.items(), strict=True):
            _draw(axes, label, rows)
        keys = [Line2D([], [], label=verdict, **look) for verdict, look in _LOOKS.items()]
        hollow = "hollow: five fixed seeds, tuned by grid point"
        keys.append(Line2D([], [], label=hollow, color="#555555", marker="o", markerfacecolor="white"))
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
        return png(figure)


def _draw(axes: Axes, label: str, rows: list[Row]) -> None:
    for place, row in enumerate(rows):
        if row.effect:
            look = _LOOKS[row.effect.verdict]
            face = "white" if row.is_five_seed else look["color"]
            axes.plot(row.effect.interval, [place, place], color=look["color"])
            axes.plot(row.effect.difference, place, markerfacecolor=face, markersize=5, **look)
    axes.axvline(0, color="#222222", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.text for row in rows], fontsize=8)
    for text, row in zip(axes.get_yticklabels(), rows, strict=True):
        if row.effect is None:
            text.set_fontweight("bold")
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=label)
    if "logarithmic" in label:
        axes.set_xscale("symlog", linthresh=0.03, linscale=0.6)
        axes.set_xticks(_LOSS_TICKS)
        axes.minorticks_off()
        axes.set_xlim(-2, 2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.tick_params(axis="x", labeltop=True)
