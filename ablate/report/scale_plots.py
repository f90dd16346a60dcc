"""The report's plots against scale: loss by FLOPs and by time, the multiplier, and the best learning rate."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ablate.analysis.findings import Factor, Findings, Multiplier
from ablate.records.sweep_folder import labelled
from ablate.report.panels import MANY_STYLES, MOST_PANELS, STYLES, WIDTH, Style, grid, log_scale, short
from ablate.terminal import count

_MOST_CONDITIONS = 6


def scale_figures(findings: Findings) -> Iterator[tuple[str, Figure]]:
    if findings.scale.points:
        yield "compute", _compute(findings)
    if any(multiplier.per_flop for multiplier in findings.scale.multipliers):
        yield "worth", _worth(findings)
    rungs = {arm.rung for arm in findings.arms if arm.lr and arm.params_non_embedding}
    conditions = {arm.condition for arm in findings.arms}
    if len(rungs) > len(conditions) and any(arm.tuning and arm.tuning.best for arm in findings.arms):
        yield "best_rate", _best_rate(findings)


def _styles(findings: Findings) -> dict[str, Style]:
    """A style for the baseline and as many arms as can be told apart."""
    names = dict.fromkeys(arm.name for arm in findings.arms if not arm.screened_out)
    return dict(zip(names, MANY_STYLES, strict=False))


def _log_x(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.xaxis.get_data_interval()
    ticks = [1]
    if high < 6 * low:
        ticks = [1, 2, 3, 5, 7]
    elif high < 50 * low:
        ticks = [1, 2, 5]
    axes.xaxis.set_major_locator(LogLocator(subs=ticks))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: count(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _compute(findings: Findings) -> Figure:
    points, styles = findings.scale.points, _styles(findings)
    conditions = list(dict.fromkeys(point.condition for point in points))[:_MOST_CONDITIONS]
    costs = {"flops": "training FLOPs"}
    if any(point.seconds for point in points):
        costs["seconds"] = "seconds of training steps, on one device"
    figure = Figure((WIDTH, 0.6 + 3.2 * len(conditions)))
    rows = figure.subplots(len(conditions), len(costs), squeeze=False, sharey="row")
    for row, condition in zip(rows, conditions, strict=True):
        for axes, (key, label) in zip(row, costs.items(), strict=True):
            for name, style in styles.items():
                of_arm = [point for point in points if (point.arm, point.condition) == (name, condition)]
                known = sorted((getattr(point, key), point.loss) for point in of_arm if getattr(point, key))
                axes.plot([cost for cost, _ in known], [loss for _, loss in known], **style, label=short(name, 30, 1))
            axes.set(xlabel=label, title=short(condition, 40, 1))
            _log_x(axes)
        row[0].set_ylabel(f"final loss, {findings.loss_unit}")
        _draw_predictions(row[0], findings, condition)
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _draw_predictions(axes: Axes, findings: Findings, condition: str) -> None:
    """Each stands a little to the right of what was then measured."""
    styles = _styles(findings)
    rungs = {point.rung for point in findings.scale.points if point.condition == condition}
    for prediction in findings.scale.predictions:
        flops = findings.scale.flops_of(prediction.rung, prediction.arm)
        if prediction.rung not in rungs or prediction.arm not in styles:
            continue
        if flops and prediction.loss and prediction.loss_interval:
            x = flops * 1.06 ** (1 + list(styles).index(prediction.arm))
            axes.plot([x, x], prediction.loss_interval, color=styles[prediction.arm]["color"], linewidth=1, marker="_")
            axes.plot(
                x, prediction.loss, "o", color=styles[prediction.arm]["color"], markerfacecolor="white", markersize=5
            )


def _worth(findings: Findings) -> Figure:
    by_arm: dict[str, list[Multiplier]] = {}
    for multiplier in findings.scale.multipliers:
        if multiplier.per_flop:
            by_arm.setdefault(labelled(multiplier.arm, multiplier.condition), []).append(multiplier)
    shown = list(by_arm.items())[:MOST_PANELS]
    figure, cells = grid(len(shown), "the baseline's training FLOPs", "worth, in times the compute", shared=True)
    for axes, (name, rungs) in zip(cells, shown, strict=True):
        axes.axhline(1, color="#222222", linewidth=1)
        _draw_factors(axes, [(rung.flops / 1.03, rung.per_flop) for rung in rungs], STYLES[0], "in FLOPs")
        _draw_factors(axes, [(rung.flops * 1.03, rung.per_second) for rung in rungs], STYLES[1], "in seconds")
        axes.set(title=short(name, 30), xscale="log", xlim=(rungs[0].flops / 1.5, rungs[-1].flops * 1.5))
        axes.set_xticks([rung.flops for rung in rungs], [count(rung.flops) for rung in rungs])
        axes.minorticks_off()
    figure.legend(*cells[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _draw_factors(axes: Axes, factors: Sequence[tuple[float, Factor | None]], style: Style, label: str) -> None:
    """An interval that goes on past the data ends in an arrow."""
    known = [(x, factor) for x, factor in factors if factor]
    if known:
        axes.plot([x for x, _ in known], [factor.value for _, factor in known], **style, label=label)
    for x, factor in known:
        for end, open_end, arrow in zip(factor.interval, (factor.value / 1.5, factor.value * 1.5), "v^", strict=True):
            marker = "_" if end else arrow
            axes.plot([x, x], [factor.value, end or open_end], color=style["color"], marker=marker, markevery=[1], lw=1)


def _best_rate(findings: Findings) -> Figure:
    arms = [arm for arm in findings.arms if arm.lr and arm.params_non_embedding]
    styles = _styles(findings)
    sizes = {arm.rung: float(arm.params_non_embedding or 0) for arm in arms if arm.baseline}
    label = "non-embedding parameters"
    conditions = list(dict.fromkeys(arm.condition for arm in arms))[:_MOST_CONDITIONS]
    if len(set(sizes.values())) <= len(conditions) and findings.scale.points:  # a ladder over budgets
        sizes = {point.rung: point.flops for point in reversed(findings.scale.points)}
        label = "training FLOPs"
    figure, cells = grid(len(conditions), label, "best learning rate", shared=True)
    for axes, condition in zip(cells, conditions, strict=True):
        for name, style in styles.items():
            of_arm = [arm for arm in arms if (arm.name, arm.condition) == (name, condition) and arm.rung in sizes]
            of_arm.sort(key=lambda arm: sizes[arm.rung])
            axes.plot(
                [sizes[arm.rung] for arm in of_arm], [arm.lr or 0 for arm in of_arm], **style, label=short(name, 30, 1)
            )
            carried = [arm for arm in of_arm if arm.tuning is None]
            hollow = {**style, "linestyle": "", "markerfacecolor": "white", "markersize": 7}
            axes.plot([sizes[arm.rung] for arm in carried], [arm.lr or 0 for arm in carried], **hollow)
        axes.set_title(short(condition, 40, 1))
        _log_x(axes)
    rates = [arm.lr for arm in arms if arm.lr]
    log_scale(cells[0], "y")
    cells[0].set_ylim(min(rates) / 1.5, max(rates) * 1.5)
    figure.legend(*cells[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure
