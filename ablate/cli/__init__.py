"""The `ablate` command: a small file per subcommand, and Hydra for everything else."""

import importlib
import os
import signal
import sys

from ablate.errors import Interrupted, RunFailed, UsageError

COMMANDS = {
    "sweep": "NAME|FILE: tune, confirm and judge the arms of a sweep file; --dry-run shows the plan",
    "report": "[DIR]: rebuild a sweep's report, also while it trains",
    "prepare": "[OVERRIDES]: tokenize the data once, and count it",
    "bench": "[OVERRIDES]: tokens/s, utilisation and memory; --peers and --all compare",
    "profile": "[OVERRIDES]: each class of operator's share of the FLOPs and of the time",
    "status": "[DIR]: the runs in an output folder or a sweep, also while they train",
    "sync": "[DIR]: upload offline wandb runs",
}


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    from ablate.terminal import errors, log_to_terminal

    log_to_terminal(quiet_stdout="--json" in arguments)
    named = bool(arguments) and arguments[0] in COMMANDS
    command = importlib.import_module(f"ablate.cli.{arguments[0] if named else 'train'}")
    try:
        command.main(arguments[1:] if named else arguments)
    except (UsageError, RunFailed) as error:
        errors.print(f"error: {error}", style="red")
        return 2 if isinstance(error, UsageError) else 1
    except (Interrupted, KeyboardInterrupt) as stop:
        errors.print("Interrupted. The same command goes on from where this one stopped.")
        return 128 + getattr(stop, "signum", signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        return 128 + signal.SIGPIPE
    except OSError as error:
        errors.print(f"error: {error}", style="red")
        return 1
    return 0
