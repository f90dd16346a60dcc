from ablate.cli.arguments import parser_for
from ablate.records.listing import list_runs
from ablate.report.run_table import describe, summary
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    args = parser_for("status", folder=True).parse_args(arguments)
    runs = list_runs(args.dir)
    if args.json:
        print_json({"runs": [describe(run) for run in runs]})
    else:
        console.print(summary(runs))
