"""report.csv: a row for each run, tuning runs and diverged runs included."""

import csv
import io
import re
from contextlib import suppress

from ablate.analysis.arms import Runs
from ablate.analysis.fits import RATE
from ablate.records.configs import Columns, config_columns
from ablate.records.files import Damaged
from ablate.records.store import Found
from ablate.spec import show

_PLANNED = ("arm", "rung", "stage", "seed", "lr")
_MEASURED = (
    *("status", "val_loss", "val_bits_per_byte", "params", "params_non_embedding", "flops_per_token"),
    *("kv_bytes_per_token", "tokens", "tokens_per_s", "peak_memory_bytes", "kernel"),
)


def runs_as_csv(runs: Runs) -> str:
    measures = sorted({key for _, found in runs if found for key in found[1].measures})
    tuned = sorted({key for entry, _ in runs for key in entry.setting} - {RATE})
    configs = [_config(found) for _, found in runs]
    first = [*_PLANNED, *_MEASURED, *measures, "run", *tuned, "params_active"]
    header = list(dict.fromkeys([*first, *(key for config in configs for key in config)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, header))
    for (entry, found), config in zip(runs, configs, strict=True):
        row = config | entry.setting | {key: getattr(entry, key) for key in _PLANNED} | {"status": "queued"}
        if found:
            folder, record = found
            row |= record.measures | {key: getattr(record, key) for key in _MEASURED}
            row |= {"run": folder.path.name, "params_active": record.params - record.params_idle}
        writer.writerow(_cell(row.get(key)) for key in header)
    return text.getvalue()


def _config(found: Found | None) -> Columns:
    with suppress(Damaged):  # the run's result stands without it
        return config_columns(found[0]) if found else {}
    return {}


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        return show(value)
    # A spreadsheet would run text that starts like a formula.
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value
