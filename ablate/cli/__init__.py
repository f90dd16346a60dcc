"""The `ablate` command: a small file per subcommand, and Hydra for everything else."""

import argparse
import gc
import importlib
import os
import shlex
import signal
import sys

from ablate.errors import Interrupted, RunFailed, UsageError

COMMANDS = {
    "sweep": "NAME|FILE: tune, confirm and judge the arms of a sweep file; --dry-run shows the plan",
    "report": "[DIR]: rebuild a sweep's report, also while it trains",
    "describe": "[OVERRIDES]: the layer stack and what it costs, without allocating it",
    "survey": "[MODEL ...]: each preset's design decisions, and where a config.json or hub model departs",
    "check": "[OVERRIDES]: look for leaks, dead parameters and a wrong cache, in seconds",
    "diagnose": "RUN: which signal moved first, where, and what to try",
    "fork": "RUN [OVERRIDES]: branch from a checkpoint; -m tries several fixes",
    "eval": "RUN: loss by position, out to 8 times the training length; --tasks scores it",
    "sample": "RUN: continue a --prompt",
    "import": "MODEL: keep a transformers model as ablate's own, for init_from",
    "export": "RUN DIR: write a folder that transformers loads",
    "prepare": "[OVERRIDES]: tokenize the data once, and count it",
    "doctor": "[--precision P]: what this machine will use, and each attention kernel against the reference",
    "bench": "[OVERRIDES]: tokens/s, utilisation and memory; --peers, --all and --decode compare",
    "profile": "[OVERRIDES]: each class of operator's share of the FLOPs and of the time",
    "status": "[DIR]: the runs in an output folder or a sweep, also while they train",
    "sync": "[DIR]: upload offline wandb runs",
}
# `train` and `sweep` are kept for functions, and `import` is Python's.
_MODULES = {"train": "training", "sweep": "study", "import": "import_"}


def main() -> None:
    gc.set_threshold(50_000)  # with the default, walking the objects that torch's import makes takes a fifth of it
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    from ablate.terminal import errors, log_to_terminal

    log_to_terminal(quiet_stdout="--json" in arguments)
    try:
        _dispatch(arguments)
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


def _dispatch(arguments: list[str]) -> None:
    from ablate.plugins import blame, load_plugin

    # torch.cuda.is_available() would otherwise initialise CUDA, which the launcher's forks do not survive.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    everywhere = argparse.ArgumentParser("ablate", add_help=False, allow_abbrev=False)
    everywhere.add_argument("--plugin", action="append", default=[], metavar="FILE")
    command = shlex.join(["ablate", *arguments])
    common, arguments = everywhere.parse_known_args(arguments)
    for file in common.plugin:
        load_plugin(file)
    name = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "train"
    try:
        module = importlib.import_module(f"ablate.cli.{_MODULES.get(name, name)}")
        module.main(arguments, command) if name in ("train", "sweep") else module.main(arguments)
    except Exception as error:
        if not isinstance(error, RunFailed) and (blamed := blame(error)):
            raise UsageError(blamed) from None
        raise
