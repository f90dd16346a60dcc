"""The curves of any groups of runs, over each other."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ablate.analysis.curves import Curves
from ablate.report.panels import MANY_STYLES, WIDTH, at_top, draw_seeds, log_scale, png, short, styled, zoom_in


def overlay_plot(groups: Mapping[str, Sequence[Curves]], unit: str) -> bytes:
    """Thin lines are runs, thick lines their mean, and markers the validation loss. A cross is a divergence."""
    with styled():
        figure = Figure((WIDTH, 4.2))
        loss, gradient = figure.subplots(1, 2, width_ratios=(3, 2))
        styles = MANY_STYLES[: len(groups)]
        for runs, style in zip(groups.values(), styles, strict=True):
            draw_seeds(loss, [run.train_loss for run in runs], [run.val_loss for run in runs], style)
            draw_seeds(gradient, [run.grad_norm for run in runs], [], style)
            ends = np.array([run.train_loss.tokens[-1] for run in runs if run.diverged])
            loss.plot(ends, np.full(len(ends), 0.97), "x", color=style["color"], ms=8, **at_top(loss))
        zoom_in([loss])
        log_scale(gradient, "y")
        for axes, label in ((loss, f"loss, {unit}"), (gradient, "gradient norm before clipping")):
            axes.set(xlabel="tokens", ylabel=label)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        handles = [Line2D([], [], **style) for style in styles]
        names = [short(name, 60, 1) for name in groups]
        figure.legend(handles, names, loc="outside upper center", ncols=2, frameon=False)
        return png(figure)
