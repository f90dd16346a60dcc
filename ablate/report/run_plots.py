"""Plots of one run: its evaluation past the training length, and its heat maps."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ablate.records.measures import LAYER_SIGNALS, by_layer
from ablate.records.run import Evaluations, Row
from ablate.records.signs import has_diverged
from ablate.report.panels import BASELINE, STYLES, WIDTH, Style, log_scale, png, short, styled

TITLES = {
    "grad_norm": "gradient norm",
    "residual_rms": "residual RMS",
    "update_ratio": "update / weight",
    "max_logit": "max attention logit",
    "attention_entropy": "attention entropy",
}


def evaluation_plot(evaluations: Evaluations) -> bytes:
    with styled():
        figure = Figure((WIDTH, 3.8))
        axes, styles = figure.subplots(), [BASELINE, *STYLES]
        for index, (name, curve) in enumerate(evaluations.curves.items()):
            label = "as trained" if name == "none" else name.replace("none_", "as trained, ")
            axes.plot(curve.x, np.array(curve.y, dtype=float), **styles[index % len(styles)], label=label)
            axes.set(xlabel=curve.x_name, ylabel=curve.y_name)
        axes.axvline(curve.trained_to, color="#666666", linestyle=":", linewidth=1, label="trained up to here")
        axes.legend(frameon=False)
        return png(figure)


def forks_plot(parent: Sequence[Row], forks: Mapping[str, Sequence[Row]]) -> bytes:
    """Each fork over its parent. A cross marks where a run stopped being finite."""
    panels = {"train/loss": "loss", "train/grad_norm": "gradient norm"}
    if any(row.get("probe/max_logit") for rows in (parent, *forks.values()) for row in rows):
        panels["probe/max_logit"] = TITLES["max_logit"]
    names = list(forks)
    groups = [names[start : start + len(STYLES)] for start in range(0, len(names), len(STYLES))] or [[]]
    with styled():
        figure = Figure((WIDTH, 3.4 * len(groups)))
        for band, group in zip(figure.subfigures(len(groups), 1, squeeze=False)[:, 0], groups, strict=True):
            for axes, (key, title) in zip(band.subplots(1, len(panels)), panels.items(), strict=True):
                _curve(axes, parent, key, "the parent", BASELINE | {"color": "#999999", "linewidth": 2.2})
                for name, style in zip(group, STYLES, strict=False):
                    _curve(axes, forks[name], key, short(name, 55), style | {"linewidth": 1.2})
                axes.set(xlabel="step", title=title)
                log_scale(axes, "y")
            band.legend(*band.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        return png(figure)


def _curve(axes: Axes, rows: Sequence[Row], key: str, label: str, style: Style) -> None:
    points = [(row["step"], row[key]) for row in rows if (row.get(key) or 0) > 0]
    look: Style = {**style, "marker": None}
    axes.plot([step for step, _ in points], [value for _, value in points], **look, label=label)
    if points and has_diverged(rows[-1]):
        axes.plot(*points[-1], marker="x", markersize=8, color=style["color"])


def heat_maps(rows: Sequence[Row], against: Sequence[Row] | None, marked_step: int | None) -> bytes:
    """The loss, the gradient norm and each signal by layer and step, with the other run beside on one scale."""
    runs = {"this run": rows} | ({"the other run": against} if against else {})
    signals = [signal for signal in LAYER_SIGNALS if np.isfinite(by_layer(rows, signal)[2]).any()]
    with styled():
        figure = Figure((WIDTH, 3.2 + 1.25 * len(signals)))
        cells = figure.subplots(2 + len(signals), len(runs), sharex=True, sharey="row", squeeze=False)
        for column, (name, run) in zip(cells.T, runs.items(), strict=True):
            column[0].set_title(name if against else "")
            column[-1].set_xlabel("step")
            for axes, key in zip(column, ("train/loss", "train/grad_norm"), strict=False):
                values = np.array([row[key] for row in run], dtype=float)
                axes.plot([row["step"] for row in run], values, color="#222222", linewidth=0.8)
                log_scale(axes, "y")
        cells[0, 0].set_ylabel("loss")
        cells[1, 0].set_ylabel("gradient norm")
        for line, signal in zip(cells[2:], signals, strict=True):
            _heat_map(figure, line, signal, list(runs.values()))
        if marked_step:
            for axes in cells[:, 0]:
                axes.axvline(marked_step, color="#D55E00", linestyle="--", linewidth=1.2, label="moved first")
            cells[0, 0].legend(frameon=False, loc="upper right")
        return png(figure, colours=256)


def _heat_map(figure: Figure, line: Sequence[Axes], signal: str, runs: Sequence[Sequence[Row]]) -> None:
    found = [by_layer(run, signal) for run in runs]
    known = np.concatenate([values[np.isfinite(values)] for _, _, values in found])
    low = max(known.min(), known.max() * 1e-8, 1e-12)
    high = max(known.max(), 2e-12)
    scale = {"vmin": 0, "vmax": high} if signal == "attention_entropy" else {"norm": LogNorm(low, high, clip=True)}
    for axes, (steps, layers, values) in zip(line, found, strict=True):
        if values.size:
            spread = np.full((max(layers) + 1, len(steps)), np.nan)
            spread[layers] = values.T
            mesh = axes.pcolormesh([0, *steps], np.arange(len(spread) + 1) - 0.5, spread, cmap="viridis", **scale)
        axes.grid(False)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    line[0].set_ylabel("layer")
    bar = figure.colorbar(mesh, ax=list(line), pad=0.01, aspect=7, format=FuncFormatter(lambda value, _: f"{value:g}"))
    bar.ax.minorticks_off()
    bar.set_label(TITLES[signal].replace(" ", "\n", 1))
