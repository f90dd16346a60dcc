"""The wandb run that mirrors a run folder. Nothing that happens to it stops training."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.jobs.job import Job
from ablate.records.measures import LAYER_SIGNALS
from ablate.records.run import Curve, Row, RunFolder, RunRecord
from ablate.tracking.columns import run_config
from ablate.tracking.connection import start_wandb
from ablate.tracking.offline import offline_logs

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

_SECTIONS = ("train", "val", "perf", "probe", "plugin", "part", *LAYER_SIGNALS)


class Mirror:
    def __init__(self, run: "wandb.Run | None") -> None:
        self._run = run
        # Rows carry their own step, since wandb drops or renumbers the steps that a resume repeats.
        for section in _SECTIONS:
            self._plot_against("step", f"{section}/*")

    @classmethod
    def of(cls, job: Job, record: RunRecord, folder: Path, history: Sequence[Row] = ()) -> "Mirror":
        """The job's wandb run, with the steps that it goes on from: a fork's parent's, or those that a kill lost."""
        has_logged = any(folder.glob("wandb/*run-*"))
        has_offline_logs = bool(offline_logs(folder))
        fields = run_fields(job.spec.dump(), record)
        if job.sweep is None and job.spec.label is None:
            fields["name"] = os.environ.get("WANDB_NAME") or fields["name"]
        mirror = cls(start_wandb(job.spec.wandb, folder, **fields))

        def catch_up(run: "wandb.Run") -> None:
            if has_offline_logs or (run.offline and has_logged):
                return  # only `ablate sync` can tell what is missing
            for row in history[run.step :]:
                run.log(row)

        if history:
            mirror._guarded(catch_up)
        return mirror

    @property
    def has_failed(self) -> bool:
        return self._run is None

    def _plot_against(self, x: str, y: str) -> None:
        self._guarded(lambda run: run.define_metric(y, step_metric=x))

    @property
    def where(self) -> str:
        if self._run is None:
            return "off"
        return "offline" if self._run.offline else str(self._run.url)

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
    mirror = Mirror.of(job, record, folder.path)
    for name, curve in curves.items():
        mirror.log_curve(name, curve)
    mirror.finish(record)


def run_fields(config: Mapping[str, Any], record: RunRecord) -> dict[str, Any]:
    """What `wandb.init` is told about a run."""
    return {
        "id": record.wandb_id,
        "name": record.label[:128],
        "group": config["wandb"]["group"],
        "job_type": config["wandb"]["job_type"],
        "config": run_config(config, record),
        "allow_val_change": True,
    }
