"""What the plots have in common: their look, and the layout of arms in panels.

Colours are Okabe and Ito's, and never carry a meaning alone. Past a few arms, each gets a panel of its own
beside the baseline.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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

MOST_PANELS = 48
_MOST_IN_ONE_PANEL = 4  # besides the baseline
WIDTH = 9.0
BASELINE: dict[str, Any] = {"color": "#222222", "linestyle": "-", "marker": "o"}
STYLES: list[dict[str, Any]] = [
    {"color": "#0072B2", "linestyle": "--", "marker": "s"},
    {"color": "#D55E00", "linestyle": "-.", "marker": "^"},
    {"color": "#009E73", "linestyle": ":", "marker": "D"},
    {"color": "#CC79A7", "linestyle": (0, (6, 1, 1, 1, 1, 1)), "marker": "v"},
]
_MORE_COLOURS = ("#E69F00", "#56B4E9", "#777777", "#882255", "#117733", "#332288", "#999933")
MANY_STYLES = [BASELINE, *STYLES, *(STYLES[(n + 1) % 4] | {"color": colour} for n, colour in enumerate(_MORE_COLOURS))]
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


@contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_LOOK), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such a name in full
        yield


def _layout(findings: Findings) -> list[_Panel]:
    panels = []
    for baseline in (arm for arm in findings.arms if arm.baseline):
        others = [arm for arm in findings.arms if arm.rung == baseline.rung and not arm.baseline]
        if len(others) <= _MOST_IN_ONE_PANEL:
            panels.append(_Panel(baseline.rung, baseline, others))
        else:
            panels += [_Panel(arm.label, baseline, [arm]) for arm in others]
    return panels[:MOST_PANELS]


def _columns(panels: int) -> int:
    return min(panels, 3 if panels <= 9 else 4)


def grid(n: int, xlabel: str, ylabel: str, *, shared: bool) -> tuple[Figure, list[Axes]]:
    columns = _columns(n)
    rows = math.ceil(n / columns)
    figure = Figure((WIDTH, 3.8 if n == 1 else 1.0 + 2.0 * rows))
    cells = list(figure.subplots(rows, columns, squeeze=False, sharey=shared).flat)
    for spare in cells[n:]:
        spare.remove()
    figure.supxlabel(xlabel, fontsize=9)
    figure.supylabel(ylabel, fontsize=9)
    return figure, cells[:n]


def panels_of(findings: Findings, draw: Draw, xlabel: str, ylabel: str, *, zoom: bool = False) -> Figure:
    panels = _layout(findings)
    one_rung = len({panel.baseline.rung for panel in panels}) == 1
    figure, cells = grid(len(panels), xlabel, ylabel, shared=one_rung)
    for axes, panel in zip(cells, panels, strict=True):
        axes.set_title(short(panel.title, 30 if _columns(len(panels)) < 4 else 25))
        if xlabel == "tokens":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.xaxis.set_major_locator(MaxNLocator(8 if len(panels) == 1 else 4))
        for arm, style in zip([panel.baseline, *panel.arms], [BASELINE, *STYLES], strict=False):
            draw(axes, arm, panel.baseline, style)
    if zoom and one_rung:
        zoom_in(cells)
    elif zoom:
        for axes in cells:
            zoom_in([axes])
    first = panels[0]
    apart = first.title != first.baseline.rung
    names = [first.baseline.name, *(["the panel's arm"] if apart else (arm.name for arm in first.arms))]
    handles = [Line2D([], [], **style) for style in [BASELINE, *STYLES][: len(names)]]
    labels = [short(name, 40) for name in names]
    across = 5 if sum(map(len, names)) < 80 else 2
    figure.legend(handles, labels, loc="outside upper center", ncols=across, frameon=False)
    return figure


def draw_seeds(
    axes: Axes, lines: list[Series], dots: list[Series], style: Style, thin: list[Series] | None = None
) -> None:
    """Each seed thinly, and their mean for as long as all of them last."""
    for series in thin or lines:
        axes.plot(series.tokens, series.values, color=style["color"], linewidth=0.6, alpha=0.25)
    if lines:
        axes.plot(*mean_of(lines), **{**style, "marker": ""}, linewidth=1.5)
    if dots:
        axes.plot(*mean_of(dots), **{**style, "linestyle": ""}, markeredgecolor="white", markersize=6.5, zorder=3)


def mean_of(runs: Sequence[Series]) -> tuple[np.ndarray, np.ndarray]:
    shortest = min(runs, key=lambda series: len(series.tokens)).tokens
    return shortest, np.mean([series.values[: len(shortest)] for series in runs], axis=0)


def zoom_in(cells: Sequence[Axes]) -> None:
    """Fit the view to what follows the first tenth of training, whose fall would flatten the rest."""
    lines = [
        np.asarray(line.get_ydata(), dtype=float) for axes in cells for line in axes.lines if line.get_marker() != "x"
    ]
    shown = np.concatenate([np.zeros(0), *(line[len(line) // 10 :] for line in lines)])
    if (shown := shown[np.isfinite(shown)]).size:
        low, high = shown.min(), min(shown.max(), np.median(shown) + 6)  # a run that blows up leaves the plot
        if high > low:
            cells[0].set_ylim(low - 0.05 * (high - low), high + 0.08 * (high - low))


def log_scale(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_data_interval()
    wide = LogLocator(subs=(1, 3) if 0 < high < 500 * low else (1,))
    axis.set_major_locator(MaxNLocator(4) if 0 < high < 5 * low else wide)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def at_top(axes: Axes) -> dict[str, Any]:
    return {"transform": axes.get_xaxis_transform()}


def short(text: str, width: int, lines: int = 2) -> str:
    wrapped = textwrap.wrap(text, width)
    return "\n".join(wrapped[:lines]) + ("…" if len(wrapped) > lines else "")


def png(figure: Figure, colours: int = 128) -> bytes:
    from PIL import Image

    drawn, small = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png", dpi=130)
    # A palette makes the file a third of the size, which matters for reports that are committed.
    Image.open(drawn).convert("RGB").quantize(colours, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return small.getvalue()
