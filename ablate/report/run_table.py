"""The table of runs that the launcher shows live and at its end, and that `ablate status` prints."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from ablate.records.listing import Listed
from ablate.tables import table
from ablate.terminal import count, duration

_STYLES = {
    "running": "cyan",
    "queued": "dim",
    "finished": "green",
    "diverged": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "damaged": "red",
}


def describe(run: Listed) -> dict[str, Any]:
    """A run's line, as plain values."""
    record, folder = run.record, run.folder
    line: dict[str, Any] = {"label": run.label, "status": run.status, "error": run.error}
    line["path"] = str(folder.path) if folder else None
    for key in ("step", "steps", "val_loss", "val_bits_per_byte", "tokens_per_s"):
        line[key] = getattr(record, key, None)
    line["accuracy"] = record.measures.get("accuracy") if record else None
    line["train_loss"] = line["seconds_left"] = None
    if record and folder and not record.done and (rows := folder.latest_metrics()):
        speed = statistics.median(row["perf/tokens_per_s"] for row in rows)
        line |= {"step": rows[-1]["step"], "train_loss": rows[-1]["train/loss"], "tokens_per_s": speed}
        if run.status == "running" and len(rows) > 2:  # the first step includes compiling
            line["seconds_left"] = (record.tokens - rows[-1]["tokens"]) / speed
    return line


def runs_table(runs: Sequence[Listed]) -> Text:
    lines = [describe(run) for run in runs]
    columns: dict[str, Sequence[str | Text]] = {
        "run": [line["label"] for line in lines],
        "status": [Text(line["status"], _STYLES[line["status"]]) for line in lines],
        "step": [f"{line['step']}/{line['steps']}" if line["steps"] else "" for line in lines],
        "train loss": [_or_blank(line["train_loss"]) for line in lines],
        "val loss": [_or_blank(line["val_loss"]) for line in lines],
        "bits/byte": [_or_blank(line["val_bits_per_byte"]) for line in lines],
        "accuracy": [_or_blank(line["accuracy"]) for line in lines],
        "tokens/s": [count(line["tokens_per_s"]) if line["tokens_per_s"] else "" for line in lines],
        "left": ["" if line["seconds_left"] is None else duration(line["seconds_left"]) for line in lines],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return table(columns, numeric=[name not in ("run", "status") for name in columns])


def tally(runs: Sequence[Listed]) -> str:
    counts = Counter(run.status for run in runs)
    return ", ".join(f"{counts[status]} {status}" for status in _STYLES if counts[status]) or "no runs"


def failure(run: Listed) -> str:
    log = f"\n  log: {run.folder.log}" if run.folder and run.record else ""
    return f"{run.label} {'failed' if run.status == 'failed' else 'is damaged'}: {run.error}{log}"


def summary(runs: Sequence[Listed]) -> Text:
    failures = [Text(failure(run), "red") for run in runs if run.status in ("failed", "damaged")]
    return Text("\n").join([*([runs_table(runs)] if runs else []), *failures, Text(tally(runs))])


def _or_blank(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
