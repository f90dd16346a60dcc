"""What the subcommands' arguments have in common."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.cli import COMMANDS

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
    parser.add_argument("--json", action="store_true", help="print JSON")
    if folder:
        parser.add_argument("dir", nargs="?", default="outputs", type=path, help="default: outputs")
    if run:
        parser.add_argument("run", metavar="RUN", help="a run's folder")
    if overrides:
        parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="as for a run")
        parser.add_argument("--config-dir", "-cd", help="a folder with your own presets and sizes")
    return parser


def planned(args: argparse.Namespace) -> tuple["Planner", list[str]]:
    """A planner and the overrides, for a parser with `overrides`."""
    from ablate.cli.train import load
    from ablate.config.overrides import quote_text
    from ablate.config.planner import Planner

    return Planner(load(args.config_dir)), [quote_text(override) for override in args.overrides]


def path(text: str) -> Path:
    return Path(text).expanduser()
