"""The plot of a coordinate check."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from ablate.analysis.coordinates import TITLES, Coordinates
from ablate.report.panels import log_scale, png, short, styled

_MOST_NAMED = 6  # in a panel


def coordinate_plot(measured: Sequence[Coordinates], title: str) -> bytes:
    """A row for each axis, and a line for each layer or matrix. One that is not level is orange and dashed."""
    with styled():
        figure = Figure((12, 3.2 * len(measured)))
        figure.suptitle(short(f"{title}: every line should be level", 150, 1))
        for row, coordinates in zip(figure.subplots(len(measured), len(TITLES), squeeze=False), measured, strict=True):
            for axes, (quantity, name) in zip(row, TITLES.items(), strict=True):
                lines = [size for size in coordinates.sizes if size.quantity == quantity]
                lines.sort(key=lambda line: -abs(coordinates.slope(line)))
                for rank, line in enumerate(lines):
                    colour, dashes = ("#D55E00", "--") if coordinates.is_off(line) else ("#0072B2", "-")
                    marker, label = ("osD^v*"[rank], short(line.name, 28, 1)) if rank < _MOST_NAMED else ("", None)
                    axes.plot(coordinates.x, line.values, dashes, color=colour, marker=marker, lw=1, label=label)
                axes.set(title=name, xlabel=coordinates.axis, xscale="log")
                axes.set_xticks(coordinates.x, list(map(str, coordinates.x)))
                axes.minorticks_off()
                log_scale(axes, "y")
                low, high = axes.get_ylim()
                axes.set_ylim(low / 4, high * 1.5)  # room for the legend
                if lines:
                    axes.legend(fontsize=6.5, frameon=False, loc="lower left", ncols=2)
        return png(figure)
