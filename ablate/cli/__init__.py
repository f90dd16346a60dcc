"""The `ablate` command. It only parses, calls `ablate.api` and prints.

A command imports its work after it has parsed its arguments, so that help and mistakes do not wait for torch.
"""

import gc
import os
import pkgutil
import shlex
import signal
import sys
import traceback
from contextlib import nullcontext
from typing import NamedTuple

from ablate.api.own_parts import plugged_in
from ablate.cli.arguments import COMMANDS, Parser
from ablate.errors import Interrupted, RunFailed, UsageError
from ablate.terminal import errors, gathering_json, log_to_terminal, print_json, sole_use_of_stdout

_INTERRUPTED = "Interrupted. The same command goes on from where this one stopped."


class _Failure(NamedTuple):
    exit_code: int
    code: str  # as --json names it
    message: str


def main() -> None:
    gc.set_threshold(50_000)  # with the default, walking the objects that torch's import makes takes a fifth of it
    arguments = sys.argv[1:]
    with sole_use_of_stdout() if _wants_json(arguments) else nullcontext():
        sys.exit(run(arguments))


def run(arguments: list[str]) -> int:
    """Returns the exit code."""
    log_to_terminal()
    try:
        failure = _attempt_as_json(arguments) if _wants_json(arguments) else _attempt(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        return 128 + signal.SIGPIPE
    return failure.exit_code if failure else 0


def _wants_json(arguments: list[str]) -> bool:
    return "--json" in arguments and not {"-h", "--help", "--version"} & set(arguments)


def _attempt_as_json(arguments: list[str]) -> _Failure | None:
    """Standard output gets one document, whatever happens, and however many processes torchrun has started."""
    with gathering_json() as document:
        try:
            failure = _attempt(arguments)
        except Exception as unforeseen:
            traceback.print_exc()
            failure = _Failure(1, "internal", f"{type(unforeseen).__name__}: {unforeseen}")
    if failure:
        document["error"] = {"code": failure.code, "message": failure.message}
    if "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0":
        print_json(document)
        sys.stdout.flush()
    return failure


def _attempt(arguments: list[str]) -> _Failure | None:
    try:
        _dispatch(arguments)
    except (Interrupted, KeyboardInterrupt) as stop:
        errors.print(_INTERRUPTED)
        signum = stop.signum if isinstance(stop, Interrupted) else signal.SIGINT
        return _Failure(128 + signum, "interrupted", _INTERRUPTED)
    except UsageError as error:
        failure = _Failure(2, error.code, str(error))
    except RunFailed as error:
        failure = _Failure(1, error.code, str(error))
    except BrokenPipeError:
        raise
    except OSError as error:
        failure = _Failure(1, "io", str(error))
    else:
        return None
    errors.print(f"error: {failure.message}", style="red")
    return failure


def _dispatch(arguments: list[str]) -> None:
    # torch.cuda.is_available() would otherwise initialise CUDA, which the launcher's forks do not survive.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    as_typed = shlex.join(["ablate", *arguments])  # which a report gives as the way to reproduce it
    everywhere = Parser("ablate", add_help=False, allow_abbrev=False)
    everywhere.add_argument("--plugin", action="append", default=[], metavar="FILE")
    common, arguments = everywhere.parse_known_args(arguments)
    name = arguments.pop(0) if arguments and arguments[0] in COMMANDS else None
    function = COMMANDS[name].function if name else "training:train"
    with plugged_in(common.plugin):
        command = pkgutil.resolve_name(f"ablate.cli.{function}")
        if name in (None, "sweep"):
            command(arguments, as_typed)
        else:
            command(arguments)
