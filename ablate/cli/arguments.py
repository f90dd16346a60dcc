"""What the subcommands' arguments have in common."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ablate.cli import COMMANDS
from ablate.errors import UsageError
from ablate.paths import user_path

if TYPE_CHECKING:
    from ablate.config.planner import Planner


def parser_for(
    command: str, *, folder: bool = False, run: bool = False, overrides: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"ablate {command}",
        description=COMMANDS[command].partition(": ")[2],
        epilog="--plugin FILE loads your own parts.",
    )
    raise_mistakes(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    if folder:
        parser.add_argument("dir", nargs="?", default="outputs", type=path, help="default: outputs")
    if run:
        parser.add_argument("run", metavar="RUN", help="a run's folder")
    if overrides:
        parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="as for a run")
        add_config_flags(parser)
    return parser


def raise_mistakes(parser: argparse.ArgumentParser) -> None:
    """argparse would exit by itself, and --json would then have no error to print."""

    def error(message: str) -> NoReturn:
        parser.print_usage(sys.stderr)
        raise UsageError(message)

    parser.error = error  # type: ignore[method-assign]


def add_dry_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show the plan and its cost, and train nothing")
    parser.add_argument("--devices", type=int, metavar="N", help="with --dry-run, give the time on N devices")


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config-dir", "-cd", help="a folder with your own presets, sizes and experiments")
    parser.add_argument("--config-name", "-cn", help="your own primary config, in that folder")


def planned(args: argparse.Namespace) -> tuple["Planner", list[str]]:
    """A planner and the overrides, for a parser with `overrides`."""
    from ablate.config.planner import open_planner

    return open_planner(args.overrides, args.config_dir, args.config_name)


def path(text: str) -> Path:
    return user_path(text)
