"""The report's tables of multipliers, predictions and transferred learning rates."""

from ablate.analysis.findings import Factor, Findings
from ablate.analysis.scale_wording import between
from ablate.analysis.wording import signed, span
from ablate.records.sweep_folder import labelled
from ablate.report.tables import Table


def multipliers(findings: Findings) -> Table:
    return Table.of(
        [
            {
                "arm": own.label,
                "worth, in FLOPs": _factor(own.per_flop),
                "in seconds": _factor(own.per_second),
                "run for run": _factor(own.per_run),
                "step time": _factor(own.step_time),
                "note": own.reason or ("extrapolated" if own.is_extrapolated else ""),
            }
            for own in findings.scale.multipliers
        ]
    )


def multiplier_trends(findings: Findings) -> Table:
    return Table.of(
        [
            {"arm": labelled(own.arm, own.condition), "change per tenfold": _factor(own.per_tenfold)}
            for own in findings.scale.trends
        ]
    )


def predictions(findings: Findings) -> Table:
    rows = []
    for own in findings.scale.predictions:
        name, late = labelled(own.arm, own.rung), "" if own.is_blind else "made after runs of this rung had begun"
        loss = [signed(own.loss), span(own.loss_interval), signed(own.measured_loss)]
        rows.append(_prediction(name, "loss", [cell.replace("+", "") for cell in loss], own.loss_held))
        rows[-1]["note"] = own.reason or late
        if own.difference is not None:
            difference = [signed(own.difference), span(own.difference_interval), signed(own.measured_difference)]
            rows.append(_prediction(name, "difference", difference, own.difference_held))
            rows[-1]["note"] = "the sign was wrong" if own.sign_held is False else ""
    return Table.of(rows)


def _prediction(name: str, figure: str, cells: list[str], held: bool | None) -> dict[str, str]:
    row = {"arm": name, "figure": figure} | dict(zip(("predicted", "interval", "measured"), cells, strict=True))
    return row | {"held": "" if held is None else "yes" if held else "no"}


def transfers(findings: Findings) -> Table:
    return Table.of(
        [
            {
                "arm": own.arm,
                "between": " and ".join(own.rungs),
                "best rates": " and ".join("none" if rate is None else f"{rate:g}" for rate in own.rates),
                "held": "yes" if own.held else "no",
            }
            for own in findings.scale.transfers
        ]
    )


def _factor(factor: Factor | None) -> str:
    return "" if factor is None else f"{factor.value:.2f}x ({between(factor)})"
