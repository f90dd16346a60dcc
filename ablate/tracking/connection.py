"""Starting a wandb run with no prompt and no dependence on the server."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.errors import UsageError
from ablate.jobs.settings import Wandb

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

OFFLINE_HINT = "wandb is offline: no login was found. Run `wandb login`, then `ablate sync` to upload."
OWN_VARIABLES = ("WANDB_SERVICE", "WANDB_RUN_ID")  # which a process must not inherit from another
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
            wandb.teardown()  # or the run's id stays taken
    return None


def disconnect() -> None:
    """Stop wandb's helper process, if this process has one."""
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
