"""`ablate OVERRIDES` and `ablate -m OVERRIDES`, with Hydra's own flags."""

import argparse
import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException

from ablate.cli import COMMANDS
from ablate.config.loader import Loader
from ablate.config.overrides import quote_text
from ablate.errors import UsageError, nearest
from ablate.sweep.task import task
from ablate.version import __version__


def main(arguments: list[str]) -> None:
    if "--version" in arguments:
        print(f"ablate {__version__}")
        return
    parser = _hydra_parser()
    args = parser.parse_intermixed_args(arguments)
    for flag in ("config_path", "experimental_rerun"):
        if getattr(args, flag):
            raise UsageError(f"--{flag.replace('_', '-')} is not supported. Add configs with --config-dir.")
    loader = load(args.config_dir, args.config_name)
    hydra = Hydra("ablate", loader)
    if args.help:
        print(_help(loader))
    elif args.hydra_help:
        hydra.hydra_help(loader.config_name, parser, args)
    elif args.shell_completion:
        _complete(hydra, args.overrides)
    else:
        with hydra_errors():
            _run(hydra, loader, args)


def load(config_dir: str | None, config_name: str | None = None) -> Loader:
    if config_dir and not Path(config_dir).expanduser().is_dir():
        raise UsageError(f"--config-dir {config_dir}: no such folder.")
    # torch.cuda.is_available() would otherwise initialise CUDA, which the launcher's forks do not survive.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return Loader(Path(config_dir).expanduser().absolute() if config_dir else None, config_name or "config")


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(f"{error} {error.__cause__ or ''}".partition("Config search path")[0].strip()) from None


def _run(hydra: Hydra, loader: Loader, args: argparse.Namespace) -> None:
    name = loader.config_name
    if args.overrides and "=" not in args.overrides[0] and not args.overrides[0].startswith("~"):
        word = args.overrides[0]
        raise UsageError(f"{word!r} is neither a command nor key=value. {nearest(word, COMMANDS, cutoff=0)}")
    overrides = [quote_text(override, multirun=args.multirun) for override in args.overrides]
    loader.parse(overrides)
    if args.multirun + args.run + bool(args.cfg) + bool(args.info) > 1:
        raise UsageError("Give only one of --run, --multirun, --cfg and --info.")
    if args.info:
        hydra.show_info(args.info, name, overrides)
    elif args.cfg:
        loader.values(overrides)
        hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
    elif args.resolve or args.package:
        raise UsageError("--resolve and --package go with --cfg job.")
    elif args.multirun or _asks_for_multirun(hydra, name, overrides):
        hydra.multirun(name, task, [*overrides, "hydra.mode=MULTIRUN"])
    else:
        if launcher := [o for o in overrides if o.startswith(("hydra/launcher", "hydra.launcher"))]:
            raise UsageError(f"{launcher[0]} applies only to a multirun: add -m.")
        loader.values(overrides)
        hydra.run(name, task, overrides)


def _asks_for_multirun(hydra: Hydra, name: str, overrides: list[str]) -> bool:
    may_ask = name != "config" or any(override.startswith(("+", "hydra.mode")) for override in overrides)
    return may_ask and hydra.get_mode(name, overrides) == RunMode.MULTIRUN


def _hydra_parser() -> argparse.ArgumentParser:
    if sys.version_info >= (3, 14):
        # argparse now checks help texts as they are added, and one of Hydra's is not yet a string then.
        argparse.ArgumentParser._check_help = lambda self, action: None
    parser = get_args_parser()
    parser.prog, parser.usage = "ablate", "ablate [-m] [OVERRIDES]; see ablate --help"
    return parser


def _complete(hydra: Hydra, query: list[str]) -> None:
    words = os.environ.get("COMP_LINE", "").split(" ")
    if query and query[0].startswith("query="):
        if len(words) == 2 and (commands := [name for name in COMMANDS if name.startswith(words[1])]):
            print(*commands, sep="\n" if query[0].endswith("fish") else " ")
        if len(words) > 2 and words[1] in COMMANDS:
            return  # the shell completes a path
    hydra.shell_completion("config", query)


def _help(loader: Loader) -> str:
    defaults = loader.values([])
    lines = [
        "Find out whether a transformer architecture change really helps.\n",
        "Commands:",
        f"  {'ablate OVERRIDES':32}train one run",
        f"  {'ablate -m OVERRIDES':32}train every combination of comma-separated values",
        *(f"  {f'ablate {name} ' + text.split(': ')[0]:32}{text.split(': ')[1]}" for name, text in COMMANDS.items()),
        "\nGroups, with the default first:",
    ]
    for group, options in loader.groups().items():
        value = defaults.get(group)
        default = value.get("kind", "none") if isinstance(value, dict) else value
        listed = ", ".join(sorted(options, key=lambda option: option != default))
        lines.append(textwrap.fill(listed, 100, initial_indent=f"  {group:16}", subsequent_indent=" " * 18))
    lines += [
        "\nExamples:",
        "  ablate preset=gemma2 position=alibi optimizer.lr=3e-3 model.n_layers=6",
        "  ablate -m norm_placement=pre,post 'stability=[],[z_loss,qk_norm]' seed=0,1,2",
        f"  {'ablate --plugin my_idea.py activation=mish':48}your own parts, with any command",
        f"  {'ablate --cfg job --resolve':48}every key, with its value",
        f"""  {'eval "$(ablate -sc install=bash)"':48}tab completion (also zsh and fish)""",
    ]
    return "\n".join(lines)
