"""A sweep's answer, as the terminal shows it."""

from rich.text import Text

from ablate.analysis.findings import Findings, LimitKind
from ablate.analysis.ledger import Ledger
from ablate.analysis.metrics import METRICS
from ablate.analysis.wording import signed, size, span
from ablate.records.sweep_folder import SweepFolder
from ablate.report import scale_tables, tables
from ablate.tables import table

_VERDICT_STYLES = {"better": "bold blue", "worse": "bold red", "equivalent": "green", "unstable": "bold magenta"}
# The limits that can make a verdict wrong, and those that say what was done. The report's pages have the rest.
_GRAVE: tuple[LimitKind, ...] = (
    "mixed_code",
    "mixed_precision",
    "seeds_added",
    "unstable",
    "unequal_text",
    "repeated_text",
    "stopped",
)
_ORDINARY: tuple[LimitKind, ...] = (
    "not_tuned",
    "matching",
    "screening",
    "carried_rate",
    "ideas_tried",
    "unsolved_rate",
)


def terminal_report(findings: Findings, folder: SweepFolder) -> Text:
    # The answer has what the notes say.
    shown = [tables.verdicts(findings).without("SD", "note"), tables.interactions(findings).without("note")]
    if any(multiplier.per_flop or multiplier.per_flop_bound for multiplier in findings.scale.multipliers):
        shown.append(scale_tables.multipliers(findings).without("step time", "note"))
    shown.append(scale_tables.predictions(findings).without("note"))
    if findings.metric == "sensitivity":
        shown.append(tables.rates(findings))
    parts = [Text(findings.question, "bold"), Text("\n\n".join(findings.paragraphs))]
    for laid_out in shown:
        if laid_out.rows:
            parts += [Text(), _table(laid_out)]
    parts += [Text(), Text(tables.how_to_read(findings), "dim"), *_limits(findings)]
    return Text("\n").join([*parts, Text(f"Report: {folder.path / 'report.html'}")])


def look_table(ledger: Ledger, seeds: int) -> Text:
    """Where each comparison stands after a look, and how its interval has narrowed."""
    rows = []
    for contrast, standing in ledger.standings.items():
        result = standing.result
        name = f"{contrast.name}, pooled" if contrast.kind == "pooled" else contrast.label
        halves = [size((high - low) / 2) for _, low, high in standing.looks[-3:]]
        rows.append(
            {
                f"after {seeds} seeds": name,
                "difference": signed(result.difference),
                "interval": span(result.interval),
                "half its width": " > ".join(halves),
                "verdict": "open" if standing.is_open else result.verdict,
            }
        )
    laid_out = tables.Table.of(rows)
    return _table(laid_out, numeric=[name in ("difference", "interval") for name in laid_out.columns])


def _table(laid_out: tables.Table, numeric: list[bool] | None = None) -> Text:
    columns = {}
    for index, name in enumerate(laid_out.columns):
        styles = _VERDICT_STYLES if name == "verdict" else {}
        columns[name] = [Text(row[index], styles.get(row[index], "")) for row in laid_out.rows]
    return table(columns, numeric=numeric or laid_out.numeric)


def _limits(findings: Findings) -> list[Text]:
    if not findings.limit_kinds:  # a report of release fcb79f9
        return [Text(limit, "dim") for limit in findings.limits]
    grave = (*_GRAVE, "timing") if METRICS[findings.metric].timed else _GRAVE
    limits = list(zip(findings.limits, findings.limit_kinds, strict=True))
    ordinary = [Text(text, "dim") for text, kind in limits if kind in _ORDINARY]
    return ordinary + [Text(text, "yellow") for text, kind in limits if kind in grave]
