"""Starting a wandb run with no prompt and no dependence on the server."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import ValidationError

from ablate.errors import UsageError
from ablate.jobs.settings import Wandb

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

Mode = Literal["online", "offline", "disabled"]

OFFLINE_HINT = "wandb is offline: no login was found. Run `wandb login`, then `ablate sync` to upload."
OWN_VARIABLES = ("WANDB_SERVICE", "WANDB_RUN_ID")  # which a process must not inherit from another
_DEFAULT_PROJECT = "ablate"
_PATIENCE_S = 20.0


class Destination(NamedTuple):
    project: str
    entity: str | None  # None: the login's default


def wandbs_own_settings() -> "wandb.Settings":
    """What the user told wandb, in its settings files and then its variables. `wandb.setup` would start a process."""
    import wandb

    settings = wandb.Settings(silent=True)
    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    settings.settings_system = str(folder.expanduser() / "settings")
    try:
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(
            f"wandb refuses its setting {problem['loc'][0]}={problem['input']}: {problem['msg']}"
        ) from None
    except (ValueError, wandb.errors.UsageError) as error:
        raise UsageError(f"wandb refuses one of its WANDB_* variables: {error}") from None
    return settings


def choose_mode(settings: Wandb) -> Mode:
    """The mode, found with no prompt and no request."""
    mode = _asked_mode(settings)
    if mode is None:
        return "online" if logged_in() else "offline"
    if mode == "online" and not logged_in():
        raise UsageError("wandb.mode=online needs a login: run `wandb login` or set WANDB_API_KEY.")
    return mode


def _asked_mode(settings: Wandb) -> Mode | None:
    if settings.mode != "auto":
        return settings.mode
    if os.environ.get("WANDB_MODE") == "disabled":  # which outranks wandb's files, and saves importing it
        return "disabled"
    wandbs_mode = wandbs_own_settings().mode
    if wandbs_mode == "disabled":
        return "disabled"
    if wandbs_mode in ("offline", "dryrun"):
        return "offline"
    if wandbs_mode == "shared":
        raise UsageError("wandb's shared mode is not supported, since one process logs each run. Set wandb.mode.")
    return "online" if "WANDB_MODE" in os.environ else None


def needs_hint(settings: Wandb) -> bool:
    return _asked_mode(settings) is None and not logged_in()


def destination(settings: Wandb) -> Destination:
    """ablate's keys come before wandb's own settings."""
    of_wandb = wandbs_own_settings()
    return Destination(
        settings.project or of_wandb.project or _DEFAULT_PROJECT, settings.entity or of_wandb.entity or None
    )


def logged_in() -> bool:
    import wandb
    from wandb.sdk.lib import wbauth

    # wandb.login would ask the server, even with verify=False.
    try:
        found = wbauth.authenticate_session(
            host=wandbs_own_settings().base_url, source="ablate", prompt=False, verify=False, update_session=False
        )
    except wandb.errors.AuthenticationError as error:
        raise UsageError(f"The wandb key is not valid: {error} Or set wandb.mode=offline.") from None
    return found is not None


def start_wandb(settings: Wandb, folder: Path, **run: Any) -> "wandb.Run | None":
    """A wandb run, offline if the server does not answer, and None if wandb is disabled or broken."""
    mode = choose_mode(settings)
    if mode == "disabled":
        return None
    attempts: list[Mode] = ["online", "offline"] if mode == "online" else [mode]
    for attempt in attempts:
        try:
            return open_run(attempt, destination(settings), folder, **run)
        except Exception as error:
            then = "Logging offline; `ablate sync` uploads it later" if attempt == "online" else "Going on"
            log.warning(f"wandb could not start {attempt} ({error}). {then}.")
    return None


def open_run(mode: Mode, where: Destination, folder: Path, **run: Any) -> "wandb.Run":
    """A new wandb run, or the one that has this id."""
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=seconds_to_start(),
        finish_timeout=seconds_to_finish(),
        x_transaction_log_flush_interval=0.5,  # a killed run loses what is not flushed
    )
    try:
        return wandb.init(
            mode=mode,
            dir=folder,
            project=where.project,
            entity=where.entity,
            resume="allow",
            reinit="create_new",
            settings=settings,
            **run,
        )
    except Exception:
        wandb.teardown()  # or the run's id stays taken
        raise


def seconds_to_start() -> float:
    return float(os.environ.get("WANDB_INIT_TIMEOUT", _PATIENCE_S))


def seconds_to_finish() -> float:
    return float(os.environ.get("WANDB_FINISH_TIMEOUT", 3 * _PATIENCE_S))


def disconnect() -> None:
    """Stop wandb's helper process, if this process has one."""
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
