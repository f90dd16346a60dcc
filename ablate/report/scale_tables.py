"""The report's tables of multipliers, predictions and transferred learning rates."""

from ablate.analysis.findings import Factor, Findings, Multiplier
from ablate.analysis.scale_wording import between, bounded
from ablate.analysis.wording import signed, span
from ablate.records.sweep_folder import labelled
from ablate.report.tables import Table


def multipliers(findings: Findings) -> Table:
    return Table.of(
        [
            {
                "arm": multiplier.label,
                "worth, in FLOPs": worth_in_flops(multiplier),
                "in seconds": _factor(multiplier.per_second),
                "run for run": _factor(multiplier.per_run),
                "step time": _factor(multiplier.step_time),
                "note": multiplier.reason or ("extrapolated" if multiplier.is_extrapolated else ""),
            }
            for multiplier in findings.scale.multipliers
        ]
    )


def worth_in_flops(multiplier: Multiplier) -> str:
    return bounded(multiplier.per_flop_bound) if multiplier.per_flop_bound else _factor(multiplier.per_flop)


def multiplier_trends(findings: Findings) -> Table:
    return Table.of(
        [
            {"arm": labelled(trend.arm, trend.condition), "change per tenfold": _factor(trend.per_tenfold)}
            for trend in findings.scale.trends
        ]
    )


def predictions(findings: Findings) -> Table:
    rows = []
    for prediction in findings.scale.predictions:
        name = labelled(prediction.arm, prediction.rung)
        late = "" if prediction.is_blind else "made after runs of this rung had begun"
        loss = [signed(prediction.loss), span(prediction.loss_interval), signed(prediction.measured_loss)]
        rows.append(_prediction(name, "loss", [cell.replace("+", "") for cell in loss], prediction.loss_held))
        rows[-1]["note"] = prediction.reason or late
        if prediction.difference is not None:
            difference = [
                signed(prediction.difference),
                span(prediction.difference_interval),
                signed(prediction.measured_difference),
            ]
            rows.append(_prediction(name, "difference", difference, prediction.difference_held))
            rows[-1]["note"] = "the sign was wrong" if prediction.sign_held is False else ""
    return Table.of(rows)


def _prediction(name: str, figure: str, cells: list[str], held: bool | None) -> dict[str, str]:
    row = {"arm": name, "figure": figure} | dict(zip(("predicted", "interval", "measured"), cells, strict=True))
    return row | {"held": {None: "", True: "yes", False: "no"}[held]}


def transfers(findings: Findings) -> Table:
    return Table.of(
        [
            {
                "arm": transfer.arm,
                "between": " and ".join(transfer.rungs),
                "best learning rates": " and ".join("none" if rate is None else f"{rate:g}" for rate in transfer.rates),
                "held": "yes" if transfer.held else "no",
            }
            for transfer in findings.scale.transfers
        ]
    )


def _factor(factor: Factor | None) -> str:
    return "" if factor is None else f"{factor.value:.2f}x ({between(factor)})"
