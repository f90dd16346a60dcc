"""A sweep's report: JSON, CSV, Markdown with its plots, and one self-contained page."""

import base64
import errno
import logging
from collections.abc import Container, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from ablate.analysis.arms import Runs
from ablate.analysis.curves import read_curves
from ablate.analysis.findings import Findings
from ablate.records.files import remove, staged, write_text
from ablate.records.sweep_folder import SweepFolder, SweepRecord
from ablate.report import scale_tables, tables
from ablate.report.index import write_index
from ablate.report.pages import TEMPLATES
from ablate.report.panels import MOST_PANELS
from ablate.report.plots import draw_all
from ablate.report.run_csv import runs_as_csv
from ablate.report.stored import judged, stored_report
from ablate.report.tables import Table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    findings: Findings  # of the runs as they are now
    kept: Findings | None = None  # the stored report, where it is the better one and so stays


@dataclass(frozen=True)
class _Section:
    title: str
    text: str
    table: Table | None = None
    plot: str | None = None


def write_report(folder: SweepFolder, sweep: SweepRecord) -> Report:
    """Report on whatever has been trained so far. A stored report is never replaced by a poorer one."""
    runs = folder.runs(sweep)
    findings, arms, metric = judged(folder, sweep, runs)
    curves = {}
    for arm_runs in arms[: len(sweep.arms)]:
        shown = arm_runs.confirming if any(arm_runs.confirming) else arm_runs.at_chosen_rate
        curves[arm_runs.arm.rung, arm_runs.arm.name] = [run and read_curves(run, metric) for run in shown]
    plots = draw_all(findings, curves)
    has_whole_curves = all(run.is_whole for of_arm in curves.values() for run in of_arm if run)
    try:
        with _updating_the_index(folder), folder.writing():
            stored = stored_report(folder)
            if stored and (reason := _why_poorer(findings, stored, has_whole_curves, plots.keys(), folder)):
                log.warning(f"The stored report in {folder.path} is kept, since {reason}.")
                return Report(findings, stored)
            _write_files(folder, findings, plots, runs)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        log.warning(f"{folder.path} is read-only, so its files stay as they are.")
        stored = stored_report(folder)
        if stored and _why_poorer(findings, stored, has_whole_curves, plots.keys(), folder):
            return Report(findings, stored)
    return Report(findings)


@contextmanager
def _updating_the_index(folder: SweepFolder) -> Iterator[None]:
    yield
    if (root := folder.store.root) / "sweeps" in (folder.path.absolute().parent, folder.path.resolve().parent):
        write_index(root)


def _why_poorer(
    new: Findings, stored: Findings, has_whole_curves: bool, plots: Set[str], folder: SweepFolder
) -> str | None:
    if not new.complete and (stored.complete or new.results < stored.results):
        return "runs of this sweep are missing or have no result yet"
    if new.results < stored.results and new.folders < stored.folders:
        return "it rests on more seeds"
    if stored.complete and new.results <= stored.results:
        if not has_whole_curves:
            return "the metrics of some of its runs are missing"
        if lost := {path.stem for path in folder.plots()} - plots:
            return f"the runs now lack what {min(lost)}.png shows"
    return None


def _write_files(folder: SweepFolder, findings: Findings, plots: dict[str, bytes], runs: Runs) -> None:
    for name, png in plots.items():
        with staged(folder.plot(name)) as draft:
            draft.write_bytes(png)
    for outdated in set(folder.plots()) - set(map(folder.plot, plots)):
        remove(outdated)
    sections = _sections(findings, plots)
    encoded = {name: base64.b64encode(png).decode() for name, png in plots.items()}
    for name in ("report.md", "report.html"):
        page = TEMPLATES.get_template(name).render(findings=findings, sections=sections, plots=encoded)
        write_text(folder.path / name, page)
    write_text(folder.path / "report.csv", runs_as_csv(runs))
    findings.write(folder.report)


def _sections(findings: Findings, plots: Container[str | None]) -> list[_Section]:
    seeds = "Thin lines are seeds, the thick line is their mean, and markers are the mean on the validation text."
    first = f" Only the first {MOST_PANELS} arms are drawn." if len(findings.comparisons) > MOST_PANELS else ""
    forest = " In the plot, circles are seeds and the grey band is the margin." if findings.comparisons else ""
    sections = [
        _Section("Verdicts", tables.how_to_read(findings) + forest, tables.verdicts(findings), "forest"),
        _Section(
            "Worth in compute",
            "The compute that the baseline would need to match the arm: over the arm's FLOPs, over its seconds, and "
            "over the baseline's own run. Each interval holds at 95% by itself. The step times are from turns on one "
            "device.",
            scale_tables.multipliers(findings),
            "worth",
        ),
        _Section(
            "Worth against scale",
            "The factor by which an arm's worth in FLOPs changes with ten times the compute, within the ladder.",
            scale_tables.multiplier_trends(findings),
        ),
        _Section(
            "Predictions",
            "From the ladder alone. An interval has held if the measurement is within it, allowing for the "
            "measurement's own noise.",
            scale_tables.predictions(findings),
        ),
        _Section(
            "Loss against compute",
            "Means over the seeds, for up to eleven arms. A hollow marker with a bar is a prediction.",
            plot="compute",
        ),
        _Section(
            "Looks",
            "Half the width of each interval as seeds were added. A comparison stops at its verdict.",
            tables.looks(findings),
        ),
        _Section(
            "Where the conditions disagree",
            "An arm's effect under one, minus its effect under another. These hold at 95% apart from the verdicts.",
            tables.disagreements(findings),
        ),
        _Section(
            "Interactions",
            "The effect of the factors together, minus what their separate effects add up to.",
            tables.interactions(findings),
        ),
        _Section(
            "Along the ladder",
            _about_the_ladder(findings),
            tables.trends(findings),
            "ladder",
        ),
        _Section("Loss", f"{seeds} A cross at the top is a divergence.{first}", plot="loss"),
        _Section(
            "Paired difference", f"Each seed's loss minus the baseline's on that seed. {seeds}", plot="difference"
        ),
        _Section("Gradient norm", "Thin lines are each seed's peaks, and the thick line the mean.", plot="grad_norm"),
        _Section(
            "Learning rate",
            _about_rates(findings),
            tables.rates(findings),
            "rates",
        ),
        _Section(
            "The best learning rate against size",
            "A hollow marker is a learning rate that was taken from another rung. A transfer has held if the best "
            "learning rate moved by less than a factor of 1.5.",
            scale_tables.transfers(findings),
            "best_rate",
        ),
        _Section(
            "Attention logits against the learning rate",
            "The largest in any layer, step and seed, before any cap. A cross marks where a run diverged.",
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
        _Section(
            "What the parts report",
            "A line for each layer, as the mean over the seeds. An expert's load is 1 where all are even, and it is "
            "idle below 0.1.",
            plot="parts",
        ),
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
    return [section for section in sections if section.plot in plots or (section.table and section.table.rows)]


def _about_the_ladder(findings: Findings) -> str:
    text = "The slopes' intervals hold at 95% together, apart from the verdicts'."
    if findings.scale.predictions:
        text += " A predicted rung has no part in the slopes. Once trained, it is drawn with its verdict's interval."
    return f"{text} Anything beyond the last rung is extrapolation."


def _about_rates(findings: Findings) -> str:
    text = "A ring marks the chosen learning rate, and a cross a run that diverged or learned nothing."
    if findings.metric != "sensitivity":
        text += " The plot shows the losses near the best, and a caret at the top a run above them."
    tunings = [arm.tuning for arm in findings.arms if arm.tuning]
    if any(tuning.fitted for tuning in tunings):
        text += " Markers are the first tuning seed, and each line is the curve fitted to all tuning runs."
    if grids := {tuple(tuning.grid) for tuning in tunings if tuning.sensitivity is not None}:
        grid = ", ".join(f"{lr:g}" for lr in min(grids)) if len(grids) == 1 else "each arm's first grid"
        text += (
            " Sensitivity is the mean loss above the best (Wortsman et al. 2023), with a loss capped at its initial "
            f"value, over {grid}. It cannot be compared across grids."
        )
    return text
