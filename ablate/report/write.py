"""A sweep's report: JSON, CSV, Markdown with its plots, and one self-contained page."""

import base64
import csv
import io
import re
from collections.abc import Container
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from rich.text import Text

from ablate.analysis.arms import Runs, choose_metric, gather
from ablate.analysis.curves import read_curves
from ablate.analysis.findings import Findings
from ablate.analysis.judge import findings as judge
from ablate.records.files import remove, staged, write_text
from ablate.records.sweep import SweepFolder
from ablate.report import tables
from ablate.report.panels import MOST_PANELS
from ablate.report.plots import draw_all
from ablate.report.tables import Table
from ablate.terminal import table

_VERDICT_STYLES = {"better": "bold blue", "worse": "bold red", "equivalent": "green", "unstable": "bold magenta"}


@dataclass(frozen=True)
class _Section:
    title: str
    text: str
    table: Table | None = None
    plot: str | None = None


def write_report(folder: SweepFolder) -> Findings:
    """From whatever has been trained so far."""
    sweep = folder.record()
    runs = folder.runs(sweep)
    metric = choose_metric(runs, sweep.metric)
    arms = gather(sweep, runs, metric)
    findings = judge(sweep, arms, metric)
    shown = {(it.arm.rung, it.arm.name): it.confirming if any(it.confirming) else it.at_chosen_rate for it in arms}
    plots = draw_all(findings, {key: [run and read_curves(run, metric) for run in it] for key, it in shown.items()})

    for name, png in plots.items():
        with staged(folder.plot(name)) as draft:
            draft.write_bytes(png)
    for outdated in set(folder.plots()) - set(map(folder.plot, plots)):
        remove(outdated)
    sections = _sections(findings, plots)
    encoded = {name: base64.b64encode(png).decode() for name, png in plots.items()}
    for name in ("report.md", "report.html"):
        page = _TEMPLATES.get_template(name).render(findings=findings, sections=sections, plots=encoded)
        write_text(folder.path / name, page)
    write_text(folder.path / "report.csv", _csv(runs))
    findings.write(folder.path / "report.json")
    return findings


def _sections(findings: Findings, plots: Container[str | None]) -> list[_Section]:
    seeds = "Thin lines are seeds, the thick line is their mean, and markers are the mean on the validation text."
    first = f" Only the first {MOST_PANELS} arms are drawn." * (len(findings.comparisons) > MOST_PANELS)
    grids = {tuple(arm.tuning.grid) for arm in findings.arms if arm.tuning}
    grid = ", ".join(f"{lr:g}" for lr in next(iter(grids))) if len(grids) == 1 else "each rung's first grid"
    forest = " In the plot, circles are seeds and the grey band is the margin." * bool(findings.comparisons)
    sections = [
        _Section("Verdicts", tables.how_to_read(findings) + forest, tables.verdicts(findings), "forest"),
        _Section(
            "Interactions",
            "The effect of the factors together, less what their separate effects add up to.",
            tables.interactions(findings),
        ),
        _Section(
            "Along the ladder",
            "Each rung is a study of its own. The slopes' intervals hold at 95% together, apart from the verdicts'. "
            "Anything beyond the last rung is extrapolation.",
            tables.trends(findings),
            "ladder",
        ),
        _Section("Loss", f"{seeds} A cross at the top is a divergence.{first}", plot="loss"),
        _Section("Paired difference", f"Each seed's loss less the baseline's on that seed. {seeds}", plot="difference"),
        _Section("Gradient norm", "Thin lines are each seed's peaks, and the thick line the mean.", plot="grad_norm"),
        _Section(
            "Learning rate",
            "A ring marks the best rate, and a cross a run that diverged or learned nothing. "
            "Sensitivity is the mean loss above the best (Wortsman et al. 2023), with a loss capped at its initial "
            f"value, over {grid}. It cannot be compared across grids.",
            tables.rates(findings),
            "rates",
        ),
        _Section(
            "Attention logits against the rate",
            "The largest in any layer, step and seed, before any cap. A cross marks a rate at which a run diverged.",
            plot="logit_by_rate",
        ),
        _Section(
            "Stability",
            "Medians over the seeds. A spike score is the percentage of steps at least 7 SD from the mean of the "
            "window before them (OLMo 2). A cap is active from half its value on.",
            tables.stability(findings),
            "max_logit",
        ),
        _Section("Log Z", "The mean log of the softmax's denominator, which z-loss holds near 0.", plot="log_z"),
        _Section("Accuracy", "On the answers of the validation sequences.", plot="accuracy"),
        _Section(
            "Past the training length",
            "The dotted line is where training ended. Every point of a loss curve scores the same tokens. An arm "
            "whose line stops there cannot extrapolate, and one with no line has not been evaluated.",
            tables.long_context(findings) if "by_position" in plots else None,
            "by_position",
        ),
        _Section("Quality against the cache", "Lower and further left is better.", plot="kv_bytes"),
        _Section(
            "Cost",
            "Speed is the median over training steps, as the runs shared the machine. It is no benchmark.",
            tables.costs(findings),
        ),
        _Section("The arms", "What each arm changes.", tables.definitions(findings)),
    ]
    return [it for it in sections if it.plot in plots or (it.table and it.table.rows)]


def terminal_report(findings: Findings, folder: SweepFolder) -> Text:
    shown = [tables.verdicts(findings), tables.interactions(findings)]
    shown += [tables.rates(findings)] * (findings.metric == "sensitivity")
    parts = [Text(findings.question, "bold"), Text(findings.answer)]
    for laid_out in filter(lambda it: it.rows, shown):
        columns = {
            name: [Text(row[i], _VERDICT_STYLES.get(row[i], "") * (name == "verdict")) for row in laid_out.rows]
            for i, name in enumerate(laid_out.columns)
        }
        parts += [Text(), table(columns, numeric=laid_out.numeric)]
    parts += [Text(), Text(tables.how_to_read(findings), "dim")]
    parts += [Text(limit, "dim") for limit in findings.limits if limit.startswith(("Not ", "Matched", "This sweep"))]
    return Text("\n").join([*parts, Text(f"Report: {folder.path / 'report.html'}")])


def _csv(runs: Runs) -> str:
    """A row for each run, tuning runs and diverged runs included."""
    planned = ("arm", "rung", "stage", "seed", "lr")
    measured = ("status", "val_loss", "val_bits_per_byte", "params", "params_non_embedding", "flops_per_token")
    measured_too = ("kv_bytes_per_token", "tokens", "tokens_per_s", "peak_memory_bytes", "kernel")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    measures = sorted({key for _, found in runs if found for key in found[1].measures})
    writer.writerow([*planned, *measured, *measured_too, *measures, "run"])
    for entry, found in runs:
        cells = [getattr(entry, key) for key in planned]
        cells += [getattr(found[1], key) for key in measured + measured_too] if found else ["queued"] + [None] * 10
        cells += [found and found[1].measures.get(key) for key in measures]
        # A spreadsheet would run text that starts like a formula.
        cells = [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell for cell in cells]
        writer.writerow([*cells, found[0].path.name if found else None])
    return text.getvalue()


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


_TEMPLATES = Environment(
    loader=PackageLoader("ablate.report"),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["md"] = markdown_text
