"""The `ablate` command: a small file per subcommand, and Hydra for everything else."""

import argparse
import gc
import importlib
import os
import shlex
import signal
import sys
import traceback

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
    "ls": "[DIR] [KEY=VALUE ...]: each run's date, loss, size and sweeps; --sweeps lists the questions",
    "compare": "A B ...: any runs or groups of them, by config, curves and paired seeds",
    "clean": "[DIR]: what can be freed; only --yes removes it",
    "sync": "[DIR]: upload offline wandb runs",
}
UPLOAD_OR_DELETE = ("sync", "clean")
# `train` and `sweep` are kept for functions, and `import` is Python's.
_MODULES = {"train": "training", "sweep": "study", "import": "import_"}


def main() -> None:
    gc.set_threshold(50_000)  # with the default, walking the objects that torch's import makes takes a fifth of it
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Returns the exit code. With --json, standard output gets one document, whatever happens."""
    from ablate.terminal import gathering_json, log_to_terminal, print_json

    log_to_terminal()
    try:
        if "--json" not in arguments or {"-h", "--help", "--version"} & set(arguments):
            return _outcome(arguments)[0]
        with gathering_json() as document:
            try:
                exit_code, error = _outcome(arguments)
            except Exception as unforeseen:
                traceback.print_exc()
                exit_code = 1
                error = {"code": "internal", "message": f"{type(unforeseen).__name__}: {unforeseen}"}
        if os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ:  # one document from all of torchrun
            print_json(document | ({"error": error} if error else {}))
            sys.stdout.flush()
        return exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        return 128 + signal.SIGPIPE


def _outcome(arguments: list[str]) -> tuple[int, dict[str, str] | None]:
    """The exit code, and any error by its code and its message."""
    from ablate.terminal import errors

    try:
        _dispatch(arguments)
    except (UsageError, RunFailed) as error:
        errors.print(f"error: {error}", style="red")
        return 2 if isinstance(error, UsageError) else 1, {"code": error.code, "message": str(error)}
    except (Interrupted, KeyboardInterrupt) as stop:
        message = "Interrupted. The same command goes on from where this one stopped."
        errors.print(message)
        return 128 + getattr(stop, "signum", signal.SIGINT), {"code": "interrupted", "message": message}
    except BrokenPipeError:
        raise
    except OSError as error:
        errors.print(f"error: {error}", style="red")
        return 1, {"code": "io", "message": str(error)}
    return 0, None


def _dispatch(arguments: list[str]) -> None:
    from ablate.cli.arguments import raise_mistakes
    from ablate.plugins import blame, load_plugin

    # torch.cuda.is_available() would otherwise initialise CUDA, which the launcher's forks do not survive.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    everywhere = argparse.ArgumentParser("ablate", add_help=False, allow_abbrev=False)
    everywhere.add_argument("--plugin", action="append", default=[], metavar="FILE")
    command = shlex.join(["ablate", *arguments])
    raise_mistakes(everywhere)
    common, arguments = everywhere.parse_known_args(arguments)
    for file in common.plugin:
        load_plugin(file)
    name = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "train"
    try:
        module = importlib.import_module(f"ablate.cli.{_MODULES.get(name, name)}")
        if name in ("train", "sweep"):
            module.main(arguments, command)
        else:
            module.main(arguments)
    except Exception as error:
        if not isinstance(error, RunFailed) and (blamed := blame(error)):
            raise UsageError(blamed) from None
        raise
