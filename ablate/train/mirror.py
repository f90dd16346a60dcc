"""The wandb run that mirrors a run folder. Nothing that happens to it stops training."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.errors import UsageError
from ablate.records.run import Row, RunRecord
from ablate.spec import Option, flatten, key_of, show
from ablate.train.job import BOOKKEEPING, Job, within
from ablate.train.settings import Wandb

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

OFFLINE_HINT = "wandb is offline: no login was found. Run `wandb login`, then `ablate sync` to upload."
_PATIENCE_S = 20.0


def choose_mode(settings: Wandb) -> str:
    """online, offline or disabled, found with no prompt and no request."""
    mode: str = settings.mode
    if mode == "auto" and os.environ.get("WANDB_MODE") in ("online", "offline", "disabled"):
        mode = os.environ["WANDB_MODE"]
    if mode == "online" and not logged_in():
        raise UsageError("wandb.mode=online needs a login: run `wandb login` or set WANDB_API_KEY.")
    return mode if mode != "auto" else "online" if logged_in() else "offline"


def needs_hint(settings: Wandb) -> bool:
    return settings.mode == "auto" and "WANDB_MODE" not in os.environ and not logged_in()


def logged_in() -> bool:
    import wandb
    from wandb.sdk.lib import wbauth

    # wandb.login would ask the server, even with verify=False.
    try:
        found = wbauth.authenticate_session(
            host=base_url(), source="ablate", prompt=False, verify=False, update_session=False
        )
    except wandb.errors.AuthenticationError as error:
        raise UsageError(f"The wandb key is not valid: {error} Or set wandb.mode=offline.") from None
    return found is not None


def base_url() -> str:
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    return os.environ.get("WANDB_BASE_URL", settings.base_url)


def start_wandb(settings: Wandb, folder: Path, **run: Any) -> "wandb.Run | None":
    """A wandb run, offline if the server does not answer, and None if wandb is disabled or broken."""
    mode = choose_mode(settings)
    if mode == "disabled":
        return None
    import wandb

    for attempt in ["online", "offline"] if mode == "online" else [mode]:
        try:
            return wandb.init(
                mode="online" if attempt == "online" else "offline",
                dir=folder,
                project=settings.project,
                entity=settings.entity,
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(
                    silent=True,
                    console="off",
                    init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _PATIENCE_S)),
                    finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", 3 * _PATIENCE_S)),
                    x_transaction_log_flush_interval=0.5,  # a killed run loses what is not flushed
                ),
                **run,
            )
        except Exception as error:
            then = "Logging offline; `ablate sync` uploads it later" if attempt == "online" else "Going on"
            log.warning(f"wandb could not start {attempt} ({error}). {then}.")
    return None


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
        for key in ("train/*", "val/*", "perf/*"):
            self._guarded(lambda run, key=key: run.define_metric(key, step_metric="step"))  # type: ignore[misc]

    @property
    def where(self) -> str:
        return "off" if self._run is None else "offline" if self._run.offline else str(self._run.url)

    def log(self, row: Row) -> None:
        self._guarded(lambda run: run.log(row))

    def finish(self, record: RunRecord) -> None:
        summary = {
            "status": record.status,
            "diverged": record.status == "diverged",  # charts hide NaN
            "final/val_loss": record.val_loss,
            "final/val_bits_per_byte": record.val_bits_per_byte,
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
        "variant": " ".join(o for o in record.overrides if not within(key_of(o), (*BOOKKEEPING, "seed"))),
        "hash": record.hash,
        "params": record.params,
        "params_non_embedding": record.params_non_embedding,
        "resolved": resolved,
    }
