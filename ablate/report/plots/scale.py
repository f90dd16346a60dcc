"""The report's plots against scale: the effect along a ladder, loss by compute, worth, and the best learning rate."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from ablate.method.findings import CheckedPrediction, ComputePoint, Factor, Multiplier, Trend
from ablate.method.plan import labelled
from ablate.report.plots.panels import MANY_STYLES, MOST_PANELS, STYLES, Axis, Panel, Style, figure_of
from ablate.store.report import Report

_MOST_CONDITIONS = 6
_HOLLOW: Style = {"linestyle": "", "markerfacecolor": "white"}


def scale_figures(findings: Report) -> Iterator[tuple[str, Figure]]:
    if any(trend.x for trend in findings.trends):
        yield "ladder", ladder_figure(findings)
    if findings.scale.points:
        yield "compute", _compute(findings)
    if any(multiplier.per_flop for multiplier in findings.scale.multipliers):
        yield "worth", _worth(findings)
    rungs = {arm.rung for arm in findings.arms if arm.lr and arm.params_non_embedding}
    conditions = {arm.condition for arm in findings.arms}
    if len(rungs) > len(conditions) and any(arm.tuning and arm.tuning.best for arm in findings.arms):
        yield "best_rate", _best_rate(findings)


def _sizes(label: str, ticks: Sequence[float] = (), room: float = 1.0) -> Axis:
    return Axis(label, is_log=True, is_count=True, ticks=ticks, room=(room, room))


def _styles(findings: Report) -> dict[str, Style]:
    """A style for the baseline and as many arms as can be told apart."""
    names = dict.fromkeys(arm.name for arm in findings.arms if not arm.screened_out)
    return dict(zip(names, MANY_STYLES, strict=False))


def _draw_interval(panel: Panel, x: float, interval: tuple[float, float] | None, style: Style) -> None:
    if interval:
        panel.line([x, x], interval, {"color": style["color"]}, marker="_", markersize=7, linewidth=1.2)


def ladder_figure(findings: Report) -> Figure:
    """Each arm's effect along its ladder, and at the larger rungs that the ladder predicted."""
    return figure_of([_ladder(findings, trend) for trend in findings.trends[:MOST_PANELS]], share_y=True)


def _ladder(findings: Report, trend: Trend) -> Panel:
    predictions = _predictions(findings, trend)
    against = "training tokens" if trend.against == "tokens" else "non-embedding parameters"
    panel = Panel(
        _sizes(against, ticks=[*trend.x, *(size for size, _ in predictions)]),
        Axis(f"minus the baseline, {findings.unit}", level=0, margin=findings.margin),
        labelled(trend.arm, trend.condition),
    )
    effects = {effect.rung: effect for effect in findings.comparisons if effect.arm == trend.arm}

    def draw_effects(rungs: dict[str, float], style: Style, label: str) -> None:
        known = {rung: size for rung, size in rungs.items() if rung in effects and effects[rung].difference is not None}
        for rung, size in known.items():
            _draw_interval(panel, size, effects[rung].interval, style)
        panel.line(list(known.values()), [effects[rung].difference for rung in known], style, label)

    draw_effects(dict(zip(trend.rungs, trend.x, strict=True)), STYLES[0], "the ladder")
    for size, prediction in predictions:
        beside = size / 1.1  # so that its bar and the measured one do not overlap
        _draw_interval(panel, beside, prediction.difference_interval, STYLES[1])
        panel.line([beside], [prediction.difference], STYLES[1] | _HOLLOW, "predicted", marker="o")
        draw_effects({prediction.rung: size}, STYLES[0] | {"linestyle": "", "marker": "D"}, "measured there")
    return panel


def _predictions(findings: Report, trend: Trend) -> list[tuple[float, CheckedPrediction]]:
    """Each prediction for a trend's arm, with the size of its rung. The baseline's runs there give that size."""
    baselines = {arm.rung: arm for arm in findings.arms if arm.baseline and arm.condition == trend.condition}
    found = []
    for prediction in findings.scale.predictions:
        baseline = baselines.get(prediction.rung)
        if prediction.arm != trend.arm or baseline is None:
            continue
        flops = findings.scale.flops_of(baseline.rung, baseline.name)
        if flops is None:
            continue
        if trend.against == "tokens" and baseline.flops_per_token:
            found.append((flops / baseline.flops_per_token, prediction))
        elif baseline.params_non_embedding:
            found.append((baseline.params_non_embedding, prediction))
    return found


def _compute(findings: Report) -> Figure:
    """A row for each condition: the loss against FLOPs, and against seconds if the runs were timed."""
    points = findings.scale.points
    styles = _styles(findings)
    conditions = list(dict.fromkeys(point.condition for point in points))[:_MOST_CONDITIONS]
    costs = {"flops": "training FLOPs"}
    if any(point.seconds for point in points):
        costs["seconds"] = "seconds of training steps, on one device"
    panels = []
    for condition in conditions:
        of_condition = [point for point in points if point.condition == condition]
        for cost, label in costs.items():
            panel = Panel(_sizes(label), Axis(f"final loss, {findings.loss_unit}"), condition)
            for name, style in styles.items():
                of_arm = [point for point in of_condition if point.arm == name and getattr(point, cost)]
                known = sorted((getattr(point, cost), point.loss) for point in of_arm)
                panel.line([spent for spent, _ in known], [loss for _, loss in known], style, name)
            if cost == "flops":
                _draw_predicted_losses(panel, findings, of_condition)
            panels.append(panel)
    return figure_of(panels, columns=len(costs), height=0.6 + 3.2 * len(conditions), share_y="row")


def _draw_predicted_losses(panel: Panel, findings: Report, points: list[ComputePoint]) -> None:
    """Each stands a little to the right of what was then measured."""
    rungs = {point.rung for point in points}
    for place, (name, style) in enumerate(_styles(findings).items(), start=1):
        for prediction in findings.scale.predictions:
            flops = findings.scale.flops_of(prediction.rung, name)
            if prediction.arm == name and prediction.rung in rungs and flops:
                beside = flops * 1.06**place
                _draw_interval(panel, beside, prediction.loss_interval, style)
                panel.line([beside], [prediction.loss], style | _HOLLOW, marker="o", markersize=5)


def _worth(findings: Report) -> Figure:
    by_arm: dict[str, list[Multiplier]] = {}
    for multiplier in findings.scale.multipliers:
        if multiplier.per_flop:
            by_arm.setdefault(labelled(multiplier.arm, multiplier.condition), []).append(multiplier)
    panels = []
    for name, rungs in by_arm.items():
        flops = _sizes("the baseline's training FLOPs", ticks=[rung.flops for rung in rungs], room=1.5)
        panel = Panel(flops, Axis("worth, in times the compute", level=1), name)
        _draw_factors(panel, [(rung.flops / 1.03, rung.per_flop) for rung in rungs], STYLES[0], "in FLOPs")
        _draw_factors(panel, [(rung.flops * 1.03, rung.per_second) for rung in rungs], STYLES[1], "in seconds")
        panels.append(panel)
    return figure_of(panels[:MOST_PANELS], share_y=True)


def _draw_factors(panel: Panel, factors: Sequence[tuple[float, Factor | None]], style: Style, label: str) -> None:
    """An interval that goes on past the data ends in an arrow."""
    known = [(x, factor) for x, factor in factors if factor]
    panel.line([x for x, _ in known], [factor.value for _, factor in known], style, label)
    bar = {"color": style["color"], "linewidth": 1, "markevery": [1]}
    for x, factor in known:
        low, high = factor.interval
        panel.line([x, x], [factor.value, low or factor.value / 1.5], bar, marker="_" if low else "v")
        panel.line([x, x], [factor.value, high or factor.value * 1.5], bar, marker="_" if high else "^")


def _best_rate(findings: Report) -> Figure:
    """A hollow marker is a rate that was carried up from a smaller rung."""
    arms = [arm for arm in findings.arms if arm.lr and arm.params_non_embedding]
    conditions = list(dict.fromkeys(arm.condition for arm in arms))[:_MOST_CONDITIONS]
    sizes = {arm.rung: float(arm.params_non_embedding or 0) for arm in arms if arm.baseline}
    label = "non-embedding parameters"
    if len(set(sizes.values())) <= len(conditions) and findings.scale.points:  # a ladder over budgets
        sizes = {point.rung: point.flops for point in reversed(findings.scale.points)}
        label = "training FLOPs"
    arms = sorted((arm for arm in arms if arm.rung in sizes), key=lambda arm: sizes[arm.rung])
    panels = []
    for condition in conditions:
        panel = Panel(_sizes(label), Axis("best learning rate", is_log=True, room=(1.5, 1.5)), condition)
        for name, style in _styles(findings).items():
            of_arm = [arm for arm in arms if arm.name == name and arm.condition == condition]
            carried = [arm for arm in of_arm if arm.tuning is None]
            panel.line([sizes[arm.rung] for arm in of_arm], [arm.lr for arm in of_arm], style, name)
            panel.line([sizes[arm.rung] for arm in carried], [arm.lr for arm in carried], style | _HOLLOW, markersize=7)
        panels.append(panel)
    return figure_of(panels, share_y=True)
