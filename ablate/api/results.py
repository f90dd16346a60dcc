"""Stored runs and sweeps, as Python reads them. Reading needs no torch."""

import html
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.analysis.findings import Effect, Findings, Multiplier
from ablate.analysis.verdict import Comparison
from ablate.archive.inventory import runs_at
from ablate.paths import user_path
from ablate.records.files import output_root
from ablate.records.run import RunFolder
from ablate.records.store import Store
from ablate.records.sweep_folder import SweepFolder, sweep_at
from ablate.report.stored import judged, stored_report

if TYPE_CHECKING:
    import pandas as pd

    from ablate.model.transformer import Transformer

_ALWAYS_THERE = ["label", "status", "seed", "val_loss", "path"]


class Run:
    """A run, as it stood when it was opened."""

    def __init__(self, folder: RunFolder) -> None:
        record = Store(output_root(folder.path, "runs")).read(folder)
        self.path: Path = folder.path.absolute()
        self.label: str = record.label
        self.status: str = record.status
        self.seed: int = record.seed
        self.val_loss: float | None = record.val_loss
        self.val_bits_per_byte: float | None = record.val_bits_per_byte
        self.measures: dict[str, float | None] = record.measures

    @property
    def config(self) -> dict[str, Any]:
        return RunFolder(self.path).config()

    @property
    def metrics(self) -> "pd.DataFrame":
        """A row for each step, with the keys of metrics.jsonl."""
        import pandas as pd

        return pd.DataFrame(RunFolder(self.path).metrics())

    def model(self) -> "Transformer":
        """The model with its final weights, on the CPU and in evaluation mode."""
        from ablate.api.models import load

        return load(self.path)

    def __repr__(self) -> str:
        loss = "" if self.val_loss is None else f", val loss {self.val_loss:.4f}"
        return f"<Run {self.label}: {self.status}{loss}>"


class Sweep:
    """A sweep, as it stood when it was opened.

    With a ladder or `across`, an arm's name gives its pooled verdict, and "ARM at RUNG" the one at a rung.
    """

    def __init__(self, folder: SweepFolder, findings: Findings) -> None:
        self.path: Path = folder.path.absolute()
        self.question: str = findings.question
        self.answer: str = findings.answer
        self.complete: bool = findings.complete
        self.limits: list[str] = findings.limits
        self.ideas_tried: int | None = findings.ideas_tried
        self.comparisons: dict[str, Comparison] = _by_label([*findings.comparisons, *findings.pooled])
        self.interactions: dict[str, Comparison] = _by_label(findings.interactions)
        self.multipliers: dict[str, Multiplier] = {
            multiplier.label: multiplier for multiplier in findings.scale.multipliers
        }

    @property
    def runs(self) -> "pd.DataFrame":
        """A row for each run that it asked for, with its arm, rung and stage, and the columns of `ablate.runs`."""
        folder = SweepFolder(self.path)
        started = {run.folder.path.name: run.row() for run in runs_at(self.path)}
        rows = []
        for entry, found in folder.runs(folder.record()):
            planned = {"arm": entry.arm, "rung": entry.rung, "stage": entry.stage, "seed": entry.seed, "lr": entry.lr}
            waiting = {"label": entry.label, "status": "failed" if entry.error else "queued"}
            rows.append(planned | started.get(found[0].path.name if found else "", waiting))
        return _frame(rows)

    def __repr__(self) -> str:
        return f"<Sweep {self.path.name}: {self.answer}>"

    def _repr_html_(self) -> str:
        """The report goes into a frame that can run nothing, and whose styles stay within it."""
        page = self.path / "report.html"
        said = f"<p><b>{html.escape(self.question)}</b><br>{html.escape(self.answer)}</p>"
        if not page.exists():
            return said
        content = html.escape(page.read_text(encoding="utf-8"))
        return f'{said}<iframe sandbox style="width: 100%; height: 40rem; border: 0" srcdoc="{content}"></iframe>'


def open_run(path: str | os.PathLike[str]) -> Run:
    return Run(RunFolder.open(path))


def open_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Open a sweep's folder, or the latest of an output folder. An unfinished one is judged as it stands."""
    folder = sweep_at(user_path(path))
    if (stored := stored_report(folder)) and stored.complete:
        return Sweep(folder, stored)
    record = folder.record()
    return Sweep(folder, judged(folder, record, folder.runs(record))[0])


def runs(path: str | os.PathLike[str] = "outputs") -> "pd.DataFrame":
    """A row for each run of an output folder or a sweep, with a column for each dotted key, cost and measure."""
    return _frame([run.row() for run in runs_at(user_path(path))])


def _frame(rows: Sequence[dict[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=_ALWAYS_THERE)


def _by_label(effects: Sequence[Effect]) -> dict[str, Comparison]:
    names = {field.name for field in fields(Comparison)}
    return {effect.label: Comparison(**effect.model_dump(include=names)) for effect in effects}
