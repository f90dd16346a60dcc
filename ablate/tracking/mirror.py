"""The wandb run that mirrors a run folder. Nothing that happens to it stops training."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.jobs.job import Job
from ablate.jobs.run_spec import BOOKKEEPING
from ablate.records.measures import LAYER_SIGNALS
from ablate.records.run import Curve, Row, RunFolder, RunRecord
from ablate.spec import Option, flatten, key_of, show, within
from ablate.tracking.connection import start_wandb

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

_SECTIONS = ("train", "val", "perf", "probe", "plugin", *LAYER_SIGNALS)


class Mirror:
    def __init__(self, job: Job, record: RunRecord, folder: Path) -> None:
        settings = job.spec.wandb
        self._run = start_wandb(
            settings,
            folder,
            id=record.wandb_id,
            name=record.label[:128],
            group=settings.group,
            job_type=settings.job_type,
            config=_config(job, record),
            allow_val_change=True,
        )
        # Rows carry their own step, since wandb drops or renumbers the steps that a resume repeats.
        for section in _SECTIONS:
            self._plot_against("step", f"{section}/*")

    def _plot_against(self, x: str, y: str) -> None:
        self._guarded(lambda run: run.define_metric(y, step_metric=x))

    @property
    def where(self) -> str:
        return "off" if self._run is None else "offline" if self._run.offline else str(self._run.url)

    def log(self, row: Row) -> None:
        self._guarded(lambda run: run.log(row))

    def log_curve(self, name: str, curve: Curve) -> None:
        x_key, y_key = f"eval/{curve.x_name}", f"eval/{curve.y_name}"
        if name != "none":
            y_key += f"_{name}"
        self._plot_against(x_key, y_key)
        for x, y in zip(curve.x, curve.y, strict=True):
            self.log({x_key: x, y_key: y})

    def finish(self, record: RunRecord) -> None:
        summary = {
            "status": record.status,
            "diverged": record.status == "diverged",  # charts hide NaN
            "final/val_loss": record.val_loss,
            "final/val_bits_per_byte": record.val_bits_per_byte,
            **{f"final/{name}": value for name, value in record.measures.items()},
        }
        self._guarded(lambda run: run.summary.update(summary))
        self._guarded(lambda run: run.finish(exit_code=0 if record.done else 1))

    def _guarded(self, call: Callable[["wandb.Run"], object]) -> None:
        if self._run is None:
            return
        try:
            call(self._run)
        except Exception as error:
            log.warning(f"wandb failed ({error}). Training goes on, and metrics.jsonl has every step.")
            self._run = None


def mirror_curves(job: Job, folder: RunFolder, record: RunRecord, curves: dict[str, Curve]) -> None:
    """Add what was measured after training to the run's wandb run."""
    mirror = Mirror(job, record, folder.path)
    for name, curve in curves.items():
        mirror.log_curve(name, curve)
    mirror.finish(record)


def _config(job: Job, record: RunRecord) -> dict[str, Any]:
    """Flat columns to group and filter by, which wandb cannot do with dotted keys or lists, then the rest."""
    spec, resolved = job.spec, job.spec.dump()
    tricks = {name: trick is not None for name, trick in spec.stability}
    columns = {
        key.replace(".", "_"): show(value) if isinstance(value, list) else value
        for key, value in flatten(resolved)
        if not within(key, BOOKKEEPING) and not key.endswith(".kind")
    }
    return {
        **columns,
        **{name: option.kind for name, option in spec if isinstance(option, Option)},
        **{f"stability_{name}": on for name, on in tricks.items()},
        "stability": "+".join(name for name, on in tricks.items() if on) or "none",
        "arm": spec.wandb.arm,
        "variant": " ".join(sorted(o for o in record.overrides if not within(key_of(o), (*BOOKKEEPING, "seed")))),
        "hash": record.hash,
        "parent": record.parent and record.parent.folder,
        "params": record.params,
        "params_non_embedding": record.params_non_embedding,
        "resolved": resolved,
    }
