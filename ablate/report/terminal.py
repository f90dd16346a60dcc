"""A sweep's answer, as the terminal shows it."""

from rich.text import Text

from ablate.analysis.findings import Findings, LimitKind
from ablate.analysis.metrics import METRICS
from ablate.records.sweep_folder import SweepFolder
from ablate.report import tables
from ablate.terminal import table

_VERDICT_STYLES = {"better": "bold blue", "worse": "bold red", "equivalent": "green", "unstable": "bold magenta"}
# The limits that can make a verdict wrong, and those that say what was done. The report's pages have the rest.
_GRAVE: tuple[LimitKind, ...] = ("mixed_code", "mixed_precision", "seeds_added", "unequal_text", "repeated_text")
_ORDINARY: tuple[LimitKind, ...] = ("not_tuned", "matching")


def terminal_report(findings: Findings, folder: SweepFolder) -> Text:
    shown = [tables.verdicts(findings), tables.interactions(findings)]
    if findings.metric == "sensitivity":
        shown.append(tables.rates(findings))
    parts = [Text(findings.question, "bold"), Text(findings.answer)]
    for laid_out in shown:
        if laid_out.rows:
            parts += [Text(), _table(laid_out)]
    parts += [Text(), Text(tables.how_to_read(findings), "dim"), *_limits(findings)]
    return Text("\n").join([*parts, Text(f"Report: {folder.path / 'report.html'}")])


def _table(laid_out: tables.Table) -> Text:
    columns = {}
    for index, name in enumerate(laid_out.columns):
        styles = _VERDICT_STYLES if name == "verdict" else {}
        columns[name] = [Text(row[index], styles.get(row[index], "")) for row in laid_out.rows]
    return table(columns, numeric=laid_out.numeric)


def _limits(findings: Findings) -> list[Text]:
    if not findings.limit_kinds:  # a report of release fcb79f9
        return [Text(limit, "dim") for limit in findings.limits]
    grave = (*_GRAVE, "timing") if METRICS[findings.metric].timed else _GRAVE
    limits = list(zip(findings.limits, findings.limit_kinds, strict=True))
    ordinary = [Text(text, "dim") for text, kind in limits if kind in _ORDINARY]
    return ordinary + [Text(text, "yellow") for text, kind in limits if kind in grave]
