"""What the subcommands' arguments have in common."""

import argparse
from pathlib import Path

from ablate.cli import COMMANDS


def parser_for(command: str, *, folder: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ablate {command}", description=COMMANDS[command].partition(": ")[2])
    parser.add_argument("--json", action="store_true", help="print JSON")
    if folder:
        parser.add_argument("dir", nargs="?", default="outputs", type=path, help="default: outputs")
    return parser


def path(text: str) -> Path:
    return Path(text).expanduser()
