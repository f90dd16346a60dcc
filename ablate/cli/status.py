import os

from ablate.cli.arguments import parser_for
from ablate.records.listing import list_runs
from ablate.report.run_table import describe, summary
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    parser = parser_for("status", folder=True)
    parser.add_argument("--all", action="store_true", help="every run, also where they do not fit the terminal")
    args = parser.parse_args(arguments)
    runs = list_runs(args.dir)
    if args.json:
        print_json({"runs": [describe(run) for run in runs]})
    else:
        has_height = console.is_terminal or "LINES" in os.environ
        console.print(summary(runs, console.height - 1 if has_height and not args.all else None))
